"""Where a node keeps what jobs bring along: scripts, `srun`, functions and their data.

TMPDIR is no place for a name that must last: tasks empty it, and sites clean it or mount it noexec. So the folders
lie elsewhere, and hold only what is small. What is large needs TMPDIR's room: it is a nameless file there, which the
agent holds open, and a link to that descriptor stands for it in the folder.
"""

import fcntl
import os
import resource
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from jobmesh.protocols.files.presence import kernel_id

PLACES = ("/var/tmp", "/dev/shm", "/tmp")
HELD_SHARE_OF_DESCRIPTORS = 0.1
NEW_SECONDS = 60.0


class JobFolders:
    """The disk queues of all jobs use it, each on its own thread."""

    def __init__(self, remove_at_exit: Callable[[str], object]) -> None:
        self._remove_at_exit = remove_at_exit
        self._parent = ""
        self._lock = threading.Lock()
        self.descriptors: set[int] = set()  # of all the nameless files

    def make(self) -> bytes:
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


def _make_parent() -> str:
    temporary = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")

    def drawbacks(place: str) -> tuple[bool, bool]:
        is_temporary = os.path.commonpath([temporary, os.path.realpath(place)]) == temporary
        return is_temporary, bool(os.statvfs(place).f_flag & os.ST_NOEXEC)

    # `rm -rf *` passes over the dot. Only on one kernel does a lock show whether a folder's agent lives.
    prefix = f".jobmesh-{os.getuid()}-{kernel_id()[:8].decode()}-"
    for place in sorted(filter(os.path.isdir, PLACES), key=drawbacks):
        try:
            folder = tempfile.mkdtemp(prefix=prefix, dir=place)
            break
        except OSError:
            pass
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
