"""The agent's bookkeeping, with no reactor, socket, process or clock of its own.

The shell reports facts through the public methods, and then calls `flush` once for all that a turn of
its reactor has brought. The core acts through the peers, the runtime and the runners.

A session's lease is renewed only by the echo of one of its own beats, and counts from when that beat was
sent. So it always ends before the controller's patience does, however the link has failed.
"""

from collections import deque
from collections.abc import Callable, Iterable

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.dispatcher import Dispatcher
from jobmesh.agent.core.model import BACKED_UP, NEVER, SUSPENDED, Attempt, Family, Lane, Peer, Runtime, Session, Stream
from jobmesh.agent.core.reporter import Reporter
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import spool_failure
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, TIMED_OUT, Profile
from jobmesh.protocols.system.signals import linux_number

PAUSE_BYTES = 3 * 2**18  # of one stream's unstored output: a task that writes faster than that is held up
# Whatever stops a whole job or service sends TERM to the tasks too, perhaps just before the agent.
DOUBT_SECONDS = 0.25
OVERDUE_SECONDS = 0.02  # between a time limit and the TERM
_TERMINATED = (-15, 128 + 15)
_ABANDONED = ("abandoned", "")  # the verdict on an attempt whose end is nobody's business


class AgentCore:
    def __init__(self, capacity: Capacity, runtime: Runtime, new_token: Callable[[], str]) -> None:
        self.sessions: dict[str, Session] = {}
        self.wake_at = NEVER  # when `flush` must be called, if nothing else happens
        self._capacity, self._runtime, self._new_token = capacity, runtime, new_token
        self._doubted: deque[tuple[float, Attempt]] = deque()
        self._reporters: dict[Session, Reporter] = {}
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

    # Links.

    def engage(self, peer: Peer, message: m.Engage, now: float) -> Session:
        session = self.sessions.get(message.controller)
        if session is None:
            session = self.sessions[message.controller] = Session(message.controller, self._new_token())
            self._reporters[session] = Reporter(session)
        if session.peer is not None and session.peer is not peer:
            session.peer.close()
        _, session.standing, session.name, session.slots, session.first_slot, session.reach = message
        session.peer, session.resumed = peer, False
        self._hold(session, now)
        self._reporters[session].restart()
        if not session.ending:
            self._dispatcher.take_back_queued(session)
            held = [
                (job, task, attempt.number, None if attempt.started is None else now - attempt.started)
                for (job, task), attempt in session.attempts.items()
            ]
            peer.send([m.Holding(session.token, now, held, sorted({job for job, _ in session.families}))])
        return session

    def received(self, session: Session, message: Message, now: float) -> None:
        if not session.ending or type(message) is m.Stored:
            self._handlers[type(message)](session, message, now)

    def beat(self, session: Session, now: float) -> m.Beat:
        return m.Beat(now, session.echoed, session.round_trip)

    def unlinked(self, session: Session, closed_by_peer: bool, now: float) -> None:
        session.peer, session.resumed = None, False
        self._unpause(session, now)
        irreplaceable = any(not attempt.family.movable for attempt in session.attempts.values())
        if closed_by_peer and not session.standing and not (irreplaceable and m.has_orphan_reaper(session.reach)):
            # A stalled controller keeps its link open. This one has probably died, unless it dials again.
            session.give_up_at = min(session.give_up_at, now + session.patience)
        if closed_by_peer and session.standing and session.reach == "local" and now < session.lease:
            # Nothing has replaced its attempts yet, and a controller on this machine now moves none until we answer.
            self._lease(session, session.give_up_at, now)
        self.wake_at = min(self.wake_at, session.give_up_at)

    def end(self, session: Session) -> None:
        """Kills the session's tasks. Results that were reached already are still handed in."""
        session.ending = True
        unfinished = [attempt for attempt in session.attempts.values() if attempt.ending is None or attempt.doubted]
        self._abandon(unfinished)
        session.killed += [
            (attempt.family.job, attempt.task) for attempt in unfinished if attempt.lane or attempt.doubted
        ]

    def tell(self, session: Session, message: Message) -> None:
        """Sends a message that may be lost with the link."""
        if session.resumed:
            self._reporters[session].others.append(message)

    def _hold(self, session: Session, now: float) -> None:
        session.give_up_at = now + (m.STANDING_HOLD_SECONDS if session.standing else m.HOLD_SECONDS)
        self.wake_at = min(self.wake_at, session.give_up_at)

    def _resume(self, session: Session, message: m.Resume, now: float) -> None:
        kept = {(job, task): offsets for job, task, offsets in message.kept}
        # Before the lease is renewed: a replaced attempt must never wake.
        self._abandon([attempt for key, attempt in session.attempts.items() if key not in kept])
        for key, attempt in session.attempts.items():
            self._reporters[session].resume(attempt, kept[key])
            attempt.announced = False
            self._reporters[session].started.append(attempt)
        session.resumed = True
        self._echo(session, m.Echo(message.stamp, message.patience), now)
        self._runtime.resumed(session)

    def _echo(self, session: Session, message: m.Echo, now: float) -> None:
        if not session.resumed or message.stamp < session.echoed:
            return
        lease = message.stamp + message.patience - min(m.LEASE_MARGIN_SECONDS, message.patience / 4)
        if session.lease < now and lease <= now:
            return
        session.echoed, session.patience, session.round_trip = message.stamp, message.patience, now - message.stamp
        self._hold(session, now)
        self._lease(session, lease, now)

    def _lease(self, session: Session, lease: float, now: float) -> None:
        earlier, session.lease = session.lease, lease
        for lane in session.lanes:
            if lane.family.movable:
                if earlier < now:
                    lane.hold(SUSPENDED, earlier)
                    lane.release(SUSPENDED, now)
                self.wake_at = min(self.wake_at, lane.deadline)
                lane.runner.lease(lease)

    # Orders.

    def _prepare(self, session: Session, message: m.Prepare, now: float) -> None:
        key = message.job, message.number
        if key not in session.families:
            profile = Profile(*message.profile)
            if profile.fault:
                raise JobmeshError(profile.fault)
            session.families[key] = Family(session, message.job, profile)

    def _assign(self, session: Session, message: m.Assign, now: float) -> None:
        job, profile, queueable, tasks = message
        if (family := session.families.get((job, profile))) is None:
            raise JobmeshError(f"Assign names profile {profile} of job {job}, which was never prepared")
        for task, number, payload, blobs in tasks:
            if (earlier := session.attempts.get((job, task))) and earlier.ending is None:
                self._abandon([earlier])
            attempt = session.attempts[job, task] = Attempt(family, task, number, payload, blobs, queueable)
            if (family.ready and not blobs) or self._runtime.prepare(attempt):
                session.waiting.append(attempt)
            else:
                session.preparing.add(attempt)

    def _recall(self, session: Session, message: m.Recall, now: float) -> None:
        self._dispatcher.take_back_queued(session)
        attempts = [
            attempt
            for key in message.tasks
            if (attempt := session.attempts.get(key)) and not (attempt.lane or attempt.ending or attempt.announced)
        ]
        self._abandon(attempts)
        reporter = self._reporters[session]
        reporter.returned = (reporter.returned or []) + [(a.family.job, a.task, a.number) for a in attempts]

    def _stop_tasks(self, session: Session, message: m.Stop, now: float) -> None:
        attempts = [attempt for key in message.tasks if (attempt := session.attempts.get(key))]
        self._stop(attempts, (CANCELLED, ""), message.grace)

    def _running(self, session: Session, job: int, task: int) -> Lane | None:
        attempt = session.attempts.get((job, task))
        return attempt.lane if attempt and attempt.lane and attempt.lane.attempts[0] is attempt else None

    def _limit_time(self, session: Session, message: m.TimeLimit, now: float) -> None:
        for job, task in message.tasks:
            if (lane := self._running(session, job, task)) and lane.counted_from + message.seconds < lane.deadline:
                self._set_deadline(lane, message.seconds)

    def _signal(self, session: Session, message: m.Signal, now: float) -> None:
        if lane := self._running(session, message.job, message.task):
            name = message.name
            lane.runner.signal(linux_number(name) if isinstance(name, str) else name, message.below)

    def _input(self, session: Session, message: m.Input, now: float) -> None:
        if lane := self._running(session, message.job, message.task):
            attempt = lane.attempts[0]
            if message.offset == attempt.input_offset:
                attempt.input_offset = message.offset + len(message.data) if message.data else -1
                lane.runner.write(message.data)
                if not message.data:
                    self.consumed(lane)
            elif attempt.input_offset == -1 or attempt.input_offset == attempt.input_consumed:
                self.consumed(lane)

    def _stored(self, session: Session, message: m.Stored, now: float) -> None:
        for attempt in self._reporters[session].stored(message.report):
            lane = attempt.lane
            if lane is not None and lane.paused and not _is_backed_up(attempt):
                self._read_on(lane, now)

    def _release(self, session: Session, message: m.Release, now: float) -> None:
        if message.blob is None:
            for key in [key for key in session.families if key[0] == message.job]:
                del session.families[key]
        self._runtime.received(session, message)

    # From the runtime and the runners.

    def prepared(self, attempt: Attempt, failure: tuple[str, str] | None = None) -> None:
        """`failure` is an outcome and its reason."""
        session = attempt.family.session
        if attempt in session.preparing:
            session.preparing.remove(attempt)
            if failure is None:
                session.waiting.append(attempt)
            else:
                self._conclude(attempt, failure[0], 126, 0.0, 0.0, 0, failure[1], b"")

    def output(self, lane: Lane, number: int, data: bytes, now: float) -> None:
        attempt = lane.attempts[0]
        session = lane.family.session
        if attempt.verdict and attempt.verdict[0] in (_ABANDONED[0], BROKEN):
            return
        if attempt.streams is None:
            attempt.streams = {}
        stream = attempt.streams.get(number) or attempt.streams.setdefault(number, Stream())
        try:
            stream.spool.append(data)
        except OSError as error:
            attempt.verdict = (BROKEN, spool_failure(error, session.name))
            self._stop([attempt], attempt.verdict, 0)
            return
        self._reporters[session].changed[attempt] = None
        if len(stream.spool) >= PAUSE_BYTES and session.resumed and now < session.lease and not attempt.verdict:
            lane.paused = True
            lane.hold(BACKED_UP, now)
            lane.runner.pause(True)
            self.wake_at = min(self.wake_at, session.lease)

    def held(self, lane: Lane, cause: str, is_held: bool, now: float) -> None:
        """The first attempt has begun or ceased to wait for us. That time does not count towards its limit."""
        lane.hold(cause, now) if is_held else lane.release(cause, now)
        if not lane.holds:
            self.wake_at = min(self.wake_at, lane.deadline)

    def kill(self, attempt: Attempt, outcome: str, reason: str) -> None:
        self._stop([attempt], (outcome, reason), 0)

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
        attempt, family = lane.attempts.popleft(), lane.family
        attempt.lane = None
        mean = family.mean_seconds
        family.mean_seconds = seconds if mean is None else mean + (seconds - mean) / 8
        if attempt.verdict is not _ABANDONED:
            if attempt.verdict:
                outcome, reason = attempt.verdict
            elif code in _TERMINATED:
                attempt.doubted = True
                self._doubted.append((now + DOUBT_SECONDS, attempt))
                self.wake_at = min(self.wake_at, now + DOUBT_SECONDS)
            self._conclude(attempt, outcome, code, seconds, cpu_seconds, peak_memory, reason, value)
        if lane.holds:
            if lane.paused:
                self._read_on(lane, now)
            lane.holds.clear()
        lane.deadline = NEVER
        self._dispatcher.to_refill[lane] = None
        if spent:
            self.runner_lost(lane)
        elif lane.attempts:
            self._began(lane, now)

    def runner_lost(self, lane: Lane) -> None:
        """The lane's runner is gone, and had started none of the attempts that the lane still holds."""
        stopped = [(attempt, attempt.verdict) for attempt in lane.attempts if attempt.verdict]
        self._dispatcher.requeue(lane, len(lane.attempts))
        self._dispatcher.close(lane)
        for attempt, verdict in stopped:
            self._stop([attempt], verdict, 0)

    # Acting.

    def flush(self, now: float) -> None:
        if now >= self.wake_at:
            self._check_deadlines(now)
        starts = self._dispatcher.dispatch(now)
        if self._dispatcher.has_more_to_open:
            self.wake_at = now
        for session, reporter in list(self._reporters.items()):
            if session.peer is not None and session.resumed and (messages := reporter.compose()):
                session.peer.send(messages)
            if session.ending and not session.lanes and not (session.resumed and session.attempts):
                self._close(session)
        # After the reports: a task that takes its node down must be known to have started.
        for lane, attempts in starts:
            lane.runner.start(attempts)

    def validate(self) -> None:
        """Raises AssertionError unless its counts agree with its attempts. Call it after `flush`."""
        from jobmesh.agent.core.invariants import validate

        assert list(self._reporters) == list(self.sessions.values())
        validate(self.sessions.values(), self._capacity)

    def _check_deadlines(self, now: float) -> None:
        while self._doubted and self._doubted[0][0] <= now:
            _, attempt = self._doubted.popleft()
            attempt.doubted, session = False, attempt.family.session
            if session.attempts.get((attempt.family.job, attempt.task)) is attempt:
                self._reporters[session].changed[attempt] = None
        self.wake_at = self._doubted[0][0] if self._doubted else NEVER
        for session in self.sessions.values():
            if now >= session.give_up_at:
                session.give_up_at, session.resumed = NEVER, False
                self.end(session)
            if now >= session.lease:
                self._unpause(session, now)
            self.wake_at = min(self.wake_at, session.give_up_at)
            for lane in list(session.lanes):
                profile = lane.family.profile
                if lane.paused:
                    self.wake_at = min(self.wake_at, session.lease)
                if lane.family.movable and session.lease <= min(now, lane.deadline):
                    continue  # Its clock has stopped, and the next echo sets it going.
                if lane.holds and lane.held_since < lane.deadline and not lane.overdue:
                    continue
                if now < lane.deadline:
                    self.wake_at = min(self.wake_at, lane.deadline)
                elif lane.attempts and not lane.overdue:
                    # If this process was stalled, news that the attempt ended in time may be waiting to be read.
                    lane.overdue, lane.deadline = True, now + OVERDUE_SECONDS
                    self.wake_at = min(self.wake_at, lane.deadline)
                elif lane.attempts:
                    lane.deadline = NEVER
                    verdict = TIMED_OUT, f"it ran past its time limit of {lane.limit:g} s"
                    self._stop([lane.attempts[0]], verdict, profile.timeout_grace)

    def _began(self, lane: Lane, now: float) -> None:
        attempt, family = lane.attempts[0], lane.family
        attempt.started = lane.counted_from = now
        self._reporters[family.session].started.append(attempt)
        if family.profile.timeout is not None:
            self._set_deadline(lane, family.profile.timeout)

    def _set_deadline(self, lane: Lane, limit: float) -> None:
        lane.limit, lane.deadline, lane.overdue = limit, lane.counted_from + limit, False
        self.wake_at = min(self.wake_at, lane.deadline)

    def _conclude(
        self,
        attempt: Attempt,
        outcome: str,
        code: int,
        seconds: float,
        cpu: float,
        memory: int,
        reason: str,
        value: bytes,
    ) -> None:
        job = attempt.family.job
        attempt.ending = (job, attempt.task, attempt.number, outcome, code, seconds, cpu, memory, reason, value)
        attempt.payload = b""
        self._reporters[attempt.family.session].changed[attempt] = None

    def _stop(self, attempts: Iterable[Attempt], verdict: tuple[str, str], grace: float) -> None:
        attempts = [attempt for attempt in attempts if attempt.ending is None]
        for lane in {attempt.lane: None for attempt in attempts if attempt.lane}:
            self._dispatcher.take_back(lane)
        unstarted = {attempt: None for attempt in attempts if attempt.lane is None}
        for attempt in attempts:
            if attempt.verdict is None or verdict is _ABANDONED:
                attempt.verdict = verdict
            if attempt.lane is None:
                if verdict is not _ABANDONED:
                    self._conclude(attempt, verdict[0], -9, 0.0, 0.0, 0, verdict[1], b"")
            elif attempt.lane.attempts[-1] is attempt:  # Or else it has ended, and the news is on its way.
                attempt.lane.paused = False
                attempt.lane.runner.pause(False)
                attempt.lane.runner.stop(grace)
        if unstarted:
            session = attempts[0].family.session
            session.preparing.difference_update(unstarted)
            waiting = [attempt for attempt in session.waiting if attempt not in unstarted]
            session.waiting.clear()
            session.waiting.extend(waiting)

    def _abandon(self, attempts: list[Attempt]) -> None:
        self._stop(attempts, _ABANDONED, 0)
        for attempt in attempts:
            session = attempt.family.session
            del session.attempts[attempt.family.job, attempt.task]
            self._reporters[session].changed.pop(attempt, None)
            attempt.announced = True
            for stream in (attempt.streams or {}).values():
                stream.spool.close()

    def _unpause(self, session: Session, now: float) -> None:
        """With no controller to take it, output goes to the disk."""
        for lane in session.lanes:
            if lane.paused:
                self._read_on(lane, now)

    def _read_on(self, lane: Lane, now: float) -> None:
        lane.paused = False
        self.held(lane, BACKED_UP, False, now)
        lane.runner.pause(False)

    def _close(self, session: Session) -> None:
        session.killed += session.attempts
        self._abandon(list(session.attempts.values()))
        del self.sessions[session.controller], self._reporters[session]
        self._runtime.closed(session)
        if session.peer is not None:
            session.peer.send([m.Leaving(session.killed)])
            session.peer.close()


def _is_backed_up(attempt: Attempt) -> bool:
    return any(len(stream.spool) >= PAUSE_BYTES for stream in (attempt.streams or {}).values())
