"""Large input and output, which the kernel moves between a task's pipe and a file without our reading it."""

from __future__ import annotations

import errno
import os

PIPE_BYTES = 2**20
_SET_PIPE_SIZE = 1031  # F_SETPIPE_SZ


def widen(pipe: int, size: int) -> None:
    import fcntl

    try:
        fcntl.fcntl(pipe, _SET_PIPE_SIZE, size)
    except OSError:  # past the user's allowance for pipes
        pass


class Overflow:
    """A file that takes the rest of a task's stdout. The caller opens it by its path, and deletes it."""

    def __init__(self, folder: bytes, pipe: int) -> None:
        self.path = b"%s/%s" % (folder, os.urandom(8).hex().encode())
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        widen(pipe, PIPE_BYTES)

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
