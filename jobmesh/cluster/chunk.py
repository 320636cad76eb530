"""Quick calls travel together in one task, a chunk, and each still has its own outcome. `submit` and `map` share this.

A chunk may end early: at a crash, or because its calls turn out slow. It then gives back those that it never started.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from jobmesh.cluster.errors import failure
from jobmesh.frontend.futures.relay import Relay
from jobmesh.protocols.calls import CHUNK_BUDGET_SECONDS, records
from jobmesh.protocols.messages.tasks import BROKEN, INLINE_BYTES, LOST, RAISED, VALUE, Result

CHUNK_SECONDS = 0.01  # of work in one chunk
MOST_CALLS, MOST_BYTES = 2048, 4 * INLINE_BYTES
Item = TypeVar("Item")  # what stands for one call
Outcome = bytearray | BaseException  # a record, or a failure that left none


class WorkerStreams:
    """Gathers a task's value, and shows its other streams. Most tasks send neither before they end."""

    node = ""
    _value: bytearray | None = None
    _relay: Relay | None = None

    def received(self, stream: int, data: bytes) -> None:
        if stream == VALUE:
            self._value = self._value or bytearray()
            self._value += data
        else:
            self._relay = self._relay or Relay()
            self._relay.feed(self.node, stream, data)

    def close_streams(self) -> bytearray:
        """Returns what is left of the value."""
        if self._relay is not None:
            self._relay.flush(self.node)
        value = self._value or bytearray()
        self._value = self._relay = None
        return value


class ChunkSizer:
    """Estimates how long a function's calls take, and so how many go into a chunk."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self.size = 1

    def note(self, seconds: float) -> None:
        """Takes the time of one call. Slower calls shrink the chunks at once, and quicker ones grow them by steps."""
        is_much_quicker = 8 * seconds <= self._seconds
        eased = self._seconds / 8 if is_much_quicker else (self._seconds + seconds) / 2
        self._seconds = max(seconds, eased)
        fitting = int(CHUNK_SECONDS / (self._seconds + 1e-7))
        self.size = max(1, min(fitting, 2 * self.size + 16, MOST_CALLS))


class Chunk(WorkerStreams, ABC, Generic[Item]):
    number = 0

    def __init__(self, owner: object, items: list[Item], sizer: ChunkSizer) -> None:
        self.owner, self._sizer = owner, sizer
        self.items = items  # those still without an outcome
        self.has_started = self._was_restarted = False
        self._outcome_count = 0

    @abstractmethod
    def _deliver(self, items: list[Item], outcomes: Sequence[Outcome]) -> None:
        """The items have been taken from the front of `self.items`."""

    @abstractmethod
    def _give_back(self, items: list[Item]) -> None:
        """The items have been taken from the end of `self.items`."""

    def running(self) -> bool:
        return self.has_started

    def started(self, node: str) -> None:
        self.node, self.has_started = node, True

    def restarted(self, reason: str) -> None:
        """A worker runs no call of a chunk's second attempt, since only the caller knows which have an outcome."""
        self.close_streams()
        self._was_restarted = True

    def received(self, stream: int, data: bytes) -> None:
        super().received(stream, data)
        if self._value:
            self._take_records(self._value)

    def ended(self, result: Result) -> None:
        self.node = result.node
        self._was_restarted |= result.attempts > 1
        value = self.close_streams()
        value += result.value
        self._take_records(value)
        if not (result.succeeded or result.cause == RAISED):
            self._blame(result)
        elif self._outcome_count:
            self._sizer.note(result.seconds / self._outcome_count)
        self._keep_only(0)

    def _take_records(self, value: bytearray) -> None:
        found, has_yielded = records.take_records(value)
        self._settle(found)
        if has_yielded:
            self._sizer.note(CHUNK_BUDGET_SECONDS)
            self._yielded()
            self._take_records(value)

    def _yielded(self) -> None:
        """The running call is slow, and the worker will start none after it."""
        self._keep_only(1)

    def _blame(self, result: Result) -> None:
        """A crash is the fault of the call that was running. What is the fault of none fails them all."""
        blamed = self.items if result.outcome in (BROKEN, LOST) else self.items[:1]
        self._settle([failure(result) for _ in blamed])

    def _settle(self, outcomes: Sequence[Outcome]) -> None:
        if outcomes:
            items = self.items[: len(outcomes)]
            del self.items[: len(outcomes)]
            self._outcome_count += len(outcomes)
            self._deliver(items, outcomes)

    def _keep_only(self, count: int) -> None:
        if rest := self.items[count:]:
            del self.items[count:]
            self._give_back(rest)
