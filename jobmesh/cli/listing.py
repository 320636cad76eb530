"""`jobmesh jobs`, `show`, `history` and `dashboard`."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from urllib.parse import urlsplit

from jobmesh.controller.client.client import Client
from jobmesh.frontend import tables
from jobmesh.frontend.arguments import Parser, add_controller_option, job_and_task, open_standing, whole_number
from jobmesh.frontend.notices import say
from jobmesh.frontend.reruns import remark_on_job
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import JobView, JobWithTasks, ListedJob, RuleUsage, TaskView

RECENT_JOBS = 20
PAGE_TASKS = 1000
ALL_TASKS = 2**62
_ATTEMPT_FIELDS = ("attempt", "node", "state", "code", "started", "seconds", "cpu_seconds", "peak_memory", "why")


def jobs(arguments: list[str]) -> None:
    parser = Parser(
        "jobs",
        f"Lists the jobs that have not finished, and the last {RECENT_JOBS} that have.",
        "jobmesh jobs\njobmesh jobs --watch",
    )
    form = parser.add_mutually_exclusive_group()
    parser.add_argument("-a", "--all", action="store_true", help="list every job")
    form.add_argument("--json", action="store_true", help="print every job as JSON")
    form.add_argument("-w", "--watch", action="store_true", help="show the nodes and jobs as they change, until Ctrl-C")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    if options.watch and options.all:
        parser.error("--watch shows what fits the screen, and takes no --all")
    with open_standing(options) as client:
        if options.watch:
            from jobmesh.cli.watch import watch

            watch(client, RECENT_JOBS)
        found = client.ask(requests.ListJobs(finished=-1 if options.all or options.json else RECENT_JOBS))
    if options.json:
        tables.print_json(found)
    else:
        headings = ("JOB", "NAME", "STATE", "TASKS", "RUNNING", "SUCCEEDED", "FAILED", "SUBMITTED", "WHY")
        tables.print_table(headings, map(_job_row, found))


def _job_row(job: ListedJob) -> list[object]:
    counts = job["total"], job["running"], job["succeeded"], job["failed"]
    why = "; ".join(filter(None, [job["why"], remark_on_job(job, most=10)]))
    return [job["id"], tables.shorten(job["name"], 32), job["state"], *counts, tables.moment(job["submitted"]), why]


def show(arguments: list[str]) -> None:
    parser = Parser("show", "Shows a job's tasks, each attempt, and why a task waits.", "jobmesh show 12 --failed")
    parser.add_argument("job", type=job_and_task, metavar="JOB[_TASK]")
    parser.add_argument("--failed", action="store_true", help="only the tasks that did not succeed")
    parser.add_argument("--limit", type=whole_number, metavar="N", help="at most N tasks (default: 1000; all as JSON)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    job, task = options.job
    limit = 1 if task is not None else options.limit or (ALL_TASKS if options.json else PAGE_TASKS)
    with open_standing(options) as client:
        pages = list(_pages(client, job, task or 0, limit, options.failed))
    view: JobWithTasks = {**pages[-1], "tasks": [found for page in pages for found in page["tasks"]]}
    if task is not None and [found["task"] for found in view["tasks"]] != [task]:
        raise JobmeshError(f"job {job} has no {'failed task' if options.failed else 'task'} {task}")
    if options.json:
        tables.print_json(view)
        return
    counts = spell_counts(view)
    tables.print_lines([f"job {job} ({tables.printable(view['name'])}): {view['state']}; {counts or 'no tasks'}"])
    headings = ("TASK", "ATTEMPT", "STATE", "NODE", "STATUS", "TIME", "COMMAND", "WHY")
    tables.print_table(headings, (row for found in view["tasks"] for row in _task_rows(found, task is not None)))
    if task is None and len(view["tasks"]) == limit < view["total"]:
        print(f"These are the first {limit} tasks. --limit shows more.")


def spell_counts(job: JobView) -> str:
    states = "running", "waiting", "succeeded", "failed", "cancelled"
    counts = job["running"], job["waiting"], job["succeeded"], job["failed"], job["cancelled"]
    return ", ".join(f"{count} {state}" for count, state in zip(counts, states, strict=True) if count)


def _pages(client: Client, job: int, first: int, limit: int, unsuccessful: bool) -> Iterator[JobWithTasks]:
    while True:
        wanted = min(PAGE_TASKS, limit)
        view = client.ask(requests.ShowJob(job, first=first, limit=wanted, unsuccessful=unsuccessful))
        yield view
        limit -= wanted
        if len(view["tasks"]) < wanted or not limit:
            return
        first = view["tasks"][-1]["task"] + 1


def _task_rows(task: TaskView, whole: bool) -> Iterator[list[object]]:
    command = task["command"] if whole else tables.shorten(task["command"], 48)
    for attempt in task["attempts"]:
        seconds, why = attempt["seconds"], attempt["why"]
        if attempt["state"] in ("running", "waiting", "suspended", "unknown"):
            seconds, why = attempt["started"] and time.time() - attempt["started"], task["why"]
        number, state, node, code = attempt["attempt"], attempt["state"], attempt["node"], attempt["code"]
        yield [task["task"], number, state, node, code, tables.duration(seconds), command, why]
    if not task["attempts"] or task["attempts"][-1]["state"] != task["state"]:
        yield [task["task"], None, task["state"], None, None, None, command, task["why"]]


def history(arguments: list[str]) -> None:
    parser = Parser(
        "history",
        "Shows run time and peak memory by job name and rule, for all the jobs that the controller remembers.",
        "jobmesh history --csv > usage.csv\njobmesh history --csv --attempts align > align.csv",
    )
    parser.add_argument("name", nargs="?", default="", metavar="NAME", help="only jobs whose name holds this text")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV")
    form.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--attempts", action="store_true", help="with --csv: a row for each attempt of each task")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    if options.attempts and not options.csv:
        parser.error("--attempts goes with --csv")
    with open_standing(options) as client:
        if options.attempts:
            tables.print_csv(
                ("job", "name", "task", "rule", "command", *_ATTEMPT_FIELDS), _attempts(client, options.name)
            )
            return
        found = client.ask(requests.GetUsage(name=options.name))
    if options.json:
        tables.print_json(found)
    elif options.csv:
        columns = list(RuleUsage.__annotations__)
        tables.print_csv(columns, (_csv_cells(row, columns, last_submitted=row["last_submitted"]) for row in found))
    else:
        headings = ("NAME", "RULE", "JOBS", "SUCCEEDED", "FAILED", "MEAN", "LONGEST", "TOTAL", "MEMORY", "LAST")
        tables.print_table(headings, map(_usage_row, found))


def _usage_row(row: RuleUsage) -> list[object]:
    return [
        tables.shorten(row["name"], 32),
        tables.shorten(row["rule"], 32) or None,
        *(row["jobs"], row["succeeded"], row["failed"]),
        *map(tables.duration, (row["mean_seconds"], row["longest_seconds"], row["total_seconds"])),
        tables.size(row["peak_memory"]),
        tables.moment(row["last_submitted"]),
    ]


def _attempts(client: Client, name: str) -> Iterator[list[object]]:
    for job in client.ask(requests.ListJobs()):
        if name.lower() in job["name"].lower():
            for task in (task for page in _pages(client, job["id"], 0, ALL_TASKS, False) for task in page["tasks"]):
                for attempt in task["attempts"]:
                    cells = _csv_cells(attempt, _ATTEMPT_FIELDS, started=attempt["started"])
                    yield [job["id"], job["name"], task["task"], task["label"], task["command"], *cells]


def _csv_cells(view: Mapping[str, object], columns: Sequence[str], **times: float | None) -> list[object]:
    return [_iso(times[column]) if column in times else view[column] for column in columns]


def _iso(wall_time: float | None) -> str | None:
    if wall_time is None:
        return None
    return datetime.fromtimestamp(wall_time).astimezone().isoformat(timespec="milliseconds")


def dashboard(arguments: list[str]) -> None:
    parser = Parser(
        "dashboard",
        "Prints the address of the standing controller's dashboard. If it serves none, it begins to, on a free port.",
        'xdg-open "$(jobmesh dashboard)"',
    )
    add_controller_option(parser)
    with open_standing(parser.parse_args(arguments)) as client:
        address = client.ask(requests.OpenDashboard())
        if not client.connection.is_local and (host := client.ask(requests.GetInfo())["host"]) != os.uname().nodename:
            port = urlsplit(address).port
            say(f"that address is on {host}: reach it through `ssh -L {port}:127.0.0.1:{port} {host}`")
    print(address)
