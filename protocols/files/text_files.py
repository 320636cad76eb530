"""Reading a file that a person wrote. It is here because node scripts do so too, on hosts with only the bundle."""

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
