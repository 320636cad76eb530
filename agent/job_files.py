"""The blobs that one job has on this node, each in a file named by its number."""

import os
import shutil
from collections.abc import Callable, Iterable

from jobmesh.protocols.messages import BlobData, Fetch
from jobmesh.protocols.spool import write_at


class JobFiles:
    def __init__(self, job: int, make_folder: Callable[[], bytes], send: Callable[[Fetch], None]) -> None:
        self._job, self._make_folder, self._send = job, make_folder, send
        self._folder: bytes | None = None
        self._complete: set[int] = set()
        self._arriving: dict[int, int] = {}  # bytes so far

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
        except OSError:
            self.drop(piece.blob)
            raise
        self._arriving[piece.blob] += len(piece.data)
        if piece.last:
            del self._arriving[piece.blob]
            self._complete.add(piece.blob)
        return piece.last

    def drop(self, blob: int) -> None:
        self._complete.discard(blob)
        self._arriving.pop(blob, None)
        if self._folder is not None and os.path.exists(self.path(blob)):
            os.unlink(self.path(blob))

    def remove(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
