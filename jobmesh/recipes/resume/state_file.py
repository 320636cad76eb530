"""The file that holds a pipeline's state: a list of entries, to which one is added at the cost of that one alone.

After a line with the version come the length and the checksum of the entries that count. An entry is synced before
those two are updated. So what a crash leaves past that length is ignored, and any other loss is noticed.
"""

import contextlib
import hashlib
import io
import os
import pickle
import re
from collections.abc import Iterable
from typing import Generic, TypeVar

from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.files.durable_writes import write_atomically
from jobmesh.protocols.files.spool import write_at

_TITLE = b"jobmesh pipeline state "
_HEADER = _TITLE + b"3\n"
_READABLE = (_TITLE + b"2\n", _HEADER)
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 32
_BODY_OFFSET = len(_HEADER) + _LENGTH_BYTES + _CHECKSUM_BYTES
Entry = TypeVar("Entry")


class StateFile(Generic[Entry]):
    def __init__(self, path: str) -> None:
        self._path = path
        self._length, self._checksum = 0, hashlib.sha256()  # of what this object has written

    def read(self) -> list[Entry]:
        try:
            with open(self._path, "rb") as file:
                header = file.readline(100)
                length, checksum, body = file.read(_LENGTH_BYTES), file.read(_CHECKSUM_BYTES), file.read()
        except FileNotFoundError:
            return []
        except OSError as error:
            raise JobmeshError(f"cannot read {self._path}: {error.strerror}") from None
        body = body[: int.from_bytes(length, "big")]
        if header not in _READABLE or checksum != hashlib.sha256(body).digest():
            is_foreign = header not in _READABLE and re.fullmatch(_TITLE + rb"[0-9]+\n", header)
            problem = "is from another version of jobmesh" if is_foreign else "is damaged"
            raise JobmeshError(f"{self._path} {problem}: --restart runs every step again")
        entries, stream = [], io.BytesIO(body)
        while stream.tell() < len(body):
            entries.append(pickle.load(stream))
        return entries

    def replace(self, entries: Iterable[Entry]) -> None:
        body = b"".join(pickle.dumps(entry, 5) for entry in entries)
        self._length, checksum = 0, hashlib.sha256(body)
        write_atomically(self._path, _HEADER + _length_and_checksum(len(body), checksum.digest()) + body)
        self._length, self._checksum = len(body), checksum

    def can_append(self) -> bool:
        """Only to what this object has written. A step may have cleared the job's directory."""
        with contextlib.suppress(OSError):
            return self._length > 0 and os.path.getsize(self._path) == _BODY_OFFSET + self._length
        return False

    def append(self, entry: Entry) -> None:
        data = pickle.dumps(entry, 5)
        length, self._length = self._length, 0  # in case this fails
        self._checksum.update(data)
        summary = _length_and_checksum(length + len(data), self._checksum.digest())
        with error_context(f"cannot write {self._path}", OSError), open(self._path, "r+b", buffering=0) as file:
            for piece, offset in ((data, _BODY_OFFSET + length), (summary, len(_HEADER))):
                write_at(file.fileno(), piece, offset)
                os.fsync(file.fileno())
        self._length = length + len(data)


def _length_and_checksum(length: int, checksum: bytes) -> bytes:
    """They lie in the first sector, which a disk writes whole or not at all."""
    return length.to_bytes(_LENGTH_BYTES, "big") + checksum
