"""File helpers of a build: names in messages, checksums, and the hidden names of files that are set aside."""

import os
import stat
import zlib
from contextlib import suppress
from hashlib import blake2b

from jobmesh.protocols.files.signatures import ASIDE

CHECKED_BYTES = 2**16  # Up to this size a source's content counts too, beside its size and time.
_MOST_NAME_BYTES = 200


def shown(name: str) -> str:
    """A file's name, for a message."""
    return name if name.isprintable() and name else repr(name)


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=12).digest()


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
    return f"{folder}{slash}.{name}{ASIDE}-{label}"


def exists(path: str) -> bool:
    """Also for a dangling link."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def are_equal_links(first: str, second: str) -> bool:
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
    with suppress(OSError):
        os.close(os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY))
