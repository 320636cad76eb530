"""Cuts files into the parts of --pipepart, between records, without reading more than the places of the cuts."""

import os
import stat
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from jobmesh.frontend.streams import read_block
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.run.input.pipe_blocks import PipeBlocks
from jobmesh.run.options import SEPARATORS, RunOptions

PARTS_PER_SLOT = 10  # without --block
_SEARCH_BYTES = 2**16


class PartedFile:
    def __init__(self, path: str) -> None:
        self.path = path
        with error_context(f"cannot read {path}", OSError):
            self.descriptor = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            mode = os.fstat(self.descriptor).st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
                raise JobmeshError(f"--pipepart needs a file that it can seek in, and {path} is none: use --pipe")
            self.size = os.lseek(self.descriptor, 0, os.SEEK_END)
        self._fault = ""

    def read(self, start: int, size: int) -> bytes:
        """Never raises: `check` does, later."""
        try:
            return os.pread(self.descriptor, size, start)
        except OSError as error:
            self._fault = f"cannot read {self.path}: {error.strerror}"
            return b""

    def check(self) -> None:
        """Raises JobmeshError if a task may have been given less than its part."""
        status = os.fstat(self.descriptor)
        if self._fault or (stat.S_ISREG(status.st_mode) and status.st_size < self.size):
            raise JobmeshError(self._fault or f"{self.path} has shrunk while its parts were being read")


class FilePart(NamedTuple):
    """The stdin of one task."""

    file: PartedFile
    ranges: tuple[tuple[int, int], ...]  # start and end: of the header, and of the records

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.ranges)

    def chunks(self) -> Iterator[bytes]:
        for start, end in self.ranges:
            for at in range(start, end, CHUNK_BYTES):
                yield self.file.read(at, min(CHUNK_BYTES, end - at))


def open_files(options: RunOptions) -> list[PartedFile]:
    sources = options.words[len(options.command) :]
    if {b":::", b":::+"} & {*sources}:
        raise JobmeshError("--pipepart reads the files that -a or :::: name, and takes no :::")
    paths = [*options.arg_files, *(os.fsdecode(word) for word in sources if word not in SEPARATORS)]
    return [PartedFile(path) for path in paths or ["-"]]


def parts(files: list[PartedFile], options: RunOptions, slots: Callable[[], int]) -> Iterator[FilePart]:
    block = options.block or -PARTS_PER_SLOT
    if block < 0:
        block = 1 + sum(file.size for file in files) // (slots() * -block)
    for file in files:
        os.lseek(file.descriptor, 0, os.SEEK_SET)
        blocks = PipeBlocks(partial(read_block, file.descriptor, file.path), options)
        skipped, header = blocks.take_header()
        start = header_end = skipped + len(header)
        while start < file.size:
            end = _next_cut(file, start + block, blocks.boundary, blocks.cut)
            yield FilePart(file, ((skipped, header_end), (start, end)))
            start = end


def _next_cut(file: PartedFile, at: int, boundary: bytes, cut: int) -> int:
    """The first place from `at` on where records meet, or else the end."""
    while at < file.size:
        data = file.read(at, _SEARCH_BYTES + len(boundary))
        if (found := data.find(boundary)) >= 0:
            return min(at + found + cut, file.size)
        at += _SEARCH_BYTES
    return file.size
