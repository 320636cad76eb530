"""--csv: reads a table that a spreadsheet has saved. The columns that the command names tell its separator and header.

The plain reading has commas, and the header first. Another is taken only if it gives more of those columns, and no
third gives as many.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from jobmesh.frontend.notices import counted
from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.options import RunOptions
from jobmesh.run.value_sources import MAX_LINE_BYTES, Entry, ValueSource

MOST_LINES_SEARCHED = 50
_SEPARATORS = ",;\t"
_ANNOUNCEMENT = re.compile(rb'(?i)\s*("?)sep=([^"\r\n])\1[,;\t ]*')
_FIELD = re.compile(rb"""(?<!\$)\{(?:([0-9]{1,9})|([A-Za-z_\x80-\xff][^{}$"';=]*?))\s*[+./]*\}""")

_Cells = list[bytes] | None  # None stands for a blank line


class TableLayout(NamedTuple):
    separator: str
    first_line: int  # from 0. Those above it are left out
    title_rows: int = 0  # among those, not counting empty ones


class _Row(NamedTuple):
    line: int
    cells: list[bytes]  # without the empty ones at its end


def read_tables(
    sources: list[ValueSource], separator: str, options: RunOptions
) -> tuple[list[Iterator[_Cells]], list[str]]:
    """The rows of each source, and what to tell the user of rows that are left out."""
    samples = [_Sample(source, separator, options.skip_first_line and source is sources[0]) for source in sources]
    has_header, fields = options.header is not None, _FIELD.findall(options.templates)
    names = {name.lower() for _, name in fields if name} - {b"print", b"next", b"exit"}  # awk's
    width = max((int(number) for number, _ in fields if number), default=0)
    if len(sources) > 1:  # A number may mean a column of any of them.
        plain_names = [sample.plain_names() for sample in samples if has_header]
        names, width = names.difference(*plain_names), 0
    tables, remarks = [], []
    for source, sample in zip(sources, samples, strict=True):
        layout = sample.layout(names, width, has_header)
        tables.append(sample.read_all(layout))
        if layout.title_rows:
            header = f"the header on line {layout.first_line + 1} of {source.name}"
            remarks.append(f"skipped {counted(layout.title_rows, 'row')} above {header}")
    return tables, remarks


def _read_rows(entries: Iterator[Entry], separator: str) -> Iterator[tuple[int, list[bytes]]]:
    """Each row, with the number of lines read by its end. Raises csv.Error."""
    lines = ((entry or b"").decode("latin-1") + "\n" for entry in entries)  # Latin-1 keeps every byte.
    csv.field_size_limit(MAX_LINE_BYTES)
    rows = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=separator != " ")
    return ((rows.line_num, [cell.encode("latin-1") for cell in row]) for row in rows)


class _Sample:
    """The first lines of a table, read no further than need be: its writer may be slow."""

    def __init__(self, source: ValueSource, separator: str, skip_first: bool) -> None:
        """`separator` is the one that the user gave, if any."""
        self._name, self._entries = source.name, source.entries
        self._lines: list[Entry] = []
        self._separators, self._start = separator or _SEPARATORS, 0
        self._is_guess = not separator  # neither the user nor the table has named one
        first = next(((at, line) for at, line in enumerate(self._from(0)) if line), None)
        if first and (announced := _ANNOUNCEMENT.fullmatch(first[1])):
            self._separators, self._start = separator or announced[2].decode("latin-1"), first[0] + 1
            self._is_guess = False
        elif skip_first:
            second = next(islice(self._rows(self._separators[0]), 1, None), None)
            if second:
                self._start = second.line
            elif first:
                self._start = first[0] + 1

    def read_all(self, layout: TableLayout) -> Iterator[_Cells]:
        name, entries = self._name, chain(self._lines[layout.first_line :], self._entries)
        is_first, line = self._is_guess and layout.separator == ",", layout.first_line + 1
        try:
            for end, row in _read_rows(entries, layout.separator):
                if is_first and len(row) == 1 and (other := re.search(b"[;\t]", row[0])):
                    advice = f"add --colsep {other[0].decode()!r}"
                    raise JobmeshError(f"the columns of {name} seem not to end at commas: {advice}")
                is_first, line = is_first and not row, layout.first_line + end + 1
                yield row or None
        except csv.Error as error:
            is_too_long = "limit" in str(error)
            cause = "a cell is longer than the limit of 16 MiB" if is_too_long else f"check its quotes ({error})"
            raise JobmeshError(f"line {line} of {name} is not CSV: {cause}") from None

    def _from(self, start: int) -> Iterator[Entry]:
        for at in range(start, MOST_LINES_SEARCHED):
            if at >= len(self._lines):
                self._lines += islice(self._entries, at + 1 - len(self._lines))
            if at >= len(self._lines):
                return
            yield self._lines[at]

    def _rows(self, separator: str) -> Iterator[_Row]:
        line = self._start
        with suppress(csv.Error):  # It is not this kind of table, or else the real reading will tell of it.
            for end, cells in _read_rows(self._from(self._start), separator):
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield _Row(line, cells)
                line = self._start + end

    def plain_names(self) -> set[bytes]:
        row = next(self._rows(self._separators[0]), None)
        return _names(row) if row else set()

    def layout(self, names: set[bytes], width: int, has_header: bool) -> TableLayout:
        """The templates ask for columns with those names, in lower case, and for numbers up to `width`."""
        found = self._by_names(names) if has_header and names else self._by_width(width, has_header)
        if len(found) > 1:
            first, second = (f"line {each.first_line + 1} with {each.separator!r} between" for each in found[:2])
            raise JobmeshError(
                f"the columns of {self._name} may start at {first}, or at {second}: "
                "add --colsep, or remove what stands above the header"
            )
        return found[0] if found else TableLayout(self._separators[0], self._start)

    def _by_names(self, names: set[bytes]) -> Sequence[TableLayout]:
        plain = len(names & self.plain_names())
        if plain == len(names):
            return []
        scored: dict[tuple[int, tuple[bytes, ...]], tuple[int, TableLayout]] = {}
        for separator in self._separators:
            for above, row in enumerate(self._rows(separator)):
                # A header of one column reads the same with every separator, and counts once.
                key = row.line, tuple(row.cells)
                scored.setdefault(key, (len(names & _names(row)), TableLayout(separator, row.line, above)))
        best = max((score for score, _ in scored.values()), default=0)
        return [layout for score, layout in scored.values() if score == best > plain]

    def _by_width(self, width: int, has_header: bool) -> Sequence[TableLayout]:
        """With no names to go by, only a row of one cell counts as a title."""
        found = []
        for separator in self._separators if width > 1 else ():
            for above, row in enumerate(self._rows(separator)):
                if len(row.cells) >= width:
                    found.append(TableLayout(separator, row.line, above))
                if len(row.cells) > 1 or not has_header:
                    break
            if found and separator == self._separators[0] and not found[0].title_rows:
                return []  # The plain reading will do.
        highest = min((layout.first_line for layout in found), default=0)
        return [layout for layout in found if layout.first_line == highest]


def _names(row: _Row) -> set[bytes]:
    return {cell.strip().lower() for cell in row.cells}
