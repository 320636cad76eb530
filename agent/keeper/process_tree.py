"""Looks at other processes, through /proc, and signals them."""

import _signal  # type: ignore[import-not-found]
import os
import time

_STATE, _FLAGS, _THREADS = 0, 6, 17  # among the fields of /proc/PID/stat that follow the name
_PF_EXITING = 4
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # the process has just gone
        return b""


def _status(pid: int | str) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def is_exiting(pid: int) -> bool:
    """True from before its descriptors close."""
    fields = _status(pid)
    return bool(fields and int(fields[_FLAGS]) & _PF_EXITING)


def has_ended(pid: int) -> bool:
    """A process whose first thread has exited looks like a zombie, and has not ended."""
    fields = _status(pid)
    return not fields or (fields[_STATE] in b"ZX" and int(fields[_THREADS]) <= 1)


def listed_limit(pid: int, title: bytes) -> int:
    """A soft limit, or 0 if there is none."""
    soft = _read(f"/proc/{pid}/limits").partition(title)[2].split()[:1]
    return int(soft[0]) if soft and soft[0].isdigit() else 0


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


def may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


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
    """The bytes that the kernel cannot reclaim from all descendants: not the cached pages of mapped files.

    The quick figure may be too high. The exact one counts shared pages once, and is slow to get.
    """
    return sum(map(_exact_memory if exact else _most_memory, descendants()))


def _sizes(path: str) -> dict[bytes, int]:
    rows = [line.split() for line in _read(path).splitlines() if line.endswith(b" kB")]
    return {row[0][:-1]: int(row[1]) * 1024 for row in rows if len(row) == 3 and row[1].isdigit()}


def _most_memory(pid: int) -> int:
    sizes = _sizes(f"/proc/{pid}/status")
    resident = sizes.get(b"VmRSS", 0)
    return min(resident, resident - sizes.get(b"RssFile", 0) + sizes.get(b"VmLck", 0))


def _exact_memory(pid: int) -> int:
    sizes = _sizes(f"/proc/{pid}/smaps_rollup")
    if b"Pss_Anon" not in sizes:  # before Linux 5.3, or the process is closed to us
        most = _most_memory(pid)
        return min(most, sizes.get(b"Pss", most))
    return max(sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"] - sizes[b"LazyFree"], sizes[b"Locked"])
