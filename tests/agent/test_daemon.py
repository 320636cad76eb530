"""`twistd agent` as an operator meets it."""

import os
import signal
import socket
import subprocess
from concurrent import futures
from pathlib import Path

import pytest

from jobmesh import Cluster
from tests.support.processes import BIN, free_port, is_alive, jobmesh, kill, lines, start_jobmesh, wait_until
from tests.support.recipes import write

LAUNCHERS = [["twistd", "-n", "--pidfile="], ["twistd", "--pidfile=", "--logfile=log"], ["twist"]]


def refusal(launcher, *arguments):
    done = subprocess.run(
        [BIN / launcher[0], *launcher[1:], "agent", *arguments], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and "Traceback" not in done.stdout + done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("launcher", LAUNCHERS, ids=["foreground", "daemon", "twist"])
def test_a_port_in_use_or_a_bad_credential_stops_the_start(mesh, home, launcher):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in refusal(
            launcher, f"--listen=tcp:{port}:interface=127.0.0.1"
        )
    assert "where agent.pem is needed" in refusal(launcher, "--credentials", home / "client.pem")


@pytest.mark.parametrize(
    "arguments", [["--slots", "0"], ["--resource", "gpus"], ["--listen", "udp:1"], ["--join", "a:b"], ["--name", "a,b"]]
)
def test_a_bad_option_is_named(mesh, arguments):
    message = refusal(LAUNCHERS[0], *arguments)
    assert message.startswith("jobmesh agent: ") and arguments[1] in message


@pytest.mark.parametrize("launcher", [["twistd", "--pidfile=pid", "--logfile=log"], ["twist"]], ids=["daemon", "twist"])
def test_the_other_ways_to_start(mesh, launcher):
    port = free_port()
    command = [BIN / launcher[0], *launcher[1:], "agent", f"--listen=tcp:{port}:interface=127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            run = ["run", "-S", f"agent://127.0.0.1:{port}", "umask; :", ":::", "a"]
            done = wait_until(lambda: (done := jobmesh(*run, status=None, umask=0o022)).returncode == 0 and done)
            assert done.stdout == "0022\n"
        finally:
            kill(int(Path("pid").read_text()) if os.path.exists("pid") else process.pid, signal.SIGTERM)


def test_controllers_share_the_slots_fairly(mesh):
    url = mesh.agent(slots=4).url

    def hold(cluster, name):
        return [cluster.spawn(f"echo {name} $$ >> running; exec sleep 600") for _ in range(12)]

    def running():
        return sorted(name for name, pid in map(str.split, lines("running")) if is_alive(pid))

    with Cluster(url) as first, Cluster(url) as second:
        processes = hold(first, "first")
        wait_until(lambda: running() == ["first"] * 4)
        processes += hold(second, "second")
        second.nodes()
        for process in processes[:4]:
            process.kill()
            process.wait()
        wait_until(lambda: running() == ["first", "first", "second", "second"])
        for process in reversed(processes):
            process.kill()


def test_a_stream_of_short_tasks_does_not_shut_another_controller_out(mesh):
    url = mesh.agent(slots=1).url
    with Cluster(url) as first, Cluster(url) as second:
        flood = [first.spawn(["sleep", "0.003"]) for _ in range(5000)]
        flood[100].wait()
        assert second.spawn("true").wait() == 0
        assert not flood[-1].done()
        first.shutdown(cancel_futures=True)


def test_parked_tasks_are_taken_back_for_an_idle_node(mesh):
    with Cluster([mesh.agent("a", slots=1).url, mesh.agent("b", slots=1).url]) as cluster:
        cluster.nodes()
        futures.wait([cluster.spawn(["true"]) for _ in range(50)])
        blocker = cluster.spawn("sleep 600")
        results = [process.result(30) for process in [cluster.spawn(["true"]) for _ in range(200)]]
        assert len({result.node for result in results}) == 1 and {result.attempts for result in results} == {1}
        blocker.kill()


def test_two_live_nodes_cannot_share_a_name(mesh):
    one, two = mesh.agent("twin"), mesh.agent("twin")
    with Cluster([one.url, two.url]) as cluster:
        up, refused = sorted(cluster.nodes(), key=lambda node: node.state != "up")
        assert up.state == "up" and "named twin already" in refused.reason


def test_an_agent_stops_at_a_broken_invariant_of_its_own(mesh):
    plant = "from jobmesh.agent.core.states import ATTEMPT_TRANSITIONS as table, RUNNING; del table[RUNNING, 'end']"
    write("site/sitecustomize.py", f"import sys\nif 'agent' in sys.orig_argv:\n    {plant}")
    agent = mesh.agent(env={**os.environ, "PYTHONPATH": os.path.abspath("site")})
    mesh.daemons.remove(agent)  # whose log may hold a traceback
    run = start_jobmesh("run", "-S", agent.url, ":::", "true")
    try:
        assert agent.process.wait(60) == 1 and "'end' cannot happen in AgentAttemptState.RUNNING" in agent.log
    finally:
        run.kill()
        run.communicate()
        agent.stop()
