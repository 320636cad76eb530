"""Where a node keeps what jobs bring along: scripts, `srun`, functions and their data.

TMPDIR is no place for a name that must last: tasks empty it, and sites clean it or mount it noexec. So the folders
lie elsewhere, and hold only what is small. What is large needs TMPDIR's room: it is a nameless file there, which the
agent holds open, and a link to that descriptor stands for it in the folder.
"""

import errno
import fcntl
import os
import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from jobmesh.protocols.files.presence import kernel_id
from jobmesh.protocols.files.spool import held_path, memory_file, spool_failure, temporary_file, write_at
from jobmesh.protocols.messages.agent_messages import BlobData

SMALL_BYTES = 2**18  # A larger blob goes to TMPDIR.

PLACES = ("/var/tmp", "/dev/shm", "/tmp")
HELD_SHARE_OF_DESCRIPTORS = 0.1
NEW_SECONDS = 60.0


class JobFolders:
    """The threads of all jobs use it."""

    def __init__(self, remove_at_exit: Callable[[str], object]) -> None:
        self._remove_at_exit = remove_at_exit
        self._parent = ""
        self._lock = threading.Lock()
        self.descriptors: set[int] = set()  # of all the nameless files

    def make(self) -> bytes:
        import tempfile  # Like shutil, it would cost each agent's start 2 ms, and most commands bring nothing along.

        with self._lock:
            if not os.path.isdir(self._parent):
                self._parent = _make_parent()
                self._remove_at_exit(self._parent)
        return os.fsencode(tempfile.mkdtemp(dir=self._parent))

    def can_hold_more(self) -> bool:
        # The kernel closes a process to its tasks once it has changed its user, as under `twistd --uid`.
        is_open_to_tasks = os.stat("/proc/self/fd").st_uid == os.geteuid()
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * HELD_SHARE_OF_DESCRIPTORS
        return is_open_to_tasks and len(self.descriptors) < most

    def close(self, descriptor: int) -> None:
        self.descriptors.remove(descriptor)
        with suppress(OSError):  # NFS may report a failed write here, of a file that nobody needs any more.
            os.close(descriptor)


class BlobFolder:
    """One job's blobs, each named by its number. All that changes them runs on the job's thread."""

    def __init__(self, folders: JobFolders, node: str) -> None:
        self.path = b""  # until it has been made
        self._folders, self._node = folders, node
        self._nameless: dict[int, int] = {}  # the descriptor of each blob that has only a link in the folder

    def make(self) -> None:
        self.path = self.path or self._folders.make()

    def path_of(self, blob: int) -> bytes:
        return b"%s/%d" % (self.path, blob)

    def write(self, pieces: list[BlobData]) -> dict[int, str]:
        """Returns the blobs that could not be kept, and why."""
        faults = {}
        for piece in pieces:
            try:
                self._write_piece(piece)
            except OSError as error:
                faults[piece.blob] = spool_failure(error, self._node)
        return faults

    def _write_piece(self, piece: BlobData) -> None:
        self.make()
        if piece.offset <= SMALL_BYTES < piece.offset + len(piece.data) and self._folders.can_hold_more():
            with temporary_file() as file:
                self._move_to(piece.blob, os.dup(file.fileno()))
        if piece.blob in self._nameless:
            write_at(self._nameless[piece.blob], piece.data, piece.offset)
            return
        descriptor = os.open(self.path_of(piece.blob), os.O_WRONLY | os.O_CREAT, 0o700)
        try:
            write_at(descriptor, piece.data, piece.offset)
        finally:
            os.close(descriptor)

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
        import shutil

        if self.path:
            shutil.rmtree(self.path, ignore_errors=True)
        while self._nameless:
            self._folders.close(self._nameless.popitem()[1])


def _make_parent() -> str:
    import tempfile

    temporary = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")

    def drawbacks(place: str) -> tuple[bool, bool]:
        is_temporary = os.path.commonpath([temporary, os.path.realpath(place)]) == temporary
        return is_temporary, bool(os.statvfs(place).f_flag & os.ST_NOEXEC)

    # `rm -rf *` passes over the dot. Only on one kernel does a lock show whether a folder's agent lives.
    prefix = f".jobmesh-{os.getuid()}-{kernel_id()[:8].decode()}-"
    for place in sorted(filter(os.path.isdir, PLACES), key=drawbacks):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix=prefix, dir=place)
            break
    else:
        folder = tempfile.mkdtemp(prefix=prefix)
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)  # systemd-tmpfiles heeds it too
        for entry in os.scandir(os.path.dirname(folder)):
            if entry.name.startswith(prefix):
                _remove_if_abandoned(entry.path)
    return folder


def _remove_if_abandoned(folder: str) -> None:
    """As when an agent was killed together with its fork server. A new one may be about to get its lock."""
    import shutil

    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            is_new = not os.listdir(descriptor) and time.time() - status.st_mtime < NEW_SECONDS
            if status.st_uid == os.getuid() and not is_new:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)
