"""The squeue shim."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from math import inf

from jobmesh.batch import option_values, records
from jobmesh.batch.records import STATES, UNFINISHED, SlurmRow
from jobmesh.batch.shims import columns
from jobmesh.batch.shims.columns import Specifier
from jobmesh.batch.step_environment import CLUSTER
from jobmesh.batch.times import format_duration, format_time
from jobmesh.frontend.arguments import open_standing

RECENT_SECONDS = 300  # for which a job that has ended is still listed, when its state is asked for
DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
NULL = "(null)"


def _limit(row: SlurmRow, spent: float = 0.0) -> str:
    return format_duration(60 * row.details.minutes - spent) if row.details.minutes else "UNLIMITED"


FIELDS: list[Specifier[SlurmRow]] = [
    Specifier("i", "jobarrayid", "JOBID", lambda row: row.id),
    Specifier("A", "jobid", "JOBID", lambda row: row.own_id),
    Specifier("F", "arrayjobid", "ARRAY_JOB_ID", lambda row: row.job["id"]),
    Specifier("K", "arraytaskid", "ARRAY_TASK_ID", lambda row: row.spelled_indices if row.details.is_array else "N/A"),
    Specifier("j", "name", "NAME", lambda row: row.job["name"]),
    Specifier("T", "state", "STATE", lambda row: row.state),
    Specifier("t", "statecompact", "ST", lambda row: STATES[row.state]),
    Specifier("r", "reason", "REASON", lambda row: row.reason),
    Specifier(
        "R", "reasonlist", "NODELIST(REASON)", lambda r: r.node if r.node and r.reason == "None" else f"({r.reason})"
    ),
    Specifier("N", "nodelist", "NODELIST", lambda row: row.node),
    Specifier("Y", "schednodes", "SCHEDNODES", lambda row: NULL),
    Specifier("f", "feature", "FEATURES", lambda row: NULL),
    Specifier("B", "batchhost", "EXEC_HOST", lambda row: row.node or "n/a"),
    Specifier("D", "numnodes", "NODES", lambda row: 1),
    Specifier("C", "numcpus", "CPUS", lambda row: row.details.cpus),
    Specifier("c", "mincpus", "MIN_CPUS", lambda row: row.details.cpus),
    Specifier("m", "minmemory", "MIN_MEMORY", lambda row: columns.size(row.details.megabytes)),
    Specifier(
        "b", "tres-per-node", "TRES_PER_NODE", lambda r: f"gres:gpu:{r.details.gpus}" if r.details.gpus else "N/A"
    ),
    Specifier("l", "timelimit", "TIME_LIMIT", _limit),
    Specifier("L", "timeleft", "TIME_LEFT", lambda row: _limit(row, row.seconds)),
    Specifier("M", "timeused", "TIME", lambda row: format_duration(row.seconds)),
    Specifier("V", "submittime", "SUBMIT_TIME", lambda row: format_time(row.job["submitted"], "N/A")),
    Specifier("S", "starttime", "START_TIME", lambda row: format_time(row.started, "N/A")),
    Specifier(
        "e", "endtime", "END_TIME", lambda row: format_time(row.ended or row.deadline, "NONE" if row.started else "N/A")
    ),
    Specifier("P", "partition", "PARTITION", lambda row: row.details.partition),
    Specifier("u", "username", "USER", lambda row: row.details.user),
    Specifier("Z", "workdir", "WORK_DIR", lambda row: row.details.workdir),
    Specifier("o", "command", "COMMAND", lambda row: row.details.command or NULL),
    Specifier("E", "dependency", "DEPENDENCY", lambda row: row.details.dependency or NULL),
    Specifier("k", "comment", "COMMENT", lambda row: row.details.comment or NULL),
    Specifier("a", "account", "ACCOUNT", lambda row: row.details.account or NULL),
    Specifier("q", "qos", "QOS", lambda row: row.details.qos or NULL),
    Specifier("w", "wckey", "WCKEY", lambda row: row.details.wckey or NULL),
    Specifier("Q", "prioritylong", "PRIORITY", lambda row: row.details.priority),
    Specifier("y", "nice", "NICE", lambda row: -row.details.priority),
    Specifier("", "numtasks", "TASKS", lambda row: row.details.tasks),
    Specifier(
        "", "exit_code", "EXIT_CODE", lambda row: row.result.code << 8 if row.result.code > 0 else -row.result.code
    ),
    Specifier("", "cluster", "CLUSTER", lambda row: CLUSTER),
]

_SortKey = Callable[[SlurmRow], str | float | tuple[int, int]]
_SORT_KEYS: dict[str, _SortKey] = {
    "i": lambda row: (row.job["id"], row.indices[0].start),
    "M": lambda row: row.seconds,
    "m": lambda row: row.details.megabytes,
    "l": lambda row: row.details.minutes or inf,
    "L": lambda row: 60 * (row.details.minutes or inf) - row.seconds,
    "p": lambda row: row.details.priority,
}


def _sort_key(letter: str) -> _SortKey:
    if letter in _SORT_KEYS:
        return _SORT_KEYS[letter]
    _, named = columns.parse_format(f"%{letter}", FIELDS)
    return named[0].field.value


def main(arguments: list[str]) -> int:
    parser = columns.parser_for("squeue", "Lists the jobs that wait or run.", "squeue --me -t PENDING -o '%i %j %R'")
    parser.add_argument("-h", "--noheader", action="store_true")
    parser.add_argument("-j", "--jobs", "--job", action="append", nargs="?", const="", default=[], metavar="JOBS")
    parser.add_argument("-o", "--format", help="as in '%%i %%T'")
    parser.add_argument("-O", "--Format", dest="long_format", metavar="FORMAT", help="as in jobid,state:10")
    parser.add_argument("-t", "--states", help="these states, or all")
    parser.add_argument("-w", "--nodelist", help="only tasks on these nodes")
    parser.add_argument("-r", "--array", action="store_true", help="a line for each task that waits")
    parser.add_argument("-l", "--long", action="store_true")
    parser.add_argument("-S", "--sort", help="the letters of fields, as in t,-M; the default is by id")
    parser.add_argument("--start", action="store_true", help="only jobs that wait; when they will start is not known")
    parser.add_argument("-a", "--all", "--local", "--noconvert", action="store_true", help="has no effect")
    columns.add_job_filters(parser, ["-n", "--name"], "-p")
    words = iter(arguments)  # argparse would take the -M of `-S -M` for an option.
    options = parser.parse_args([f"--sort={next(words, '')}" if word in ("-S", "--sort") else word for word in words])
    preset = LONG if options.long else os.environ.get("SQUEUE_FORMAT") or DEFAULT
    layout = columns.parse_layout(options, START if options.start else preset, FIELDS)
    order = [(word[:1] == "-", _sort_key(word.lstrip("+-"))) for word in (options.sort or "").split(",") if word]
    usual_states = {"PENDING"} if options.start else UNFINISHED
    states = records.parse_states(options.states) if options.states else usual_states
    nodes = set(option_values.read(columns.given(options), "nodelist", option_values.hosts, list[str]()))
    selection, ended = records.parse_selection(options.jobs), not states <= UNFINISHED
    with open_standing(options, start=True) as client:
        jobs = records.fetch_jobs(client, selection, time.time() - RECENT_SECONDS if ended else None)
        if len(selection) == 1 and not jobs:
            print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)  # Programs look for these words.
            return 1
        rows: Iterable[SlurmRow] = (
            row
            for job, details in jobs
            if columns.passes_filters(options, job, details)
            for row in records.rows(client, job, details, selection.get(job["id"]), ended)
            if row.state in states and (not nodes or row.node in nodes)
        )
        for descending, key in reversed(order):
            rows = sorted(rows, key=key, reverse=descending)
        if options.array:
            rows = (one for row in rows for one in row.one_by_one())
        columns.print_rows(layout, rows, options)
    return 0
