"""Bytes on their way somewhere: in memory while they are few, then in a nameless temporary file."""

import os
from collections.abc import Iterator
from typing import BinaryIO

MEMORY_BYTES = 2**20
CHUNK_BYTES = 2**18


def spool_failure(error: OSError, host: str) -> str:
    import tempfile  # here and below, since few commands need it, and it costs each 3 ms

    return (
        f"cannot keep output in {tempfile.gettempdir()} on {host}: {error.strerror}; "
        "set TMPDIR there to a folder with more room"
    )


def temporary_file() -> BinaryIO:
    """A nameless file in TMPDIR, or in /tmp for as long as that folder is missing."""
    import tempfile

    try:
        return tempfile.TemporaryFile(buffering=0, prefix="jobmesh-")
    except FileNotFoundError:
        return tempfile.TemporaryFile(buffering=0, prefix="jobmesh-", dir="/tmp")


class Spool:
    """Offsets count from the first byte ever appended, whatever has been discarded since."""

    def __init__(self, memory_bytes: int = MEMORY_BYTES) -> None:
        self._memory_bytes = memory_bytes
        self.start = self.end = 0
        self._base = 0  # the offset at which the file begins
        self._memory = bytearray()
        self._file: BinaryIO | None = None

    def __len__(self) -> int:
        return self.end - self.start

    def append(self, data: bytes) -> None:
        """Raises OSError if the disk is full, and then holds what it held before."""
        if self._file is not None:
            write_at(self._file.fileno(), data, self.end - self._base)
        elif len(self._memory) + len(data) <= self._memory_bytes:
            self._memory += data
        else:
            self._spill(data)
        self.end += len(data)

    def _spill(self, data: bytes) -> None:
        file = temporary_file()
        try:
            write_at(file.fileno(), self._memory + data, 0)
        except OSError:
            file.close()
            raise
        self._file, self._base, self._memory = file, self.start, bytearray()

    def read(self, offset: int, size: int = CHUNK_BYTES) -> bytes:
        size = min(size, self.end - offset)
        if self._file is not None:
            return os.pread(self._file.fileno(), size, offset - self._base)
        return bytes(memoryview(self._memory)[offset - self.start : offset - self.start + size])

    def chunks(self) -> Iterator[bytes]:
        for offset in range(self.start, self.end, CHUNK_BYTES):
            yield self.read(offset)

    def discard(self, before: int) -> None:
        if before <= self.start:
            return
        del self._memory[: before - self.start]
        self.start = before
        if self._file is not None and before == self.end:
            self._file.close()
            self._file = None

    def close(self) -> None:
        self.discard(self.end)


def write_at(descriptor: int, data: bytes | bytearray, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def memory_file(name: str) -> int:
    """The descriptor of a nameless file. Some Pythons, such as conda's, are built without `memfd_create`."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import tempfile

    with tempfile.TemporaryFile(prefix=name, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())


def held_path(descriptor: int) -> str:
    """By which this user's other processes can open what this one has open."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
