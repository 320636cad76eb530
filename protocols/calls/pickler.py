"""cloudpickle, without copies of large buffers. Only callers and workers import this."""

import marshal
import pickle
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from jobmesh.protocols.calls import MAX_PICKLE_BYTES, Piece
from jobmesh.protocols.errors import JobmeshError

SEPARATE_BYTES = 2**20  # a buffer of this size stays outside the pickle
# How to make a new lock of each type: in a variable, each worker has its own, as in a pool.
LOCKS: dict[type, Callable[[], object]] = {type(make()): make for make in (threading.Lock, threading.RLock)}
Memo = dict[int, tuple[int, object]]  # by id, the index that an object has in the unpickler too, and the object

sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()  # by token


def sent_class(token: int) -> type:
    """Were a class sent back by value, cloudpickle would replace the methods of the caller's own with copies."""
    return sent_classes[token]


class OutOfRoom(BaseException):
    """No Exception, so that a `__reduce__` cannot take it for its own."""


class CallOnLoad:
    """Unpickles as the result of a call."""

    def __init__(self, *reduced: object) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class _Sink:
    def __init__(self, what: str) -> None:
        self.what = what
        self.pieces: list[Piece] = []
        self.buffers: list[Piece] = []
        self.room = self.allowance = 0  # for the pieces, and for them and the buffers

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        piece = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.room -= len(piece)
        if self.room < 0:
            raise OutOfRoom
        self._keep(piece, self.pieces)

    def _keep(self, piece: Piece, kept: list[Piece]) -> None:
        self.allowance -= len(piece)
        if self.allowance < 0:
            raise JobmeshError(f"the pickled {self.what} is past the limit of 2 GiB: pass it in a file")
        kept.append(piece)

    def keeps_inside(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= SEPARATE_BYTES:
            self._keep(view, self.buffers)
        return len(view) < SEPARATE_BYTES


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Meant for reuse: making one costs more than a small pickle does."""

    def __init__(self, what: str = "call") -> None:
        self._sink = _Sink(what)
        super().__init__(self._sink, 5, self._sink.keeps_inside)

    def split(self, *values: object, room: int = 2**62) -> tuple[list[list[Piece]], list[Piece]]:
        """Each value's pickle in pieces, and the buffers of all. Raises OutOfRoom if the pieces need more room.

        A later pickle refers to the objects of an earlier one, so one unpickler must load them in turn.
        """
        sink, pickles = self._sink, []
        sink.room, sink.allowance = room, MAX_PICKLE_BYTES
        try:
            for value in values:
                self.dump(value)
                pickles.append(sink.pieces)
                sink.pieces = []
            return pickles, sink.buffers
        finally:
            sink.pieces, sink.buffers = [], []
            # Clearing a memo keeps its table, which every later pickle would then pay for.
            self.memo: Memo = {}
            self.globals_ref.clear()

    def contents(self, value: object, room: int) -> list[Piece]:
        """Its pickle and buffers, only to be compared. Raises OutOfRoom if they need more room."""
        (pieces,), buffers = self.split(value, room=room)
        if sum(map(len, pieces + buffers)) > room:
            raise OutOfRoom
        return pieces + buffers

    def reducer_override(self, value: object) -> Any:
        if type(value) is types.CodeType:
            # This keeps the file's name for tracebacks. Version 2 gives equal code equal bytes.
            return marshal.loads, (marshal.dumps(value, 2),)
        return super().reducer_override(value)
