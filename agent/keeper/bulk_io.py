"""Large input and output, which the kernel moves between a task's pipe and a file or pipe without our reading it."""

import _socket
import errno
import fcntl
import os
import sys
from time import monotonic

from jobmesh.agent.keeper.frames import frame

PIPE_BYTES = 2**20
_INBOX = "inbox"  # the socket that `frontend/grouped_output.py` binds in the folder
# Even a quick reader fills a bypass thousands of times a second, so short waits are added up.
UNREPORTED_SECONDS = 0.05
NEVER = float("inf")
_SET_PIPE_SIZE = 1031  # F_SETPIPE_SZ


def widen(pipe: int, size: int) -> None:
    try:
        fcntl.fcntl(pipe, _SET_PIPE_SIZE, size)
    except OSError:  # past the user's allowance for pipes
        pass


class Overflow:
    """A file that takes the rest of a task's stdout. The caller is sent its descriptor, and told of it by `key`.

    It has no name, since a task may remove the folder before the caller has come to open it.
    """

    def __init__(self, folder: bytes, pipe: int) -> None:
        """Raises OSError if it cannot be made or handed over."""
        self.key = b"%s/%s" % (folder, os.urandom(8).hex().encode())
        self._file = os.open(self.key, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.unlink(self.key)
            self._hand_over(folder)
        except OSError:
            self.close()
            raise
        widen(pipe, PIPE_BYTES)

    def _hand_over(self, folder: bytes) -> None:
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, self._file.to_bytes(4, sys.byteorder))]
        opened = os.open(folder, os.O_RDONLY)
        try:
            sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
            try:
                sender.sendmsg([self.key], rights, _socket.MSG_DONTWAIT, f"/proc/self/fd/{opened}/{_INBOX}")
            finally:
                sender.close()
        finally:
            os.close(opened)

    def take(self, pipe: int) -> None:
        """Empties the pipe, unless its writer keeps up. Raises OSError if the file cannot take the data."""
        left = PIPE_BYTES
        try:
            while left > 0 and (moved := os.splice(pipe, self._file, left, flags=os.SPLICE_F_NONBLOCK)):
                left -= moved
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            data = memoryview(os.read(pipe, PIPE_BYTES))  # Not every file system can be spliced to.
            while data:
                data = data[os.write(self._file, data) :]

    def close(self) -> None:
        os.close(self._file)


class Bypass:
    """A named pipe that takes stdout straight to a caller who shows it live, once that caller has opened it.

    Its first 8 bytes say how much went the usual way before. Whatever is left at the task's end goes that way again.
    """

    def __init__(self, folder: bytes) -> None:
        self.name = os.urandom(8).hex().encode()
        self.pipe: int | None = None
        self._path = b"%s/%s" % (folder, self.name)
        os.mkfifo(self._path, 0o600)

    def is_open(self, source: int, offset: int) -> bool:
        if self.pipe is None:
            try:
                self.pipe = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError:  # It has no reader yet.
                return False
            widen(source, PIPE_BYTES)
            widen(self.pipe, PIPE_BYTES)
            os.write(self.pipe, offset.to_bytes(8, "big"))
        return True

    def take(self, source: int) -> bool:
        """Returns whether the caller may have found it empty, and must be woken. Raises BlockingIOError if full."""
        import termios

        assert self.pipe is not None
        moved = os.splice(source, self.pipe, PIPE_BYTES, flags=os.SPLICE_F_NONBLOCK)
        return memoryview(fcntl.ioctl(self.pipe, termios.FIONREAD, bytes(4))).cast("i")[0] <= moved + 8

    def close(self) -> None:
        if self.pipe is not None:
            os.close(self.pipe)
        try:
            os.unlink(self._path)
        except OSError:
            pass  # The caller has gone, and its folder with it.


class ReaderWaits:
    """The time that a task waits for the reader of its bypass, which does not count towards its time limit."""

    def __init__(self, outbox: bytearray) -> None:
        self._outbox = outbox
        self.report_at = NEVER
        self._allowance = UNREPORTED_SECONDS
        self._is_reported = False

    def begin(self) -> None:
        if self.report_at == NEVER and not self._is_reported:
            self.report_at = monotonic() + self._allowance

    def report(self) -> None:
        self.report_at, self._allowance = NEVER, UNREPORTED_SECONDS
        self._is_reported = True
        self._outbox += frame("held", True, UNREPORTED_SECONDS)

    def end(self) -> None:
        if self._is_reported:
            self._is_reported = False
            self._outbox += frame("held", False, 0.0)
        else:
            self._allowance, self.report_at = self.report_at - monotonic(), NEVER
