"""File helpers of a build: names in messages, checksums, and the hidden names of files that are set aside."""

import os
import zlib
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


def are_equal_links(first: str, second: str) -> bool:
    return os.path.islink(first) and os.path.islink(second) and os.readlink(first) == os.readlink(second)
