"""What the shims share: the options that choose a controller and jobs, and the formats of columns."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from jobmesh.batch.step_environment import user_name
from jobmesh.batch.stored_details import SlurmDetails
from jobmesh.batch.usage import SLURM_VERSION
from jobmesh.frontend.arguments import Parser, add_controller_option
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.views import JobRecord

_CONTROL_CHARACTERS = dict.fromkeys([*range(32), *range(127, 160)], "?")
_Row = TypeVar("_Row")


class Specifier(Generic[_Row]):
    """One thing that a format can show of a row. `letter` is for --format, and may be empty. `name` is for --Format."""

    def __init__(self, letter: str, name: str, heading: str, value: Callable[[_Row], str | float]) -> None:
        self.letter, self.name, self.heading, self.value = letter, name, heading, value


class Column(Generic[_Row]):
    def __init__(self, field: Specifier[_Row], width: int, to_the_right: bool, suffix: str) -> None:
        """A width of 0 is for as wide as the value."""
        self.field, self.width, self.to_the_right, self.suffix = field, width, to_the_right, suffix

    def cell(self, text: str) -> str:
        if self.width:
            text = text[: self.width].rjust(self.width) if self.to_the_right else text[: self.width].ljust(self.width)
        return text + self.suffix


_Layout = tuple[str, list[Column[_Row]]]  # the text before the first column, and the columns


def parser_for(command: str, description: str, examples: str) -> Parser:
    """-h is left free, since it means `no header`."""
    parser = Parser(command, description, examples, add_help=False)
    parser.prog = command
    parser.add_argument("--help", "--usage", action="help", help="print this")
    parser.add_argument("-V", "--version", action="version", version=SLURM_VERSION)
    parser.add_argument("-M", "--clusters", "--cluster", help="has no effect")
    add_controller_option(parser)
    return parser


def given(options: argparse.Namespace) -> dict[str, str]:
    """For `option_values.read`."""
    return {name: value for name, value in vars(options).items() if isinstance(value, str)}


def add_job_filters(parser: Parser, name_flags: Sequence[str], partition_flag: str) -> None:
    parser.add_argument(*name_flags, dest="name", help="only jobs with these names")
    parser.add_argument(partition_flag, "--partition", help="only jobs in these partitions")
    parser.add_argument("-A", "--account", "--accounts", help="only jobs of these accounts")
    parser.add_argument("-u", "--user", "--users", help="only jobs of these users")
    parser.add_argument("--me", dest="user", action="store_const", const=user_name(), help="only your own jobs")


def passes_filters(options: argparse.Namespace, job: JobRecord, details: SlurmDetails) -> bool:
    own_number = str(os.getuid()) if details.user == user_name() else details.user
    known = {
        "name": [job["name"]],
        "partition": details.partition.split(","),
        "account": [details.account],
        "user": [details.user, own_number],
    }
    asked = {name: getattr(options, name) for name in known}
    return all(not text or {text, *text.split(",")} & set(known[name]) for name, text in asked.items())


def parse_format(text: str, fields: Sequence[Specifier[_Row]]) -> _Layout[_Row]:
    """From `%.8i %j`."""
    if text == "%all":
        return "", [Column(field, 0, False, "|") for field in fields]
    by_letter = {field.letter: field for field in fields if field.letter}
    columns = []
    for dot, width, letter, suffix in re.findall(r"%(\.?)([0-9]{0,4})(.?)([^%]*)", text, re.DOTALL):
        if letter not in by_letter:
            raise JobmeshError(f"there is no field %{letter}: the fields are %{' %'.join(by_letter)}")
        columns.append(Column(by_letter[letter], int(width or 0), bool(dot), suffix))
    return text.partition("%")[0], columns


def _parse_long_format(text: str, fields: Sequence[Specifier[_Row]]) -> _Layout[_Row]:
    """From `jobid:8,name:.20|`."""
    by_name = {field.name: field for field in fields}
    columns = []
    for name, colon, dot, width, suffix in re.findall(r"([^,:]+)(?:(:)(\.?)([0-9]{0,4})([^,]*))?", text):
        if name.lower() not in by_name:
            raise JobmeshError(f"there is no field {name}: the fields are {', '.join(by_name)}")
        columns.append(Column(by_name[name.lower()], int(width or 0) if colon else 20, bool(dot), suffix))
    return "", columns


def parse_layout(options: argparse.Namespace, preset: str, fields: Sequence[Specifier[_Row]]) -> _Layout[_Row]:
    if options.long_format:
        return _parse_long_format(options.long_format, fields)
    return parse_format(options.format or preset, fields)


def print_rows(layout: _Layout[_Row], rows: Iterable[_Row], options: argparse.Namespace) -> None:
    prefix, columns = layout
    if not options.noheader:
        if options.long:
            put(time.strftime("%a %b %d %H:%M:%S %Y"))
        put(prefix + "".join(column.cell(column.field.heading) for column in columns))
    for row in rows:
        put(prefix + "".join(column.cell(plain(column.field.value(row))) for column in columns))


def put(line: str) -> None:
    sys.stdout.buffer.write(os.fsencode(line + "\n"))


def plain(value: object) -> str:
    """A name cannot start a row of its own, or steer the terminal."""
    return str(value).translate(_CONTROL_CHARACTERS)


def size(megabytes: int) -> str:
    power = next(power for power in (2, 1, 0) if megabytes % 1024**power == 0)
    return f"{megabytes // 1024**power}{'MGT'[power]}" if megabytes else "0"
