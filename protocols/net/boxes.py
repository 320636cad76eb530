"""The AMP commands of a link, and the stream of messages that its `Batch` boxes carry."""

import re
import struct
from typing import ClassVar

from twisted.protocols import amp

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.codec import MAX_MESSAGE_BYTES, BadMessage, unpack_untrusted

_SHORT, _LONG = struct.Struct("!H"), struct.Struct("!I")


class Hello(amp.Command):
    response: ClassVar = [
        (b"role", amp.Unicode()),
        (b"greeting", amp.String()),
        (b"newest", amp.Integer(optional=True)),
        (b"more", amp.String(optional=True)),  # the fields of an agent's greeting that the first version lacks
        (b"knows", amp.String(optional=True)),  # the codes, each with its number of fields
    ]
    arguments: ClassVar = [(b"version", amp.Integer()), *response]
    errors: ClassVar = {JobmeshError: b"REFUSED"}


class _DataCommand(amp.Command):
    """These come all the time, so a link writes and takes their boxes itself, without AMP's Deferreds."""

    arguments: ClassVar = [(b"data", amp.String())]
    requiresAnswer = False


class Batch(_DataCommand):
    """The next piece of the sender's stream of messages."""


class Credit(amp.Command):
    """Lets the peer send this much more of its stream."""

    arguments: ClassVar = [(b"size", amp.Integer())]
    requiresAnswer = False


class Heartbeat(_DataCommand):
    """May carry one small message, ahead of the stream."""

    commandName = b"Pulse"


class Probe(_DataCommand):
    """Asks for a `Taken` at once, which tells the sender how long its stream takes to arrive."""


class Taken(_DataCommand):
    """Answers the oldest `Probe`."""


class Refuse(amp.Command):
    """Says why the link is about to be dropped. To send the same again would be of no use."""

    arguments: ClassVar = [(b"reason", amp.Unicode())]
    requiresAnswer = False


COMMANDS = {command.commandName: command for command in (Hello, Batch, Credit, Heartbeat, Probe, Taken, Refuse)}
BATCH, HEARTBEAT, PROBE, TAKEN = DATA_COMMANDS = b"Batch", b"Pulse", b"Probe", b"Taken"
_DATA_HEAD = re.compile(b"\0\x08_command\0\x05(%s)\0\x04data(..)" % b"|".join(DATA_COMMANDS), re.DOTALL)


def data_box(name: bytes, data: bytes | memoryview = b"") -> tuple[bytes | memoryview, ...]:
    """In pieces, the bytes that AMP's `callRemote` would write for one of the `DATA_COMMANDS`."""
    return b"\0\x08_command\0\x05", name, b"\0\x04data", _SHORT.pack(len(data)), data, b"\0\0"


def split_data_boxes(received: bytes) -> tuple[list[tuple[bytes, bytes]], bytes, bytes]:
    """Takes off the boxes, as `data_box` writes them, that these bytes begin with.

    Returns their names and data; the start of one more such box, if the bytes end in that; and any other rest.
    """
    found: list[tuple[bytes, bytes]] = []
    at = 0
    while head := _DATA_HEAD.match(received, at):
        end = head.end() + int.from_bytes(head[2], "big")
        if len(received) < end + 2:
            return found, received[at:], b""
        if not received.startswith(b"\0\0", end):
            break
        found.append((head[1], received[head.end() : end]))
        at = end + 2
    return found, b"", received[at:]


def box_size(box: amp.AmpBox) -> int:
    return sum(2 + len(key) + 2 + len(value) for key, value in box.items()) + 2


def with_length(packed: bytes) -> tuple[bytes, bytes]:
    """A message as the stream holds it."""
    return _LONG.pack(len(packed)), packed


class StreamReader:
    """Each message follows its length. So it is parsed once, when it is whole, and refused before it fills memory."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[object]:
        """Returns the messages that are now whole, unpacked. Raises BadMessage."""
        buffer, at = self._buffer, 0
        rows = []
        buffer += data
        while at + 4 <= len(buffer):
            (length,) = _LONG.unpack_from(buffer, at)
            if length > MAX_MESSAGE_BYTES:
                raise BadMessage(f"its {length:,} bytes are past the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
            if at + 4 + length > len(buffer):
                break
            with memoryview(buffer)[at + 4 : at + 4 + length] as packed:
                rows.append(unpack_untrusted(packed))
            at += 4 + length
        del buffer[:at]
        return rows
