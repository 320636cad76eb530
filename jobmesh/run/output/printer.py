"""Brings tasks' output to stdout and stderr: whole, by the line, or as it comes; with or without tags."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from jobmesh.frontend.grouped_output import Grouper, Pieces, append_to_spool
from jobmesh.frontend.lines import end_of_lines
from jobmesh.frontend.notices import say
from jobmesh.frontend.streams import write_all
from jobmesh.frontend.tables import printable, shorten
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import Spool
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import STDERR, STDOUT

_BUFFER_BYTES = 2**16
_LINE_END = re.compile(rb"(?<=[\r\n])")


class OutputWriter:
    """Joins small writes until `flush`, and keeps the order of the two streams."""

    def __init__(self, before_writing: Callable[[], object] = lambda: None) -> None:
        self._before_writing = before_writing
        self._stream, self._buffer = STDOUT, bytearray()

    def write(self, stream: int, data: bytes) -> None:
        if stream != self._stream or len(self._buffer) + len(data) > _BUFFER_BYTES:
            self.flush()
            self._stream = stream
        if len(data) < _BUFFER_BYTES:
            self._buffer += data
        else:
            self._before_writing()
            write_all(stream, data)

    def copy(self, file: int) -> int:
        """Has the kernel send a file to stdout, and returns how far it got. `write` knows what to do about errors."""
        self.flush()
        self._before_writing()
        done = 0
        with suppress(OSError):
            while sent := os.sendfile(STDOUT, file, done, 2**30):
                done += sent
        return done

    def flush(self) -> None:
        if self._buffer:
            data, self._buffer = bytes(self._buffer), bytearray()
            self._before_writing()
            write_all(self._stream, data)

    def say(self, text: str) -> None:
        self.flush()
        self._before_writing()
        say(text)

    def abandon(self, reason: str) -> None:
        """Says why the run ends, even if nothing else can be written."""
        with suppress(JobmeshError, OSError):
            self.flush()
            self._before_writing()
        say(reason)


def tagged(pieces: Iterable[tuple[int, bytes]], tag: bytes) -> Pieces:
    """Each stream starts at the start of a line. A carriage return ends a line too."""
    tag += b"\t"
    within_line = set()
    for stream, data in pieces:
        body, last = data[:-1], data[-1:]
        body = tag.join(_LINE_END.split(body)) if b"\r" in body else body.replace(b"\n", b"\n" + tag)
        yield stream, (b"" if stream in within_line else tag) + body + last
        if last in b"\r\n":
            within_line.discard(stream)
        else:
            within_line.add(stream)


class Printer:
    def __init__(self, writer: OutputWriter, grouping: str, tag: Callable[[int], bytes] | None) -> None:
        """`grouping` is "task", "line" or "none". `tag` gives a task's."""
        self.grouper = Grouper()
        self._writer, self._grouping = writer, grouping
        self._tag = tag if grouping != "none" else None
        self._begun: dict[int, dict[int, Spool]] = {}  # each live task's unfinished lines

    def add(self, output: Output, may_show: bool) -> None:
        if self._grouping == "task" or not may_show:
            self.grouper.add(output)
        else:
            self.catch_up(output.task)
            self._show(output.task, output.stream, output.data)

    def catch_up(self, task: int) -> None:
        """Shows what a running task wrote before it was its turn."""
        if self._grouping != "task" and self.grouper.has(task):
            for stream, data in self.grouper.take(task):
                self._show(task, stream, data)

    def _show(self, task: int, stream: int, data: bytes) -> None:
        begun = self._begun.setdefault(task, {})
        if self._grouping == "none":
            self._writer.write(stream, data)
            return
        end = end_of_lines(data, at_returns=True)
        if end:
            self._write(task, _pieces(stream, begun.pop(stream, None), data[:end]))
        if end < len(data):
            append_to_spool(begun.get(stream) or begun.setdefault(stream, Spool()), data[end:])

    def _write(self, task: int, pieces: Iterable[tuple[int, bytes]]) -> None:
        for stream, data in tagged(pieces, self._tag(task)) if self._tag else pieces:
            self._writer.write(stream, data)

    def finish(self, task: int) -> None:
        """Prints all that is left of a task that has ended."""
        self.catch_up(task)
        if self.grouper.has(task):
            self._write(task, self.grouper.take(task, None if self._tag else self._writer.copy))
        if begun := self._begun.pop(task, None):
            for stream in (STDOUT, STDERR):
                self._write(task, _pieces(stream, begun.get(stream), b""))

    def void(self, task: int) -> bool:
        """Returns whether some of its output has been shown, and cannot be taken back."""
        self.grouper.void(task)
        begun = self._begun.pop(task, None)
        for spool in (begun or {}).values():
            spool.close()
        return begun is not None


def _pieces(stream: int, earlier: Spool | None, last: bytes) -> Pieces:
    if earlier is not None:
        yield from ((stream, data) for data in earlier.chunks())
        earlier.close()
    if last:
        yield stream, last


def readable(line: bytes) -> str:
    """A command for a message."""
    return printable(shorten(os.fsdecode(line[:1000]), 200))
