"""Finds and kills the processes of tasks whose keeper and fork server were both killed. See `process_marks`."""

import os
import signal
import time

from jobmesh.agent.keeper import process_marks, process_tree
from jobmesh.protocols.files.presence import kernel_id
from jobmesh.protocols.messages.agent_messages import ProcessSnapshot

EXIT_SECONDS = 1.0  # One that takes longer is stuck in the kernel, and runs no more code of its own.
MOST_LISTINGS = 8
_killed: set[int] = set()  # and not yet gone, so that none is waited for twice


def snapshot_processes() -> ProcessSnapshot | None:
    """Ends all strays, and says which agents still have a process here. None if processes cannot be marked."""
    taken_at = time.monotonic()
    own = process_marks.mark_of(os.getpid())
    if own is None:
        return None
    tags = {process_marks.tag_of(mark) for mark in end_strays().values()}
    place = f"{kernel_id().decode()} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}"
    return ProcessSnapshot(place, process_marks.tag_of(own), taken_at, sorted(tags))


def end_strays() -> dict[int, int]:
    """Returns the mark of each process that is left."""
    while True:
        marked = _marked_processes()
        strays = _strays(marked)
        _killed.intersection_update(strays)
        if not (fresh := [pid for pid in strays if pid not in _killed]):
            return marked
        # All are stopped first: a shell would go on to its next command, or a reader take its input for whole.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in fresh:
                process_tree.send_signal(pid, number)
        _killed.update(fresh)
        deadline = time.monotonic() + EXIT_SECONDS
        while not all(map(process_tree.has_ended, fresh)) and time.monotonic() < deadline:
            time.sleep(0.001)


def _marked_processes() -> dict[int, int]:
    """Lists them until none is new, since one may fork and exit between the listing and the look."""
    seen: set[str] = set()
    marked = {}
    for _ in range(MOST_LISTINGS):
        fresh = {name for name in os.listdir("/proc") if name.isdigit()} - seen
        if not fresh:
            break
        seen |= fresh
        for pid in map(int, fresh):
            if (mark := process_marks.mark_of(pid)) and not process_tree.has_ended(pid):
                marked[pid] = mark
    return marked


def _strays(marked: dict[int, int]) -> list[int]:
    """With their descendants, which may have changed the mark."""
    unowned = {mark for mark in set(marked.values()) if not _has_owner(mark)}
    strays: list[int] = []
    for mark in unowned:
        roots = [pid for pid in marked if marked[pid] == mark and pid != process_marks.owner_of(mark)]
        tree = dict.fromkeys(pid for root in roots for pid in (root, *process_tree.descendants(root)))
        if os.getpid() not in tree:  # Or else the user goes on working in it, and has started this agent there.
            strays += [pid for pid in tree if process_tree.may_signal(pid) and not process_tree.has_ended(pid)]
    return strays


def _has_owner(mark: int) -> bool:
    owner = process_marks.owner_of(mark)
    return not process_tree.is_exiting(owner) and process_marks.mark_of(owner) in (
        mark,
        process_marks.without_tag(mark),
    )
