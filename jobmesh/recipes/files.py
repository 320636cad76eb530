"""Reading the files that people write, and writing those that a crash must not tear."""

import contextlib
import io
import os

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.text_files import read_text_bytes

Path = str | os.PathLike[str]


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
