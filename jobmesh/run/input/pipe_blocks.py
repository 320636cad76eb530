"""Cuts stdin into the blocks of --pipe, between records."""

import math
import re
from collections.abc import Callable, Iterator

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run import option_values
from jobmesh.run.options import MAX_BLOCK_BYTES, RunOptions

USUAL_BLOCK_BYTES = 2**20
_READ_BYTES = 2**20
_LONGEST_HEADER_BYTES = 2**25


class PipeBlocks:
    def __init__(self, read: Callable[[int], bytes], options: RunOptions) -> None:
        """`read` gives up to so many bytes, and none at the end."""
        self._read, self._block, self._header = read, options.block or USUAL_BLOCK_BYTES, options.header
        usual_end = b"" if options.recstart else b"\n"
        end = usual_end if options.recend is None else options.recend
        self.boundary, self.cut = end + (options.recstart or b""), len(end)  # One record ends `cut` bytes into it.
        self._multiple = options.max_lines or 1
        self._records = (options.replace_args or options.max_args or 0) * self._multiple
        self._skip_first_line = options.skip_first_line
        self._buffer = bytearray()
        self._ended = False
        if not self.boundary and (self._records or options.max_lines):
            raise JobmeshError("--pipe cannot count records when --recstart and --recend are empty")

    def __iter__(self) -> Iterator[bytes]:
        _, header = self.take_header()
        while length := self._counted(self._records) if self._records else self._sized():
            yield self._take(header, length)

    def take_header(self) -> tuple[int, bytes]:
        """Where the header starts, and the header."""
        skipped = self._take(b"", self._counted(1, b"\n")) if self._skip_first_line else b""
        return len(skipped), self._take(b"", self._header_length())

    def _take(self, header: bytes, length: int) -> bytes:
        with memoryview(self._buffer) as view:
            data = header + view[:length]
        del self._buffer[:length]
        return data

    def _more(self, size: int = _READ_BYTES) -> bool:
        if len(self._buffer) > MAX_BLOCK_BYTES:
            raise JobmeshError("a block of stdin is larger than the limit of 2 GiB: check --recstart and --recend")
        if not self._ended:
            data = self._read(min(size, _READ_BYTES))
            self._buffer += data
            self._ended = not data
        return not self._ended

    def _fill(self, size: int) -> bool:
        while len(self._buffer) < size:
            if not self._more(size - len(self._buffer)):
                return False
        return True

    def _header_length(self) -> int:
        if self._header is None:
            return 0
        if self._header == ":" or (self._header.isascii() and self._header.isdigit()):
            return self._counted(int(self._header.replace(":", "1")), b"\n")
        self._fill(min(max(self._block, _READ_BYTES), _LONGEST_HEADER_BYTES))
        if not (match := option_values.pattern(self._header).match(bytes(self._buffer))) and self._buffer:
            raise JobmeshError(f"stdin does not start with the --header {self._header!r}")
        return match.end() if match else 0

    def _counted(self, records: int, separator: bytes = b"") -> int:
        """The length of so many records, or of all that are left."""
        boundary, cut = (separator, len(separator)) if separator else (self.boundary, self.cut)
        buffer, end = self._buffer, 0
        start = 0 if cut else 1  # What starts the first record is no boundary.
        while records:
            if (at := buffer.find(boundary, start)) >= 0:
                end, start = at + cut, at + len(boundary)
                records -= 1
                continue
            start = max(start, len(buffer) - len(boundary) + 1)
            if not self._more():
                return len(buffer)
        return end

    def _sized(self) -> int:
        """The length of the whole records that fit a block. The block grows for good if none does."""
        while self._fill(self._block):
            if length := self._whole_records():
                return length
            self._block = math.ceil(self._block * 1.3) + 1
        whole = self._whole_records() if self._multiple > 1 else 0
        return whole or len(self._buffer)

    def _whole_records(self) -> int:
        if not self.boundary:
            return min(len(self._buffer), self._block)
        if self._multiple == 1:
            at = self._buffer.rfind(self.boundary, 0, self._block)
            return 0 if at < 0 else at + self.cut
        ends = [m.start() + self.cut for m in re.finditer(re.escape(self.boundary), self._buffer[: self._block])]
        ends = [end for end in ends if end]
        whole = len(ends) - len(ends) % self._multiple
        return ends[whole - 1] if whole else 0
