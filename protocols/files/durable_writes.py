"""Writes that survive a crash or a power cut."""

import contextlib
import errno
import os

from jobmesh.protocols.errors import JobmeshError


def sync(path: str | bytes) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # It came with a mode that shuts its owner out.
        return os.sync()
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems sync no folders.
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: str | os.PathLike[str], data: bytes, draft_suffix: str = "") -> None:
    """The file holds all of `data`, or what it held before. Under a lock, a fixed suffix reuses a crash's draft."""
    target = os.path.realpath(path)
    draft = target + (draft_suffix or f".{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "wb" if draft_suffix else "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
        sync(os.path.dirname(target))
    except OSError as error:
        raise JobmeshError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
