"""Data that crosses to each node once, however many tasks need it."""

import os
import socket
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jobmesh.controller.client.client import JobHandle
from jobmesh.protocols.calls import Piece
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES, temporary_file, write_at
from jobmesh.protocols.messages.tasks import INLINE_BYTES

SPARE_BLOBS, SPARE_BYTES = 256, 2**30  # of what no task needs at present, in case the next one does
FILE_BYTES = 2**27
SAMPLES = 2048  # bytes of each piece that decide which blobs it is compared with
LOOK_ALIKES = 4  # blobs of one size and sample that can be found again


class _BlobFile:
    """A nameless file that holds several blobs, since one each would use up the descriptors. It goes with the last."""

    def __init__(self) -> None:
        with temporary_file() as file:
            self.descriptor = os.dup(file.fileno())
        self.size = 0
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def read(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, CHUNK_BYTES):
            yield os.pread(self.descriptor, min(CHUNK_BYTES, end - offset), offset)


class Blob:
    """The mesh keeps the data for as long as this object lives. A task holds on to those that it needs."""

    def __init__(self, job: JobHandle, size: int, copy: bytes | tuple[_BlobFile, int]) -> None:
        self.size, self._copy = size, copy
        if isinstance(copy, bytes):
            self.number = job.lend(partial(iter, [copy]))
        else:
            blob_file, start = copy
            self.number = job.lend(partial(blob_file.read, start, start + size))
        weakref.finalize(self, job.drop, self.number).atexit = False

    def has_contents(self, pieces: Sequence[Piece]) -> bool:
        if isinstance(self._copy, bytes):
            return self._copy == b"".join(pieces)
        blob_file, offset = self._copy
        for piece in pieces:
            view = memoryview(piece)
            for chunk in blob_file.read(offset, offset + len(view)):
                if not chunk.startswith(view[: len(chunk)]):  # `==` would compare a view byte by byte
                    return False
                view = view[len(chunk) :]
            offset += len(piece)
        return True


class BlobCache:
    """Knows them by their contents, so an object that has changed is sent again. Comparing is quicker than hashing."""

    def __init__(self, job: Callable[[], JobHandle]) -> None:
        self._job = job
        self._lock = threading.RLock()
        self._live: weakref.WeakValueDictionary[tuple[int, int, int], Blob] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[Blob, None] = OrderedDict()
        self._recent_bytes = 0
        self._file: _BlobFile | None = None

    def put(self, pieces: Sequence[Piece]) -> Blob:
        size = sum(map(len, pieces))
        sample = hash(b"".join([bytes(piece[:: len(piece) // SAMPLES | 1]) for piece in pieces]))
        keys = [(size, sample, number) for number in range(LOOK_ALIKES)]
        with self._lock:
            alike = [self._live.get(key) for key in keys]
            blob = next((other for other in alike if other is not None and other.has_contents(pieces)), None)
            if blob is None:
                blob = Blob(self._job(), size, b"".join(pieces) if size <= INLINE_BYTES else self._write(pieces, size))
                place = alike.index(None) if None in alike else blob.number % LOOK_ALIKES
                self._live[keys[place]] = blob
            self._keep(blob)
            return blob

    def _write(self, pieces: Sequence[Piece], size: int) -> tuple[_BlobFile, int]:
        try:
            if self._file is None or self._file.size + size > FILE_BYTES:
                self._file = _BlobFile()
            blob_file, start = self._file, self._file.size
            for piece in pieces:
                write_at(blob_file.descriptor, piece, blob_file.size)  # type: ignore[arg-type]
                blob_file.size += len(piece)
        except OSError as error:
            self._file = None
            raise JobmeshError(
                f"cannot keep a task's data in {tempfile.gettempdir()} on {socket.gethostname()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from None
        return blob_file, start

    def _keep(self, blob: Blob) -> None:
        if blob in self._recent:
            del self._recent[blob]
        else:
            self._recent_bytes += blob.size
        while self._recent and (len(self._recent) >= SPARE_BLOBS or self._recent_bytes > SPARE_BYTES):
            self._recent_bytes -= self._recent.popitem(last=False)[0].size
        self._recent[blob] = None

    def close(self) -> None:
        with self._lock:
            self._recent.clear()
            self._file = None
