"""The sacct shim."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jobmesh.batch import columns, records
from jobmesh.batch.columns import clock, moment
from jobmesh.batch.conditions import parse_moment
from jobmesh.batch.records import Row
from jobmesh.batch.variables import CLUSTER
from jobmesh.protocols.errors import JobmeshError

DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF = "JobID,State,ExitCode"
LONG = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,TotalCPU,State,ExitCode,ReqMem,NodeList"


class Field(NamedTuple):
    name: str
    width: int  # negative for text on the left
    value: Callable[[Row], object]


def _cpu_time(row: Row) -> str:
    seconds = row.result.cpu_seconds or 0.0
    return clock(seconds, padded=True) if seconds >= 3600 else f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _trackable(row: Row) -> str:
    details = row.details
    amounts = {"cpu": details.cpus, "gres/gpu": details.gpus, "mem": details.megabytes, "node": 1}
    return ",".join(f"{name}={columns.size(n) if name == 'mem' else n}" for name, n in amounts.items() if n)


# A name may be cut short, and then stands for the first here that it fits.
FIELDS = [
    Field("Account", 10, lambda row: row.details.account),
    Field("AllocCPUS", 10, lambda row: row.details.cpus),
    Field("AllocNodes", 10, lambda row: 1),
    Field("AllocTRES", 10, _trackable),
    Field("Cluster", 10, lambda row: CLUSTER),
    Field("Comment", 14, lambda row: row.details.comment),
    Field("CPUTime", 10, lambda row: clock(int(row.seconds) * row.details.cpus, padded=True)),
    Field("CPUTimeRAW", 10, lambda row: int(row.seconds) * row.details.cpus),
    Field("DerivedExitCode", 15, lambda row: row.exit_code),
    Field("Elapsed", 10, lambda row: clock(row.seconds, padded=True)),
    Field("ElapsedRaw", 10, lambda row: int(row.seconds)),
    Field("End", 19, lambda row: moment(row.ended, "Unknown")),
    Field("ExitCode", 8, lambda row: row.exit_code),
    Field("JobID", -12, lambda row: row.id),
    Field("JobIDRaw", -12, lambda row: row.own_id),
    Field("JobName", 10, lambda row: row.job["name"]),
    Field("MaxRSS", 10, lambda row: f"{row.result.peak_memory >> 10}K" if row.result.peak_memory else ""),
    Field("MaxVMSize", 10, lambda row: ""),
    Field("NCPUS", 10, lambda row: row.details.cpus),
    Field("NNodes", 8, lambda row: 1),
    Field("NodeList", 15, lambda row: row.node or "None assigned"),
    Field("NTasks", 8, lambda row: row.details.tasks),
    Field("Partition", 10, lambda row: row.details.partition),
    Field("Priority", 10, lambda row: row.details.priority),
    Field("QOS", 10, lambda row: row.details.qos),
    Field("Reason", 22, lambda row: row.reason),
    Field("ReqCPUS", 8, lambda row: row.details.cpus),
    Field("ReqMem", 10, lambda row: columns.size(row.details.megabytes)),
    Field("ReqTRES", 10, _trackable),
    Field("Start", 19, lambda row: moment(row.started, "None" if row.ended else "Unknown")),
    Field("State", 10, lambda row: row.state),
    Field("Submit", 19, lambda row: moment(row.job["submitted"], "Unknown")),
    Field("Timelimit", 10, lambda r: clock(60 * r.details.minutes, padded=True) if r.details.minutes else "UNLIMITED"),
    Field("TimelimitRaw", 10, lambda row: row.details.minutes or "UNLIMITED"),
    Field("TotalCPU", 10, _cpu_time),
    Field("User", 9, lambda row: row.details.user),
    Field("WCKey", 10, lambda row: row.details.wckey),
    Field("WorkDir", 20, lambda row: row.details.workdir),
]


def _field(text: str) -> Field:
    name, _, width = text.strip().lower().partition("%")
    found = next((field for field in FIELDS if name and field.name.lower().startswith(name)), None)
    if found is None or not re.fullmatch("(-?[0-9]{1,4})?", width):
        raise JobmeshError(f"there is no field {text}: the fields are {', '.join(field.name for field in FIELDS)}")
    return found._replace(width=int(width or 0) or found.width)


def _cells(rows: Iterable[Row], fields: list[Field], steps: bool) -> Iterator[list[str]]:
    """A script that has started also has a row as the step `batch`, where programs look for its usage."""
    for row in rows:
        cells = [columns.plain(field.value(row)) for field in fields]
        yield cells
        if steps and row.node and row.job["origin"] == "submit":
            own = {"JobID": f"{row.id}.batch", "JobIDRaw": f"{row.own_id}.batch", "JobName": "batch"}
            own |= dict.fromkeys(("Partition", "User", "Timelimit", "TimelimitRaw"), "")
            yield [own.get(field.name, cell) for field, cell in zip(fields, cells, strict=True)]


def _aligned(cells: Iterable[str], fields: list[Field]) -> str:
    line = ""
    for cell, field in zip(cells, fields, strict=True):
        width = abs(field.width)
        cut = cell if len(cell) <= width else cell[: width - 1] + "+"
        line += (cut.rjust(width) if field.width > 0 else cut.ljust(width)) + " "
    return line


def _time(text: str, option: str) -> float:
    try:
        return parse_moment(text)
    except ValueError as error:
        raise JobmeshError(f"{option}={text}: {error}") from None


def main(arguments: list[str]) -> int:
    parser = columns.parser_for("sacct", "Lists jobs with their states and usage: today's, unless some are named.")
    parser.add_argument("-j", "--jobs", action="append", default=[], metavar="JOBS")
    parser.add_argument("-o", "--format", "--fields", action="append", help="as in JobID,State%%20")
    parser.add_argument("-b", "--brief", dest="preset", action="store_const", const=BRIEF, default=DEFAULT)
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
    parser.add_argument("-a", "--allusers", "-L", "--allclusters", "--noconvert", action="store_true", help="no effect")
    columns.add_job_filters(parser, ["--name"], "-r")
    options = parser.parse_args(arguments)
    if options.helpformat:
        columns.put("\n".join(field.name for field in FIELDS))
        return 0
    fields = [_field(text) for text in ",".join(options.format or [options.preset]).split(",") if text.strip()]
    selection, states = records.parse_selection(options.jobs), records.parse_states(options.state)
    since = _time(options.starttime or "today", "--starttime")
    until = _time(options.endtime, "--endtime") if options.endtime else float("inf")
    parsable = options.parsable or options.parsable2

    def line(cells: list[str]) -> str:
        if not parsable:
            return _aligned(cells, fields)
        return str(options.delimiter).join(cells if options.parsable2 else [*cells, ""])

    with columns.connect(options) as client:
        rows = (
            row
            for job, details in records.fetch_jobs(client, selection, since)
            if job["submitted"] <= until and columns.passes_filters(options, job, details)
            for row in records.rows(client, job, details, selection.get(job["id"]), ended=True)
            if row.state in states
        )
        if not options.noheader:
            columns.put(line([field.name for field in fields]))
            if not parsable:
                columns.put(line(["-" * abs(field.width) for field in fields]))
        for cells in _cells(rows, fields, steps=not options.allocations):
            columns.put(line(cells))
    return 0
