"""What a recipe and its node script say to each other: one request on stdin, and messages on a descriptor.

Every node script imports this, so it loads nothing that plain values do not need: `pickle` alone would add
a third to an interpreter's start.
"""

import _thread
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Packed = tuple[bool, Any]  # True and a plain value of the user's, or False and its pickles

VERSION = 1
DESCRIPTOR = 3
HOST, RECORD, OUTPUTS = "host", "record", "outputs"  # the kinds of message
_MARSHAL_VERSION = 4
_MOST_PLAIN_ITEMS, _MOST_PLAIN_LENGTH = 2000, 2**28
_SCALARS = (type(None), bool, int, float)
# A piece fits one atomic write to a pipe, and names the thread that wrote it, so all threads and children may send.
_HEAD_BYTES, _PIECE_BYTES = 10, 4096 - 10


def _is_plain(value: object) -> bool:
    """Whether `marshal` would bring it back unchanged. What may be past the limit of size is left to `pickles`."""
    pending, length = [value], 0
    for item in pending:
        if type(item) is dict:
            pending += (*item, *item.values())
        elif type(item) is list or type(item) is tuple:
            pending += item
        elif type(item) is str or type(item) is bytes:
            length += len(item)
        elif type(item) not in _SCALARS:
            return False
        if len(pending) > _MOST_PLAIN_ITEMS or length > _MOST_PLAIN_LENGTH:
            return False
    return True


def pack(value: object) -> "Packed":
    """Makes a value fit for a request or a message."""
    if _is_plain(value):
        return True, value
    from jobmesh.recipes.node import pickles

    return False, pickles.dump(value)


def unpack(packed: "Packed") -> "Any":
    plain, value = packed
    if plain:
        return value
    from jobmesh.recipes.node import pickles

    return pickles.load(*value)


def request(arguments: object, level: int, sends_host: bool, lock_name: str) -> bytes:
    """`sends_host` asks for the host's name at once. Only one process on a node may hold the lock `lock_name`."""
    return marshal.dumps((VERSION, level, sends_host, lock_name, pack(arguments)), _MARSHAL_VERSION)


def read_request() -> "tuple[int, bool, str, Packed]":
    """Raises ValueError unless a recipe started this process."""
    try:
        os.set_inheritable(DESCRIPTOR, False)
        version, *fields = marshal.loads(sys.stdin.buffer.read())
    except (OSError, EOFError, TypeError, ValueError):
        raise ValueError("this is a node script: only a recipe can start it, and it needs its stdin") from None
    if version != VERSION:
        raise ValueError("the recipe's jobmesh is not the version that this node has: install the same on both")
    level, sends_host, lock_name, arguments = fields
    return level, sends_host, lock_name, arguments


def send(*message: "Any") -> None:
    data = memoryview(marshal.dumps(message, _MARSHAL_VERSION))
    for at in range(0, len(data), _PIECE_BYTES):
        piece = data[at : at + _PIECE_BYTES]
        head = b"%06x%03x%d" % (_thread.get_native_id(), len(piece), at + _PIECE_BYTES >= len(data))
        os.write(DESCRIPTOR, head + piece)


class MessageReader:
    def __init__(self) -> None:
        self._unread = b""
        self._partial: dict[bytes, bytearray] = {}  # by writer

    def feed(self, data: bytes) -> "list[tuple[Any, ...]]":
        """Returns the messages that are now whole. Raises ValueError or EOFError for anything else."""
        data, at, messages = self._unread + data, 0, []
        while len(head := data[at : at + _HEAD_BYTES]) == _HEAD_BYTES:
            if head.strip(b"0123456789abcdef"):
                raise ValueError("this is no message")
            writer, length, is_last = head[:6], int(head[6:9], 16), head[9:] == b"1"
            end = at + _HEAD_BYTES + length
            if end > len(data):
                break
            self._partial.setdefault(writer, bytearray()).extend(data[at + _HEAD_BYTES : end])
            if is_last:
                messages.append(marshal.loads(self._partial.pop(writer)))
            at = end
        self._unread = data[at:]
        return messages
