"""Formats for what commands print: tables, CSV, JSON, durations and sizes."""

import sys
import time
from collections.abc import Iterable, Sequence


def print_json(value: object) -> None:
    import json  # which `jobmesh run` would otherwise load before it starts its nodes

    print(json.dumps(value, indent=2))


def printable(value: object) -> str:
    """Keeps a name or command on one line, and from steering the terminal."""
    text = "-" if value is None else str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_lines(table_lines(headings, rows))


def print_lines(lines: Iterable[str]) -> None:
    """What the locale cannot spell is written as escapes."""
    encoding = sys.stdout.encoding if sys.stdout else "ascii"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(headings), *([printable(value) for value in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings) - 1)]
    return ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in cells]


def print_csv(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """In UTF-8, whatever the locale."""
    import csv

    with open(sys.stdout.fileno(), "w", encoding="utf-8", errors="backslashreplace", newline="", closefd=False) as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet would take text that starts with one of these signs for a formula."""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text
    return round(value, 6) if isinstance(value, float) else value


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    seconds = max(0.0, seconds)
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes = int(seconds // 60)
    return f"{minutes}m{int(seconds % 60):02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(count: int | None) -> str:
    if not count:
        return "-"
    power = min(4, (count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def moment(wall_time: float | None) -> str:
    return "-" if wall_time is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(wall_time))
