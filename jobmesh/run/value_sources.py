"""One source of values: a file, stdin, or words of the command line. It is read as a stream."""

import codecs
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from jobmesh.frontend.streams import read_block
from jobmesh.protocols.errors import JobmeshError, error_context

MAX_LINE_BYTES = 16 * 2**20
_READ_BYTES = 2**16

Entry = bytes | None  # None stands for a blank line


class ValueSource:
    def __init__(self, name: str, entries: Iterator[Entry], paired: bool, is_stream: bool = False) -> None:
        self.name, self.entries = name, entries
        self.paired = paired  # with the source before it
        self.is_stream = is_stream  # so that it may be endless, or end only because its writer was killed


def file_source(path: str, delimiter: bytes | None, paired: bool = False, is_table: bool = False) -> ValueSource:
    name = "stdin" if path == "-" else path
    with error_context(f"cannot read {name}", OSError):
        descriptor = 0 if path == "-" else os.open(path, os.O_RDONLY)
    blocks: Iterator[bytes] = iter(partial(read_block, descriptor, name, _READ_BYTES), b"")
    if is_table and delimiter is None:
        blocks = _with_line_feeds(blocks)
    return ValueSource(name, _entries(blocks, name, delimiter), paired, is_stream(descriptor))


def is_stream(descriptor: int) -> bool:
    return not stat.S_ISREG(os.fstat(descriptor).st_mode)


def word_source(words: Sequence[bytes], delimiter: bytes | None, paired: bool) -> ValueSource:
    """A word that holds several lines, as `"$(ls)"` does, is a list, unless a file has that very name."""
    lists = {word for word in words if (delimiter or b"\n") in word and (delimiter or not os.path.lexists(word))}
    parts = (_entries([word], ":::", delimiter) if word in lists else [word] for word in words)
    return ValueSource(":::", chain.from_iterable(parts), paired)


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """If the first line ends in a carriage return alone, as spreadsheets on a Mac may save it, so may all."""
    ends_in_return, held = None, b""
    for block in blocks:
        data = held + block
        data, held = (data[:-1], b"\r") if data.endswith(b"\r") else (data, b"")  # A line feed may follow.
        if ends_in_return is None and (end := re.search(rb"\r*\n|\r", data)):
            ends_in_return = end[0] == b"\r"
        yield re.sub(rb"\r\n?", b"\n", data) if ends_in_return else data


def _entries(blocks: Iterable[bytes], name: str, delimiter: bytes | None) -> Iterator[Entry]:
    number = 0
    for lines in _split(blocks, name, delimiter or b"\n"):
        if not number and delimiter is None:
            if lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise JobmeshError(f"{name} is in UTF-16: save it as UTF-8")
            if b"\r" in lines[0].strip():
                raise JobmeshError(
                    f"the lines of {name} end in carriage returns alone: change them with `tr '\\r' '\\n'`"
                )
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        for line in lines:
            number += 1
            if 0 in line:
                raise JobmeshError(
                    f"line {number} of {name} holds a NUL byte, which no argument can; if NULs end the values, add -0"
                )
            if delimiter:
                yield line
            else:
                yield line.rstrip(b"\r") if line.strip() else None


def _split(blocks: Iterable[bytes], name: str, separator: bytes) -> Iterator[list[bytes]]:
    unfinished = bytearray()
    for block in blocks:
        searched = max(0, len(unfinished) - len(separator))
        unfinished += block
        end = unfinished.find(separator, searched)
        if (len(unfinished) if end < 0 else end) > MAX_LINE_BYTES:
            raise JobmeshError(f"a line of {name} is longer than the limit of 16 MiB")
        if end >= 0:
            *lines, rest = bytes(unfinished).split(separator)
            unfinished[:] = rest
            yield lines
    if unfinished:
        yield [bytes(unfinished)]
