"""The calls to Linux that Python lacks."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36


def become_subreaper(name: bytes) -> None:
    """Orphans below this process become its children, so that no fork can hide one from it."""
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    _libc.prctl(_PR_SET_NAME, name, 0, 0, 0)


def child_exits() -> int:
    """A descriptor that is readable when a child has ended. Unlike a pidfd it covers adopted orphans."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
    mask = ctypes.create_string_buffer(128)
    _libc.sigaddset(mask, _signal.SIGCHLD)
    descriptor: int = _libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot make a signalfd")
    return descriptor
