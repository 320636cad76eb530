"""Every call that ties the agent to Linux."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import time

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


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


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # the process has just gone
        return b""


def _status(pid: int | str) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def children(pid: int) -> list[int]:
    if not _LISTS_CHILDREN:
        parent = [b"%d" % pid]
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and _status(name)[1:2] == parent]
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def descendants(root: int = 0) -> list[int]:
    """Of `root` or of this process, parents first."""
    found = children(root or os.getpid())
    for pid in found:
        found += children(pid)
    return found


def descendants_of_named(name: str) -> set[int]:
    """Of those of this process's descendants that have the name; with "*", of this process."""
    roots = [0] if name == "*" else [p for p in descendants() if _read(f"/proc/{p}/comm") == f"{name}\n".encode()]
    return {pid for root in roots for pid in descendants(root)}


def send_signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (OSError, OverflowError):  # It has gone, it is another user's, or there is no such signal.
        pass


def signal_tree(number: int) -> None:
    for pid in descendants():
        send_signal(pid, number)


def suspend_tree() -> list[int]:
    """Stops every descendant, and looks again until none has forked meanwhile."""
    stopped: dict[int, None] = {}
    while True:
        fresh = [pid for pid in descendants() if pid not in stopped]
        for pid in fresh:
            send_signal(pid, _signal.SIGSTOP)
            stopped[pid] = None
        if not fresh:
            return list(stopped)
        time.sleep(0.001)


def tree_memory(exact: bool) -> int:
    """Resident bytes of all descendants. The exact figure counts shared pages once, and is slow to get."""
    total = 0
    for pid in descendants():
        if exact:
            rollup = _read(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split()
            if rollup:
                total += int(rollup[0]) * 1024
                continue
        pages = _read(f"/proc/{pid}/statm").split()
        total += int(pages[1]) * _PAGE_BYTES if pages else 0
    return total
