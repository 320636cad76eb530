"""Cuts the lines of a source into columns: at a pattern with --colsep, or as a spreadsheet means them with --csv."""

import os
import re
from collections.abc import Iterator

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.lists import MAX_LINE_BYTES, Entry
from jobmesh.run.options import Options

BETWEEN_COLUMNS = b"\0"  # which no value holds
_USUAL_SEPARATORS = {b",": ",", b";": ";", b"\t": "\t", rb"\t": "\t"}


def is_table(options: Options) -> bool:
    return options.csv or options.colsep is not None or options.header is not None


def in_columns(name: str, entries: Iterator[Entry], options: Options) -> Iterator[Entry]:
    """A source's entries, with `BETWEEN_COLUMNS` between their columns."""
    if options.csv:
        rows = _csv_rows(name, entries, options.colsep)
    else:
        rows = _split_rows(name, entries, options.colsep or re.compile(b"\t"))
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


def _csv_rows(name: str, entries: Iterator[Entry], colsep: re.Pattern[bytes] | None) -> Iterator[list[bytes] | None]:
    import csv

    separator = _USUAL_SEPARATORS.get(colsep.pattern, colsep.pattern.decode("latin-1")) if colsep else ","
    if len(separator) != 1 or separator in '"\r\n\0':
        raise JobmeshError("with --csv, --colsep is the one character between columns")
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = ((entry or b"").decode("latin-1") + "\n" for entry in entries)  # Latin-1 keeps every byte.
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=separator != " ")
    is_first, line = colsep is None, 1
    try:
        for row in reader:
            if is_first and len(row) == 1 and (other := re.search("[;\t]", row[0])):
                raise JobmeshError(f"the columns of {name} seem not to end at commas: add --colsep {other[0]!r}")
            is_first, line = is_first and not row, reader.line_num + 1
            yield [cell.encode("latin-1") for cell in row] or None
    except csv.Error as error:
        cause = "a cell is longer than the limit of 16 MiB" if "limit" in str(error) else f"check its quotes ({error})"
        raise JobmeshError(f"line {line} of {name} is not CSV: {cause}") from None
