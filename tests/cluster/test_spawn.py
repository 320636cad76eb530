import os
import signal
import subprocess
import sys
import threading
from concurrent import futures

import pytest

from jobmesh import Cluster, JobmeshError
from tests.support.processes import is_alive, lines, wait_until


@pytest.fixture
def cluster():
    with Cluster(slots=2) as cluster:
        yield cluster


def test_result(cluster):
    process = cluster.spawn("echo out; echo err >&2; exit 3")
    assert isinstance(process, futures.Future)
    result = process.result()
    assert result[:5] == (3, b"out\n", b"err\n", "local", 1)
    assert process.poll() == process.wait() == process.returncode == 3


def test_a_list_of_arguments_meets_no_shell(cluster):
    assert cluster.spawn(["echo", "$HOME; *", b"\xff"]).result().stdout == b"$HOME; * \xff\n"


def test_poll_wait_read_and_kill(cluster):
    process = cluster.spawn("echo $$; exec sleep 600")
    pid = int(wait_until(process.read))
    assert process.poll() is None and process.running() and not process.cancel()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not is_alive(pid)
    process.kill()


def test_terminate_lets_the_task_clean_up(cluster):
    process = cluster.spawn("trap 'echo cleaned; exit 5' TERM; echo up; sleep 600 & wait")
    wait_until(process.read)
    process.terminate()
    assert process.result()[:2] == (5, b"up\ncleaned\n")


def test_a_task_that_timed_out_never_counts_as_a_success(cluster):
    result = cluster.spawn("trap 'exit 0' TERM; sleep 600 & wait", timeout=0.5).result()
    assert (result.outcome, result.returncode) == ("timed out", -signal.SIGTERM)


def test_retries_count_extra_tries(cluster):
    result = cluster.spawn("echo $JOBMESH_ATTEMPT; test $JOBMESH_ATTEMPT = 3", retries=5).result()
    assert (result.returncode, result.attempts, result.stdout) == (0, 3, b"3\n")
    assert cluster.spawn("false", retries=1).result().attempts == 2


@pytest.mark.parametrize("size", [0, 5, 65535, 65536, 65537, 3_000_000])
def test_stdin(cluster, size):
    data = os.urandom(size)
    assert cluster.spawn(["cat"], stdin=data).result().stdout == data


def test_stdin_that_is_never_read(cluster):
    assert cluster.spawn(["true"], stdin=b"x" * 65536).wait() == 0


def test_directory_and_environment_are_those_at_the_call(cluster, tmp_path, monkeypatch):
    assert cluster.spawn("echo $LATER").result().stdout == b"\n"
    (tmp_path / "sub").mkdir()
    assert cluster.spawn(["pwd"], cwd="sub").result().stdout == bytes(tmp_path / "sub") + b"\n"
    monkeypatch.setenv("LATER", "set")
    monkeypatch.chdir("sub")
    result = cluster.spawn('echo "$LATER $EXTRA ${PWD##*/}"', env={b"EXTRA": b"\xfe"}).result()
    assert result.stdout == b"set \xfe sub\n"


def test_what_cannot_start_says_why(cluster):
    missing = cluster.spawn(["no-such-program"]).result()
    assert missing.returncode == 127 and b"no-such-program" in missing.stderr
    lost = cluster.spawn(["pwd"], cwd="/no/such/folder").result()
    assert lost.returncode and not lost.stdout and b"/no/such/folder" in lost.stderr and b"cwd=" in lost.stderr
    assert "ARG_MAX" in cluster.spawn(["true", "x" * 200_000]).result().reason
    assert "no node is named elsewhere" in cluster.spawn("true", node="elsewhere").result().reason


@pytest.mark.parametrize(
    "call", [{"args": []}, {"args": ["a\0"]}, {"env": {"A=B": ""}}, {"timeout": 0}, {"retries": -1}]
)
def test_bad_arguments_are_refused_at_once(cluster, call):
    with pytest.raises(ValueError):
        cluster.spawn(**{"args": "true", **call})


def test_cancel_succeeds_only_for_what_never_runs(cluster):
    futures.wait([cluster.spawn(["true"]) for _ in range(50)])  # so that what follows is parked
    processes = [cluster.spawn(f"echo {number} >> ran") for number in range(600)]
    cancelled = {number for number in range(599, 0, -3) if processes[number].cancel()}
    futures.wait(processes)
    assert cancelled and sorted(map(int, lines("ran"))) == sorted(set(range(600)) - cancelled)


def test_kill_before_the_start():
    with Cluster(slots=1) as cluster:
        first, second = cluster.spawn("sleep 600"), cluster.spawn("touch ran")
        second.kill()
        assert second.wait() == -signal.SIGKILL
        first.kill()
    assert not os.path.exists("ran")


def test_from_many_threads(cluster):
    results = {}

    def work(number):
        results[number] = [cluster.spawn(["echo", f"{number} {n}"]).result().stdout for n in range(20)]

    threads = [threading.Thread(target=work, args=[number]) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: [b"%d %d\n" % (number, n) for n in range(20)] for number in range(8)}


def test_leaving_the_block_waits_and_closes():
    with Cluster() as cluster:
        process = cluster.spawn("sleep 0.2")
    assert process.poll() == 0
    with pytest.raises(RuntimeError):
        cluster.spawn("true")


def test_nodes_and_pinning(mesh):
    a, b = mesh.agent("a", "--resource", "licences=3"), mesh.agent("b", slots=3)
    with Cluster([a.url, f"2/{b.url}"]) as cluster:
        found = sorted((node.name, node.state, node.slots, node.resources) for node in cluster.nodes())
        assert found == [("a", "up", 2, {"licences": 3}), ("b", "up", 2, {})]
        for name in "abab":
            assert cluster.spawn("echo $JOBMESH_NODE", node=name).result().stdout == f"{name}\n".encode()


def test_no_node_at_all_is_an_error_with_each_reason(mesh):
    with Cluster(["agent://127.0.0.1:1", "agent://127.0.0.1:2"]) as cluster, pytest.raises(JobmeshError) as caught:
        cluster.spawn("true").result()
    assert str(caught.value).count("Connection refused") == 2


def test_the_global_reactor_is_never_imported(mesh):
    program = f"""
import sys, jobmesh
with jobmesh.Cluster([":", "{mesh.agent().url}"]) as cluster:
    assert [cluster.spawn("true", node=node.name).wait() for node in cluster.nodes()] == [0, 0]
assert "twisted.internet.reactor" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_work_is_finished_at_exit_without_shutdown():
    subprocess.run(
        [sys.executable, "-c", "import jobmesh; jobmesh.Cluster().spawn('sleep 0.3; touch done')"], check=True
    )
    assert os.path.exists("done")


def test_output_past_the_limit_ends_the_command_and_is_let_go(cluster, monkeypatch):
    monkeypatch.setattr("jobmesh.frontend.futures.process.MAX_CAPTURED_BYTES", 2**20)
    assert len(cluster.spawn(f"head -c {2**20} /dev/zero").result().stdout) == 2**20
    for command in (f"head -c {2**20} /dev/zero; printf x >&2; sleep 600", "cat /dev/zero"):
        process = cluster.spawn(command)
        assert "on local is past the limit of 2 GiB" in str(process.exception()) and process.read() == b""
