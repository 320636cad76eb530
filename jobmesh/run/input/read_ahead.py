"""Input that is needed again, or later, and may be too much for memory."""

import marshal
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

from jobmesh.frontend.grouped_output import append_to_spool
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import Spool

_T = TypeVar("_T")
_BATCH = 1000
MOST_READ_AHEAD = 10_000_000


class SpooledList(Generic[_T]):
    """A list of bytes, numbers and plain tuples that only grows."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._extents: list[tuple[int, int]] = []
        self._newest: list[_T] = []

    def __len__(self) -> int:
        return len(self._extents) * _BATCH + len(self._newest)

    def append(self, item: _T) -> None:
        self._newest.append(item)
        if len(self._newest) == _BATCH:
            data = marshal.dumps(self._newest)
            append_to_spool(self._spool, data)
            self._extents.append((self._spool.end - len(data), len(data)))
            self._newest = []

    def some_from(self, position: int) -> list[_T]:
        batch, within = divmod(position, _BATCH)
        items = marshal.loads(self._spool.read(*self._extents[batch])) if batch < len(self._extents) else self._newest
        return items[within:]

    def __iter__(self) -> Iterator[_T]:
        position = 0
        while items := self.some_from(position):
            position += len(items)
            yield from items


class ReadAhead(Generic[_T]):
    """Reads on in a thread of its own, so that the total is known long before the last task is added."""

    def __init__(self, items: Iterator[_T]) -> None:
        self._read: SpooledList[_T] = SpooledList()
        self._taken = 0
        self._most_ahead: float = MOST_READ_AHEAD
        self._ended = False
        self._error: JobmeshError | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, args=[items], daemon=True).start()

    def __len__(self) -> int:
        """How many have been read so far."""
        return len(self._read)

    def total(self) -> int:
        with self._changed:
            self._most_ahead = float("inf")
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended)
        return len(self._read)

    def _drain(self, items: Iterator[_T]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._read.append(item)
                    ahead = len(self._read) - self._taken
                    if ahead == 1:
                        self._changed.notify_all()
                    elif ahead >= self._most_ahead:
                        self._changed.wait()
        except JobmeshError as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def __iter__(self) -> Iterator[_T]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or len(self._read) > self._taken)
                items = self._read.some_from(self._taken)
                self._taken += len(items)
                self._changed.notify_all()
            if not items:
                break
            yield from items
        if self._error:
            raise self._error
