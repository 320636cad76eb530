"""Counts afresh all that the agent's core keeps count of. It looks at every attempt, so it is for tests."""

from collections.abc import Collection

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.model import ControllerSession
from jobmesh.agent.core.states import ABANDONED, ENDED, QUEUED, RUNNING, STOPPING, TERMINATED, UNLINKED, WAITING


def validate(sessions: Collection[ControllerSession], capacity: Capacity) -> None:
    capacity.validate([lane for session in sessions for lane in session.lanes])
    for session in sessions:
        assert session.is_ending or (session.peer is None) == (session.state is UNLINKED)
        assert session.used_cpus == sum(lane.family.profile.cpus for lane in session.lanes), "CPUs are miscounted"
        placed = list(session.waiting)
        assert all(attempt.state is WAITING and attempt.lane is None for attempt in placed)
        for lane in session.lanes:
            assert lane.attempts, "an empty lane is kept open"
            for position, attempt in enumerate(lane.attempts):
                assert attempt.lane is lane and attempt.family is lane.family
                assert attempt.state in (QUEUED if position else RUNNING, STOPPING, ABANDONED)
            # An abandoned attempt stays in its lane until its processes have gone.
            placed += [attempt for attempt in lane.attempts if attempt.state is not ABANDONED]
        for attempt in session.attempts.values():
            assert (attempt.result is not None) == (attempt.state in (TERMINATED, ENDED))
            if attempt.is_preparing or attempt.result is not None:
                assert attempt.lane is None
                placed.append(attempt)
        assert len(placed) == len(session.attempts), "an attempt is in two places, or in none"
        assert set(placed) == set(session.attempts.values())
