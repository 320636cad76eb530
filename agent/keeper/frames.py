"""How the agent talks to its own processes, which run the same Python: marshalled tuples, and tickets.

A keeper or worker is sent tasks ahead of time, but may start one only after it has read that task's
ticket from a socket. The agent can read the same socket. So it takes unstarted tasks back at once, with
no race, and without the help of a process that may be busy for hours.
"""

from __future__ import annotations

import _socket
import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Frame = Any  # a tuple of plain data, which the reader of each channel declares

TICKET_BYTES = 8
_TUPLE_MARKS = b")\xa9"  # how marshal begins a short tuple


def frame(*fields: Any) -> bytes:
    body = marshal.dumps(fields)
    return len(body).to_bytes(4, "little") + body


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        """Raises ValueError at anything else, such as what a user's function has written to its worker's socket."""
        buffer = self._buffer
        buffer += data
        frames = []
        start, size = 0, len(buffer)
        while start + 4 < size:
            if buffer[start + 4] not in _TUPLE_MARKS:
                raise ValueError("no frame starts so")
            end = start + 4 + int.from_bytes(buffer[start : start + 4], "little")
            if end > size:
                break
            try:
                frames.append(marshal.loads(memoryview(buffer)[start + 4 : end]))
            except (EOFError, TypeError, MemoryError, SystemError) as error:
                raise ValueError(f"a damaged frame: {error}") from None
            start = end
        del buffer[:start]
        return frames


def take_ticket(tickets: _socket.socket) -> int | None:
    try:
        ticket = tickets.recv(TICKET_BYTES, _socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    return int.from_bytes(ticket, "little") if ticket else None
