"""The sacct shim."""

import os
from collections.abc import Iterable, Iterator

from jobmesh.batch import records
from jobmesh.batch.option_values import hosts, read
from jobmesh.batch.records import SlurmRow
from jobmesh.batch.shims import columns
from jobmesh.batch.shims.sacct_fields import FIELDS, STEP_ONLY, STEP_VALUES, UNITS, MemorySize, SacctField, parse_fields
from jobmesh.batch.times import parse_time
from jobmesh.frontend.arguments import open_standing

DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF = "JobID,State,ExitCode"
LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,TotalCPU,State,ExitCode,ReqMem,NodeList"


def _cells(
    rows: Iterable[SlurmRow], fields: list[SacctField], unit: str | None, steps: bool, jobs: bool
) -> Iterator[list[str]]:
    """A task that has started also has a row as a step, where programs look for its usage."""

    def spell(value: object) -> str:
        return value.spell(unit) if isinstance(value, MemorySize) else columns.plain(value)

    for row in rows:
        if jobs:
            yield ["" if steps and field.name in STEP_ONLY else spell(field.value(row)) for field in fields]
        if steps and row.node:
            yield [spell(STEP_VALUES.get(field.name, field.value)(row)) for field in fields]


def _aligned(cells: Iterable[str], fields: list[SacctField]) -> str:
    line = ""
    for cell, field in zip(cells, fields, strict=True):
        width = abs(field.width)
        cut = cell if len(cell) <= width else cell[: width - 1] + "+"
        line += (cut.rjust(width) if field.width > 0 else cut.ljust(width)) + " "
    return line


def main(arguments: list[str]) -> int:
    parser = columns.parser_for(
        "sacct",
        "Lists jobs with their states and usage: today's, unless some are named.",
        "sacct -j 12 -o JobID,State,Elapsed,MaxRSS",
    )
    parser.add_argument("-j", "--jobs", action="append", default=[], metavar="JOBS")
    parser.add_argument("-o", "--format", "--fields", action="append", help="as in JobID,State%%20")
    parser.add_argument("-b", "--brief", dest="preset", action="store_const", const=BRIEF)
    parser.add_argument("-l", "--long", dest="preset", action="store_const", const=LONG)
    parser.add_argument("-e", "--helpformat", action="store_true", help="list the fields")
    parser.add_argument("-n", "--noheader", action="store_true")
    parser.add_argument("-p", "--parsable", action="store_true", help="end each field with |")
    parser.add_argument("-P", "--parsable2", action="store_true", help="put | between the fields")
    parser.add_argument("--delimiter", default="|")
    parser.add_argument("-X", "--allocations", action="store_true", help="leave the steps out")
    parser.add_argument("-s", "--state", default="all")
    parser.add_argument("-S", "--starttime")
    parser.add_argument("-E", "--endtime")
    parser.add_argument("-N", "--nodelist", help="only tasks that ran on these nodes")
    parser.add_argument("--units", type=str.upper, choices=list(UNITS), help="for ReqMem and MaxRSS")
    parser.add_argument(
        "--noconvert", dest="units", action="store_const", const="", help="show them as Slurm keeps them"
    )
    without_effect = ("-a", "--allusers", "-L", "--allclusters", "-D", "--duplicates", "--local")
    parser.add_argument(*without_effect, action="store_true", help="has no effect")
    columns.add_job_filters(parser, ["--name"], "-r")
    options = parser.parse_args(arguments)
    if options.helpformat:
        columns.put("\n".join(field.name for field in FIELDS))
        return 0
    fields = parse_fields(",".join(options.format or [options.preset or os.environ.get("SACCT_FORMAT") or DEFAULT]))
    selection, states = records.parse_selection(options.jobs), records.parse_states(options.state)
    given = columns.given(options)
    since = read(given, "starttime", parse_time, 0.0 if selection else parse_time("today"))
    until = read(given, "endtime", parse_time, float("inf"))
    nodes = set(read(given, "nodelist", hosts, list[str]()))
    only_steps = selection and all(id.endswith(".batch") for ids in options.jobs for id in ids.split(","))
    parsable = options.parsable or options.parsable2

    def line(cells: list[str]) -> str:
        if not parsable:
            return _aligned(cells, fields)
        return str(options.delimiter).join(cells if options.parsable2 else [*cells, ""])

    with open_standing(options, start=True) as client:
        rows = (
            row
            for job, details in records.fetch_jobs(client, selection, since)
            if job["submitted"] <= until and columns.passes_filters(options, job, details)
            for row in records.rows(client, job, details, selection.get(job["id"]), ended=True)
            if row.state in states and (row.ended or since) >= since and (not nodes or row.node in nodes)
        )
        if not options.noheader:
            columns.put(line([field.name if parsable else field.name[: abs(field.width)] for field in fields]))
            if not parsable:
                columns.put(line(["-" * abs(field.width) for field in fields]))
        for cells in _cells(rows, fields, options.units, steps=not options.allocations, jobs=not only_steps):
            columns.put(line(cells))
    return 0
