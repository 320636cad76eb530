"""Counts afresh all that the agent's core keeps count of. It looks at every attempt, so it is for tests."""

from collections.abc import Collection

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.model import Session


def validate(sessions: Collection[Session], capacity: Capacity) -> None:
    capacity.validate([lane for session in sessions for lane in session.lanes])
    for session in sessions:
        assert session.peer is not None or not session.resumed
        assert session.used_cpus == sum(lane.family.profile.cpus for lane in session.lanes), "CPUs are miscounted"
        in_lanes = []
        for lane in session.lanes:
            assert lane.attempts, "an empty lane is kept open"
            assert all(attempt.lane is lane and attempt.family is lane.family for attempt in lane.attempts)
            # An abandoned attempt stays in its lane until its processes have gone.
            in_lanes += [
                attempt
                for attempt in lane.attempts
                if session.attempts.get((lane.family.job, attempt.task)) is attempt or not attempt.verdict
            ]
        ended = [attempt for attempt in session.attempts.values() if attempt.ending is not None]
        elsewhere = [*session.preparing, *session.waiting, *ended]
        assert all(attempt.lane is None for attempt in elsewhere)
        placed = in_lanes + elsewhere
        assert len(placed) == len(session.attempts), "an attempt is in two places, or in none"
        assert set(placed) == set(session.attempts.values())
