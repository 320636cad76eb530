"""The blobs that one job has on this node, each in a file named by its number."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from twisted.internet.defer import Deferred, succeed

from jobmesh.agent.runtime.job_folders import JobFolders
from jobmesh.protocols.files.spool import held_path, memory_file, temporary_file, write_at
from jobmesh.protocols.messages.agent_messages import BlobData, Fetch

SMALL_BYTES = 2**18  # A larger blob goes to TMPDIR.


class JobFiles:
    def __init__(self, job: int, folders: JobFolders, send: Callable[[Fetch], None]) -> None:
        self._job, self._folders, self._send = job, folders, send
        self._folder: bytes | None = None
        self._complete: set[int] = set()
        self._held: dict[int, int] = {}  # the descriptor of each blob that has no file of its own in the folder
        self._arriving: dict[int, int] = {}  # bytes so far
        self._awaited: dict[int, list[Deferred[None]]] = {}
        self.on_remove: list[Callable[[], object]] = []
        self.on_drop: dict[int, Callable[[], object]] = {}  # by blob
        self.staged: Any = None  # what staging keeps for the job

    @property
    def folder(self) -> bytes:
        if self._folder is None:
            self._folder = self._folders.make()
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
            self._write(piece)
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

    def _write(self, piece: BlobData) -> None:
        blob = piece.blob
        if piece.offset <= SMALL_BYTES < piece.offset + len(piece.data) and self._folders.can_hold_more():
            with temporary_file() as file:
                self._hold(blob, os.dup(file.fileno()))
        if blob in self._held:
            write_at(self._held[blob], piece.data, piece.offset)
            return
        descriptor = os.open(self.path(blob), os.O_WRONLY | os.O_CREAT, 0o700)
        try:
            write_at(descriptor, piece.data, piece.offset)
        finally:
            os.close(descriptor)

    def _hold(self, blob: int, descriptor: int) -> None:
        """Moves what has come of the blob to that nameless file, and leaves a link in its place."""
        path, earlier = self.path(blob), self._held.get(blob)
        self._held[blob] = descriptor
        self._folders.held += earlier is None
        try:
            if os.path.exists(path):
                with open(path, "rb") as file:
                    write_at(descriptor, file.read(), 0)
                os.unlink(path)
            os.symlink(held_path(descriptor), path)
        finally:
            if earlier is not None:
                os.close(earlier)

    def add_program(self, name: bytes, blob: int) -> None:
        """Raises OSError if it could not be run: the PATH would then lead to another program of that name."""
        path = self.path(blob)
        if not os.access(path, os.X_OK) and self._folders.can_hold_more():  # The folder is mounted noexec.
            self._hold(blob, memory_file("jobmesh-program"))
        if not os.access(path, os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fsdecode(path))
        with suppress(FileExistsError):
            os.symlink(os.path.basename(path), os.path.join(self.folder, name))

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
            self._let_go(blob)

    def _let_go(self, blob: int) -> None:
        if blob in self._held:
            os.close(self._held.pop(blob))
            self._folders.held -= 1

    def remove(self) -> None:
        for callback in self.on_remove:
            callback()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        for blob in list(self._held):
            self._let_go(blob)
