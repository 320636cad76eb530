"""srun --pty: the task gets a terminal on its node, and the user's own passes every key on."""

import fcntl
import os
import pty
import select
import struct
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from jobmesh.batch.step_environment import TERMINAL_SIZE

_READ_BYTES = 2**16
_POLL_SECONDS = 0.1
_END_OF_INPUT = b"\x04"


def size_variables() -> dict[str, str]:
    columns, rows = os.get_terminal_size(0)
    return dict(zip(TERMINAL_SIZE, (str(rows), str(columns)), strict=True))


@contextmanager
def raw_keys() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has been hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def run_in_terminal(exec_command: Callable[[], NoReturn]) -> int:
    """Returns the status as soon as the command has ended, whatever it leaves behind on the terminal."""
    pid, terminal = pty.fork()
    if not pid:
        fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", *(int(os.environ[name]) for name in TERMINAL_SIZE), 0, 0))
        exec_command()
    threading.Thread(target=_forward_keys, args=[terminal], daemon=True).start()
    with suppress(OSError), open(1, "wb") as output:  # Reading fails once no process has the terminal open.
        while True:
            has_ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if select.select([terminal], [], [], _POLL_SECONDS)[0]:
                output.write(os.read(terminal, _READ_BYTES))
                output.flush()
            elif has_ended:
                break
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code >= 0 else 128 - code


def _forward_keys(terminal: int) -> None:
    with suppress(OSError):
        while keys := os.read(0, _READ_BYTES):
            os.write(terminal, keys)
        os.write(terminal, _END_OF_INPUT)
