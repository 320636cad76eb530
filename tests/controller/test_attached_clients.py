"""A command that follows its job on a standing controller, while the user retries it, logs out or loses a node."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from jobmesh.frontend.reruns import remark_on_tasks
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import STDOUT
from tests.controller.nodes.test_node_trust import ending, heard, join
from tests.faults.test_faults import ANNOUNCE, UNTIL_GO, go, started
from tests.protocols.test_bad_peers import rows
from tests.support.daemons import ask, detach
from tests.support.processes import jobmesh, kill, lines, start_jobmesh, wait_until

HOME = ("--controller", "home")
# The task `a` fails until `mended` exists, and `z` keeps the job from finishing.
MENDABLE = f"case $v in a) test -e mended || {{ echo bad; exit 3; }};; z) {UNTIL_GO};; esac; echo $v"


def counts(job=1):
    return next(((view["succeeded"], view["failed"]) for view in ask("jobs") if view["id"] == job), None)


def mend_and_retry(succeeded):
    wait_until(lambda: counts() == (succeeded, 1))
    Path("mended").touch()
    jobmesh("retry", "1")
    wait_until(lambda: counts() == (succeeded + 1, 0))
    go()


@pytest.mark.parametrize(
    ("options", "values", "output"),
    [
        (["--bar"], "az", "bad a z"),
        (["-k", "--lb"], "abzc", "bad b z a c"),
        (["-k"], "zab", "z a b"),
        (["--tag", "--halt", "now,fail=2"], "az", "a bad a a z z"),
    ],
)
def test_a_run_prints_and_logs_the_task_that_is_retried(options, values, output):
    jobmesh("up", "-S", "2/:")
    run = start_jobmesh("run", *HOME, *options, "--joblog", "log", f"v={{}}; {MENDABLE}", ":::", *values)
    mend_and_retry(len(values) - 2)
    printed, said = run.communicate(timeout=60)
    assert (printed.split(), run.returncode) == (output.split(), 0) and "runs again" in said
    assert "--bar" not in options or "100% 2/2  " in said
    assert jobmesh("run", "--joblog", "log", "--retry-failed").stdout == ""


def test_a_retried_task_that_fails_again_counts_once():
    jobmesh("up", "-S", "2/:")
    run = start_jobmesh("run", *HOME, "--halt", "now,fail=2", f"v={{}}; {MENDABLE}", ":::", "a", "z")
    assert run.stdout.readline() == "bad\n"
    jobmesh("retry", "1")
    assert run.stdout.readline() == "bad\n"
    go()
    assert (run.communicate(timeout=60)[0], run.returncode) == ("z\n", 1)


@pytest.mark.parametrize("attached", [True, False])
def test_a_failed_block_of_a_pipe_is_kept_for_a_retry(home, attached):
    jobmesh("up", "-S", "2/:")
    Path("input").write_text("".join(letter + "\n" + "x" * 200_000 + "\n" for letter in "abz"))
    with open("input") as file:
        run = start_jobmesh("run", *HOME, "--pipe", "-N2", f"read v; {MENDABLE}; wc -c", stdin=file)
    if attached:
        mend_and_retry(1)
        assert run.communicate(timeout=60)[0].split()[-4:] == ["a", "200001", "z", "200001"]
    else:
        wait_until(lambda: counts() == (1, 1) and not (home / "jobs/1.2").exists())
        go()
        run.communicate(timeout=60)
        mend_and_retry(2)
    assert jobmesh("logs", "1_1").stdout == "a\n200001\n"


def test_a_retried_task_is_sent_its_files_and_returns_its_own(sshd, tmp_path):
    sshd.host("far")
    jobmesh("up", "-S", "2/far")
    for name in "az":
        Path(name).write_text(name * 100_000)
    task = f"cp {{}} {{}}.out; v={{}}; test $v = z -o $JOBMESH_ATTEMPT = 2 || rm {{}}.out; cd {tmp_path}; {MENDABLE}"
    run = start_jobmesh("run", *HOME, "--trc", "{}.out", task, ":::", "a", "z")
    mend_and_retry(0)
    assert (run.communicate(timeout=60)[0], run.returncode) == ("bad\na\nz\n", 0)
    assert Path("a.out").read_text() == "a" * 100_000


@pytest.mark.parametrize("command", [["exec", "false"], ["run", *HOME, "--return", "{}", "false", ":::", "a"]])
def test_a_job_that_needs_its_command_is_not_retried_without_it(command):
    jobmesh("up")
    jobmesh(*command, status=1)
    assert "run that command again" in jobmesh("retry", "1", status=255).stderr
    assert ask("jobs")[0]["state"] == "failed"


def test_logs_go_back_for_a_task_that_is_retried():
    jobmesh("up", "-S", "2/:")
    job = detach(f"v={{}}; {MENDABLE}", ":::", *"babz")
    follow = start_jobmesh("logs", "-f", job)
    assert [follow.stdout.readline() for _ in range(3)] == ["b\n", "bad\n", "b\n"]
    mend_and_retry(2)
    printed, said = follow.communicate(timeout=60)
    assert printed == "a\nz\n" and "task 2 was restarted" in said


def test_submit_waits_for_a_task_that_is_retried():
    jobmesh("up", "-S", "2/:")
    script = f"v=$(echo $SLURM_ARRAY_TASK_ID | tr 12 az); {MENDABLE}"
    submit = start_jobmesh("submit", "--wait", "--array", "1-2", "--wrap", script)
    mend_and_retry(0)
    submit.communicate(timeout=60)
    assert submit.returncode == 0 and lines("slurm-1_1.out")[-1] == "a"


def test_a_build_is_not_retried_under_its_command():
    jobmesh("up", "-S", "2/:")
    Path("mario.ini").write_text(f"DEFAULT: a z\n[a]\na:\n    false\n[z]\nz:\n    {UNTIL_GO}; touch z\n")
    build = start_jobmesh("make", *HOME)
    wait_until(lambda: counts() is not None and counts()[1])
    assert "jobmesh make" in jobmesh("retry", "1", status=255).stderr
    go()
    assert "1 made, 1 failed" in build.communicate(timeout=60)[1] and build.returncode == 1


def test_one_task_a_node_keeps_the_order_of_output(mesh):
    jobmesh("up", "-S", f":,{mesh.agent().url}")
    task = f"if test {{}} = 1; then {UNTIL_GO}; elif test {{}} = 3; then touch go; fi; echo {{}}"
    assert jobmesh("run", *HOME, "-j1", task, ":::", "1", "2", "3").stdout == "1\n2\n3\n"


async def test_on_a_mesh_of_one_slot_no_output_overtakes_the_end_of_an_earlier_one(mesh, home):
    """That end may still be on its way when a task that was sent ahead has run."""
    node = await join(home, mesh.listening_controller())
    run = start_jobmesh("run", *HOME, "-u", "echo", ":::", "1", "2", "3")
    await node.say([], m.Assign)
    await node.say(rows(ending((1, 1, 1), seconds=0.001)))
    await node.until(lambda: sum(len(assign.tasks) for assign in heard(node, m.Assign)) == 3)
    for task in (3, 2):
        await node.say(rows(m.Output(1, task, 1, STDOUT, 0, b"%d\n" % task), ending((1, task, 1))))
    await node.say([], m.Release)
    await node.leave()
    assert run.communicate(timeout=60)[0] == "2\n3\n"


def hang_up(process):
    os.killpg(process.pid, signal.SIGHUP)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 129
    return said


def test_a_run_goes_on_after_a_logout_with_all_of_its_values():
    jobmesh("up", "-S", "1/:")
    Path("values").write_text(f"{'x' * 100_000}\n" * 100)  # more than is sent ahead
    run = start_jobmesh("run", *HOME, f"{ANNOUNCE}; {UNTIL_GO}; :", "::::", "values")
    started(1)
    assert ask("jobs")[0]["total"] < 100
    assert "job 1 runs on: " in hang_up(run)
    go()
    jobmesh("wait", "1")
    assert len(lines("started")) == 100


def test_input_that_a_logout_cuts_short_does_not_pass_for_whole():
    jobmesh("up")
    line = f"(echo a; exec sleep 600) | jobmesh run --controller home '{ANNOUNCE}; {UNTIL_GO}; echo'"
    shell = subprocess.Popen(["bash", "-c", line], start_new_session=True, stderr=subprocess.PIPE, text=True)
    started(1)
    os.killpg(shell.pid, signal.SIGHUP)
    assert "without the tasks that it had yet to be sent" in shell.communicate(timeout=60)[1]
    go()
    assert "incomplete" in jobmesh("wait", "1", status=1).stderr and jobmesh("logs", "1").stdout == "a\n"


def test_a_terminal_that_closes_before_hup_comes_is_a_logout_too():
    jobmesh("up", "-S", "1/:")
    ours, theirs = pty.openpty()
    task = f"{ANNOUNCE}; until test -e {{}}; do sleep 0.05; done; echo"
    run = start_jobmesh("run", *HOME, task + " {}", ":::", "closed", "go", stdout=theirs)
    os.close(theirs)
    started(1)
    os.close(ours)
    Path("closed").touch()
    assert "job 1 runs on" in run.communicate(timeout=60)[1]
    go()
    jobmesh("wait", "1")


def test_a_build_goes_on_after_a_logout():
    jobmesh("up")
    rules = "DEFAULT: b\n[b]\nb: a\n    echo b >>made; cp a b\n"
    rules += f"[a]\na:\n    {ANNOUNCE}; {UNTIL_GO}; echo a >>made; touch a\n"
    Path("mario.ini").write_text(rules)
    build = start_jobmesh("make", *HOME)
    started(1)
    assert "job 1 runs on" in hang_up(build)
    go()
    jobmesh("wait", "1")
    assert "nothing to do" in jobmesh("make", *HOME).stderr and lines("made") == ["a", "b"]


def test_a_logout_cancels_a_job_that_needs_its_command():
    jobmesh("up")
    run = start_jobmesh("run", *HOME, "--halt", "now,fail=1", f"{ANNOUNCE}; sleep", ":::", "600")
    started(1)
    hang_up(run)
    assert ask("jobs")[0]["state"] == "cancelled"


@pytest.mark.parametrize("front_end", ["run", "watched", "standing", "make", "submit"])
def test_tasks_that_started_twice_are_named(front_end):
    task = f"test $JOBMESH_ATTEMPT = 2 || test $JOBMESH_TASK_ID = 1 || {{ {ANNOUNCE}; sleep 600; }}"
    rules = f"DEFAULT: second\n[b]\nsecond: first\n    {task}; touch second\n[a]\nfirst:\n    touch first\n"
    Path("mario.ini").write_text(rules)
    command = {
        "run": ["run", "-j1", f"{task}; :", ":::", "a", "b"],
        "watched": ["run", "-j1", "--dashboard", "0", f"{task}; :", ":::", "a", "b"],
        "standing": ["run", *HOME, f"{task}; :", ":::", "a", "b"],
        "make": ["make"],
        "submit": ["submit", "--wait", "--array", "1-2", "--wrap", task],
    }[front_end]
    if is_standing := front_end in ("standing", "submit"):
        jobmesh("up", "-S", "1/:")
    client = start_jobmesh(*command)
    agent = started(1)[0][1]
    while b"jobmesh.agent.local_main" not in Path(f"/proc/{agent}/cmdline").read_bytes():
        agent = int(Path(f"/proc/{agent}/stat").read_text().rpartition(")")[2].split()[1])
    if is_standing:
        wait_until(lambda: ask("jobs")[0]["running"])
    kill(agent)
    remark = f"started more than once, since a node was lost: {'second' if front_end == 'make' else 'task 2'}\n"
    assert client.communicate(timeout=60)[1].endswith(remark) and client.returncode == 0
    if is_standing:
        assert jobmesh("jobs").stdout.endswith(remark) and jobmesh("wait", "1").stderr.endswith(remark)
        assert ask("jobs")[0]["started_again"] == [2]


def test_many_tasks_are_named_in_spans():
    assert remark_on_tasks([], []) == ""
    assert remark_on_tasks([3, 1, 2, 7], [9]).endswith(": tasks 1-3, 7; perhaps also task 9")
    assert remark_on_tasks([], [1, 3, 5], most=2).startswith("may have started")
    assert remark_on_tasks([1, 3, 5], [], most=2).endswith(": tasks 1, 3 and more")
