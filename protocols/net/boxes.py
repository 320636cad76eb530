"""AMP boxes on the wire, and the stream of messages that `Batch` boxes carry.

AMP's own parser costs ten times as much a box, and lets a box grow without end. So a link cuts its input into
boxes here, and hands AMP only whole ones, and none of the kinds that come all the time.
"""

import struct
from collections.abc import Iterator
from typing import Any

from jobmesh.protocols.messages.codec import MAX_MESSAGE_BYTES, Misfit, unpack_untrusted

MAX_VALUE_BYTES = 2**16 - 1
HEADS = {name: b"\0\x08_command\0\x05%s\0\x04data" % name for name in (b"Batch", b"Pulse", b"Probe", b"Taken")}
BATCH, PULSE, PROBE, TAKEN = _HEADS = tuple(HEADS.values())
_HEAD_BYTES = len(BATCH)
_MAX_KEYS, _MAX_KEY_BYTES = 8, 255
_SHORT, _LONG = struct.Struct("!H"), struct.Struct("!I")


def box(head: bytes, data: bytes | memoryview) -> tuple[bytes | memoryview, ...]:
    """In pieces, the bytes that AMP's `callRemote` would write."""
    return head, _SHORT.pack(len(data)), data, b"\0\0"


def with_length(packed: bytes) -> tuple[bytes, bytes]:
    """A message as the stream holds it."""
    return _LONG.pack(len(packed)), packed


class BoxReader:
    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> Iterator[tuple[bytes, memoryview]]:
        """Yields one of the `HEADS` with its data, or nothing with any other whole box. Raises Misfit."""
        data, at = self._unfinished + data, 0
        view, size = memoryview(data), len(data)
        while at < size:
            head, start = data[at : at + _HEAD_BYTES], at + _HEAD_BYTES + 2
            end = start + int.from_bytes(data[start - 2 : start], "big")
            if head in _HEADS and data[end : end + 2] == b"\0\0":
                yield head, view[start:end]
                at = end + 2
            elif end := _end_of_box(data, at):
                yield b"", view[at:end]
                at = end
            else:
                break
        self._unfinished = data[at:]


def _end_of_box(data: bytes, at: int) -> int:
    """0 if it has not all come."""
    for index in range(2 * _MAX_KEYS + 1):
        if at + 2 > len(data):
            return 0
        (length,), is_key = _SHORT.unpack_from(data, at), index % 2 == 0
        if is_key and length > _MAX_KEY_BYTES:
            raise Misfit("it is no AMP box")
        at += 2 + length
        if is_key and not length:
            return at
    raise Misfit("it is an oversized AMP box")


class StreamReader:
    """Each message follows its length. So it is parsed once, when it is whole, and refused before it fills memory."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """Returns the messages that are now whole, unpacked. Raises Misfit."""
        buffer, rows, at = self._buffer, [], 0
        buffer += data
        while at + 4 <= len(buffer):
            (length,) = _LONG.unpack_from(buffer, at)
            if length > MAX_MESSAGE_BYTES:
                raise Misfit(f"its {length:,} bytes are past the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
            if at + 4 + length > len(buffer):
                break
            with memoryview(buffer)[at + 4 : at + 4 + length] as packed:
                rows.append(unpack_untrusted(packed))
            at += 4 + length
        del buffer[:at]
        return rows
