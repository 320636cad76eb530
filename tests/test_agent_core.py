"""The agent's core alone. A test speaks for its controllers and its runners, and sets its clock."""

import pytest

from jobmesh.agent import reporter
from jobmesh.agent.capacity import Capacity
from jobmesh.agent.core import DOUBT_SECONDS, OVERDUE_SECONDS, PAUSE_BYTES, AgentCore
from jobmesh.agent.dispatcher import MOST_OPENED
from jobmesh.protocols import messages as m
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.spool import CHUNK_BYTES, Spool
from jobmesh.protocols.tasks import BROKEN, CANCELLED, EXITED, STDOUT, TIMED_OUT, Profile


class Runner:
    """It starts each attempt as soon as the one before it has ended."""

    def __init__(self, node, lane):
        self.node, self.lane = node, lane
        self.attempts, self.stops, self.signals, self.input = [], [], [], []
        self.until, self.paused = None, False
        self.start, self.stop, self.write = self.attempts.extend, self.stops.append, self.input.append

    def take_back(self):
        count = len(self.attempts[1:])
        del self.attempts[1:]
        return count

    def signal(self, *arguments):
        self.signals.append(arguments)

    def lease(self, until):
        self.until = until

    def pause(self, paused):
        self.paused = paused

    def release(self):
        self.node.runners.remove(self)

    def print(self, data):
        self.node.core.output(self.lane, STDOUT, data, self.node.now)
        self.node.flush()

    def end(self, code=0, seconds=1.0, flush=True, **more):
        del self.attempts[0]
        self.node.core.ended(self.lane, self.node.now, EXITED, code, seconds, **more)
        if flush:
            self.node.flush()


class Controller:
    def __init__(self, node, name="c", standing=False, slots=None, reach="agent", patience=7.0):
        self.node, self.patience = node, patience
        self.sent, self.closed = [], False
        self.send = self.sent.extend
        self._engage = m.Engage(name, standing, "a", slots or node.capacity.slots, 0, reach)
        self.engage()
        self.resume()

    def close(self):
        self.closed = True

    def engage(self):
        self.session = self.node.core.engage(self, self._engage, self.node.now)
        self.node.flush()

    def resume(self):
        self.tell(m.Resume([(*key, ()) for key in self.session.attempts], self.node.now, self.patience))

    def echo(self):
        self.tell(m.Echo(self.node.now, self.patience))

    def unlink(self, closed=True):
        self.node.core.unlinked(self.session, closed, self.node.now)
        self.node.flush()

    def tell(self, message):
        self.node.core.received(self.session, message, self.node.now)
        self.node.flush()

    def assign(self, tasks=1, job=1, first=0, attempt=1, blobs=(), queueable=True, **profile):
        self.tell(m.Prepare(job, 0, Profile(**profile)))
        self.tell(m.Assign(job, 0, queueable, [(first + n, attempt, b"payload", blobs) for n in range(tasks)]))

    def all(self, kind):
        return [message for message in self.sent if type(message) is kind]

    @property
    def endings(self):
        """Each task's number, outcome and code."""
        return [(row[1], row[3], row[4]) for report in self.all(m.Report) for row in report.ended]

    @property
    def starts(self):
        return [key[1] for report in self.all(m.Report) for key in report.started]


class Node:
    """It is also the workshop, which has yet to fetch any blob."""

    def __init__(self, slots=1, gpus=()):
        self.now = 100.0
        self.runners, self.told = [], []
        self.capacity = Capacity(slots, 8, {"gpus": len(gpus)}, gpus)
        self.core = AgentCore(self.capacity, self, lambda: f"token {self.now}")

    def prepare(self, attempt):
        attempt.family.ready = True
        return not attempt.blobs

    def runner(self, lane):
        self.runners.append(Runner(self, lane))
        return self.runners[-1]

    def resumed(self, session):
        pass

    closed = resumed

    def received(self, session, message):
        self.told.append(message)

    def flush(self):
        self.core.flush(self.now)
        self.core.validate()

    def wait(self, seconds):
        """The core is called only when it has asked to be."""
        end = self.now + seconds
        while self.core.wake_at <= end:
            self.now = self.core.wake_at
            self.flush()
            assert self.core.wake_at > self.now
        self.now = end

    @property
    def queues(self):
        return [[attempt.task for attempt in runner.attempts] for runner in self.runners]


def running(tasks=1, slots=1, standing=False, reach="agent", **profile):
    node = Node(slots)
    controller = Controller(node, standing=standing, reach=reach)
    controller.assign(tasks, **profile)
    return node, controller, node.runners[0]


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
    assert old.closed and new.all(m.Holding) == [m.Holding("token 100.0", 102, [(1, 0, 1, 2.0), (1, 1, 1, None)], [1])]
    assert new.starts == [0]


# Time limits.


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
    node.core.consumed(runner.lane)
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
    node.core.runner_lost(second.lane)
    node.flush()
    assert controller.endings[-1] == (2, CANCELLED, -9) and node.queues == [[3]]


def test_a_task_that_has_been_announced_is_never_returned():
    node, controller, runner = running()
    node.core.runner_lost(runner.lane)
    controller.tell(m.Recall([(1, 0)]))
    assert controller.all(m.Report)[-1].returned == []


def test_a_short_task_is_announced_only_if_it_has_output():
    node, controller, runner = running(tasks=5)
    runner.end(seconds=0.001)
    runner.end(flush=False)
    runner.end(flush=False)
    node.core.output(runner.lane, STDOUT, b"a", node.now)
    runner.end()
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


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_task_whose_output_cannot_be_kept_is_killed_and_fails(is_cancelled, monkeypatch):
    def refuse(spool, data):
        raise OSError(28, "No space left on device")

    _, controller, runner = running()
    controller.tell(m.Stop([(1, 0)] * is_cancelled, 2.0))
    with monkeypatch.context() as patch:
        patch.setattr(Spool, "append", refuse)
        runner.print(b"lost")
    runner.print(b"after the gap")
    runner.end()
    assert runner.stops[-1] == 0 and controller.endings == [(0, BROKEN, 0)] and not controller.all(m.Output)


def test_what_may_be_lost_is_not_kept_for_the_next_link():
    node, controller, _ = running()
    controller.engage()
    node.core.tell(controller.session, m.Fetch(1, 1, 0))
    controller.resume()
    assert not controller.all(m.Fetch)


# Lanes.


def test_thousands_of_slots_are_filled_over_many_turns():
    node, _, _ = running(tasks=4096, slots=4096)
    assert len(node.runners) == MOST_OPENED
    while node.core.wake_at == node.now:
        node.core.flush(node.now)
    assert len(node.runners) == 4096


def test_thirty_milliseconds_of_work_are_queued_and_topped_up_at_half():
    node, _, runner = running(tasks=100)
    lengths = []
    for _ in range(7):
        runner.end(seconds=0.00299)
        lengths.append(len(runner.attempts))
    assert lengths == [11, 10, 9, 8, 7, 11, 10] and node.runners == [runner]
    runner.end(seconds=0.08299)
    assert runner.lane.family.mean_seconds == pytest.approx(0.01299)


def test_waiting_tasks_are_shared_among_the_lanes_and_taken_back_for_one_that_is_idle():
    node, _, first = running(tasks=11, slots=2)
    second = node.runners[1]
    first.end(seconds=0.001, flush=False)
    second.end(seconds=0.001)
    assert node.queues == [[2, 4, 5, 6, 7, 10], [3, 8, 9]]
    for _ in range(3):
        second.end(seconds=0.001)
    assert [queue[0] for queue in node.queues] == [2, 4]


def test_queued_tasks_are_taken_back_for_a_slot_that_comes_free():
    node = Node(slots=2)
    controller = Controller(node)
    controller.assign(job=2)
    controller.assign(tasks=4)
    other, runner = node.runners
    runner.end(seconds=0.001)
    assert node.queues == [[0], [1, 2, 3]]
    other.end()
    assert sorted(queue[0] for queue in node.queues) == [1, 2]


@pytest.mark.parametrize("obstacle", [{"job": 2}, {"queueable": False}])
def test_nothing_is_queued_past_a_task_that_cannot_be(obstacle):
    node, controller, runner = running(tasks=3)
    controller.assign(first=3, **obstacle)
    controller.assign(first=4)
    runner.end(seconds=0.001)
    assert node.queues == [[1, 2]]


def test_a_lane_keeps_its_slot_number_and_gpus_and_a_new_one_gets_the_lowest_that_is_free():
    node = Node(slots=3, gpus=["4", "6"])
    controller = Controller(node)
    controller.assign(3, resources=(("gpus", 1),))
    assert [(runner.lane.slot, runner.lane.gpus) for runner in node.runners] == [(1, ["4"]), (2, ["6"])]
    for runner in (node.runners[1], *node.runners):
        runner.end()
    controller.assign(job=2)
    assert [(runner.lane.slot, runner.lane.gpus) for runner in node.runners] == [(1, [])]


def test_controllers_share_the_slots_evenly_and_take_turns():
    node = Node(slots=3)
    first, second = Controller(node, "first"), Controller(node, "second")
    first.assign(9)
    second.assign(9)
    shares = []
    for _ in range(5):
        node.runners[0].end(seconds=0.001)
        shares.append(second.session.used_cpus)
    assert shares == [1, 1, 2, 1, 2] and all(len(queue) == 1 for queue in node.queues)


def test_narrow_tasks_do_not_starve_another_controllers_wide_one():
    node = Node(slots=2)
    narrow, wide = Controller(node, "narrow"), Controller(node, "wide")
    narrow.assign(9)
    wide.assign(cpus=2)
    for _ in range(2):
        node.runners[0].end()
    assert wide.starts == [0]


def test_a_controller_that_waits_for_memory_holds_no_other_up():
    node, first, _ = running(slots=2, memory=8)
    second = Controller(node, "second")
    second.assign(memory=1)
    first.assign(job=2)
    assert len(node.runners) == 2 and not second.starts


def test_a_controller_that_waits_for_memory_gets_no_lane_of_anothers():
    node, _, runner = running(tasks=3, memory=8)
    runner.end(seconds=0.001)
    second = Controller(node, "second")
    second.assign(memory=1)
    runner.end(seconds=0.001)
    assert node.queues == [[2]] and not second.starts


def test_a_controller_gets_no_more_than_its_share_even_after_that_has_shrunk():
    node = Node(slots=2)
    node.capacity.resize(4)
    Controller(node, slots=3).assign(9)
    assert len(node.runners) == 3
    Controller(node, slots=2)
    for _ in range(2):
        node.runners[0].end()
        assert len(node.runners) == 2


@pytest.mark.parametrize(("descriptors", "kind", "lanes"), [(9, "command", 3), (29, "call", 2), (1, "call", 1)])
def test_few_descriptors_mean_few_lanes_but_never_none(descriptors, kind, lanes):
    node, complaints = Node(slots=9), []
    node.capacity.free_descriptors = descriptors
    node.capacity.on_few_descriptors = lambda family, count: complaints.append(count)
    Controller(node).assign(9, kind=kind)
    assert len(node.runners) == lanes and set(complaints) == {lanes}
