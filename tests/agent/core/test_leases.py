"""Leases, time limits and orders, on the agent's core alone."""

import pytest

from jobmesh.agent.core.model import READER_BEHIND, STAGING, ForcedEnd
from jobmesh.agent.core.supervisor import OVERDUE_SECONDS, PAUSE_BYTES
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, OUT_OF_MEMORY, STDOUT, TIMED_OUT
from tests.support.agent_core import Controller, Node, running

# Leases.


@pytest.mark.parametrize(
    ("standing", "closed", "requeue", "reach", "seconds"),
    [
        (False, False, True, "agent", 3600),
        (False, True, True, "agent", 7),
        (False, True, False, "agent", 3600),
        (False, True, False, "local", 7),
        (True, True, True, "agent", 24 * 3600),
    ],
)
def test_how_long_attempts_are_kept_for_a_controller_that_has_gone(standing, closed, requeue, reach, seconds):
    node, controller, runner = running(standing=standing, reach=reach, requeue=requeue)
    node.wait(3)
    controller.echo()
    controller.unlink(closed)
    node.wait(seconds - 1)
    assert not runner.stops
    node.wait(1)
    assert runner.stops == [0]  # KILL, with no TERM first
    runner.end(-9)
    assert not node.core.sessions


def test_a_session_outlasts_a_link_that_is_cut_before_its_first_lease():
    """Or else the controller could not tell that a no-requeue task, which it sent on that link, never came."""
    node = Node()
    session = node.core.engage(Controller(node), m.Engage("new", False, "a", 1, 0, "agent"), node.now)
    node.core.unlinked(session, True, node.now)
    node.wait(6.9)
    assert "new" in node.core.sessions
    node.wait(0.2)
    assert "new" not in node.core.sessions


def test_one_task_that_must_not_run_twice_keeps_the_session():
    node, controller, _ = running(slots=2)
    controller.assign(job=2, requeue=False)
    controller.unlink()
    node.wait(60)
    assert not any(runner.stops for runner in node.runners)


def test_a_session_is_given_up_an_hour_after_it_was_last_engaged_even_with_results_to_hand_in():
    node, controller, runner = running()
    runner.end()
    node.wait(3000)
    controller.engage()
    node.wait(3599)
    assert node.core.sessions
    controller.resume()
    node.wait(3600)
    assert not node.core.sessions and controller.closed


@pytest.mark.parametrize(("patience", "seconds"), [(7.0, 6.0), (2.0, 1.5)])
def test_a_lease_counts_from_the_beat_and_ends_before_the_patience(patience, seconds):
    node, controller, runner = running()
    node.wait(1.25)
    controller.tell(m.Echo(101.0, patience))
    controller.tell(m.Echo(100.5, 300.0))
    assert runner.until == 101 + seconds
    assert node.core.beat(controller.session, node.now) == m.Beat(101.25, 101.0, 0.25)


def test_no_echo_counts_that_is_late_or_comes_before_the_link_is_reconciled():
    node, controller, runner = running()
    node.wait(20)
    controller.tell(m.Echo(101.0, 7.0))
    controller.engage()
    controller.echo()
    assert runner.until == 106


def test_nothing_starts_without_a_lease():
    node, controller, runner = running(tasks=2)
    node.wait(7)
    runner.end()
    assert not node.runners
    controller.echo()
    assert node.queues == [[1]]


@pytest.mark.parametrize(
    ("standing", "reach", "closed", "seconds", "lifted"),
    [
        (True, "local", True, 1, True),
        (True, "local", True, 7, False),
        (True, "local", False, 1, False),
        (True, "ssh", True, 1, False),
        (False, "local", True, 1, False),
    ],
)
def test_only_the_end_of_a_standing_controller_on_this_machine_lifts_a_lease(standing, reach, closed, seconds, lifted):
    node, controller, runner = running(standing=standing, reach=reach)
    node.wait(seconds)
    controller.unlink(closed)
    assert runner.until == (100 + 24 * 3600 if lifted else 106)


def test_a_new_link_ends_the_old_one_and_hears_what_is_held():
    node, old, _ = running(tasks=2)
    node.wait(2)
    old.engage()
    assert not old.closed
    new = Controller(node)
    assert old.closed and new.all(m.Inventory) == [
        m.Inventory("token 100.0", 102, [(1, 0, 1, 2.0), (1, 1, 1, None)], [1])
    ]
    assert new.starts == [0]


def test_nothing_starts_or_is_reported_between_holding_and_resume():
    node, controller, runner = running(tasks=4)
    runner.end(seconds=0.001)
    controller.engage()
    controller.sent.clear()
    runner.end(seconds=0.001)
    assert not node.runners and not controller.sent
    controller.resume()
    assert node.queues == [[2, 3]] and len(node.resumptions) == 2


def test_a_new_link_hears_no_answer_that_was_meant_for_the_old_one():
    node, controller, _ = running(tasks=2)
    node.core.received(controller.session, m.Recall([(1, 1)]), node.now)
    controller.engage()
    controller.resume()
    assert all(report.returned is None for report in controller.all(m.Report))


def test_a_replaced_attempt_is_killed_before_the_lease_is_renewed_and_its_output_is_dropped():
    node, controller, runner = running()
    node.wait(20)
    controller.engage()
    runner.print(b"never sent")
    runner.lease = lambda until: runner.stops.append("leased")
    controller.tell(m.Resume([], node.now, 7.0))
    assert runner.stops == [0, "leased"] and not len(runner.attempts[0].streams[STDOUT].spool)


def test_an_attempt_that_is_replaced_in_the_turn_that_it_ends_or_starts_is_not_reported():
    node, controller, runner = running(tasks=3)
    runner.end(seconds=0.001)
    controller.sent.clear()
    node.supervisor.output(runner.lane, STDOUT, b"a", node.now)
    runner.end(flush=False)
    controller.tell(m.Resume([(1, 0, ())], node.now, 7.0))
    assert not controller.starts and controller.endings == [(0, EXITED, 0)]


# Time limits.


def test_a_time_limit_pauses_once_for_holds_that_overlap():
    node, _, runner = running(timeout=10.0, requeue=False)
    for cause, is_held in ((STAGING, True), (READER_BEHIND, True), (STAGING, False), (READER_BEHIND, False)):
        node.wait(8)
        node.supervisor.held(runner.lane, cause, is_held, node.now)
    node.wait(1.9)
    assert not runner.stops
    node.wait(0.2)
    assert runner.stops


def test_a_time_limit_pauses_while_output_is_backed_up():
    node, controller, runner = running(timeout=2.0)
    runner.print(bytes(PAUSE_BYTES))
    node.wait(5)
    controller.tell(m.Stored(99))
    controller.echo()
    node.wait(1.9)
    assert not runner.stops
    node.wait(0.2)
    assert runner.stops


def test_a_hold_saves_no_task_that_was_past_its_limit_and_does_not_pass_to_the_next():
    node, _, runner = running(tasks=2, timeout=1.0)
    node.now += 2
    node.supervisor.held(runner.lane, STAGING, True, node.now)
    node.flush()
    node.wait(0.1)
    assert len(runner.stops) == 1
    runner.end(-15)
    node.wait(1.1)
    assert len(runner.stops) == 2


def test_the_runtime_can_kill_a_task_with_a_reason():
    node, controller, runner = running()
    node.supervisor.kill(runner.attempts[0], ForcedEnd(OUT_OF_MEMORY, "too little is free"))
    runner.end(-9)
    assert runner.stops == [0] and controller.endings == [(0, OUT_OF_MEMORY, -9)]


@pytest.mark.parametrize(("requeue", "ends_after"), [(True, 24), (False, 10)])
def test_a_time_limit_pauses_while_the_task_is_suspended(requeue, ends_after):
    node, controller, runner = running(timeout=10.0, timeout_grace=3.0, requeue=requeue)
    node.wait(ends_after - 4 if requeue else 0)
    controller.echo()
    node.wait(100 + ends_after - node.now)
    assert not runner.stops
    node.wait(2 * OVERDUE_SECONDS)
    assert runner.stops == [3.0]
    runner.end(0)
    assert controller.endings == [(0, TIMED_OUT, 0)] and "limit of 10 s" in controller.all(m.Report)[-1].ended[0][8]


def test_a_task_that_ended_in_time_is_not_timed_out_by_an_agent_that_was_stalled():
    node, controller, runner = running(tasks=2, timeout=1.0)
    for _ in range(2):
        node.now += 2
        node.flush()
        runner.end(0, 0.5)
    assert controller.endings == [(0, EXITED, 0), (1, EXITED, 0)]


# Orders.


def test_a_profile_must_be_sound_and_come_first():
    controller = Controller(Node())
    with pytest.raises(JobmeshError, match="at least one CPU"):
        controller.assign(cpus=0)
    with pytest.raises(JobmeshError, match="never prepared"):
        controller.tell(m.Assign(1, 0, True, []))


def test_a_later_attempt_kills_an_earlier_one_whose_output_and_end_go_nowhere():
    node, controller, runner = running()
    controller.tell(m.Stop([(1, 0)], 5.0))
    controller.assign(attempt=2)
    runner.print(b"late")
    runner.end(-9)
    assert runner.stops == [5.0, 0] and not controller.endings and not controller.all(m.Output)
    assert [attempt.number for attempt in node.runners[0].attempts] == [2]


def test_tasks_that_have_not_started_are_cancelled_or_returned_at_once():
    node, controller, runner = running(tasks=6)
    runner.end(seconds=0.001)
    controller.assign(first=6, blobs=(1,))
    controller.tell(m.Stop([(1, 0), (1, 2), (1, 6), (9, 9)], 2.0))
    assert controller.endings == [(0, EXITED, 0), (2, CANCELLED, -9), (6, CANCELLED, -9)] and not runner.stops
    for number in (4, 5):
        node.core.received(controller.session, m.Recall([(1, 0), (1, 1), (1, number), (9, 9)]), node.now)
    node.flush()
    assert controller.all(m.Report)[-1].returned == [(1, 4, 1), (1, 5, 1)] and node.queues == [[1, 3]]
    runner.end()
    assert controller.all(m.Report)[-1].returned is None


def test_a_task_that_has_started_or_ended_unannounced_is_not_returned():
    _, controller, runner = running(tasks=4)
    runner.end(seconds=0.001)
    runner.end(flush=False)
    runner.end(flush=False)
    controller.tell(m.Recall([(1, 2), (1, 3)]))
    assert controller.all(m.Report)[-1].returned == []


def test_a_task_waits_until_the_runtime_has_prepared_it_or_has_failed_to():
    node = Node(slots=3)
    controller = Controller(node)
    controller.assign(3, blobs=(1,))
    ready, failed, cancelled = controller.session.attempts.values()
    controller.tell(m.Stop([(1, 2), (1, 2)], 0.0))
    assert not node.runners
    node.supervisor.prepared(ready)
    node.supervisor.prepared(failed, ForcedEnd(BROKEN, "no input"))
    node.supervisor.prepared(cancelled)
    node.flush()
    assert node.queues == [[0]] and controller.endings == [(2, CANCELLED, -9), (1, BROKEN, 126)]


def test_a_stop_that_comes_after_the_end_hits_no_other_task():
    node, controller, runner = running(tasks=3)
    runner.end(seconds=0.001)
    runner.take_back = lambda: 0  # It has gone on to task 2, and the news is on its way.
    controller.tell(m.Stop([(1, 1)], 2.0))
    assert not runner.stops and node.queues == [[1, 2]]


def test_a_signal_reaches_only_a_task_that_runs():
    _, controller, runner = running(tasks=3)
    runner.end(seconds=0.001)
    for task in (0, 1, 2, 9):
        controller.tell(m.Signal(1, task, "USR1", str(task)))
    assert runner.signals == [(10, "1")]


def test_live_input_is_written_once_and_confirmed_again_if_it_is_repeated():
    node, controller, runner = running()
    for offset, data in ((0, b"ab"), (0, b"ab"), (5, b"gap")):
        controller.tell(m.Input(1, 0, offset, data))
    assert not controller.all(m.Consumed)
    node.supervisor.consumed(runner.lane)
    for offset, data in ((0, b"ab"), (2, b"c"), (3, b""), (3, b"")):
        controller.tell(m.Input(1, 0, offset, data))
    controller.tell(m.Input(1, 9, 0, b"for no task"))
    assert runner.input == [b"ab", b"c", b""]
    assert [consumed.offset for consumed in controller.all(m.Consumed)] == [2, 2, -1, -1]


def test_a_release_drops_a_blob_or_all_of_one_job():
    node, controller, _ = running()
    controller.assign(0, job=2)
    controller.tell(m.Release(2, 7))
    assert len(controller.session.families) == 2
    controller.tell(m.Release(2, None))
    assert list(controller.session.families) == [(1, 0)] and len(node.told) == 2
