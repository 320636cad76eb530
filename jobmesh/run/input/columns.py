"""Cuts the lines of a source into columns: at a pattern with --colsep, or as a spreadsheet means them with --csv."""

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jobmesh.frontend.notices import counted
from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.input.sources import Entry, ValueSource
from jobmesh.run.options import RunOptions

if TYPE_CHECKING:
    from jobmesh.run.input.table_layout import TableLayout, TableSample

BETWEEN_COLUMNS = b"\0"  # which no value holds
_USUAL_SEPARATORS = {b",": ",", b";": ";", b"\t": "\t", rb"\t": "\t"}


def is_table(options: RunOptions) -> bool:
    return options.csv or options.colsep is not None or options.header is not None


def cut_into_columns(sources: list[ValueSource], options: RunOptions) -> list[str]:
    """Puts `BETWEEN_COLUMNS` into the sources' entries. Returns what to tell the user of rows that are left out."""
    if not options.csv:
        for source in sources:
            rows = _split_rows(source.name, source.entries, options.colsep or re.compile(b"\t"))
            source.entries = _joined(rows, options)
        return []
    from jobmesh.run.input.table_layout import TableSample, WantedColumns

    separator, wanted = _given_separator(options.colsep), WantedColumns.by(options.templates)
    samples = [
        TableSample(source.name, source.entries, separator, options.skip_first_line and source is sources[0])
        for source in sources
    ]
    if len(sources) > 1:  # A number may mean a column of any of them.
        plain_names = [sample.plain_names() for sample in samples if options.header is not None]
        wanted = WantedColumns(wanted.names.difference(*plain_names), 0)
    remarks = []
    for source, sample in zip(sources, samples, strict=True):
        layout = sample.layout(wanted, options.header is not None)
        source.entries = _joined(_csv_rows(source.name, sample, layout), options)
        if layout.title_rows:
            header = f"the header on line {layout.first_line + 1} of {source.name}"
            remarks.append(f"skipped {counted(layout.title_rows, 'row')} above {header}")
    return remarks


def _joined(rows: Iterator[list[bytes] | None], options: RunOptions) -> Iterator[Entry]:
    # Spreadsheets save an empty row as its separators.
    has_blanks = options.delimiter is None
    for row in rows:
        if row is not None and options.colsep and not options.csv:
            row = [column.strip() for column in row]
        yield None if row is None or (has_blanks and len(row) > 1 and not any(row)) else BETWEEN_COLUMNS.join(row)


def _split_rows(name: str, entries: Iterator[Entry], separator: re.Pattern[bytes]) -> Iterator[list[bytes] | None]:
    could_be_csv = separator.pattern in _USUAL_SEPARATORS
    for number, entry in enumerate(entries, 1):
        if entry is None:
            yield None
            continue
        columns = [column or b"" for column in separator.split(entry)]
        if entry and (first := separator.match(entry)) and not first.end():
            del columns[0]  # as in Perl, where an empty match at the start makes no column
        if could_be_csv and b'"' in entry and any(c.startswith(b'"') and c.count(b'"') % 2 for c in columns):
            raise JobmeshError(
                f"line {number} of {name} has a cell in quotes that --colsep would cut apart: add --csv, "
                f"or write --colsep '[{os.fsdecode(separator.pattern)}]' if the quotes mean nothing"
            )
        yield columns


def _given_separator(colsep: re.Pattern[bytes] | None) -> str:
    if colsep is None:
        return ""
    separator = _USUAL_SEPARATORS.get(colsep.pattern, colsep.pattern.decode("latin-1"))
    if len(separator) != 1 or separator in '"\r\n\0':
        raise JobmeshError("with --csv, --colsep is the one character between columns")
    return separator


def _csv_rows(name: str, sample: "TableSample", layout: "TableLayout") -> Iterator[list[bytes] | None]:
    import csv

    from jobmesh.run.input.table_layout import read_rows

    is_first, line = sample.is_guess and layout.separator == ",", layout.first_line + 1
    try:
        for end, row in read_rows(sample.entries(layout), layout.separator):
            if is_first and len(row) == 1 and (other := re.search(b"[;\t]", row[0])):
                raise JobmeshError(
                    f"the columns of {name} seem not to end at commas: add --colsep {other[0].decode()!r}"
                )
            is_first, line = is_first and not row, layout.first_line + end + 1
            yield row or None
    except csv.Error as error:
        cause = "a cell is longer than the limit of 16 MiB" if "limit" in str(error) else f"check its quotes ({error})"
        raise JobmeshError(f"line {line} of {name} is not CSV: {cause}") from None
