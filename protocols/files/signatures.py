"""How a build and its nodes tell that a target is there and is as it was, and remove it.

Keepers use this module, so it imports only the cheapest ones.
"""

import errno
import os
import stat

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


def exists(path: str | bytes) -> bool:
    """Also for a dangling link."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def remove(path: str | bytes) -> None:
    """A file, a link or a whole folder, if there is one."""
    if not exists(path):
        return
    if stat.S_ISDIR(os.lstat(path).st_mode):
        import shutil

        shutil.rmtree(path)
    else:
        os.unlink(path)


def refresh(folder: str | bytes) -> bool:
    """Opening a folder has NFS check what it has cached of it. Returns whether the folder is there."""
    try:
        os.close(os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return not folder
    return True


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


def _entries(top: str) -> list[tuple[str, int, int]]:
    """The name, size and time of all that is in a folder."""
    entries = []
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not _is_ours(name)]
        inside = folder[len(top) :]
        entries += [(f"{inside}/{name}", 0, 0) for name in folders]
        for name in names:
            if not _is_ours(name):
                try:
                    status = os.stat(f"{folder}/{name}")
                except OSError:  # a dangling link, or a file that has just gone
                    continue
                entries.append((f"{inside}/{name}", status.st_size, status.st_mtime_ns))
    return entries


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
