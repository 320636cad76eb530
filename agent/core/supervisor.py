"""Sees each attempt through, from its preparation to its result: its output, its time limit, and stopping it.

The runtime and the runners report here. Each fact asks for a flush of the core.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from jobmesh.agent.core import model
from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.dispatcher import Dispatcher
from jobmesh.agent.core.model import NEVER, Attempt, AttemptEnd, ControllerSession, ForcedEnd, Lane
from jobmesh.agent.core.reporter import Reporter
from jobmesh.agent.core.states import ABANDONED, ATTEMPT_TRANSITIONS, FORGOTTEN, RUNNING, STOPPING, WAITING
from jobmesh.protocols.messages.agent_messages import Consumed, JobOutput
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BROKEN, STDERR, TIMED_OUT

PAUSE_BYTES = 3 * 2**18  # of one stream's unstored output: a task that writes faster than that is held up
# Whatever stops a whole job or service sends TERM to the tasks too, perhaps just before the agent.
DOUBT_SECONDS = 0.25
OVERDUE_SECONDS = 0.02  # between a time limit and the TERM
_CODES_OF_TERM = (-15, 128 + 15)


class Supervisor:
    def __init__(
        self,
        capacity: Capacity,
        reporters: Mapping[ControllerSession, Reporter],
        make_runtime: Callable[["Supervisor"], model.Runtime],
        request_flush: Callable[[], object],
    ) -> None:
        self.wake_at = NEVER  # when the core must be flushed, if nothing else happens
        self.runtime = make_runtime(self)
        self.dispatcher = Dispatcher(capacity, self.runtime, reporters.keys(), self._began)
        self._reporters, self._request_flush = reporters, request_flush
        self._terminated: deque[tuple[float, Attempt]] = deque()  # and when each one's result may be reported

    def running(self, only: ControllerSession | None = None) -> list[Attempt]:
        """The first attempt of each lane, of one session or of all."""
        sessions = self._reporters if only is None else [only]
        return [lane.attempts[0] for session in sessions for lane in session.lanes if lane.attempts]

    def longest_run(self, now: float, only: ControllerSession | None = None) -> float:
        return max((now - attempt.started for attempt in self.running(only) if attempt.started is not None), default=0)

    # From the runtime and the runners.

    def tell(self, session: ControllerSession, message: Message) -> None:
        """Sends a message that may be lost with the link."""
        self._request_flush()
        if session.is_reporting:
            self._reporters[session].others.append(message)

    def warn(self, family: model.Family, text: str) -> None:
        """Shows the text to the job's user."""
        self.tell(family.session, JobOutput(family.job, STDERR, f"jobmesh: {text}\n".encode(errors="surrogateescape")))

    def prepared(self, attempt: Attempt, failure: ForcedEnd | None = None) -> None:
        self._request_flush()
        if not attempt.is_preparing:
            return  # It was stopped meanwhile.
        if failure is None:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "prepare"]
            attempt.family.session.waiting.append(attempt)
        else:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "fail"]
            self._report(attempt, AttemptEnd(failure.outcome, 126, reason=failure.reason))

    def output(self, lane: Lane, number: int, data: bytes, now: float) -> None:
        self._request_flush()
        attempt, session = lane.attempts[0], lane.family.session
        has_gap = attempt.stop_request is not None and attempt.stop_request.outcome == BROKEN
        if has_gap or attempt.state is ABANDONED:
            return
        if number not in attempt.streams:
            attempt.streams[number] = model.Stream(self.runtime.spool(attempt))
        spool = attempt.streams[number].spool
        spool.append(data)
        self._reporters[session].changed[attempt] = None
        if len(spool) >= PAUSE_BYTES and _is_backed_up(attempt, now):
            lane.paused = True
            lane.hold(model.BACKED_UP, now)
            lane.runner.pause(True)
            if now < session.lease:
                self.wake_by(session.lease)

    def spool_changed(self, attempt: Attempt, now: float) -> None:
        """The disk has taken some of its output, has given some back, or has failed."""
        self._request_flush()
        if not attempt.is_current:
            return
        self._reporters[attempt.family.session].changed[attempt] = None
        fault = next((stream.spool.fault for stream in attempt.streams.values() if stream.spool.fault), "")
        if fault and attempt.result is not None:  # It has not been sent, since it follows the output.
            job, task, number, _, code, seconds, cpu_seconds, peak, _, value = attempt.result
            attempt.result = job, task, number, BROKEN, code, seconds, cpu_seconds, peak, fault, value
        elif fault and attempt.stop_request != (BROKEN, fault):
            attempt.stop_request = ForcedEnd(BROKEN, fault)
            self.stop([attempt], attempt.stop_request, 0)
        elif attempt.lane is not None:
            self.unpause_if_possible(attempt.lane, now)

    def held(self, lane: Lane, cause: str, is_held: bool, now: float) -> None:
        """The first attempt has begun or ceased to wait for us. That time does not count towards its limit."""
        self._request_flush()
        if is_held:
            lane.hold(cause, now)
        else:
            lane.release(cause, now)
        if not lane.holds:
            self.wake_by(lane.deadline)

    def kill(self, attempt: Attempt, why: ForcedEnd) -> None:
        self._request_flush()
        self.stop([attempt], why, 0)

    def consumed(self, lane: Lane) -> None:
        """The first attempt has been given all the live input written so far."""
        attempt = lane.attempts[0]
        attempt.input_consumed = attempt.input_offset
        self.tell(lane.family.session, Consumed(lane.family.job, attempt.task, attempt.input_offset))

    def ended(self, lane: Lane, now: float, end: AttemptEnd, value: bytes = b"", spent: bool = False) -> None:
        """The lane's first attempt is over. A runner that is `spent` has started nothing since, and never will."""
        self._request_flush()
        attempt, family = lane.attempts.popleft(), lane.family
        attempt.lane = None
        mean = family.mean_seconds
        family.mean_seconds = end.seconds if mean is None else mean + (end.seconds - mean) / 8
        if end.code in _CODES_OF_TERM and attempt.state is RUNNING:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "end by TERM"]
            self._terminated.append((now + DOUBT_SECONDS, attempt))
            self.wake_by(now + DOUBT_SECONDS)
        else:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "end"]
        if attempt.state is not FORGOTTEN:
            if request := attempt.stop_request:
                end = end._replace(outcome=request.outcome, reason=request.reason)
            self._report(attempt, end, value)
        if lane.paused:
            self._unpause(lane, now)
        self.dispatcher.to_refill[lane] = None
        if spent:
            self.runner_lost(lane)
        elif lane.attempts:
            self._began(lane, now)

    def runner_lost(self, lane: Lane) -> None:
        """The lane's runner is gone, and had started none of the attempts that the lane still holds."""
        self._request_flush()
        stopping = [attempt for attempt in lane.attempts if attempt.state is STOPPING]
        self.dispatcher.requeue(lane, len(lane.attempts))
        self.dispatcher.close(lane)
        for attempt in stopping:
            self.stop([attempt], attempt.stop_request, 0)

    # From the core.

    def wake_by(self, when: float) -> None:
        self.wake_at = min(self.wake_at, when)

    def renew_lease(self, session: ControllerSession, lease: float, now: float) -> None:
        earlier, session.lease = session.lease, lease
        for lane in session.lanes:
            if lane.family.movable:
                if earlier < now:
                    lane.hold(model.SUSPENDED, earlier)
                    lane.release(model.SUSPENDED, now)
                self.wake_by(lane.deadline)
                lane.runner.lease(lease)

    def confirm_terminated(self, now: float) -> None:
        """It is the first check of a wake-up, and so sets `wake_at` afresh."""
        while self._terminated and self._terminated[0][0] <= now:
            _, attempt = self._terminated.popleft()
            if attempt.is_current:
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "confirm"]
                self._reporters[attempt.family.session].changed[attempt] = None
        self.wake_at = self._terminated[0][0] if self._terminated else NEVER

    def check_lanes(self, session: ControllerSession, now: float) -> None:
        for lane in list(session.lanes):
            if now >= session.lease:
                self.unpause_if_possible(lane, now)
            elif lane.paused:
                self.wake_by(session.lease)
            if lane.attempts:
                self._check_time_limit(lane, now)

    def _check_time_limit(self, lane: Lane, now: float) -> None:
        family = lane.family
        if family.movable and family.session.lease <= min(now, lane.deadline):
            return  # It is suspended, so its clock stands until the next echo.
        if lane.holds and lane.held_since < lane.deadline and not lane.overdue:
            return
        if now >= lane.deadline and lane.overdue:
            lane.deadline = NEVER
            request = ForcedEnd(TIMED_OUT, f"it ran past its time limit of {lane.limit:g} s")
            self.stop([lane.attempts[0]], request, family.profile.timeout_grace)
        elif now >= lane.deadline:
            # If this process was stalled, news that the attempt ended in time may be waiting to be read.
            lane.overdue = True
            lane.deadline = now + OVERDUE_SECONDS
        self.wake_by(lane.deadline)

    def _began(self, lane: Lane, now: float) -> None:
        attempt, family = lane.attempts[0], lane.family
        attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "start"]
        attempt.started = lane.counted_from = now
        lane.deadline = NEVER
        lane.holds.clear()
        self._reporters[family.session].started.append(attempt)
        if family.profile.timeout is not None:
            self.set_deadline(lane, family.profile.timeout)

    def set_deadline(self, lane: Lane, limit: float) -> None:
        lane.limit, lane.deadline = limit, lane.counted_from + limit
        lane.overdue = False
        self.wake_by(lane.deadline)

    def _report(self, attempt: Attempt, end: AttemptEnd, value: bytes = b"") -> None:
        attempt.result = (attempt.family.job, attempt.task, attempt.number, *end, value)
        attempt.payload = b""
        self._reporters[attempt.family.session].changed[attempt] = None

    def stop(self, attempts: Collection[Attempt], request: ForcedEnd | None, grace: float) -> None:
        """They are of one session. With no request they are abandoned."""
        for lane in dict.fromkeys(attempt.lane for attempt in attempts if attempt.lane):
            self.dispatcher.take_back(lane)
        waiting = [attempt for attempt in attempts if attempt.state is WAITING]
        for attempt in attempts:
            if request is None:
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "abandon"]
            elif attempt.result is None:
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "stop"]
                attempt.stop_request = attempt.stop_request or request
                if attempt.lane is None:
                    self._report(attempt, AttemptEnd(request.outcome, -9, reason=request.reason))
            # If the runner has gone on to a later attempt, this one has ended, and the news is on its way.
            if attempt.lane is not None and attempt.lane.attempts[-1] is attempt:
                attempt.lane.paused = False
                attempt.lane.runner.pause(False)
                attempt.lane.runner.stop(grace)
        if waiting:
            session = waiting[0].family.session
            session.waiting = deque(each for each in session.waiting if each.state is WAITING)

    def abandon(self, attempts: list[Attempt]) -> None:
        self.stop(attempts, None, 0)
        for attempt in attempts:
            self._reporters[attempt.family.session].forget(attempt)

    def unpause_if_possible(self, lane: Lane, now: float) -> None:
        if lane.paused and not _is_backed_up(lane.attempts[0], now):
            self._unpause(lane, now)

    def _unpause(self, lane: Lane, now: float) -> None:
        lane.paused = False
        self.held(lane, model.BACKED_UP, False, now)
        lane.runner.pause(False)


def _is_backed_up(attempt: Attempt, now: float) -> bool:
    """Whether its output must wait for the controller or, where no controller takes it, for the disk."""
    session, spools = attempt.family.session, [stream.spool for stream in attempt.streams.values()]
    if session.is_reporting and now < session.lease and attempt.stop_request is None:
        return any(len(spool) >= PAUSE_BYTES for spool in spools)
    return any(spool.unwritten >= PAUSE_BYTES for spool in spools)
