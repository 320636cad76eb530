"""What a task inherits, and what is left of it afterwards."""

import os
import signal
import subprocess
import sys
import time

import pytest

from jobmesh import Cluster
from tests.support.processes import is_alive, jobmesh, kill, lines, process_state, start_jobmesh, wait_until
from tests.support.trees import stubborn_pids, stubborn_task


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield
        assert process.poll() is None
        process.kill()


@pytest.mark.parametrize("how", ["kill", "terminate", "timeout"])
def test_a_stopped_task_is_reported_only_when_its_whole_tree_is_dead(bystander, how):
    with Cluster() as cluster:
        process = cluster.spawn([stubborn_task()], timeout=3 if how == "timeout" else None)
        pids = stubborn_pids()
        if how != "timeout":
            getattr(process, how)()
        assert process.wait(30) < 0
        assert not any(map(is_alive, pids))


def test_a_killed_agent_leaves_no_process(mesh, bystander):
    agent = mesh.agent()
    with Cluster(agent.url) as cluster:
        process = cluster.spawn([stubborn_task()], requeue=False)
        pids = stubborn_pids()
        agent.kill()
        assert process.result(6).outcome == "lost"
        assert not any(map(is_alive, pids))


def test_a_killed_keeper_leaves_no_process():
    with Cluster(slots=1) as cluster:
        process = cluster.spawn(f"echo $PPID > keeper; exec {stubborn_task()}")
        pids = stubborn_pids()
        kill(int(lines("keeper")[0]))
        assert "was killed" in process.result().reason
        assert not any(map(is_alive, pids))
        assert cluster.spawn("true").wait() == 0


def test_background_processes_finish_and_hold_neither_slot_nor_result():
    os.mkfifo("gate")
    with Cluster(slots=1) as cluster:
        assert cluster.spawn("echo data > >(read line; read < gate; echo noise; echo $line > late)").wait(30) == 0
        assert cluster.spawn("echo next").result().stdout == b"next\n"
    with open("gate", "w") as gate:
        gate.write("\n")
    assert wait_until(lambda: lines("late")) == ["data"]


def test_nothing_of_ours_is_inherited(mesh):
    def spoil():
        os.umask(0o077)
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    stray = os.open(os.devnull, os.O_RDONLY)
    agent = mesh.agent(preexec_fn=spoil, pass_fds=[stray])
    os.close(stray)
    mask = os.umask(0o027)
    try:
        with Cluster([":", agent.url]) as cluster:
            for node in ("local", "a"):
                status = cluster.spawn(["cat", "/proc/self/status"], node=node).result().stdout.decode()
                fields = dict(line.split(":\t") for line in status.splitlines() if line.startswith(("Sig", "Umask")))
                # glibc keeps signals 32 and 33 for itself.
                assert (int(fields["SigIgn"], 16) & ~0x180000000, int(fields["SigBlk"], 16)) == (0, 0)
                assert fields["Umask"] == "0027"
                assert cluster.spawn(["ls", "/proc/self/fd"], node=node).result().stdout.split() == [
                    b"0",
                    b"1",
                    b"2",
                    b"3",
                ]
    finally:
        os.umask(mask)


def test_the_callers_environment_stays_on_this_machine(mesh, monkeypatch):
    agent = mesh.agent(env={**os.environ, "WHOSE": "the node's"})
    monkeypatch.setenv("WHOSE", "the caller's")
    report = "echo $WHOSE $JOBMESH_NODE $JOBMESH_JOB_ID $JOBMESH_TASK_ID $JOBMESH_ATTEMPT"
    with Cluster([":", agent.url]) as cluster:
        assert cluster.spawn(report, node="local").result().stdout == b"the caller's local 1 1 1\n"
        assert cluster.spawn(report, node="a").result().stdout == b"the node's a 1 2 1\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_run_and_keeps_finished_output(mesh, number):
    command = f"test {{}} = quick && echo done && touch quick || exec {stubborn_task()}"
    run = start_jobmesh("run", "-k", "-S", f"1/:,1/{mesh.agent().url}", command, ":::", "slow", "quick", "slow", "slow")
    pids = stubborn_pids(2)
    os.killpg(run.pid, number)
    output, errors = run.communicate(timeout=6)
    assert (run.returncode, output) == (128 + number, "done\n") and "Traceback" not in errors
    assert not any(map(is_alive, pids))


def test_ctrl_c_at_any_moment_of_the_start():
    def has_loaded_our_code():
        with open(f"/proc/{run.pid}/maps") as maps:
            return "msgpack" in maps.read()

    for delay in (0, 0.02, 0.05, 0.1, 0.15, 0.25):
        run = start_jobmesh("run", "sleep", ":::", "600", "600", "600")
        wait_until(has_loaded_our_code)
        time.sleep(delay)
        os.killpg(run.pid, signal.SIGINT)
        _, errors = run.communicate(timeout=6)
        assert (run.returncode, errors) == (130, "")


def test_ctrl_c_during_the_shutdown_and_with_a_frozen_node(mesh):
    agent = mesh.agent()
    run = start_jobmesh("run", "-S", agent.url, stubborn_task(), ":::", "a")
    pids = stubborn_pids()
    agent.signal(signal.SIGSTOP)
    for _ in range(2):
        os.killpg(run.pid, signal.SIGINT)
    _, errors = run.communicate(timeout=6)
    assert run.returncode == 130 and "Traceback" not in errors
    agent.signal(signal.SIGCONT)
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_killed_client_takes_its_tasks_along(mesh):
    nodes = f"1/:,1/{mesh.agent().url}"
    run = start_jobmesh("run", "--node-timeout", "3", "-S", nodes, stubborn_task(), ":::", "a", "b")
    pids = stubborn_pids(2)
    run.kill()
    run.communicate()
    wait_until(lambda: not any(map(is_alive, pids)), 10)


@pytest.mark.parametrize("block", ["with jobmesh.Cluster() as cluster:", "for cluster in [jobmesh.Cluster()]:"])
def test_ctrl_c_in_a_program_kills_its_tasks(block):
    program = f"import jobmesh\n{block}\n  cluster.spawn(['{stubborn_task()}']).wait()"
    process = subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, start_new_session=True)
    pids = stubborn_pids()
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=8)[1].endswith(b"KeyboardInterrupt\n")
    assert not any(map(is_alive, pids))


def test_a_stalled_controller_blames_nobody_and_its_tasks_resume(mesh):
    nodes = f"1/:,2/{mesh.agent().url}"
    task = "echo $$ >> pids; until test -e go; do sleep 0.05; done; echo {} $JOBMESH_ATTEMPT"
    run = start_jobmesh("run", "-k", "--node-timeout", "3", "--timeout", "30", "-S", nodes, task, ":::", "a", "b")
    wait_until(lambda: len(lines("pids")) == 2)
    run.send_signal(signal.SIGSTOP)
    wait_until(lambda: all(process_state(pid) == "T" for pid in lines("pids")))
    time.sleep(4)  # well past the patience, and past the point where the links count as silent
    open("go", "w").close()
    run.send_signal(signal.SIGCONT)
    assert run.communicate(timeout=30) == ("a 1\nb 1\n", "")


def test_a_missing_directory_is_never_replaced_by_another():
    done = jobmesh("run", "--workdir", "/no/such/folder", "pwd; :", ":::", "a", status=1)
    assert done.stdout == "" and "/no/such/folder" in done.stderr and "--workdir" in done.stderr
    assert jobmesh("run", "--workdir", "~", "pwd; :", ":::", "a").stdout.strip() == os.path.expanduser("~")
