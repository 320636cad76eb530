"""--results: each task's output in files of its own, or in a row of one table."""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain, groupby
from typing import BinaryIO

from jobmesh.frontend.grouped_output import Pieces
from jobmesh.protocols.errors import error_context
from jobmesh.protocols.messages.tasks import STDERR, STDOUT
from jobmesh.run.options import RunOptions
from jobmesh.run.output.joblog import COLUMNS, JobLogRow
from jobmesh.run.output.printer import OutputWriter
from jobmesh.run.tasks import RunTask, TaskMaker

_LONGEST_NAME = 255
_TABLES = (".csv", ".tsv", ".json")
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), *range(0xDC80, 0xDD00))} | {34: '\\"', 92: "\\\\"}
_FORMULA = re.compile(rb"[\t\r]*[=@]|[\t\r]*[-+](?![0-9.]*(?:[eE][-+]?[0-9]+)?\s*\Z)")


def is_table(name: str) -> bool:
    return name.lower().endswith(_TABLES)


def _streams(pieces: Pieces) -> Iterator[Iterable[bytes]]:
    """Stdout's data, then stderr's. Each must be read before the next is taken."""
    padded = chain([(STDOUT, b"")], pieces, [(STDERR, b"")])
    for _, group in groupby(padded, key=lambda piece: piece[0]):
        yield (data for _, data in group if data)


def _writing(name: str | bytes) -> AbstractContextManager[None]:
    return error_context(f"cannot write the results to {os.fsdecode(name)}", OSError)


class ResultFiles:
    def __init__(self, options: RunOptions, maker: TaskMaker) -> None:
        self._name, self._template = os.fsencode(options.results), maker.template(options.results)
        self._maker, self._by_node = maker, options.every_node
        self.needs_slot = self._template.needs_slot

    def _paths(self, task: RunTask, slot: bytes, host: bytes) -> list[bytes]:
        """For the task's number, stdout and stderr."""
        if self._template.fields:
            base = self._template.fill(task.values, task.seq, slot)
            if not base.endswith(b"/") and not os.path.isdir(base):
                return [base + b".seq", base, base + b".err"]
        else:
            base = b"/".join([self._name, *map(_folder_name, self._levels(task, host))])
        return [base + b"/" + name for name in (b"seq", b"stdout", b"stderr")]

    def _levels(self, task: RunTask, host: bytes) -> Iterator[bytes]:
        if self._by_node:
            yield host
        if not task.values and not self._by_node:
            yield from (b"seq", b"%d" % task.seq)  # or else every task would write to the same files
        names, rows = self._maker.syntax.names, self._maker.rows
        width = (rows.width if rows else 0) or len(task.values) or 1
        for start in range(0, len(task.values), width):
            pairs = [
                (names[at] if at < len(names) else b"%d" % (at + 1), value)
                for at, value in enumerate(task.values[start : start + width])
            ]
            yield from chain.from_iterable(sorted(pairs) if names else pairs)

    def has(self, task: RunTask) -> bool:
        return os.path.exists(self._paths(task, b"1", b"")[1])

    def add(self, task: RunTask, slot: bytes, record: JobLogRow, pieces: Pieces) -> None:
        """The file of stdout appears last, and whole: a resumed run takes it as proof that the task has ended."""
        seq, stdout, stderr = self._paths(task, slot, record.host)
        folder = os.path.dirname(stdout)
        unfinished = os.path.join(folder, b".jobmesh-%d.part" % os.getpid())
        contents = chain([[b"%d" % task.seq]], _streams(pieces))
        with _writing(stdout):
            try:
                os.makedirs(folder or b".", exist_ok=True)
                for path, data in zip((seq, unfinished, stderr), contents, strict=True):
                    with open(path, "wb") as file:
                        file.writelines(data)
                os.replace(unfinished, stdout)
            except OSError:
                with suppress(OSError):
                    os.unlink(unfinished)
                raise


def _folder_name(value: bytes) -> bytes:
    name = value.replace(b"\\", b"\\\\").replace(b"/", b"\\_")
    if len(name) > _LONGEST_NAME:
        import hashlib

        return name[: _LONGEST_NAME - 17] + b"~" + hashlib.sha256(name).hexdigest()[:16].encode()
    return b"\\" + name if name in (b".", b"..") else name


class ResultTable:
    needs_slot = False

    def __init__(self, name: str, maker: TaskMaker, writer: OutputWriter, resuming: bool) -> None:
        self._name, self._names, self._writer = name, maker.syntax.names, writer
        stem, _, kind = name.lower().rpartition(".")
        self._separator = {"csv": b",", "tsv": b"\t"}.get(kind)
        self._file: BinaryIO | None = None
        self._headed = False
        if stem != "-":
            with _writing(name):
                self._file = open(name, "ab" if resuming else "wb")  # noqa: SIM115
                self._headed = os.fstat(self._file.fileno()).st_size > 0

    def add(self, task: RunTask, slot: bytes, record: JobLogRow, pieces: Pieces) -> None:
        numbers = b"%.3f %.3f %d %d %d %d" % record[2:8]
        fields = [b"%d" % record.seq, record.host, *numbers.split(), record.command]
        row = self._csv if self._separator else _json
        if self._file is None:
            for data in row(fields, task.values, pieces):
                self._writer.write(STDOUT, data)
            return
        with _writing(self._name):
            try:
                self._file.writelines(row(fields, task.values, pieces))
                self._file.flush()
            except OSError:
                with suppress(OSError):  # Or else Python would try the write again, and print a traceback.
                    self._file.close()
                raise

    def _csv(self, fields: list[bytes], values: Sequence[bytes], pieces: Pieces) -> Iterator[bytes]:
        if not self._headed:
            self._headed = True
            names = self._names or [b"V%d" % at for at in range(1, len(values) + 1)]
            yield from self._line([name] for name in (*COLUMNS, *names, b"Stdout", b"Stderr"))
        yield from self._line(chain(([cell] for cell in (*fields, *values)), _streams(pieces)))

    def _line(self, cells: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
        """Written by hand, since a cell is bytes and may be larger than memory."""
        assert self._separator is not None
        for at, cell in enumerate(cells):
            yield self._separator if at else b""
            rest = iter(cell)
            first, second = next(rest, b""), next(rest, b"")
            if _FORMULA.match(first):
                first = b"'" + first  # so that a spreadsheet shows it as text
            if second or self._separator in first or re.search(rb'[\0- "\x7f-\xa0]', first):
                yield from _enclosed(chain([first, second], rest), lambda data: data.replace(b'"', b'""'))
            else:
                yield first
        yield b"\n"


def open_results(options: RunOptions, maker: TaskMaker, writer: OutputWriter) -> ResultFiles | ResultTable:
    """A file or folder that cannot be made is found here, before anything has run."""
    if is_table(options.results):
        return ResultTable(options.results, maker, writer, bool(options.resume))
    if not maker.template(options.results).fields:
        with _writing(options.results):
            os.makedirs(options.results, exist_ok=True)
    return ResultFiles(options, maker)


def _enclosed(chunks: Iterable[bytes], escape: Callable[[bytes], bytes]) -> Iterator[bytes]:
    yield b'"'
    yield from map(escape, chunks)
    yield b'"'


def _json_text(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A byte that is not UTF-8 is written as the lone surrogate that Python's `os.fsencode` turns back."""
    texts = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
    return _enclosed((text.translate(_JSON_ESCAPES).encode() for text in texts), bytes)


def _json(fields: list[bytes], values: Sequence[bytes], pieces: Pieces) -> Iterator[bytes]:
    def text(value: bytes) -> bytes:
        return b"".join(_json_text([value]))

    shown = [fields[0], text(fields[1]), *fields[2:-1], text(fields[-1])]
    yield b"{ " + b", ".join(b'"%s": %s' % pair for pair in zip(COLUMNS, shown, strict=True))
    yield b', "V": [ %s ]' % b", ".join(map(text, values))
    for name, data in zip((b"Stdout", b"Stderr"), _streams(pieces), strict=True):
        yield b', "%s": ' % name
        yield from _json_text(data)
    yield b" }\n"
