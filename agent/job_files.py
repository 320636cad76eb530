"""The blobs that one job has on this node, each in a file named by its number."""

import os
import shutil
from collections.abc import Callable, Iterable
from typing import Any

from twisted.internet.defer import Deferred, succeed

from jobmesh.protocols.messages import BlobData, Fetch
from jobmesh.protocols.spool import write_at


class JobFiles:
    def __init__(self, job: int, make_folder: Callable[[], bytes], send: Callable[[Fetch], None]) -> None:
        self._job, self._make_folder, self._send = job, make_folder, send
        self._folder: bytes | None = None
        self._complete: set[int] = set()
        self._arriving: dict[int, int] = {}  # bytes so far
        self._awaited: dict[int, list[Deferred[None]]] = {}
        self.on_remove: list[Callable[[], object]] = []
        self.on_drop: dict[int, Callable[[], object]] = {}  # by blob
        self.staged: Any = None  # what staging keeps for the job

    @property
    def folder(self) -> bytes:
        if self._folder is None:
            self._folder = self._make_folder()
        return self._folder

    def path(self, blob: int) -> bytes:
        return b"%s/%d" % (self.folder, blob)

    def missing(self, blobs: Iterable[int]) -> list[int]:
        """Also sends for them."""
        missing = [blob for blob in blobs if blob not in self._complete]
        for blob in missing:
            if blob not in self._arriving:
                self._arriving[blob] = 0
                self._send(Fetch(self._job, blob, 0))
        return missing

    def when_whole(self, blob: int) -> Deferred[None]:
        """Fails with OSError if the blob cannot be kept, and with JobmeshError if it cannot be had."""
        if not self.missing([blob]):
            return succeed(None)
        self._awaited.setdefault(blob, []).append(waiter := Deferred[None]())
        return waiter

    def _waiters(self, blob: int) -> list[Deferred[None]]:
        return [waiter for waiter in self._awaited.pop(blob, ()) if not waiter.called]

    def fetch_again(self) -> None:
        for blob, size in self._arriving.items():
            self._send(Fetch(self._job, blob, size))

    def receive(self, piece: BlobData) -> bool:
        """Returns whether the blob is now whole. Raises OSError, and drops the blob, if it cannot be kept."""
        if self._arriving.get(piece.blob) != piece.offset:
            return False
        try:
            descriptor = os.open(self.path(piece.blob), os.O_WRONLY | os.O_CREAT, 0o700)
            try:
                write_at(descriptor, piece.data, piece.offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            self.fail(piece.blob, error)
            raise
        self._arriving[piece.blob] += len(piece.data)
        if piece.last:
            del self._arriving[piece.blob]
            self._complete.add(piece.blob)
            for waiter in self._waiters(piece.blob):
                waiter.callback(None)
        return piece.last

    def fail(self, blob: int, error: Exception) -> None:
        self.drop(blob)
        for waiter in self._waiters(blob):
            waiter.errback(error)

    def drop(self, blob: int) -> None:
        if blob in self.on_drop:
            self.on_drop.pop(blob)()
        if self._arriving.pop(blob, None) is not None or blob in self._complete:
            self._complete.discard(blob)
            try:
                os.unlink(self.path(blob))
            except OSError:
                pass  # None of it has come, or could be kept.

    def remove(self) -> None:
        for callback in self.on_remove:
            callback()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
