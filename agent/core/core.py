"""The agent's sessions with its controllers, with no reactor, socket, process or clock of its own.

The shell reports facts here, and the runtime reports its own to the supervisor. Each fact asks for a `flush`, which
the shell calls once for all that a turn of its reactor has brought.

A session's lease is renewed only by the echo of one of its own beats, and counts from when that beat was
sent. So it always ends before the controller's patience does, however the link has failed.
"""

from collections.abc import Callable, Iterable
from functools import partial

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.model import NEVER, Attempt, ControllerSession, Family, ForcedEnd, Lane, Peer, Runtime
from jobmesh.agent.core.reporter import Reporter
from jobmesh.agent.core.states import ATTEMPT_TRANSITIONS, CLEANING_UP, ENDED, SESSION_TRANSITIONS
from jobmesh.agent.core.supervisor import Supervisor
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.heartbeats import HOLD_SECONDS, LEASE_MARGIN_SECONDS, STANDING_HOLD_SECONDS
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import CANCELLED
from jobmesh.protocols.system.signals import linux_number

_INPUT_ENDED = -1  # in the place of an offset


class AgentCore:
    def __init__(
        self,
        capacity: Capacity,
        make_runtime: Callable[[Supervisor], Runtime],
        new_token: Callable[[], str],
        request_flush: Callable[[], object],
    ) -> None:
        self._capacity, self._new_token, self._request_flush = capacity, new_token, request_flush
        self.sessions: dict[str, ControllerSession] = {}
        self._reporters: dict[ControllerSession, Reporter] = {}
        self.supervisor = Supervisor(capacity, self._reporters, make_runtime, request_flush)
        self._runtime, self._dispatcher = self.supervisor.runtime, self.supervisor.dispatcher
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
            m.BlobData: lambda session, message, now: self._runtime.received(session, message),
            m.NoBlob: lambda session, message, now: self._runtime.received(session, message),
            m.Release: self._release,
            m.Dismiss: lambda session, message, now: self.end(session),
        }

    # Links.

    def beat(self, session: ControllerSession, now: float) -> m.Beat:
        return m.Beat(now, session.echoed, session.round_trip)

    def resize(self, slots: int) -> None:
        self._request_flush()
        self._capacity.resize(slots)

    def engage(self, peer: Peer, message: m.Engage, now: float) -> ControllerSession:
        self._request_flush()
        session = self.sessions.get(message.controller)
        if session is None:
            session = self.sessions[message.controller] = ControllerSession(message.controller, self._new_token())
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
            peer.send([m.Inventory(session.token, now, held, sorted({job for job, _ in session.families}))])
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
            self.supervisor.unpause_if_possible(lane, now)
        irreplaceable = any(not attempt.family.movable for attempt in session.attempts.values())
        if closed_by_peer and not session.standing and not (irreplaceable and m.has_orphan_reaper(session.reach)):
            # A stalled controller keeps its link open. This one has probably died, unless it dials again.
            session.give_up_at = min(session.give_up_at, now + session.patience)
        if closed_by_peer and session.standing and session.reach == "local" and now < session.lease:
            # Nothing has replaced its attempts yet, and a controller on this machine now moves none until we answer.
            self.supervisor.renew_lease(session, session.give_up_at, now)
        self.supervisor.wake_by(session.give_up_at)

    def end(self, session: ControllerSession) -> None:
        """Kills the session's tasks. Results that were reached already are still handed in."""
        self._request_flush()
        if not session.is_ending:
            session.state = SESSION_TRANSITIONS[session.state, "end"]
            self._kill_unfinished(session)

    def _kill_unfinished(self, session: ControllerSession) -> None:
        unfinished = [attempt for attempt in session.attempts.values() if attempt.state is not ENDED]
        self.supervisor.abandon(unfinished)
        have_started = [attempt for attempt in unfinished if attempt.lane or attempt.result]
        session.killed += [(attempt.family.job, attempt.task) for attempt in have_started]

    def _put_off_giving_up(self, session: ControllerSession, now: float) -> None:
        session.give_up_at = now + (STANDING_HOLD_SECONDS if session.standing else HOLD_SECONDS)
        self.supervisor.wake_by(session.give_up_at)

    def _resume(self, session: ControllerSession, message: m.Resume, now: float) -> None:
        kept = {(job, task): offsets for job, task, offsets in message.kept}
        # Before the lease is renewed: a replaced attempt must never wake.
        self.supervisor.abandon([attempt for key, attempt in session.attempts.items() if key not in kept])
        for key, attempt in session.attempts.items():
            self._reporters[session].resume(attempt, kept[key])
        session.state = SESSION_TRANSITIONS[session.state, "resume"]
        self._echo(session, m.Echo(message.stamp, message.patience), now)
        self._runtime.resumed(session)

    def _echo(self, session: ControllerSession, message: m.Echo, now: float) -> None:
        if not session.is_reporting or message.stamp < session.echoed:
            return
        lease = message.stamp + message.patience - min(LEASE_MARGIN_SECONDS, message.patience / 4)
        if session.lease < now and lease <= now:
            return
        session.echoed, session.patience = message.stamp, message.patience
        session.round_trip = now - message.stamp
        self._put_off_giving_up(session, now)
        self.supervisor.renew_lease(session, lease, now)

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
                self.supervisor.abandon([earlier])
            attempt = session.attempts[job, task] = Attempt(family, task, number, payload, blobs, queueable)
            if self._runtime.prepare(attempt):
                attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "prepare"]
                session.waiting.append(attempt)

    def _recall(self, session: ControllerSession, message: m.Recall, now: float) -> None:
        self._dispatcher.take_back_queued(session)
        reporter = self._reporters[session]
        unstarted = [attempt for attempt in _named(session, message.tasks) if not (attempt.lane or attempt.result)]
        attempts = [attempt for attempt in unstarted if attempt not in reporter.announced]
        self.supervisor.abandon(attempts)
        reporter.returned = (reporter.returned or []) + [(a.family.job, a.task, a.number) for a in attempts]

    def _stop_tasks(self, session: ControllerSession, message: m.Stop, now: float) -> None:
        self.supervisor.stop(_named(session, message.tasks), ForcedEnd(CANCELLED), message.grace)

    def _limit_time(self, session: ControllerSession, message: m.TimeLimit, now: float) -> None:
        for job, task in message.tasks:
            if (lane := _lane_running(session, job, task)) and lane.counted_from + message.seconds < lane.deadline:
                self.supervisor.set_deadline(lane, message.seconds)

    def _signal(self, session: ControllerSession, message: m.Signal, now: float) -> None:
        if lane := _lane_running(session, message.job, message.task):
            name = message.name
            lane.runner.signal(linux_number(name) if isinstance(name, str) else name, message.below)

    def _input(self, session: ControllerSession, message: m.Input, now: float) -> None:
        if lane := _lane_running(session, message.job, message.task):
            attempt = lane.attempts[0]
            if message.offset == attempt.input_offset:
                attempt.input_offset = message.offset + len(message.data) if message.data else _INPUT_ENDED
                lane.runner.write(message.data)
                if not message.data:
                    self.supervisor.consumed(lane)
            elif attempt.input_offset in (_INPUT_ENDED, attempt.input_consumed):
                self.supervisor.consumed(lane)

    def _stored(self, session: ControllerSession, message: m.Stored, now: float) -> None:
        for attempt in self._reporters[session].stored(message.report):
            if attempt.lane is not None:
                self.supervisor.unpause_if_possible(attempt.lane, now)

    def _release(self, session: ControllerSession, message: m.Release, now: float) -> None:
        if message.blob is None:
            for key in [key for key in session.families if key[0] == message.job]:
                del session.families[key]
        self._runtime.received(session, message)

    # Acting.

    def flush(self, now: float) -> None:
        if now >= self.supervisor.wake_at:
            self._check_deadlines(now)
        starts = self._dispatcher.dispatch(now)
        if self._dispatcher.has_more_to_open:
            self.supervisor.wake_at = now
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

        assert list(self._reporters) == list(self.sessions.values())
        validate(self.sessions.values(), self._capacity)

    def _check_deadlines(self, now: float) -> None:
        self.supervisor.confirm_terminated(now)
        for session in self.sessions.values():
            if now >= session.give_up_at:
                session.state = SESSION_TRANSITIONS[session.state, "give up"]
                session.give_up_at = NEVER
                self._kill_unfinished(session)
            self.supervisor.wake_by(session.give_up_at)
            self.supervisor.check_lanes(session, now)

    def _clean_up_if_done(self, session: ControllerSession) -> None:
        if session.state is CLEANING_UP or (session.is_reporting and session.attempts):
            return
        session.state = SESSION_TRANSITIONS[session.state, "clean up"]
        session.killed += session.attempts
        self.supervisor.abandon(list(session.attempts.values()))
        if self._runtime.clean_up(session, partial(self._cleaned_up, session)):
            self._close(session)

    def _cleaned_up(self, session: ControllerSession) -> None:
        self._request_flush()
        self._close(session)

    def _close(self, session: ControllerSession) -> None:
        session.state = SESSION_TRANSITIONS[session.state, "close"]
        del self.sessions[session.controller], self._reporters[session]
        peer, session.peer = session.peer, None
        if peer is not None:
            peer.send([m.Leaving(session.killed)])
            peer.close()


def _named(session: ControllerSession, tasks: Iterable[m.Key]) -> list[Attempt]:
    return [session.attempts[key] for key in dict.fromkeys(tasks) if key in session.attempts]


def _lane_running(session: ControllerSession, job: int, task: int) -> Lane | None:
    attempt = session.attempts.get((job, task))
    return attempt.lane if attempt and attempt.lane and attempt.lane.attempts[0] is attempt else None
