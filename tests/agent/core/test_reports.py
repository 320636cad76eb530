"""What the agent's core alone reports of ends and output."""

import pytest

from jobmesh.agent.core import reporter
from jobmesh.agent.core.model import STAGING, AttemptEnd, ForcedEnd
from jobmesh.agent.core.supervisor import DOUBT_SECONDS, PAUSE_BYTES
from jobmesh.protocols.files.spool import CHUNK_BYTES, MEMORY_BYTES, Spool
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, STDERR, STDOUT
from tests.support.agent_core import running

# Ends.


@pytest.mark.parametrize("code", [-15, 143])
def test_an_end_by_term_is_reported_only_once_the_agent_has_got_none_itself(code):
    node, controller, _ = running(tasks=3, slots=3)
    for runner in list(node.runners):
        runner.end(code)
        node.wait(0.1)
    assert controller.endings == [(0, EXITED, code)]
    node.wait(DOUBT_SECONDS - 0.19)
    controller.tell(m.Dismiss())
    controller.tell(m.Stored(99))
    assert len(controller.endings) == 2 and controller.all(m.Leaving) == [m.Leaving([(1, 2)])]
    node.wait(1)


def test_a_dismissed_agent_hands_in_its_results_takes_no_orders_and_names_what_it_killed():
    node, controller, runner = running(tasks=3)
    runner.end()
    controller.tell(m.Dismiss())
    controller.assign(job=2)
    runner.end(-9)
    assert runner.stops == [0] and not controller.closed and not node.runners
    controller.tell(m.Stored(99))
    assert controller.endings == [(0, EXITED, 0)] and controller.sent[-1] == m.Leaving([(1, 1)]) and controller.closed


def test_a_result_that_cannot_be_handed_in_is_named_as_killed():
    _, controller, runner = running()
    runner.end()
    controller.tell(m.Dismiss())
    controller.sent.clear()
    controller.engage()
    assert controller.sent == [m.Leaving([(1, 0)])]


def test_what_a_lost_runner_had_not_started_goes_to_another_unless_it_was_stopped():
    node, controller, runner = running(tasks=4)
    runner.end(seconds=0.001)
    runner.end(seconds=0.001, spent=True)
    (second,) = node.runners
    assert second is not runner and node.queues == [[2, 3]]
    controller.tell(m.Stop([(1, 2)], 2.0))
    node.supervisor.runner_lost(second.lane)
    node.flush()
    assert controller.endings[-1] == (2, CANCELLED, -9) and node.queues == [[3]]


def test_a_task_that_has_been_announced_is_never_returned():
    node, controller, runner = running()
    node.supervisor.runner_lost(runner.lane)
    controller.tell(m.Recall([(1, 0)]))
    assert controller.all(m.Report)[-1].returned == []


def test_a_short_task_is_announced_only_if_it_has_output():
    node, controller, runner = running(tasks=5)
    runner.end(seconds=0.001)
    runner.end(flush=False)
    runner.end(flush=False)
    node.supervisor.output(runner.lane, STDOUT, b"a", node.now)
    runner.end()
    controller.tell(m.Stored(99))
    assert controller.starts == [0, 1, 3, 4]


def test_results_go_in_reports_of_a_bounded_size_and_are_kept_until_all_are_stored(monkeypatch):
    monkeypatch.setattr(reporter, "BATCH_RESULTS", 2)
    _, controller, _ = running(tasks=7)
    controller.sent.clear()
    controller.tell(m.Stop([(1, number) for number in range(1, 7)], 0.0))
    assert [(report.number, len(report.ended)) for report in controller.sent] == [(1, 2), (1, 2), (2, 2)]
    for number, held in ((1, 7), (2, 1)):
        controller.tell(m.Stored(number))
        assert len(controller.session.attempts) == held


# Output.


def test_a_task_is_held_up_until_its_output_is_stored():
    _, controller, runner = running()
    runner.print(bytes(PAUSE_BYTES - 1))
    assert not runner.paused
    for size in (1, PAUSE_BYTES - 1):
        runner.print(bytes(size))
        assert runner.paused
    controller.tell(m.Stored(2))
    assert runner.paused
    controller.tell(m.Stored(3))
    assert not runner.paused


@pytest.mark.parametrize("event", ["unlinked", "silence", "stopped", "ended"])
def test_a_task_is_not_held_up_for_a_controller_that_will_not_take_its_output(event):
    node, controller, runner = running(tasks=2, requeue=False)
    runner.print(bytes(PAUSE_BYTES))
    if event == "unlinked":
        controller.unlink()
    elif event == "silence":
        node.wait(3)
        controller.echo()
        node.wait(5.9)
        assert runner.paused
        node.wait(0.2)
    else:
        controller.tell(m.Stop([(1, 0)], 2.0)) if event == "stopped" else runner.end()
    assert not runner.paused and not runner.lane.paused
    runner.print(b"more")
    assert not runner.paused


def test_a_task_is_held_up_while_any_of_its_streams_is_backed_up_but_not_without_a_lease():
    node, controller, runner = running(requeue=False)
    runner.print(b"a", STDERR)
    runner.print(bytes(PAUSE_BYTES))
    controller.tell(m.Stored(2))
    assert runner.paused
    node.wait(7)
    node.supervisor.output(runner.lane, STDOUT, b"more", node.now)
    assert not runner.paused


def test_only_so_much_output_is_in_flight_and_the_result_follows_the_last():
    _, controller, runner = running()
    runner.print(bytes(reporter.IN_FLIGHT_BYTES + 1))
    runner.end()
    assert len(controller.all(m.Output)) == reporter.IN_FLIGHT_BYTES // CHUNK_BYTES and not controller.endings
    controller.tell(m.Stored(2))
    assert controller.all(m.Output)[-1].data == b"\0" and controller.endings


def test_output_goes_on_at_the_byte_that_the_controller_has():
    _, controller, runner = running()
    runner.print(b"abcd")
    controller.engage()
    controller.tell(m.Resume([(1, 0, [(STDOUT, 3)])], 100.0, 7.0))
    assert controller.all(m.Output)[-1][4:] == (3, b"d") and len(runner.attempts[0].streams[STDOUT].spool) == 1


def all_output(controller):
    """Stores all that is reported, until no more comes."""
    count = None
    while count != (count := len(controller.sent)):
        controller.tell(m.Stored(controller.all(m.Report)[-1].number))
    return b"".join(output.data for output in controller.all(m.Output))


@pytest.fixture
def full_disk(monkeypatch):
    """It refuses one write."""

    def append(spool, data, append=Spool.append):
        if data == b"lost":
            raise OSError(28, "No space left on device")
        append(spool, data)

    monkeypatch.setattr(Spool, "append", append)


@pytest.mark.parametrize("event", ["none", "cancelled", "ended"])
def test_a_task_whose_output_cannot_be_kept_is_killed_and_fails(event, full_disk):
    node, controller, runner = running()
    controller.tell(m.Stop([(1, 0)] if event == "cancelled" else [], 2.0))
    node.is_disk_stalled = True
    for data in (bytes(MEMORY_BYTES), b"kept", b"lost", b"after the gap"):
        runner.print(data)
    if event == "ended":
        runner.end()
    node.is_disk_stalled = False
    node.flush()
    if event != "ended":
        assert runner.stops[-1] == 0
        runner.print(b"after the failure")
        runner.end()
    assert all_output(controller) == bytes(MEMORY_BYTES) + b"kept"
    assert controller.endings == [(0, BROKEN, 0)] and "No space left" in controller.all(m.Report)[-1].ended[0][8]


def test_without_a_controller_a_task_is_held_up_only_while_the_disk_is_behind():
    node, controller, runner = running(requeue=False)
    controller.unlink(closed=False)
    node.is_disk_stalled = True
    pieces = []
    while not runner.paused:
        pieces.append(bytes([len(pieces)]) * CHUNK_BYTES)
        runner.print(pieces[-1])
    node.wait(60)
    assert runner.paused and len(pieces) * CHUNK_BYTES == MEMORY_BYTES + PAUSE_BYTES
    node.is_disk_stalled = False
    node.flush()
    assert not runner.paused
    runner.end()
    node.is_disk_stalled = True
    controller.engage()
    controller.resume()
    assert len(all_output(controller)) == MEMORY_BYTES and not controller.endings
    node.is_disk_stalled = False
    node.flush()
    assert all_output(controller) == b"".join(pieces) and controller.endings == [(0, EXITED, 0)]


def test_a_controller_is_left_only_once_its_files_have_gone():
    node, controller, runner = running()
    node.is_quick_to_clean_up = False
    controller.tell(m.Dismiss())
    runner.end(-9)
    node.flush()
    assert node.core.sessions and not controller.all(m.Leaving)
    node.finish_cleaning_up()
    assert not node.core.sessions and controller.sent[-1] == m.Leaving([(1, 0)]) and controller.closed


def test_every_fact_asks_for_a_flush():
    node, controller, runner = running(tasks=2)
    core, supervisor = node.core, node.supervisor
    session, lane, attempt = controller.session, runner.lane, runner.attempts[0]
    for fact, *arguments in [
        (core.resize, 2),
        (supervisor.tell, session, m.Fetch(1, 1, 0)),
        (core.received, session, m.Stored(0), node.now),
        (supervisor.prepared, attempt),
        (supervisor.output, lane, STDOUT, b"a", node.now),
        (supervisor.spool_changed, attempt, node.now),
        (supervisor.held, lane, STAGING, True, node.now),
        (supervisor.consumed, lane),
        (supervisor.kill, attempt, ForcedEnd(CANCELLED)),
        (supervisor.ended, lane, node.now, AttemptEnd(EXITED, 0)),
        (supervisor.runner_lost, lane),
        (core.unlinked, session, True, node.now),
        (core.engage, controller, m.Engage("c", False, "a", 1, 0, "agent"), node.now),
        (core.end, session),
    ]:
        node.flush_requests = 0
        fact(*arguments)
        assert node.flush_requests, fact


def test_what_may_be_lost_is_not_kept_for_the_next_link():
    node, controller, _ = running()
    controller.engage()
    node.supervisor.tell(controller.session, m.Fetch(1, 1, 0))
    controller.resume()
    assert not controller.all(m.Fetch)
