"""How a call ended, as bytes: a pickle of its result, or one of the kinds that a letter introduces."""

import marshal
import pickle
from itertools import accumulate
from typing import Any, NamedTuple

from jobmesh.protocols.calls import LENGTH_BYTES, YIELDED, Piece

PLAIN = 0x80  # the first byte of any pickle
RAISED, UNLOADABLE = b"E", b"U"  # the second if the node lacks a module, and so the function has not started
_ALIGNMENT = 64


class Raised(NamedTuple):
    pickled: bytes  # a record of the exception; empty if it does not survive pickling
    summary: str
    traceback: str

    def pack(self, kind: bytes) -> bytes:
        return kind + marshal.dumps(tuple(self))

    @classmethod
    def unpack(cls, record: Piece) -> "Raised":
        return cls(*marshal.loads(record[1:]))


def is_raised(record: Piece) -> bool:
    return record[:1] in (RAISED, UNLOADABLE)


def is_unloadable(record: Piece) -> bool:
    return record[:1] == UNLOADABLE


def bare_exception(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    return error


def with_buffers(pieces: list[Piece], buffers: list[Piece]) -> list[Piece]:
    """The buffers are aligned, so that arrays can use them where they lie."""
    sizes = marshal.dumps([sum(map(len, pieces)), *map(len, buffers)])
    record: list[Piece] = [b"B", len(sizes).to_bytes(LENGTH_BYTES, "little"), sizes, *pieces]
    offset = sum(map(len, record))
    for buffer in buffers:
        record += [bytes(-offset % _ALIGNMENT), buffer]
        offset += -offset % _ALIGNMENT + len(buffer)
    return record


def load(record: Piece) -> Any:
    """The result in a record that is not `Raised`."""
    if record[0] == PLAIN:
        return pickle.loads(record)
    view = memoryview(record)
    start = 1 + LENGTH_BYTES + int.from_bytes(view[1 : 1 + LENGTH_BYTES], "little")
    first, *sizes = marshal.loads(view[1 + LENGTH_BYTES : start])
    ends = list(accumulate(sizes, lambda end, size: end + -end % _ALIGNMENT + size, initial=start + first))
    buffers = [view[end - size : end] for end, size in zip(ends[1:], sizes, strict=True)]
    return pickle.loads(view[start : start + first], buffers=buffers)


def take_records(value: bytearray) -> tuple[list[bytearray], bool]:
    """Removes the whole records from the front of a chunk's value. Stops after `YIELDED`, and says whether it has."""
    records = []
    offset, size = 0, len(value)
    while (start := offset + LENGTH_BYTES) <= size:
        end = start + int.from_bytes(value[offset:start], "little")
        if end > size:
            break
        records.append(value[start:end])
        offset = end
    has_yielded = value.startswith(YIELDED, offset)
    del value[: start if has_yielded else offset]
    return records, has_yielded
