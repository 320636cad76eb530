"""The files of one job's blobs, each named by its number. All that changes them runs on the job's disk queue."""

import errno
import os
import shutil
from contextlib import suppress

from jobmesh.agent.runtime.job_folders import JobFolders
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import held_path, memory_file, spool_failure, temporary_file, write_at
from jobmesh.protocols.messages.agent_messages import BlobData

SMALL_BYTES = 2**18  # A larger blob goes to TMPDIR.


class BlobFolder:
    def __init__(self, folders: JobFolders, node: str) -> None:
        self.path = b""  # until it has been made
        self._folders, self._node = folders, node
        self._nameless: dict[int, int] = {}  # the descriptor of each blob that has only a link in the folder

    def make(self) -> None:
        self.path = self.path or self._folders.make()

    def path_of(self, blob: int) -> bytes:
        return b"%s/%d" % (self.path, blob)

    def write(self, piece: BlobData) -> None:
        try:
            self.make()
            if piece.offset <= SMALL_BYTES < piece.offset + len(piece.data) and self._folders.can_hold_more():
                with temporary_file() as file:
                    self._move_to(piece.blob, os.dup(file.fileno()))
            if piece.blob in self._nameless:
                write_at(self._nameless[piece.blob], piece.data, piece.offset)
            else:
                with open(os.open(self.path_of(piece.blob), os.O_WRONLY | os.O_CREAT, 0o700), "wb", 0) as file:
                    write_at(file.fileno(), piece.data, piece.offset)
        except OSError as error:
            raise JobmeshError(spool_failure(error, self._node)) from None

    def _move_to(self, blob: int, descriptor: int) -> None:
        """Moves what has come of the blob to that nameless file, and leaves a link in its place."""
        path, earlier = self.path_of(blob), self._nameless.get(blob)
        self._nameless[blob] = descriptor
        self._folders.descriptors.add(descriptor)
        try:
            if os.path.exists(path):
                with open(path, "rb") as file:
                    write_at(descriptor, file.read(), 0)
                os.unlink(path)
            os.symlink(held_path(descriptor), path)
        finally:
            if earlier is not None:
                self._folders.close(earlier)

    def add_program(self, name: bytes, blob: int) -> None:
        """Raises OSError if it could not be run: the PATH would then lead to another program of that name."""
        path = self.path_of(blob)
        if not os.access(path, os.X_OK) and self._folders.can_hold_more():  # The folder is mounted noexec.
            self._move_to(blob, memory_file("jobmesh-program"))
        if not os.access(path, os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fsdecode(path))
        with suppress(FileExistsError):
            os.symlink(os.path.basename(path), os.path.join(self.path, name))

    def delete(self, blob: int) -> None:
        if self.path:
            with suppress(OSError):  # None of it has come, or could be kept.
                os.unlink(self.path_of(blob))
        if blob in self._nameless:
            self._folders.close(self._nameless.pop(blob))

    def remove(self) -> None:
        if self.path:
            shutil.rmtree(self.path, ignore_errors=True)
        while self._nameless:
            self._folders.close(self._nameless.popitem()[1])
