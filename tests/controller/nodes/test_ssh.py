import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jobmesh import Cluster, JobmeshError
from jobmesh.controller.nodes.ssh import connector
from jobmesh.controller.nodes.ssh.bundle import bundle
from tests.support.daemons import ask
from tests.support.processes import is_alive, jobmesh, kill, lines, start_jobmesh, wait_until


def gated(folder):
    """A task that notes its start in a recorder, and waits for the file `go`."""
    return f"echo {{}} $JOBMESH_NODE $$ >> {folder}/recorder; until [ -e {folder}/go ]; do sleep 0.05; done; echo {{}}"


def started(count):
    return wait_until(lambda: len(found := lines("recorder")) >= count and [line.split() for line in found])


def stand_in(name, body):
    Path(name).write_text(f"#!/bin/sh\n{body}\n")
    Path(name).chmod(0o755)
    return f"{os.path.abspath(name)} {name}"


def test_one_login_serves_a_run_and_the_agent_leaves_with_it(sshd):
    host = sshd.host()
    done = jobmesh("run", "-k", "-S", "host1", "echo {} $JOBMESH_NODE $(pwd -P) ${LC_CTYPE-unset}", ":::", *"abcdefgh")
    assert done.stdout.splitlines() == [f"{value} host1 {host.home} unset" for value in "abcdefgh"]
    assert (done.stderr, host.logins) == ("", 1)
    wait_until(lambda: not host.agents(), 5)


def test_the_bundle_is_sent_once_and_again_when_it_is_damaged(sshd, tmp_path):
    sshd.host(XDG_CACHE_HOME=tmp_path / "cache")
    stale = tmp_path / "cache/jobmesh/0.0.1-old"
    stale.parent.mkdir(0o700, parents=True)
    stale.mkdir()
    os.utime(stale, (0, 0))
    victim = tmp_path / "cache/jobmesh" / bundle().digest / "jobmesh/agent/core/core.py"

    def run():
        assert jobmesh("run", "-S", "host1", "echo", ":::", "x").stdout == "x\n"
        return victim.stat().st_ctime_ns

    assert run() == run()
    assert not stale.exists()
    victim.unlink()
    run()


def test_a_host_whose_home_cannot_be_written_works(sshd, tmp_path):
    sshd.host(XDG_CACHE_HOME="/proc/nowhere", TMPDIR=tmp_path)
    assert jobmesh("run", "-S", "host1", "echo", ":::", "x").stdout == "x\n"
    assert (tmp_path / f"jobmesh-cache-{os.geteuid()}" / bundle().digest).is_dir()


def test_a_cluster_takes_spellings_with_slots_and_commands(sshd, tmp_path):
    host = sshd.host()
    with Cluster(["3/host1", f"@far/1/{host.spelling}"]) as cluster:
        assert {node.name: node.slots for node in cluster.nodes()} == {"host1": 3, "host1-2": 1}
        result = cluster.spawn("pwd; cat", stdin=b"x" * 3_000_000, node="@far").result()
    assert (result.node, result.stdout) == ("host1-2", f"{tmp_path}\n".encode() + b"x" * 3_000_000)


def test_a_cut_connection_loses_nothing_and_runs_nothing_twice(sshd, proxy, tmp_path):
    host = sshd.host()
    between = proxy(host.port)
    sshd.route("host1", between.port)
    values = [str(number) for number in range(40)]
    run = start_jobmesh("run", "-k", "--node-timeout", "60", "-S", "2/host1", gated(tmp_path), ":::", *values)
    started(2)
    agents = host.agents()
    between.cut()
    wait_until(lambda: host.logins == 2)
    between.cut(refuse=True)
    Path("go").touch()
    wait_until(lambda: not any(is_alive(int(pid)) for _, _, pid in started(2)[:2]))
    assert host.agents() == agents != []
    between.restore()
    assert (run.communicate(timeout=90)[0].split(), run.returncode) == (values, 0)
    assert sorted(row[0] for row in started(40)) == sorted(values)


def test_a_connection_that_goes_silent_is_replaced(sshd, proxy, tmp_path):
    host = sshd.host()
    between = proxy(host.port)
    sshd.route("host1", between.port)
    run = start_jobmesh("run", "-S", "host1", gated(tmp_path), ":::", "a")
    started(1)
    sshd.route("host1", host.port)
    between.stall()
    Path("go").touch()
    assert (run.communicate(timeout=90)[0], run.returncode) == ("a\n", 0)
    assert (len(lines("recorder")), host.logins) == (1, 2)


def test_a_killed_agents_tasks_move_on_its_last_word(sshd, tmp_path):
    hosts = {name: sshd.host(name) for name in ("host1", "host2")}
    with Cluster("1/host1,1/host2", node_timeout=200) as cluster:  # so that no patience can be what moves it
        cluster.nodes()
        process = cluster.spawn(gated(tmp_path).replace("{}", "a"))
        ((_, node, pid),) = started(1)
        (agent,) = hosts[node].agents()
        kill(agent)
        started(2)
        assert not is_alive(int(pid))
        Path("go").touch()
        assert (process.result().stdout, process.result().attempts) == (b"a\n", 2)


def test_a_standing_controllers_agent_survives_its_restart(sshd, mesh, tmp_path):
    host = sshd.host()
    controller = mesh.controller("-S", "2/host1")
    run = start_jobmesh("run", "-k", "--controller", "home", gated(tmp_path), ":::", *"abc")
    started(2)
    agents = host.agents()
    controller.kill()
    controller = mesh.controller("-S", "2/host1")
    wait_until(lambda: [node["state"] for node in ask("nodes")] == ["up"])
    assert host.agents() == agents != []
    Path("go").touch()
    assert (run.communicate(timeout=60)[0], run.returncode) == ("a\nb\nc\n", 0)
    assert len(lines("recorder")) == 3
    controller.stop()
    wait_until(lambda: not host.agents())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_embedded_controllers_end_takes_its_agents_and_tasks_along(sshd, tmp_path, number):
    host = sshd.host()
    run = start_jobmesh("run", "--node-timeout", "3", "-S", "host1", gated(tmp_path), ":::", "a")
    ((_, _, pid),) = started(1)
    os.killpg(run.pid, number)
    run.communicate(timeout=30)
    assert run.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130}[number]
    wait_until(lambda: not host.agents() and not is_alive(int(pid)))


def test_login_chatter_never_reaches_the_output(sshd):
    sshd.host()
    noisy = stand_in("noisy", 'printf "Welcome\\0\\377"; head -c 100000 /dev/zero >&2; shift; exec ssh host1 "$@"')
    done = jobmesh("run", "-k", "-S", noisy, "echo {}; echo e{} >&2", ":::", "a", "b")
    assert (done.stdout, done.stderr) == ("a\nb\n", "ea\neb\n")


def test_a_host_that_never_answers_fails_by_a_deadline_and_others_carry_on(monkeypatch, caplog):
    monkeypatch.setattr(connector, "LOGIN_SECONDS", 2)
    mute = stand_in("mute", "echo waiting for a token >&2; sleep 600")
    with Cluster([":", mute]) as cluster:
        assert cluster.spawn("echo a").result().stdout == b"a\n"
        assert "no answer in 2 s; the last that it said was: waiting for a token" in cluster.nodes()[1].reason
    assert f"cannot reach {mute}: no answer" in caplog.text


def test_with_no_host_reached_each_is_named_in_sshs_words(sshd, tmp_path):
    sshd.host("bare", PATH=tmp_path)
    sshd.host("locked")
    old = "import sys; sys.version_info = (3, 8, 1); exec(sys.argv[1].split(chr(39))[1])"
    nodes = ["bare", "absent", "no-such-user@locked", "/no/ssh far", stand_in("old", f'exec python3 -c "{old}" "$2"')]
    said = jobmesh("run", "-S", ",".join(nodes), "echo", ":::", "a", status=255).stderr
    causes = ["python3: command not found", "Connection refused", "Permission denied", "cannot run /no/ssh", "is 3.8"]
    for node, cause in zip(nodes, causes, strict=True):
        assert any(line.startswith(f"  {node}: ") and cause in line for line in said.splitlines()), said


def test_work_begins_and_ends_without_waiting_for_a_slow_host(sshd):
    sshd.host()
    done = jobmesh("run", "-S", f"{stand_in('slow', 'sleep 600')},host1", "echo", ":::", "a")
    assert (done.stdout, done.stderr) == ("a\n", "")


@pytest.mark.parametrize("spelling", ["ssh 'host", "ssh host -v", "ann@"])
def test_a_bad_spelling_is_refused(spelling):
    with pytest.raises(JobmeshError, match=r"cannot read the ssh command|must end in"):
        Cluster(spelling)


def test_functions_run_on_a_host_without_packages_and_see_none_of_the_agents(sshd):
    tag = "import sys; print(*sys.version_info[:2])"
    if subprocess.check_output(["/usr/bin/python3", "-c", tag]) != subprocess.check_output([sys.executable, "-c", tag]):
        pytest.skip("the system's python3 is of another version")
    sshd.host()
    with Cluster("host1") as cluster:
        found = cluster.submit(lambda: (os.environ["JOBMESH_NODE"], importlib.util.find_spec("constantly")))
        assert found.result() == ("host1", None)
