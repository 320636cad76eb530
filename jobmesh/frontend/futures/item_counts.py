"""Has the controller count a job in items, where a task is a chunk of several."""

from collections import Counter, defaultdict

from jobmesh.protocols.messages.client_messages import Recount
from jobmesh.protocols.messages.tasks import CANCELLED, Result


class ItemCounts:
    """What has yet to be told, by profile."""

    def __init__(self) -> None:
        self._changes: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._not_retried: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, profile: int, changes: dict[str, int], not_retried: int | None) -> None:
        self._changes[profile].update(changes)
        if not_retried is not None:
            self._not_retried[profile].append(not_retried)

    def take(self) -> list[Recount]:
        # The garbage collector may abandon a map, and so add to them, at any moment.
        changes, self._changes = self._changes, defaultdict(Counter)
        not_retried, self._not_retried = self._not_retried, defaultdict(list)
        return [
            Recount(profile, **counts, not_retried=not_retried.get(profile, []))
            for profile, counts in changes.items()
            if any(counts.values()) or profile in not_retried
        ]


def counted_as(result: Result) -> str:
    if result.succeeded:
        return "succeeded"
    return "cancelled" if result.outcome == CANCELLED else "failed"
