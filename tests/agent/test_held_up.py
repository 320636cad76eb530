"""Time in which jobmesh holds a task up does not count towards its time limit."""

import os
import time
from pathlib import Path

import pytest

from jobmesh.agent.core.model import STAGING
from jobmesh.agent.core.supervisor import OVERDUE_SECONDS, PAUSE_BYTES
from jobmesh.protocols.messages import agent_messages as m
from tests.support.agent_core import running
from tests.support.processes import jobmesh, start_jobmesh, wait_until
from tests.support.slow_link import SlowLink

SIZE = 60_000_000  # more than all that waits for a reader on the way


def seconds_until_stopped(node, controller, runner):
    began = node.now
    while not runner.stops:
        assert node.now < began + 100
        node.wait(OVERDUE_SECONDS * 5)
        controller.echo()
    return node.now - began


@pytest.mark.parametrize("requeue", [False, True])
@pytest.mark.parametrize("given_later", [False, True])
def test_the_clock_stands_while_output_backs_up(requeue, given_later):
    node, controller, runner = running(timeout=None if given_later else 4.0, requeue=requeue)
    node.wait(1)
    runner.print(bytes(PAUSE_BYTES))
    for _ in range(20):
        node.wait(1)
        controller.echo()
    if given_later:
        controller.tell(m.TimeLimit([(1, 0)], 4.0))
    controller.tell(m.Stored(99))
    assert seconds_until_stopped(node, controller, runner) == pytest.approx(3, abs=0.3)
    runner.end(-15)
    controller.tell(m.Stored(99))
    assert "time limit of 4 s" in controller.all(m.Report)[-1].ended[0][8]


@pytest.mark.parametrize("staging_ends", [3, 10, 30])
def test_holds_that_overlap_count_once(staging_ends):
    node, controller, runner = running(timeout=4.0)
    node.wait(1)
    runner.print(bytes(PAUSE_BYTES))
    node.supervisor.held(runner.lane, STAGING, True, node.now)
    for second in range(2, 31):  # The lease is over from 6 to 20.
        node.wait(1)
        if second == staging_ends:
            node.supervisor.held(runner.lane, STAGING, False, node.now)
        if second >= 20:
            controller.echo()
        if second == 20 and staging_ends < 20:
            break
    assert seconds_until_stopped(node, controller, runner) == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(("limit", "remote"), [("4", True), ("4", False), ("400%", True)])
def test_a_reader_that_pauses_times_no_task_out(mesh, limit, remote):
    """A task that is not held up meets its limit all the same."""
    nodes = mesh.agent(slots=5).url if remote else "5/:"
    flood = f"touch flooding; head -c {SIZE} /dev/zero"
    if limit.endswith("%"):
        flood = f"sleep 1.2; {flood}"  # until there is a median
    tasks = [*["sleep 1"] * 3, flood, "sleep 600"]
    run = start_jobmesh("run", "-u", "--timeout", limit, "-S", nodes, ":::", *tasks, text=False)
    wait_until(lambda: os.path.exists("flooding"))
    time.sleep(4)
    output, errors = run.communicate(timeout=60)
    assert (len(output), run.returncode, errors.count(b"past its time limit")) == (SIZE, 1, 1), errors


def test_files_that_cross_a_slow_link_time_no_task_out(mesh, tmp_path):
    Path("in").write_bytes(data := os.urandom(2_000_000))
    with SlowLink(12e6) as line:
        node = f"agent://127.0.0.1:{line.to(mesh.agent().port)}"
        options = ["--timeout", "1", "--workdir", str(tmp_path / "node"), "--trc", "{}.out"]
        jobmesh("run", "-S", node, *options, "cat {} {} > {}.out", ":::", "in")
    assert Path("in.out").read_bytes() == data * 2
