"""From the command line and the input to a stream of tasks."""

import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from jobmesh.frontend.notices import say
from jobmesh.frontend.quoting import is_outside_quotes, quoters
from jobmesh.frontend.streams import read_block
from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.input import file_parts
from jobmesh.run.input.columns import is_table
from jobmesh.run.input.pipe_blocks import PipeBlocks
from jobmesh.run.input.rows import ValueRows, Values, open_sources
from jobmesh.run.input.several_values import gather_rows
from jobmesh.run.options import RunOptions
from jobmesh.run.replacement_strings import ANY_SLOT, CommandTemplate, TemplateSyntax, TextTemplate, Totals
from jobmesh.run.value_sources import file_source, is_stream

_T = TypeVar("_T")
_COLUMN = re.compile(rb"(?<!\$)\{([A-Za-z_]\w*)[+./]*\}")


class RunTask(NamedTuple):
    seq: int  # {#}, from 1
    values: Values
    line: bytes  # shell text, which may hold `SLOT`
    stdin: bytes | file_parts.FilePart | None = None
    nodes: tuple[str, ...] = ()  # where it may run; empty for anywhere

    @property
    def stdin_size(self) -> int:
        if self.stdin is None:
            return 0
        return len(self.stdin) if isinstance(self.stdin, bytes) else self.stdin.size


class TaskMaker:
    """Makes the tasks as they are asked for. The sources are opened, and their header is read, at once."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._parted = file_parts.open_files(options) if options.pipepart else []
        sources = [] if options.pipepart else open_sources(options)
        without_values = options.pipe or options.nonall
        if without_values and sources:
            option = "--pipe reads stdin" if options.pipe else "--nonall runs the command as it is"
            raise JobmeshError(f"{option}, and takes no :::, :::: or -a")
        if without_values and not options.command:
            raise JobmeshError("name a command")
        if not sources and not options.nonall and options.resume != "logged" and os.isatty(0):
            say("reading the input from the terminal, since there is no ::: or ::::; Ctrl-D ends it")
        self.rows: ValueRows | None = None
        if not without_values and options.resume != "logged":
            sources = sources or [file_source("-", options.delimiter, is_table=is_table(options))]
            self.rows = ValueRows(sources, options)
        self.reads_stream = any(source.is_stream for source in sources)
        self.reads_stream |= options.pipe and not options.pipepart and is_stream(0)
        self.syntax = TemplateSyntax(
            os.fsencode(options.replace),
            _as_spelled(self.rows.names, b" ".join(options.command)) if self.rows else (),
            options.context or options.replace_args is not None or options.max_lines is not None,
            options.plus,
            Totals(),
        )
        self.command = CommandTemplate(options.command, self.syntax, options.quote, append=not options.pipe)
        if self.syntax.names:
            self._check_column_names()

    def _check_column_names(self) -> None:
        """`{word}` is left alone if it names no column, but only in quotes was it perhaps meant to be."""
        text, names = b" ".join(self._options.command), self.syntax.names
        unknown = [found for found in _COLUMN.finditer(text) if found[1] not in (*names, b"print", b"next", b"exit")]
        edges = [0, *(edge for found in unknown for edge in found.span()), len(text)]
        places = quoters([text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)])
        uses_none = not self.template(text).fields
        similar = {name.strip(b"\"' ").lower() for name in names}
        for found, quoter in zip(unknown, places, strict=True):
            if self._options.plus and self.template(found[0]).fields:
                continue
            if uses_none or found[1].lower() in similar or (is_outside_quotes(quoter) and not self._options.quote):
                columns = ", ".join(repr(os.fsdecode(name[:40])) for name in names[:10])
                raise JobmeshError(
                    f"the header has no column {os.fsdecode(found[1])!r}, only {columns}; "
                    "is --colsep right, or does it need --csv?"
                )

    def template(self, text: str | bytes) -> TextTemplate:
        return TextTemplate(os.fsencode(text), self.syntax)

    def values(self, slots: Callable[[], int]) -> Iterator[Values]:
        """The values of each task. `slots` gives the number of tasks that can run at once."""
        if self.rows is None:
            return iter([()])
        rows = shuffled(self.rows) if self._options.shuffle and not self._options.shuffles_tasks else self.rows
        return gather_rows(rows, self._options, self.command, slots)

    def tasks(self, values: Iterator[Values], slots: Callable[[], int] = lambda: 1) -> Iterator[RunTask]:
        options, fill = self._options, self.command.fill
        if options.plus and b"{0%}" in options.templates:
            self.syntax.totals.slots = slots()
        if options.pipe:
            blocks: Iterable[bytes | file_parts.FilePart]
            if options.pipepart:
                blocks = file_parts.parts(self._parted, options, slots)
            else:
                blocks = PipeBlocks(partial(read_block, 0, "stdin"), options)
            blocks = self._counted(blocks)
            return (RunTask(seq, (), fill((), seq), block) for seq, block in enumerate(blocks, 1))
        numbered: Iterator[tuple[int, Values]] = enumerate(self._counted(values), 1)
        kinds = {field.kind for field in self.command.fields}
        if b"choose_k" in kinds:
            numbered = ((seq, row) for seq, row in numbered if all(map(bytes.__lt__, row, row[1:])))
        if b"uniq" in kinds:
            numbered = ((seq, row) for seq, row in numbered if len({*row}) == len(row))
        if options.hostgroups:
            return (self._grouped(seq, row) for seq, row in numbered)
        return (RunTask(seq, row, fill(row, seq)) for seq, row in numbered)

    def _counted(self, items: Iterable[_T]) -> Iterable[_T]:
        """Reads all of them first, if a template shows how many they are."""
        options = self._options
        if not (options.plus and re.search(rb"\{[#0]#\}", options.templates)):
            return items
        if options.pipe and not options.pipepart:
            raise JobmeshError("{##} and {0#} need the number of tasks, which --pipe cannot know: use --pipepart")
        listed = list(items)
        self.syntax.totals.tasks = len(listed)
        return listed

    def _grouped(self, seq: int, row: Values) -> RunTask:
        """`value@fast+big` runs in either group. A node's own name counts as a group."""
        split = [value.rpartition(b"@") if b"@" in value else (value, b"", b"") for value in row]
        groups = {os.fsdecode(name) for _, _, names in split for name in names.split(b"+") if name}
        row = tuple(value for value, _, _ in split)
        nodes = tuple(label for group in sorted(groups) for label in (f"@{group}", group))
        return RunTask(seq, row, self.command.fill(row, seq), None, nodes)

    def skipped(self) -> str:
        return self.rows.skipped() if self.rows else ""


def _as_spelled(names: list[bytes], command: bytes) -> list[bytes]:
    """A column takes the letter case that the command gives it, unless two differ by that alone."""
    spellings = {word.lower(): word for word in _COLUMN.findall(command)} if names else {}
    if len({name.lower() for name in names if name}) < len({name for name in names if name}):
        return names
    return [spellings.get(name.lower(), name) for name in names]


def shuffled(items: Iterable[_T]) -> Iterator[_T]:
    listed = list(items)
    random.shuffle(listed)
    yield from listed


def on_every_node(tasks: Iterator[RunTask], nodes: Sequence[str]) -> Iterator[RunTask]:
    """All of one node's tasks, then all of the next one's."""
    listed = list(tasks)
    for node in nodes:
        yield from (task._replace(nodes=(node,)) for task in listed)


def with_slot(line: bytes, slot: bytes) -> bytes:
    return ANY_SLOT.sub(lambda found: slot.zfill(int(found[1])), line) if 0 in line else line
