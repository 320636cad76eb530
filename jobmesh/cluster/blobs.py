"""Data that crosses to each node once, however many tasks need it."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence

from jobmesh.controller.client import JobHandle
from jobmesh.protocols.calls.pickler import Piece
from jobmesh.protocols.spool import CHUNK_BYTES

# Of what no task needs at present, in case the next one does.
SPARE_BLOBS, SPARE_BYTES = 256, 2**30


class Blob:
    """The mesh keeps the data for as long as this object lives. A task holds on to those that it needs."""

    def __init__(self, job: JobHandle, pieces: Sequence[Piece]) -> None:
        views = [memoryview(piece) for piece in pieces]
        self.size = sum(map(len, views))
        self.number = job.put(
            bytes(view[start : start + CHUNK_BYTES]) for view in views for start in range(0, len(view), CHUNK_BYTES)
        )
        weakref.finalize(self, job.drop, self.number).atexit = False


class Blobs:
    """Knows them by their contents, so an object that has changed is sent again."""

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        self._lock = threading.RLock()
        self._live: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[bytes, Blob] = OrderedDict()
        self._recent_bytes = 0

    def put(self, pieces: Sequence[Piece]) -> Blob:
        hasher = hashlib.sha256()
        for piece in pieces:
            hasher.update(piece)
        digest = hasher.digest()
        with self._lock:
            blob = self._live.get(digest) or self._live.setdefault(digest, Blob(self._job, pieces))
            if self._recent.pop(digest, None) is None:
                self._recent_bytes += blob.size
            while self._recent and (len(self._recent) >= SPARE_BLOBS or self._recent_bytes > SPARE_BYTES):
                self._recent_bytes -= self._recent.popitem(last=False)[1].size
            self._recent[digest] = blob
            return blob
