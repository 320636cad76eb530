"""The agent's bookkeeping, with no reactor, socket, process or clock of its own.

The shell and the runtime report facts through the public methods. Each fact asks for a `flush`, which the shell
calls once for all that a turn of its reactor has brought. The core acts through the peers, the runtime and the runners.

A session's lease is renewed only by the echo of one of its own beats, and counts from when that beat was
sent. So it always ends before the controller's patience does, however the link has failed.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.dispatcher import Dispatcher
from jobmesh.agent.core.model import (
    BACKED_UP,
    NEVER,
    SUSPENDED,
    Attempt,
    ControllerSession,
    Family,
    ForcedEnd,
    Lane,
    Peer,
    Runtime,
    Stream,
)
from jobmesh.agent.core.reporter import Reporter
from jobmesh.agent.core.states import (
    ABANDONED,
    ATTEMPT_TRANSITIONS,
    CLEANING_UP,
    ENDED,
    FORGOTTEN,
    RUNNING,
    SESSION_TRANSITIONS,
    STOPPING,
    WAITING,
)
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, TIMED_OUT
from jobmesh.protocols.system.signals import linux_number

PAUSE_BYTES = 3 * 2**18  # of one stream's unstored output: a task that writes faster than that is held up
# Whatever stops a whole job or service sends TERM to the tasks too, perhaps just before the agent.
DOUBT_SECONDS = 0.25
OVERDUE_SECONDS = 0.02  # between a time limit and the TERM
_CODES_OF_TERM = (-15, 128 + 15)


class AgentCore:
    def __init__(
        self,
        capacity: Capacity,
        make_runtime: Callable[["AgentCore"], Runtime],
        new_token: Callable[[], str],
        request_flush: Callable[[], object],
    ) -> None:
        self.wake_at = NEVER  # when `flush` must be called, if nothing else happens
        self._capacity, self._new_token, self._request_flush = capacity, new_token, request_flush
        self._runtime = runtime = make_runtime(self)
        self._sessions: dict[str, ControllerSession] = {}
        self._terminated: deque[tuple[float, Attempt]] = deque()  # and when each one's result may be reported
        self._reporters: dict[ControllerSession, Reporter] = {}
        self._dispatcher = Dispatcher(capacity, runtime, self._reporters.keys(), self._began)
        self._handlers: dict[type, Callable[..., None]] = {
            m.Resume: self._resume,
            m.Echo: self._echo,
            m.Prepare: self._prepare,
            m.Assign: self._assign,
            m.Recall: self._recall,
            m.Stop: self._stop_tasks,
            m.TimeLimit: self._limit_time,
            m.Signal: self._signal,
            m.Input: self._input,
            m.Stored: self._stored,
            m.BlobData: lambda session, message, now: runtime.received(session, message),
            m.NoBlob: lambda session, message, now: runtime.received(session, message),
            m.Release: self._release,
            m.Dismiss: lambda session, message, now: self.end(session),
        }

    # Questions.

    @property
    def sessions(self) -> Mapping[str, ControllerSession]:
        return self._sessions

    @property
    def free_cpus(self) -> int:
        return self._capacity.free_cpus

    def running(self, only: ControllerSession | None = None) -> list[Attempt]:
        """The first attempt of each lane, of one session or of all."""
        sessions = self._sessions.values() if only is None else [only]
        return [lane.attempts[0] for session in sessions for lane in session.lanes if lane.attempts]

    def longest_run(self, now: float, only: ControllerSession | None = None) -> float:
        return max((now - attempt.started for attempt in self.running(only) if attempt.started is not None), default=0)

    def beat(self, session: ControllerSession, now: float) -> m.Beat:
        return m.Beat(now, session.echoed, session.round_trip)

    # Links.

    def resize(self, slots: int) -> None:
        self._request_flush()
        self._capacity.resize(slots)

    def engage(self, peer: Peer, message: m.Engage, now: float) -> ControllerSession:
        self._request_flush()
        session = self._sessions.get(message.controller)
        if session is None:
            session = self._sessions[message.controller] = ControllerSession(message.controller, self._new_token())
            self._reporters[session] = Reporter(session)
        if session.peer is not None and session.peer is not peer:
            session.peer.close()
        _, session.standing, session.name, session.slots, session.first_slot, session.reach = message
        session.state = SESSION_TRANSITIONS[session.state, "engage"]
        session.peer = peer
        self._put_off_giving_up(session, now)
        self._reporters[session].restart()
        if not session.is_ending:
            self._dispatcher.take_back_queued(session)
            held = [
                (job, task, attempt.number, None if attempt.started is None else now - attempt.started)
                for (job, task), attempt in session.attempts.items()
            ]
            peer.send([m.Holding(session.token, now, held, sorted({job for job, _ in session.families}))])
        return session

    def received(self, session: ControllerSession, message: Message, now: float) -> None:
        self._request_flush()
        if not session.is_ending or type(message) is m.Stored:
            self._handlers[type(message)](session, message, now)

    def unlinked(self, session: ControllerSession, closed_by_peer: bool, now: float) -> None:
        self._request_flush()
        session.state = SESSION_TRANSITIONS[session.state, "unlink"]
        session.peer = None
        for lane in session.lanes:
            self._unpause_if_possible(lane, now)
        irreplaceable = any(not attempt.family.movable for attempt in session.attempts.values())
        if closed_by_peer and not session.standing and not (irreplaceable and m.has_orphan_reaper(session.reach)):
            # A stalled controller keeps its link open. This one has probably died, unless it dials again.
            session.give_up_at = min(session.give_up_at, now + session.patience)
        if closed_by_peer and session.standing and session.reach == "local" and now < session.lease:
            # Nothing has replaced its attempts yet, and a controller on this machine now moves none until we answer.
            self._lease(session, session.give_up_at, now)
        self.wake_at = min(self.wake_at, session.give_up_at)

    def end(self, session: ControllerSession) -> None:
        """Kills the session's tasks. Results that were reached already are still handed in."""
        self._request_flush()
        if not session.is_ending:
            session.state = SESSION_TRANSITIONS[session.state, "end"]
            self._kill_unfinished(session)

    def tell(self, session: ControllerSession, message: Message) -> None:
        """Sends a message that may be lost with the link."""
        self._request_flush()
        if session.is_reporting:
            self._reporters[session].others.append(message)

    def pause_link(self, session: ControllerSession, paused: bool) -> None:
        """For as long as the disk is behind with the session's blobs."""
        if session.peer is not None:
            session.peer.pause(paused)

    def _kill_unfinished(self, session: ControllerSession) -> None:
        unfinished = [attempt for attempt in session.attempts.values() if attempt.state is not ENDED]
        self._abandon(unfinished)
        have_started = [attempt for attempt in unfinished if attempt.lane or attempt.result]
        session.killed += [(attempt.family.job, attempt.task) for attempt in have_started]

    def _put_off_giving_up(self, session: ControllerSession, now: float) -> None:
        session.give_up_at = now + (m.STANDING_HOLD_SECONDS if session.standing else m.HOLD_SECONDS)
        self.wake_at = min(self.wake_at, session.give_up_at)

    def _resume(self, session: ControllerSession, message: m.Resume, now: float) -> None:
        kept = {(job, task): offsets for job, task, offsets in message.kept}
        # Before the lease is renewed: a replaced attempt must never wake.
        self._abandon([attempt for key, attempt in session.attempts.items() if key not in kept])
        for key, attempt in session.attempts.items():
            self._reporters[session].resume(attempt, kept[key])
        session.state = SESSION_TRANSITIONS[session.state, "resume"]
        self._echo(session, m.Echo(message.stamp, message.patience), now)
        self._runtime.resumed(session)

    def _echo(self, session: ControllerSession, message: m.Echo, now: float) -> None:
        if not session.is_reporting or message.stamp < session.echoed:
            return
        lease = message.stamp + message.patience - min(m.LEASE_MARGIN_SECONDS, message.patience / 4)
        if session.lease < now and lease <= now:
            return
        session.echoed, session.patience = message.stamp, message.patience
        session.round_trip = now - message.stamp
        self._put_off_giving_up(session, now)
        self._lease(session, lease, now)

    def _lease(self, session: ControllerSession, lease: float, now: float) -> None:
        earlier, session.lease = session.lease, lease
        for lane in session.lanes:
            if lane.family.movable:
                if earlier < now:
                    lane.hold(SUSPENDED, earlier)
                    lane.release(SUSPENDED, now)
                self.wake_at = min(self.wake_at, lane.deadline)
                lane.runner.lease(lease)

    # The controller's messages.

    def _prepare(self, session: ControllerSession, message: m.Prepare, now: float) -> None:
        key = message.job, message.number
        if key not in session.families:
            if fault := message.profile.fault:
                raise JobmeshError(fault)
            session.families[key] = Family(session, message.job, message.profile)

    def _assign(self, session: ControllerSession, message: m.Assign, now: float) -> None:
        job, profile, queueable, tasks = message
        if (family := session.families.get((job, profile))) is None:
            raise JobmeshError(f"Assign names profile {profile} of job {job}, which was never prepared")
        for task, number, payload, blobs in tasks:
            if (earlier := session.attempts.get((job, task))) and earlier.result is None:
                self._abandon([earlier])
            attempt = session.attempts[job, task] = Attempt(family, task, number, payload, blobs, queueable)
            if self._runtime.prepare(attempt):
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "prepare"]
                session.waiting.append(attempt)

    def _recall(self, session: ControllerSession, message: m.Recall, now: float) -> None:
        self._dispatcher.take_back_queued(session)
        reporter = self._reporters[session]
        unstarted = [attempt for attempt in _named(session, message.tasks) if not (attempt.lane or attempt.result)]
        attempts = [attempt for attempt in unstarted if attempt not in reporter.announced]
        self._abandon(attempts)
        reporter.returned = (reporter.returned or []) + [(a.family.job, a.task, a.number) for a in attempts]

    def _stop_tasks(self, session: ControllerSession, message: m.Stop, now: float) -> None:
        self._stop(_named(session, message.tasks), ForcedEnd(CANCELLED), message.grace)

    def _lane_running(self, session: ControllerSession, job: int, task: int) -> Lane | None:
        attempt = session.attempts.get((job, task))
        return attempt.lane if attempt and attempt.lane and attempt.lane.attempts[0] is attempt else None

    def _limit_time(self, session: ControllerSession, message: m.TimeLimit, now: float) -> None:
        for job, task in message.tasks:
            if (lane := self._lane_running(session, job, task)) and lane.counted_from + message.seconds < lane.deadline:
                self._set_deadline(lane, message.seconds)

    def _signal(self, session: ControllerSession, message: m.Signal, now: float) -> None:
        if lane := self._lane_running(session, message.job, message.task):
            name = message.name
            lane.runner.signal(linux_number(name) if isinstance(name, str) else name, message.below)

    def _input(self, session: ControllerSession, message: m.Input, now: float) -> None:
        if lane := self._lane_running(session, message.job, message.task):
            attempt = lane.attempts[0]
            if message.offset == attempt.input_offset:
                attempt.input_offset = message.offset + len(message.data) if message.data else -1
                lane.runner.write(message.data)
                if not message.data:
                    self.consumed(lane)
            elif attempt.input_offset == -1 or attempt.input_offset == attempt.input_consumed:
                self.consumed(lane)

    def _stored(self, session: ControllerSession, message: m.Stored, now: float) -> None:
        for attempt in self._reporters[session].stored(message.report):
            if attempt.lane is not None:
                self._unpause_if_possible(attempt.lane, now)

    def _release(self, session: ControllerSession, message: m.Release, now: float) -> None:
        if message.blob is None:
            for key in [key for key in session.families if key[0] == message.job]:
                del session.families[key]
        self._runtime.received(session, message)

    # From the runtime and the runners.

    def prepared(self, attempt: Attempt, failure: ForcedEnd | None = None) -> None:
        self._request_flush()
        if not attempt.is_preparing:
            return  # It was stopped meanwhile.
        if failure is None:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "prepare"]
            attempt.family.session.waiting.append(attempt)
        else:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "fail"]
            self._end_unstarted(attempt, failure, 126)

    def output(self, lane: Lane, number: int, data: bytes, now: float) -> None:
        self._request_flush()
        attempt, session = lane.attempts[0], lane.family.session
        has_gap = attempt.stop_request is not None and attempt.stop_request.outcome == BROKEN
        if has_gap or attempt.state is ABANDONED:
            return
        if attempt.streams is None:
            attempt.streams = {}
        if number not in attempt.streams:
            attempt.streams[number] = Stream(self._runtime.spool(attempt))
        spool = attempt.streams[number].spool
        spool.append(data)
        self._reporters[session].changed[attempt] = None
        if spool.end - spool.start >= PAUSE_BYTES and _is_backed_up(attempt, now):
            lane.paused = True
            lane.hold(BACKED_UP, now)
            lane.runner.pause(True)
            if now < session.lease:
                self.wake_at = min(self.wake_at, session.lease)

    def spool_changed(self, attempt: Attempt, now: float) -> None:
        """The disk has taken some of its output, has given some back, or has failed."""
        self._request_flush()
        if not attempt.is_current:
            return
        self._reporters[attempt.family.session].changed[attempt] = None
        fault = next((stream.spool.fault for stream in (attempt.streams or {}).values() if stream.spool.fault), "")
        if fault and attempt.result is not None:  # It has not been sent, since it follows the output.
            job, task, number, _, code, seconds, cpu_seconds, peak, _, value = attempt.result
            attempt.result = job, task, number, BROKEN, code, seconds, cpu_seconds, peak, fault, value
        elif fault and attempt.stop_request != (BROKEN, fault):
            attempt.stop_request = ForcedEnd(BROKEN, fault)
            self._stop([attempt], attempt.stop_request, 0)
        elif attempt.lane is not None:
            self._unpause_if_possible(attempt.lane, now)

    def held(self, lane: Lane, cause: str, is_held: bool, now: float) -> None:
        """The first attempt has begun or ceased to wait for us. That time does not count towards its limit."""
        self._request_flush()
        if is_held:
            lane.hold(cause, now)
        else:
            lane.release(cause, now)
        if not lane.holds:
            self.wake_at = min(self.wake_at, lane.deadline)

    def kill(self, attempt: Attempt, why: ForcedEnd) -> None:
        self._request_flush()
        self._stop([attempt], why, 0)

    def consumed(self, lane: Lane) -> None:
        """The first attempt has been given all the live input written so far."""
        attempt = lane.attempts[0]
        attempt.input_consumed = attempt.input_offset
        self.tell(lane.family.session, m.Consumed(lane.family.job, attempt.task, attempt.input_offset))

    def ended(
        self,
        lane: Lane,
        now: float,
        outcome: str,
        code: int,
        seconds: float,
        cpu_seconds: float = 0.0,
        peak_memory: int = 0,
        reason: str = "",
        value: bytes = b"",
        *,
        spent: bool = False,
    ) -> None:
        """The lane's first attempt is over. A runner that is `spent` has started nothing since, and never will."""
        self._request_flush()
        attempt, family = lane.attempts.popleft(), lane.family
        attempt.lane = None
        mean = family.mean_seconds
        family.mean_seconds = seconds if mean is None else mean + (seconds - mean) / 8
        if code in _CODES_OF_TERM and attempt.state is RUNNING:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "end by TERM"]
            self._terminated.append((now + DOUBT_SECONDS, attempt))
            self.wake_at = min(self.wake_at, now + DOUBT_SECONDS)
        else:
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "end"]
        if attempt.state is not FORGOTTEN:
            if attempt.stop_request is not None:
                outcome, reason = attempt.stop_request
            job, task, number = family.job, attempt.task, attempt.number
            self._report(attempt, (job, task, number, outcome, code, seconds, cpu_seconds, peak_memory, reason, value))
        if lane.paused:
            self._unpause(lane, now)
        self._dispatcher.to_refill[lane] = None
        if spent:
            self.runner_lost(lane)
        elif lane.attempts:
            self._began(lane, now)

    def runner_lost(self, lane: Lane) -> None:
        """The lane's runner is gone, and had started none of the attempts that the lane still holds."""
        self._request_flush()
        stopping = [attempt for attempt in lane.attempts if attempt.state is STOPPING]
        self._dispatcher.requeue(lane, len(lane.attempts))
        self._dispatcher.close(lane)
        for attempt in stopping:
            self._stop([attempt], attempt.stop_request, 0)

    def cleaned_up(self, session: ControllerSession) -> None:
        self._request_flush()
        self._close(session)

    # Acting.

    def flush(self, now: float) -> None:
        if now >= self.wake_at:
            self._check_deadlines(now)
        starts = self._dispatcher.dispatch(now)
        if self._dispatcher.has_more_to_open:
            self.wake_at = now
        for session, reporter in list(self._reporters.items()):
            if session.peer is not None and session.is_reporting and (messages := reporter.compose()):
                session.peer.send(messages)
            if session.is_ending and not session.lanes:
                self._clean_up_if_done(session)
        # After the reports: a task that takes its node down must be known to have started.
        for lane, attempts in starts:
            lane.runner.start(attempts)

    def validate(self) -> None:
        """Raises AssertionError unless its counts agree with its attempts. Call it after `flush`."""
        from jobmesh.agent.core.invariants import validate

        assert list(self._reporters) == list(self._sessions.values())
        validate(self._sessions.values(), self._capacity)

    def _check_deadlines(self, now: float) -> None:
        while self._terminated and self._terminated[0][0] <= now:
            _, attempt = self._terminated.popleft()
            if attempt.is_current:
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "confirm"]
                self._reporters[attempt.family.session].changed[attempt] = None
        self.wake_at = self._terminated[0][0] if self._terminated else NEVER
        for session in self._sessions.values():
            if now >= session.give_up_at:
                session.state = SESSION_TRANSITIONS[session.state, "give up"]
                session.give_up_at = NEVER
                self._kill_unfinished(session)
            self.wake_at = min(self.wake_at, session.give_up_at)
            for lane in list(session.lanes):
                if now >= session.lease:
                    self._unpause_if_possible(lane, now)
                elif lane.paused:
                    self.wake_at = min(self.wake_at, session.lease)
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
            self._stop([lane.attempts[0]], request, family.profile.timeout_grace)
        elif now >= lane.deadline:
            # If this process was stalled, news that the attempt ended in time may be waiting to be read.
            lane.overdue = True
            lane.deadline = now + OVERDUE_SECONDS
        self.wake_at = min(self.wake_at, lane.deadline)

    def _began(self, lane: Lane, now: float) -> None:
        attempt, family = lane.attempts[0], lane.family
        attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "start"]
        attempt.started = lane.counted_from = now
        lane.deadline = NEVER
        lane.holds.clear()
        self._reporters[family.session].started.append(attempt)
        if family.profile.timeout is not None:
            self._set_deadline(lane, family.profile.timeout)

    def _set_deadline(self, lane: Lane, limit: float) -> None:
        lane.limit, lane.deadline = limit, lane.counted_from + limit
        lane.overdue = False
        self.wake_at = min(self.wake_at, lane.deadline)

    def _report(self, attempt: Attempt, result: m.EndedRow) -> None:
        attempt.result = result
        attempt.payload = b""
        self._reporters[attempt.family.session].changed[attempt] = None

    def _end_unstarted(self, attempt: Attempt, why: ForcedEnd, code: int) -> None:
        key = attempt.family.job, attempt.task, attempt.number
        self._report(attempt, (*key, why.outcome, code, 0.0, 0.0, 0, why.reason, b""))

    def _stop(self, attempts: Collection[Attempt], request: ForcedEnd | None, grace: float) -> None:
        """They are of one session. With no request they are abandoned."""
        for lane in dict.fromkeys(attempt.lane for attempt in attempts if attempt.lane):
            self._dispatcher.take_back(lane)
        waiting = [attempt for attempt in attempts if attempt.state is WAITING]
        for attempt in attempts:
            if request is None:
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "abandon"]
            elif attempt.result is None:
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "stop"]
                attempt.stop_request = attempt.stop_request or request
                if attempt.lane is None:
                    self._end_unstarted(attempt, request, -9)
            # If the runner has gone on to a later attempt, this one has ended, and the news is on its way.
            if attempt.lane is not None and attempt.lane.attempts[-1] is attempt:
                attempt.lane.paused = False
                attempt.lane.runner.pause(False)
                attempt.lane.runner.stop(grace)
        if waiting:
            session = waiting[0].family.session
            session.waiting = deque(each for each in session.waiting if each.state is WAITING)

    def _abandon(self, attempts: list[Attempt]) -> None:
        self._stop(attempts, None, 0)
        for attempt in attempts:
            self._reporters[attempt.family.session].forget(attempt)

    def _unpause_if_possible(self, lane: Lane, now: float) -> None:
        if lane.paused and not _is_backed_up(lane.attempts[0], now):
            self._unpause(lane, now)

    def _unpause(self, lane: Lane, now: float) -> None:
        lane.paused = False
        self.held(lane, BACKED_UP, False, now)
        lane.runner.pause(False)

    def _clean_up_if_done(self, session: ControllerSession) -> None:
        if session.state is CLEANING_UP or (session.is_reporting and session.attempts):
            return
        session.state = SESSION_TRANSITIONS[session.state, "clean up"]
        session.killed += session.attempts
        self._abandon(list(session.attempts.values()))
        if self._runtime.clean_up(session):
            self._close(session)

    def _close(self, session: ControllerSession) -> None:
        session.state = SESSION_TRANSITIONS[session.state, "close"]
        del self._sessions[session.controller], self._reporters[session]
        peer, session.peer = session.peer, None
        if peer is not None:
            peer.send([m.Leaving(session.killed)])
            peer.close()


def _named(session: ControllerSession, tasks: Iterable[m.Key]) -> list[Attempt]:
    return [session.attempts[key] for key in dict.fromkeys(tasks) if key in session.attempts]


def _is_backed_up(attempt: Attempt, now: float) -> bool:
    """Whether its output must wait for the controller or, where no controller takes it, for the disk."""
    session, spools = attempt.family.session, [stream.spool for stream in (attempt.streams or {}).values()]
    if session.is_reporting and now < session.lease and attempt.stop_request is None:
        return any(spool.end - spool.start >= PAUSE_BYTES for spool in spools)
    return any(spool.unwritten >= PAUSE_BYTES for spool in spools)
