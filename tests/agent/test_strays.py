"""What is left when jobmesh's own processes on a node are killed together, as by name."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from jobmesh import Cluster
from jobmesh.protocols.messages.agent_messages import ProcessSnapshot
from tests.support.batch import submit
from tests.support.daemons import detach
from tests.support.processes import is_alive, jobmesh, kill, lines, missing, needs, start_jobmesh, wait_until

# Its processes shed their parent, session, environment and limit. A second attempt lists those that it meets.
ELUSIVE = """
if mkdir first 2>/dev/null; then
    (env -i setsid sh -c 'echo $$ >> pids; exec sleep 600' &)
    bash -c 'ulimit -x unlimited; echo $$ >> pids; exec sleep 600' &
    echo $$ >> pids; echo $PPID > parent
    sleep 600 | { cat; touch went-on; }
    touch went-on
else
    for pid in $(cat pids); do grep -s '^State:.[^Z]' /proc/$pid/status; done
    echo second
fi
"""


def elusive():
    Path("elusive").write_text(ELUSIVE)
    return f"cd {os.getcwd()}; exec sh elusive"


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def keeper_fork_server_and_agent():
    keeper = int(wait_until(lambda: lines("parent"))[0])
    while Path(f"/proc/{keeper}/comm").read_text() != "jobmesh-keeper\n":
        keeper = parent(keeper)
    return keeper, parent(keeper), parent(parent(keeper))


def first_attempt():
    return [int(pid) for pid in wait_until(lambda: len(lines("pids")) == 3 and lines("pids"))]


def kill_together(*pids):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            kill(pid, number)
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("kind", ["command", "call"])
def test_an_agent_that_survives_ends_the_task_before_it_reports_it(kind):
    with Cluster(slots=2) as cluster:
        neighbour = cluster.spawn("touch beside; until test -e go; do sleep 0.05; done")
        wait_until(Path("beside").exists)
        task = cluster.spawn(elusive()) if kind == "command" else cluster.submit(os.system, elusive())
        pids = first_attempt()
        kill_together(*keeper_fork_server_and_agent()[:2])
        reason = task.result(30).reason if kind == "command" else str(task.exception(30))
        left = list(filter(is_alive, pids))
        Path("go").touch()
        assert "was killed" in reason and not left and not os.path.exists("went-on")
        assert neighbour.wait(30) == 0


def test_the_next_run_ends_what_a_killed_one_left():
    run = start_jobmesh("run", ":::", elusive())
    first_attempt()
    kill_together(run.pid, *keeper_fork_server_and_agent())
    run.communicate()
    assert jobmesh("run", ":::", elusive()).stdout == "second\n"
    assert not os.path.exists("went-on")


@pytest.mark.parametrize("reach", ["local", "ssh", "agent"])
def test_the_next_agent_ends_the_task_and_that_is_proof_of_its_death(mesh, request, reach):
    first = mesh.agent("a") if reach == "agent" else None
    node = first.url if first else ":" if reach == "local" else request.getfixturevalue("sshd").host().spelling
    with Cluster(node, node_timeout=200) as cluster:  # so that no patience can be what moves it
        process = cluster.spawn(elusive())
        first_attempt()
        port = first and first.port
        kill_together(*keeper_fork_server_and_agent())
        if first:
            mesh.agent("a", port=port)
        try:
            assert process.result(30)[:3] == (0, b"second\n", b"") and not os.path.exists("went-on")
        finally:
            process.kill()


def test_up_ends_the_task_that_a_killed_controller_and_agent_left(mesh):
    controller = mesh.controller("-S", ":", "--node-timeout", "200")
    job = detach(":::", elusive())
    first_attempt()
    kill_together(controller.pid, *keeper_fork_server_and_agent())
    jobmesh("up")
    jobmesh("wait", job, timeout=30)
    assert jobmesh("logs", job).stdout == "second\n"


def test_nothing_moves_while_the_login_that_will_end_the_task_is_under_way(sshd):
    sshd.host()
    Path("slow").write_text('#!/bin/sh\nif test -e first; then sleep 3; touch slept; fi\nshift; exec ssh host1 "$@"\n')
    Path("slow").chmod(0o755)
    with Cluster(f"1/{os.path.abspath('slow')} far", node_timeout=2) as cluster:
        process = cluster.spawn(elusive())
        first_attempt()
        cluster.add_nodes([":"])
        wait_until(lambda: [node.state for node in cluster.nodes()] == ["up", "up"])
        kill_together(*keeper_fork_server_and_agent())
        assert process.result(60).stdout == b"second\n" and os.path.exists("slept")


def test_an_agent_proves_nothing_about_one_that_lives_or_is_elsewhere():
    earlier = ProcessSnapshot("here", 7, 10.0, [7])
    assert ProcessSnapshot("here", 8, 11.0, [8]).shows_death_of(earlier)
    for other in (
        ProcessSnapshot("here", 8, 11.0, [7, 8]),
        ProcessSnapshot("there", 8, 11.0, [8]),
        ProcessSnapshot("here", 8, 9.0, [8]),
    ):
        assert not other.shows_death_of(earlier)


def test_a_namesake_is_no_proof_while_the_first_agent_lives(mesh, proxy):
    link = proxy(mesh.agent("a").port)
    with Cluster(link.url, node_timeout=200) as cluster:
        process = cluster.spawn("echo $$ >> pids; until test -e go; do sleep 0.05; done")
        wait_until(lambda: lines("pids"))
        link.cut(refuse=True)
        namesake = mesh.agent("a")
        cluster.add_nodes([namesake.url])
        assert cluster.spawn("true").wait(60) == 0
        namesake.stop()
        link.restore()
        Path("go").touch()
        assert process.result(60).attempts == len(lines("pids")) == 1


def test_the_next_agent_removes_the_files_of_a_killed_one_and_no_others(mesh):
    jobmesh("up", "-S", f"1/:,{mesh.agent('a', slots=1).url}")
    submit("-w", "a", "--wrap", "echo $0 > neighbour; until test -e go; do sleep 0.05; done")
    submit("-w", "local", "--wrap", "echo $0 > script; echo $PPID > parent; sleep 600")
    ours = keeper_fork_server_and_agent()
    wait_until(lambda: lines("neighbour"))
    kill_together(*ours)
    submit("-W", "-w", "local", "--wrap", "true")
    assert not os.path.exists(lines("script")[0]) and os.path.exists(lines("neighbour")[0])
    Path("go").touch()


def test_what_a_finished_task_left_in_the_background_is_spared():
    with Cluster(slots=1) as cluster:
        background = int(cluster.spawn("sleep 600 & echo $!; echo $PPID > parent").result().stdout)
        kill_together(*keeper_fork_server_and_agent()[:2])
    try:
        jobmesh("run", "true", ":::", "x")
        assert is_alive(background)
    finally:
        kill(background)


@pytest.fixture
def container():
    """The command that enters one. No other test's agent ends the strays in there."""
    enter = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    needs("unshare", "prlimit")
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        missing("user namespaces")
    return enter


def test_an_agent_that_is_started_from_a_stray_does_not_kill_it(container):
    Path("task").write_text(
        """
        above() { cut -d' ' -f4 /proc/$1/stat; }
        keeper=$PPID; forker=$(above $keeper); agent=$(above $forker); ours="$keeper $forker $agent $(above $agent)"
        kill -STOP $ours; kill -KILL $ours
        jobmesh run echo ::: inner > out 2>&1
        touch done
        """
    )
    script = "jobmesh run sh ::: task; until test -e done; do sleep 0.05; done"
    subprocess.run([*container, "timeout", "60", "sh", "-c", script], stdin=subprocess.DEVNULL, check=True)
    assert lines("out") == ["inner"]


def test_an_agent_in_a_container_spares_the_task_that_the_container_is_part_of(container):
    unmarked = "prlimit --pid $$ --locks=unlimited"  # so that the agent is no descendant of what has the mark
    inside = f"sleep 600 & {unmarked}; jobmesh run true ::: x; grep -c '^State:.S' /proc/$!/status"
    assert jobmesh("run", "-q", *container, "sh", "-c", ":::", inside).stdout == "1\n"
