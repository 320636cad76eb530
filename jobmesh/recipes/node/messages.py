"""What a recipe and its node script say to each other: one request on stdin, and notes on a descriptor.

Every node script imports this, so it loads nothing that plain values do not need: `pickle` alone would add
a third to an interpreter's start.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Packed = tuple[bool, Any]

VERSION = 1
NOTES_DESCRIPTOR = 3
HOST, RECORD, OUTPUTS = "host", "record", "outputs"  # the kinds of note
_MARSHAL_VERSION = 4
_MOST_PLAIN_ITEMS, _MOST_PLAIN_LENGTH = 2000, 2**28
_SCALARS = (type(None), bool, int, float)
# A piece fits one atomic write to a pipe, and names its writer, so forked children can send notes too.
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


def pack(value: "Any") -> "Packed":
    """Makes it fit for a request or a note."""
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


def request(arguments: object, level: int, announce: bool, claim: str) -> bytes:
    """`announce` asks for the host's name at once. Only one process on a node may hold a `claim`."""
    return marshal.dumps((VERSION, level, announce, claim, pack(arguments)), _MARSHAL_VERSION)


def read_request() -> "tuple[int, bool, str, Packed]":
    """Raises ValueError unless a recipe started this process."""
    try:
        os.set_inheritable(NOTES_DESCRIPTOR, False)
        version, *fields = marshal.loads(sys.stdin.buffer.read())
    except (OSError, EOFError, TypeError, ValueError):
        raise ValueError("this is a node script: only a recipe can start it, and it needs its stdin") from None
    if version != VERSION:
        raise ValueError("the recipe's jobmesh is not the version that this node has: install the same on both")
    level, announce, claim, arguments = fields
    return level, announce, claim, arguments


def send(*note: "Any") -> None:
    """The caller keeps its own threads from sending at once."""
    data = memoryview(marshal.dumps(note, _MARSHAL_VERSION))
    for at in range(0, len(data), _PIECE_BYTES):
        piece = data[at : at + _PIECE_BYTES]
        head = b"%06x%03x%d" % (os.getpid(), len(piece), at + _PIECE_BYTES >= len(data))
        os.write(NOTES_DESCRIPTOR, head + piece)


class NoteReader:
    def __init__(self) -> None:
        self._unread = b""
        self._partial: dict[bytes, bytearray] = {}  # by writer

    def feed(self, data: bytes) -> list[tuple[object, ...]]:
        """Returns the notes that are now whole. Raises ValueError or EOFError for anything else."""
        data, at, notes = self._unread + data, 0, []
        while len(head := data[at : at + _HEAD_BYTES]) == _HEAD_BYTES:
            if head.strip(b"0123456789abcdef"):
                raise ValueError("this is no note")
            end = at + _HEAD_BYTES + int(head[6:9], 16)
            if end > len(data):
                break
            self._partial.setdefault(head[:6], bytearray()).extend(data[at + _HEAD_BYTES : end])
            if head[9:] == b"1":
                notes.append(marshal.loads(self._partial.pop(head[:6])))
            at = end
        self._unread = data[at:]
        return notes
