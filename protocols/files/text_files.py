"""Reading the files that people write, and writing those that a crash must not tear.

It is here because node scripts do both, on hosts with only the bundle.
"""

import contextlib
import io
import os

from jobmesh.protocols.errors import JobmeshError

Path = str | os.PathLike[str]
MAX_FILE_BYTES = 16 * 2**20


def read_text_bytes(path: Path) -> bytes:
    """Refuses what is too large, or is not text."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise JobmeshError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise JobmeshError(f"{path} is larger than the limit of 16 MiB")
    if b"\0" in data:
        raise JobmeshError(f"{path} holds NUL bytes, so it is not plain text: save it as UTF-8")
    return data


def read_text(path: Path) -> str:
    """Whatever ended its lines, they end in a newline."""
    return io.TextIOWrapper(io.BytesIO(read_text_bytes(path)), "utf-8-sig", "surrogateescape").read()


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash or a power cut, the file holds either all of this or what it held before."""
    target = os.path.realpath(path)
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
        folder = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise JobmeshError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
