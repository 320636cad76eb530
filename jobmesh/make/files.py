"""What can be told about a file or folder from outside, and where its other versions are set aside."""

import errno
import os
import stat
import zlib
from collections.abc import Iterator
from hashlib import blake2b

CHECKED_BYTES = 2**16  # Up to this size a source's content counts too, beside its size and time.
_ASIDE = ".jobmesh"  # is in the name of all that a build keeps for itself
_MOST_NAME_BYTES = 200

# Size and time of modification. A folder has a negative checksum of all that is in it, and its newest time.
Signature = tuple[int, int]


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=12).digest()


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
    entries = sorted(_entries(path))
    checksum = int.from_bytes(digest(ascii(entries).encode())[:7], "little")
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
    return name[0] == "." and _ASIDE in name


def checksum(path: str, size: int) -> int:
    """Tells apart small files of one size and time, as archives with fixed dates and coarse clocks give."""
    if not 0 < size <= CHECKED_BYTES:
        return 0
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return 0
    try:
        return zlib.crc32(os.read(descriptor, size))
    finally:
        os.close(descriptor)


def aside(path: str, label: str) -> str:
    """A hidden name in the same folder, and so on the same file system, which no pattern for the kind of file fits."""
    folder, slash, name = path.rpartition("/")
    if len(name) > _MOST_NAME_BYTES // 4 and len(os.fsencode(name)) > _MOST_NAME_BYTES:
        name = name[:40] + digest(os.fsencode(name)).hex()
    return f"{folder}{slash}.{name}{_ASIDE}-{label}"


def exists(path: str) -> bool:
    """Also for a dangling link."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def are_like_links(first: str, second: str) -> bool:
    return os.path.islink(first) and os.path.islink(second) and os.readlink(first) == os.readlink(second)


def remove(path: str) -> None:
    if not exists(path):
        return
    if stat.S_ISDIR(os.lstat(path).st_mode):
        import shutil

        shutil.rmtree(path)
    else:
        os.unlink(path)


def refresh(folder: str) -> None:
    """Opening a folder has NFS check what it has cached of it."""
    try:
        os.close(os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        pass
