"""--resume starts no task that the run before it may still have running."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.faults.test_faults import ANNOUNCE, UNTIL_GO, go, started
from tests.support.processes import is_alive, jobmesh, kill, lines, process_state, start_jobmesh, wait_until

LOGGED = ("--joblog", "log", "--resume")
# The first attempt runs on. The second notes the state in which it finds the first.
TASK = "if test -e started; then cut -d' ' -f3 /proc/$(cut -d' ' -f2 started)/stat 2>/dev/null || echo gone; "
TASK += f"else {ANNOUNCE}; {UNTIL_GO}; fi; : {{}}"


def killed_run(*options):
    run = start_jobmesh("run", *options, TASK, ":::", "a")
    ((_, task),) = started(1)
    run.kill()
    run.wait()
    return task


@pytest.mark.parametrize(
    ("link", "options"),
    [("ssh", LOGGED), ("ssh", ("--no-requeue", *LOGGED)), ("agent", LOGGED), ("agent", ("--resume", "--results", "r"))],
)
def test_the_old_nodes_are_made_to_confirm_its_end(request, tmp_path, home, link, options):
    if link == "ssh":
        node = request.getfixturevalue("sshd").host("far", home=tmp_path).name
    else:
        node = request.getfixturevalue("mesh").agent().url
    killed_run("-S", node, "--node-timeout", "600", *options)
    done = jobmesh("run", *options, TASK, ":::", "a", timeout=60)
    assert (done.stdout or Path("r/1/a/stdout").read_text()) == "gone\n"
    assert f"waiting for the earlier run's tasks on {node}" in done.stderr
    assert os.listdir(home / "runs") == []


def test_a_node_that_cannot_be_reached_is_waited_for_until_its_lease_is_over(mesh, proxy):
    between = proxy(mesh.agent().port)
    run = start_jobmesh("run", "-S", between.url, "--node-timeout", "4", *LOGGED, TASK, ":::", "a")
    ((_, task),) = started(1)
    between.stall()
    run.kill()
    run.wait()
    assert process_state(task) != "T"
    assert jobmesh("run", *LOGGED, TASK, ":::", "a").stdout in ("T\n", "gone\n")


def test_a_node_that_was_sent_nothing_is_not_waited_for(sshd, tmp_path):
    sshd.host("far", home=tmp_path)
    killed_run("-S", "far,down", "--no-requeue", *LOGGED)
    assert "down" not in jobmesh("run", *LOGGED, TASK, ":::", "a", timeout=60).stderr


def test_the_agent_on_this_machine_is_waited_for():
    run = start_jobmesh("run", "--node-timeout", "600", *LOGGED, TASK, ":::", "a")
    ((_, task),) = started(1)
    children = Path(f"/proc/{run.pid}/task").glob("*/children")
    (agent,) = [int(pid) for path in children for pid in path.read_text().split()]
    kill(agent, signal.SIGSTOP)
    run.kill()
    run.wait()
    try:
        resumed = start_jobmesh("run", *LOGGED, TASK, ":::", "a")
        assert "waiting for the earlier run" in resumed.stderr.readline() and is_alive(task)
    finally:
        kill(agent, signal.SIGCONT)
    assert resumed.communicate(timeout=60)[0] == "gone\n"


def test_a_run_that_is_alive_is_waited_for_and_its_log_is_read_after_that():
    first = start_jobmesh("run", *LOGGED, TASK, ":::", "a")
    started(1)
    second = start_jobmesh("run", *LOGGED, TASK, ":::", "a")
    assert f"process {first.pid} on" in second.stderr.readline()
    assert jobmesh("run", "--joblog", "another", "--resume", "echo", ":::", "a").stdout == "a\n"
    go()
    assert first.communicate(timeout=60)[0] == second.communicate(timeout=60)[0] == "" and len(lines("log")) == 2


def test_a_run_on_a_host_whose_locks_are_not_seen_is_known_by_its_signs_of_life(home):
    first = start_jobmesh("run", *LOGGED, TASK, ":::", "a")
    started(1)
    (record,) = (home / "runs").iterdir()
    elsewhere = record.with_name("elsewhere")
    elsewhere.write_text(json.dumps({**json.loads(lines(record)[0]), "host": "other"}))
    go()
    first.communicate(timeout=60)
    with open("said", "w") as said:
        second = start_jobmesh("run", *LOGGED, TASK, ":::", "a", "b", stderr=said)
    wait_until(lambda: elsewhere.touch() or "on other" in Path("said").read_text())
    assert second.poll() is None
    elsewhere.unlink()
    assert second.communicate(timeout=60)[0] == "gone\n"


def test_a_job_that_runs_on_under_a_standing_controller_is_waited_for(home):
    jobmesh("up", "-S", "2/:")
    killed_run("--controller", "home", *LOGGED)
    jobmesh("down")
    assert "job 1 may still be running" in jobmesh("run", *LOGGED, TASK, ":::", "a", status=255).stderr
    jobmesh("up")
    resumed = start_jobmesh("run", "--controller", "home", *LOGGED, TASK, ":::", "a")
    assert "`jobmesh cancel 1` ends it" in resumed.stderr.readline()
    jobmesh("cancel", "1")
    assert resumed.communicate(timeout=60)[0] == "gone\n"


def test_a_halt_percentage_is_of_all_the_input_however_late_that_comes():
    jobmesh("run", *LOGGED, "test {} -le 2", ":::", "1", "2")
    options = ["-j1", "--halt", "now,fail=50%", *LOGGED]
    with subprocess.Popen("sleep 2; seq 6", shell=True, stdout=subprocess.PIPE) as slow:
        done = jobmesh("run", *options, "test {} -le 2", stdin=slow.stdout, status=50)
    assert "since task 5 failed" in done.stderr
