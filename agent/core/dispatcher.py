"""Shares the node's slots among the sessions, and keeps each busy lane fed.

Short tasks are queued on a lane behind the one that runs, so that the slot never waits for the agent.
They are taken back as soon as a slot stands idle, or another session wants its share.
"""

import math
from collections.abc import Callable, Collection

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.model import Attempt, ControllerSession, Lane, Runtime
from jobmesh.agent.core.states import ACTIVE, ATTEMPT_TRANSITIONS, RUNNING, WAITING

QUEUED_SECONDS = 0.03  # of work, behind each running task
MOST_QUEUED = 1024
MOST_OPENED = 32  # lanes in one turn: each may cost a fork, and heartbeats must go on meanwhile


class Dispatcher:
    def __init__(
        self,
        capacity: Capacity,
        runtime: Runtime,
        sessions: Collection[ControllerSession],
        began: Callable[[Lane, float], None],
    ) -> None:
        self._capacity, self._runtime, self._sessions, self._began = capacity, runtime, sessions, began
        self._turn = 0
        self.has_more_to_open = False
        self.to_refill: dict[Lane, None] = {}  # lanes that have moved on since the last dispatch
        self._with_queue: dict[Lane, None] = {}  # lanes that may have attempts queued

    def dispatch(self, now: float) -> list[tuple[Lane, list[Attempt]]]:
        """Returns what to hand to runners. The caller does so after it has announced the starts."""
        if self._with_queue and self._is_uneven():
            for lane in list(self._with_queue):
                self.take_back(lane)
        wanting = [s for s in self._sessions if s.waiting and s.state is ACTIVE and now < s.lease]
        # Only a session that has the node to itself may keep a lane from one task to the next.
        alone = wanting[0] if len(wanting) == 1 else None
        if alone is not None and alone.used_cpus > alone.slots:  # Its share has shrunk.
            alone = None
        starts: dict[Lane, list[Attempt]] = {}
        for lane in list(self.to_refill):
            if not lane.attempts:
                if alone is not None and alone.waiting and alone.waiting[0].family is lane.family:
                    starts[lane] = [self._begin(lane, now)]
                else:
                    self.close(lane)
        room = MOST_OPENED
        while room and wanting and self._capacity.free_cpus > 0 and (opened := self._open(wanting)):
            starts[opened] = [self._begin(opened, now)]
            room -= 1
        self.has_more_to_open = not room
        if alone is not None and room:
            for lane in (*self.to_refill, *starts):
                if alone.waiting and lane in alone.lanes and (queued := self._top_up(lane, alone)):
                    starts.setdefault(lane, []).extend(queued)
        self.to_refill.clear()
        return list(starts.items())

    def _is_uneven(self) -> bool:
        """Whether a slot would stand idle while attempts are queued on another."""
        if self._capacity.free_cpus <= 0 and all(lane.attempts for lane in self.to_refill):
            return False
        for lane in [lane for lane in self._with_queue if len(lane.attempts) < 2]:
            del self._with_queue[lane]
        if not self._with_queue:
            return False
        family = next(iter(self._with_queue)).family
        idle = sum(lane.family.profile.cpus for lane in self.to_refill if not lane.attempts)
        session = family.session
        room = min(self._capacity.free_cpus, session.slots - session.used_cpus) + idle
        return room >= family.profile.cpus and not session.waiting

    def _open(self, wanting: list[ControllerSession]) -> Lane | None:
        if len(wanting) > 1:
            wanting.sort(key=lambda session: (session.used_cpus, session.last_served))
        for session in wanting:
            if not session.waiting:
                continue
            family = session.waiting[0].family
            cpus = family.profile.cpus
            if session.used_cpus + cpus > session.slots or not self._capacity.has_extras_for(family):
                continue
            if cpus > self._capacity.free_cpus:
                return None  # This session is next, so narrower tasks must not take the slots that it waits for.
            lane = self._capacity.take(family)
            session.used_cpus += cpus
            session.lanes[lane] = None
            lane.runner = self._runtime.runner(lane)
            if family.movable:
                lane.runner.lease(session.lease)
            return lane
        return None

    def _begin(self, lane: Lane, now: float) -> Attempt:
        session = lane.family.session
        self._turn += 1
        session.last_served = self._turn
        attempt = session.waiting.popleft()
        attempt.lane = lane
        lane.attempts.append(attempt)
        self._began(lane, now)
        return attempt

    def _top_up(self, lane: Lane, session: ControllerSession) -> list[Attempt]:
        family, waiting = lane.family, session.waiting
        if family.mean_seconds is None or not lane.attempts or lane.attempts[0].state is not RUNNING:
            return []
        depth = min(MOST_QUEUED, int(QUEUED_SECONDS / (family.mean_seconds + 1e-6)))
        if len(lane.attempts) - 1 > depth // 2:
            return []
        share = math.ceil(len(waiting) / len(session.lanes))
        queued = []
        for _ in range(min(share, depth + 1 - len(lane.attempts))):
            if waiting[0].family is not family or not waiting[0].queueable:
                break
            attempt = waiting.popleft()
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "queue"]
            attempt.lane = lane
            queued.append(attempt)
        if queued:
            lane.attempts.extend(queued)
            self._with_queue[lane] = None
        return queued

    def take_back(self, lane: Lane) -> None:
        self._with_queue.pop(lane, None)
        self.requeue(lane, lane.runner.take_back())

    def take_back_queued(self, session: ControllerSession) -> None:
        for lane in [lane for lane in self._with_queue if lane.family.session is session]:
            self.take_back(lane)

    def requeue(self, lane: Lane, count: int) -> None:
        """Moves a lane's last attempts, which have not started, back to the front of their session's queue."""
        for _ in range(count):
            attempt = lane.attempts.pop()
            attempt.state = ATTEMPT_TRANSITIONS[attempt.state, "take back"]
            attempt.lane = attempt.started = None
            if attempt.state is WAITING:
                lane.family.session.waiting.appendleft(attempt)
        if count:
            self.to_refill[lane] = None

    def close(self, lane: Lane) -> None:
        session = lane.family.session
        del session.lanes[lane]
        session.used_cpus -= lane.family.profile.cpus
        self._capacity.give_back(lane)
        self._with_queue.pop(lane, None)
        self.to_refill.pop(lane, None)
        lane.runner.release()
