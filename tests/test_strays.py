"""What is left when jobmesh's own processes on a node are killed together, as by name."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from jobmesh import Cluster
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


def keeper_nursery_and_agent():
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
        kill_together(*keeper_nursery_and_agent()[:2])
        reason = task.result(30).reason if kind == "command" else str(task.exception(30))
        left = list(filter(is_alive, pids))
        Path("go").touch()
        assert "was killed" in reason and not left and not os.path.exists("went-on")
        assert neighbour.wait(30) == 0


def test_the_next_run_ends_what_a_killed_one_left():
    run = start_jobmesh("run", ":::", elusive())
    first_attempt()
    kill_together(run.pid, *keeper_nursery_and_agent())
    run.communicate()
    assert jobmesh("run", ":::", elusive()).stdout == "second\n"
    assert not os.path.exists("went-on")


def test_what_a_finished_task_left_in_the_background_is_spared():
    with Cluster(slots=1) as cluster:
        background = int(cluster.spawn("sleep 600 & echo $!; echo $PPID > parent").result().stdout)
        kill_together(*keeper_nursery_and_agent()[:2])
    try:
        jobmesh("run", "true", ":::", "x")
        assert is_alive(background)
    finally:
        kill(background)


def test_an_agent_that_is_started_from_a_stray_does_not_kill_it():
    task = "echo $PPID > parent; until test -e go; do sleep 0.05; done; jobmesh run echo ::: inner > out 2>&1"
    run = start_jobmesh("run", ":::", task)
    kill_together(run.pid, *keeper_nursery_and_agent())
    run.communicate()
    Path("go").touch()
    assert wait_until(lambda: lines("out")) == ["inner"]


def test_an_agent_in_a_container_spares_the_task_that_the_container_is_part_of():
    enter = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    needs("unshare", "prlimit")
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        missing("user namespaces")
    unmarked = "prlimit --pid $$ --locks=unlimited"  # so that the agent is no descendant of what has the mark
    inside = f"sleep 600 & {unmarked}; jobmesh run true ::: x; grep -c '^State:.S' /proc/$!/status"
    assert jobmesh("run", "-q", *enter, "sh", "-c", ":::", inside).stdout == "1\n"
