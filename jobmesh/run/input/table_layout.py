"""Finds the separator and the header of a table that a spreadsheet has saved, from the columns that the command names.

The plain reading has commas, and the header first. Another is taken only if it gives more of those columns, and no
third gives as many.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.input.sources import MAX_LINE_BYTES, Entry

MOST_LINES_SEARCHED = 50
_SEPARATORS = ",;\t"
_ANNOUNCEMENT = re.compile(rb'(?i)\s*("?)sep=([^"\r\n])\1[,;\t ]*')
_FIELD = re.compile(rb"""(?<!\$)\{(?:([0-9]{1,9})|([A-Za-z_\x80-\xff][^{}$"';=]*?))\s*[+./]*\}""")


class WantedColumns(NamedTuple):
    """What the templates ask of a table."""

    names: frozenset[bytes]  # in lower case
    width: int  # the highest number of a column

    @classmethod
    def by(cls, templates: bytes) -> "WantedColumns":
        fields = _FIELD.findall(templates)
        names = frozenset(name.lower() for _, name in fields if name) - {b"print", b"next", b"exit"}  # awk's
        return cls(names, max((int(number) for number, _ in fields if number), default=0))


class TableLayout(NamedTuple):
    separator: str
    first_line: int  # from 0. Those above it are left out
    title_rows: int = 0  # among those, not counting empty ones


class _Row(NamedTuple):
    line: int
    cells: list[bytes]  # without the empty ones at its end


def read_rows(entries: Iterator[Entry], separator: str) -> Iterator[tuple[int, list[bytes]]]:
    """Each row, with the number of lines read by its end. Raises csv.Error."""
    lines = ((entry or b"").decode("latin-1") + "\n" for entry in entries)  # Latin-1 keeps every byte.
    csv.field_size_limit(MAX_LINE_BYTES)
    rows = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=separator != " ")
    return ((rows.line_num, [cell.encode("latin-1") for cell in row]) for row in rows)


class TableSample:
    """The first lines of a table, read no further than need be: its writer may be slow."""

    def __init__(self, name: str, entries: Iterator[Entry], separator: str, skip_first: bool) -> None:
        """`separator` is the one that the user gave, if any."""
        self._name, self._entries = name, entries
        self._lines: list[Entry] = []
        self._separators, self._start = separator or _SEPARATORS, 0
        self.is_guess = not separator  # neither the user nor the table has named one
        first = next(((at, line) for at, line in enumerate(self._from(0)) if line), None)
        if first and (announced := _ANNOUNCEMENT.fullmatch(first[1])):
            self._separators, self._start = separator or announced[2].decode("latin-1"), first[0] + 1
            self.is_guess = False
        elif skip_first:
            second = next(islice(self._rows(self._separators[0]), 1, None), None)
            if second:
                self._start = second.line
            elif first:
                self._start = first[0] + 1

    def entries(self, layout: TableLayout) -> Iterator[Entry]:
        return chain(self._lines[layout.first_line :], self._entries)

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
            for end, cells in read_rows(self._from(self._start), separator):
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield _Row(line, cells)
                line = self._start + end

    def plain_names(self) -> set[bytes]:
        row = next(self._rows(self._separators[0]), None)
        return _names(row) if row else set()

    def layout(self, wanted: WantedColumns, has_header: bool) -> TableLayout:
        plain = TableLayout(self._separators[0], self._start)
        if has_header and wanted.names:
            found = self._by_names(wanted.names)
        else:
            found = self._by_width(wanted.width, has_header)
        if len(found) > 1:
            first, second = (f"line {each.first_line + 1} with {each.separator!r} between" for each in found[:2])
            raise JobmeshError(
                f"the columns of {self._name} may start at {first}, or at {second}: "
                "add --colsep, or remove what stands above the header"
            )
        return found[0] if found else plain

    def _by_names(self, names: frozenset[bytes]) -> Sequence[TableLayout]:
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
