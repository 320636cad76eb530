"""Files that show that a process is at work, to every host that shares the disk.

A lock cannot do that alone. On BeeGFS by default, on Lustre with `localflock` and on many FUSE mounts, `flock`
succeeds and reaches only the processes of one host and mount. So the holder also writes that scope into the file,
and touches it every second. Within the scope the lock tells. Elsewhere, the holder has gone when the touches stop.

Keepers use this module, so it imports only the cheapest ones.
"""

from __future__ import annotations

import _thread
import errno
import fcntl
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

TOUCH_SECONDS = 1.0
SILENCE_SECONDS = 10.0
_LOOK_AGAIN_SECONDS = 0.05
_HELD, _LEFT = b"held ", b"left "  # The first line is one of these, and the scope.
_MOST_HEADING_BYTES = 1000
_kernel: list[bytes] = []


def kernel_id() -> bytes:
    """Equal only where device numbers mean the same. Empty on a system that can be no node."""
    if not _kernel:
        try:
            with open("/proc/sys/kernel/random/boot_id", "rb") as file:
                _kernel.append(file.read().strip())
        except OSError:
            _kernel.append(b"")
    return _kernel[0]


def _scope(status: os.stat_result) -> bytes:
    return b"%s %d\n" % (kernel_id() or os.fsencode(os.uname().nodename), status.st_dev)


class _Toucher:
    """It has a thread, since a network disk may block for as long as its server is away."""

    def __init__(self) -> None:
        self.held: set[Presence] = set()
        self._lock, self._running = _thread.allocate_lock(), False

    def add(self, presence: Presence) -> None:
        with self._lock:
            if not self._running:
                _thread.start_new_thread(self._run, ())
                self._running = True
            self.held.add(presence)

    def _run(self) -> None:
        while True:
            time.sleep(TOUCH_SECONDS)
            with self._lock:
                if not self.held:
                    self._running = False
                    return
            for presence in self.held.copy():
                try:
                    os.utime(presence.path)
                except OSError:
                    pass  # It has just been moved, or another process has taken its holder for dead.


_toucher = _Toucher()


class Presence:
    """The holder's end. It makes the file, which must not exist."""

    def __init__(self, path: bytes, mode: int = 0o666) -> None:
        self.path = path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                scope = _scope(os.fstat(self._file))
            except OSError:
                scope = b"nowhere\n"
            os.write(self._file, _HELD + scope)
            _toucher.add(self)
        except BaseException:
            self.remove()
            raise

    def add(self, data: bytes) -> None:
        """For `read_presence` to return."""
        os.write(self._file, data)

    def move(self, path: bytes) -> None:
        os.rename(self.path, path)
        self.path = path

    def leave(self) -> None:
        """The file stays, and says that its holder has done."""
        try:
            os.pwrite(self._file, _LEFT, 0)
        except OSError:
            pass  # The end of the touches says so too.
        self._close()

    def remove(self) -> None:
        self._close()
        _unlink(self.path)

    def _close(self) -> None:
        _toucher.held.discard(self)
        try:
            os.close(self._file)
        except OSError:
            pass  # A network disk reports a failed write here.


def _unlink(path: bytes) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


def read_presence(path: bytes) -> tuple[bool, bytes]:
    """Whether its holder has left in good order, and what it has added."""
    try:
        with open(path, "rb", buffering=0) as file:
            heading, _, added = file.read().partition(b"\n")
    except OSError:
        return False, b""
    return heading.startswith(_LEFT), added


def probe(path: bytes) -> tuple[bool | None, int]:
    """Whether it is held, or None if only its touches can tell. And the time of the last of those, in nanoseconds."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            heading, status = os.read(file, _MOST_HEADING_BYTES), os.fstat(file)
            if heading.startswith(_LEFT):
                return False, 0
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return (True if isinstance(error, BlockingIOError) else None), status.st_mtime_ns
            return (False if heading.startswith(_HELD + _scope(status)) else None), status.st_mtime_ns
        finally:
            os.close(file)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False, 0


class PresenceWatch:
    """The other end. It compares a file's time only with that file's earlier one, so clocks need not agree."""

    def __init__(self, on_doubt: Callable[[], object] | None = None) -> None:
        """`on_doubt` is called when a wait turns out to be a long one."""
        self._on_doubt = on_doubt
        self._touches: dict[bytes, int] = {}
        # Silence is counted in our own pauses, so that a disk that stalls for all makes nobody seem dead.
        self._silences: dict[bytes, float] = {}

    def is_any_held(self, paths: Iterable[bytes]) -> bool:
        doubtful, waited = list(paths), 0.0
        while True:
            answers = {path: self._is_held(path) for path in doubtful}
            if any(answers.values()):
                return True
            doubtful = [path for path in doubtful if answers[path] is None]
            if not doubtful:
                return False
            time.sleep(_LOOK_AGAIN_SECONDS)
            for path in doubtful:
                self._silences[path] += _LOOK_AGAIN_SECONDS
            if self._on_doubt and waited < 3 * TOUCH_SECONDS <= waited + _LOOK_AGAIN_SECONDS:
                self._on_doubt()
            waited += _LOOK_AGAIN_SECONDS

    def _is_held(self, path: bytes) -> bool | None:
        held, touch = probe(path)
        if held is not None:
            return held
        earlier, self._touches[path] = self._touches.get(path), touch
        if touch != earlier:
            self._silences[path] = 0.0
            return None if earlier is None else True
        return None if self._silences[path] < SILENCE_SECONDS else False


def take_alone(prefix: bytes, watch: PresenceWatch) -> Presence | None:
    """A lock between hosts, or None if another has it. Each shows itself first, and then looks for the others."""
    folder, start = os.path.split(prefix)
    own = Presence(prefix + os.urandom(8).hex().encode())
    try:
        paths = [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(start)]
        others = [path for path in paths if path != own.path]
        is_taken = watch.is_any_held(others)
    except BaseException:
        own.remove()
        raise
    if is_taken:
        own.remove()
        return None
    for path in others:
        _unlink(path)
    return own
