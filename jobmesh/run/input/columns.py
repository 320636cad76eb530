"""Cuts the lines of a source into columns: at a pattern with --colsep, or as a spreadsheet means them with --csv."""

import os
import re
from collections.abc import Iterator

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.options import RunOptions
from jobmesh.run.value_sources import Entry, ValueSource

BETWEEN_COLUMNS = b"\0"  # which no value holds
_USUAL_SEPARATORS = {b",": ",", b";": ";", b"\t": "\t", rb"\t": "\t"}


def is_table(options: RunOptions) -> bool:
    return options.csv or options.colsep is not None or options.header is not None


def cut_into_columns(sources: list[ValueSource], options: RunOptions) -> list[str]:
    """Puts `BETWEEN_COLUMNS` into the sources' entries. Returns what to tell the user of rows that are left out."""
    if options.csv:
        from jobmesh.run.input.table_layout import read_tables

        tables, remarks = read_tables(sources, _given_separator(options.colsep), options)
    else:
        separator = options.colsep or re.compile(b"\t")
        tables, remarks = [_split_rows(source.name, source.entries, separator) for source in sources], []
    for source, rows in zip(sources, tables, strict=True):
        source.entries = _joined(rows, options)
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
