"""Guards the file that a command makes, so that no attempt meets an old or half-written one.

The fields are those of `tasks.Product`. Paths are relative to the task's directory, which is the keeper's too.
"""

from __future__ import annotations

import errno
import fcntl
import os

from jobmesh.agent.keeper.launch import LaunchError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

LOOK_AGAIN_SECONDS = 0.05


class Guard:
    def __init__(
        self, path: bytes, shelf: bytes, scrap: bytes, marker: bytes, permit: bytes, wait: float, reads: Sequence[bytes]
    ) -> None:
        self._path, self._shelf, self._scrap, self._marker = path, shelf, scrap, marker
        self._permit, self._wait, self._reads = permit, wait, reads
        self._lock: int | None = None
        self._deadline: float | None = None
        self._absent = False

    def begin(self) -> None:
        try:
            self._take_permit()
            for folder in self._reads:
                _refresh(folder)
            self._clear_the_way()
            # Only now, so that what a marker stands beside is never the file from before.
            os.close(os.open(self._marker, os.O_WRONLY | os.O_CREAT, 0o666))
        except OSError as error:
            name = os.fsdecode(error.filename or self._permit)
            raise LaunchError(f"cannot prepare for it: {name}: {error.strerror}") from None

    def _take_permit(self) -> None:
        try:
            self._lock = os.open(self._permit, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.stat(self._permit)  # It may have been withdrawn between the two.
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EWOULDBLOCK):
                raise
            raise LaunchError(
                f"this node does not see {os.fsdecode(self._permit)}: "
                "it does not share the directory, or the command that submitted the task has ended"
            ) from None

    def _clear_the_way(self) -> None:
        folder = os.path.dirname(self._path)
        if not _refresh(folder):
            os.makedirs(folder, exist_ok=True)
        elif self._shelf and _exists(self._path):
            if not _exists(self._marker) and not _exists(self._shelf):
                os.rename(self._path, self._shelf)
                return
            if os.path.isdir(self._scrap) and not os.path.islink(self._scrap):
                import shutil

                shutil.rmtree(self._scrap)
            elif _exists(self._scrap):
                os.unlink(self._scrap)
            os.rename(self._path, self._scrap)

    def is_awaited(self, now: float) -> bool:
        """After the command has succeeded: whether its file is missing, and may yet appear."""
        self._absent = bool(self._wait) and not os.access(self._path, os.F_OK)
        if not self._absent:
            return False
        if self._deadline is None:
            self._deadline = now + self._wait
        _refresh(os.path.dirname(self._path))
        return now < self._deadline

    def end(self, succeeded: bool) -> str:
        """Returns why the attempt has failed after all, if it has."""
        try:
            if succeeded and self._absent:
                return f"the command succeeded, but {os.fsdecode(self._path)} was not there {self._wait:g} s later"
            if succeeded:
                os.unlink(self._marker)
        except FileNotFoundError:
            pass
        except OSError as error:
            return f"cannot remove {os.fsdecode(self._marker)}: {error.strerror}"
        finally:
            if self._lock is not None:
                os.close(self._lock)
        return ""


def _exists(path: bytes) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)


def _refresh(folder: bytes) -> bool:
    """Opening a folder has NFS check what it has cached of it. Returns whether the folder is there."""
    try:
        os.close(os.open(folder or b".", os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return not folder
    return True
