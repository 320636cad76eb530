"""How a build and its nodes tell that a file or folder is as it was.

Keepers use this module, so it imports only the cheapest ones.
"""

from __future__ import annotations

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

ASIDE = ".jobmesh"  # is in the name of all that a build keeps for itself

# An attempt's marker has the first suffix while its target is set aside, and the second once it has succeeded.
STARTING, SUCCEEDED = ".new", ".made"

# Size and time of modification. A folder has a negative checksum of all that is in it, and its newest time.
Signature = tuple[int, int]
NOTHING = (-1, -1)  # in a note, for a missing file


def look(path: str) -> os.stat_result | None:
    """None if nothing is there. Any other failure is raised, since it leaves that in doubt."""
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return None
        raise


def signature(path: str) -> Signature | None:
    status = look(path)
    if status is None:
        return None
    return folder_signature(path) if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)


def folder_signature(path: str) -> Signature:
    from hashlib import blake2b

    entries = sorted(_entries(path))
    checksum = int.from_bytes(blake2b(ascii(entries).encode(), digest_size=12).digest()[:7], "little")
    return -1 - checksum, max((time for _, _, time in entries), default=0) or os.stat(path).st_mtime_ns


def _entries(top: str) -> Iterator[tuple[str, int, int]]:
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not _is_ours(name)]
        inside = folder[len(top) :]
        yield from ((f"{inside}/{name}", 0, 0) for name in folders)
        for name in names:
            if not _is_ours(name):
                try:
                    status = os.stat(f"{folder}/{name}")
                except OSError:  # a dangling link, or a file that has just gone
                    continue
                yield f"{inside}/{name}", status.st_size, status.st_mtime_ns


def _is_ours(name: str) -> bool:
    return name[0] == "." and ASIDE in name


def note_on(path: str) -> bytes:
    """A line for an attempt's marker, on what the attempt has left at its target's path."""
    return b"%d %d\n" % (signature(path) or NOTHING)


def last_noted(notes: bytes) -> Signature | None:
    """None if there is no whole note."""
    try:
        size, time = map(int, notes.splitlines()[-1].split() if notes.endswith(b"\n") else ())
    except ValueError:
        return None
    return size, time


def are_alike(first: Signature | None, second: Signature | None) -> bool:
    """As two hosts see it, one of whose mounts may keep only whole seconds, as sshfs does."""
    if first is None or second is None or first[0] != second[0]:
        return first == second
    return first[1] in (second[1], second[1] - second[1] % 10**9) or second[1] == first[1] - first[1] % 10**9
