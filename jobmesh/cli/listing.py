"""`jobmesh jobs` and `jobmesh show`."""

import time
from collections.abc import Iterator
from typing import Any

from jobmesh.cli.options import Parser, add_controller_option, job_and_task, open_standing, whole_number
from jobmesh.cli.tables import duration, moment, print_json, print_table, printable, shorten
from jobmesh.controller.client import Client
from jobmesh.protocols.errors import JobmeshError

RECENT_JOBS = 20
PAGE_TASKS = 1000


def jobs(arguments: list[str]) -> int:
    parser = Parser("jobs", f"Lists the jobs that have not finished, and the last {RECENT_JOBS} that have.")
    parser.add_argument("-a", "--all", action="store_true", help="list every job")
    parser.add_argument("--json", action="store_true", help="print every job as JSON")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    with open_standing(options) as client:
        found = client.ask("jobs", finished=-1 if options.all or options.json else RECENT_JOBS)
    if options.json:
        print_json(found)
    else:
        headings = ("JOB", "NAME", "STATE", "TASKS", "RUNNING", "SUCCEEDED", "FAILED", "SUBMITTED", "WHY")
        print_table(headings, map(_job_row, found))
    return 0


def _job_row(job: dict[str, Any]) -> list[object]:
    counts = [job[count] for count in ("total", "running", "succeeded", "failed")]
    return [job["id"], shorten(job["name"], 32), job["state"], *counts, moment(job["submitted"]), job["why"]]


def show(arguments: list[str]) -> int:
    parser = Parser("show", "Shows a job's tasks, each attempt, and why a task waits.", "jobmesh show 12 --failed")
    parser.add_argument("job", type=job_and_task, metavar="JOB[_TASK]")
    parser.add_argument("--failed", action="store_true", help="only the tasks that did not succeed")
    parser.add_argument("--limit", type=whole_number, metavar="N", help="at most N tasks (default: 1000; all as JSON)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    job, task = options.job
    limit = 1 if task is not None else options.limit or (2**62 if options.json else PAGE_TASKS)
    with open_standing(options) as client:
        view = _fetch(client, job, task or 0, limit, options.failed)
    if task is not None and [found["task"] for found in view["tasks"]] != [task]:
        raise JobmeshError(f"job {job} has no {'failed ' * options.failed}task {task}")
    if options.json:
        print_json(view)
        return 0
    counts = ", ".join(f"{view[n]} {n}" for n in ("running", "waiting", "succeeded", "failed", "cancelled") if view[n])
    print(f"job {job} ({printable(view['name'])}): {view['state']}; {counts or 'no tasks'}")
    headings = ("TASK", "ATTEMPT", "STATE", "NODE", "STATUS", "TIME", "COMMAND", "WHY")
    print_table(headings, (row for found in view["tasks"] for row in _task_rows(found, task is not None)))
    if task is None and len(view["tasks"]) == limit < view["total"]:
        print(f"These are the first {limit} tasks. --limit shows more.")
    return 0


def _fetch(client: Client, job: int, first: int, limit: int, unsuccessful: bool) -> dict[str, Any]:
    tasks: list[dict[str, Any]] = []
    while True:
        size = min(PAGE_TASKS, limit - len(tasks))
        view = client.ask("show", job=job, first=first, limit=size, unsuccessful=unsuccessful)
        tasks += view["tasks"]
        if len(view["tasks"]) < size or len(tasks) >= limit:
            return {**view, "tasks": tasks}
        first = tasks[-1]["task"] + 1


def _task_rows(task: dict[str, Any], whole: bool) -> Iterator[list[object]]:
    command = task["command"] if whole else shorten(task["command"], 48)
    for attempt in task["attempts"]:
        seconds, why = attempt["seconds"], attempt["why"]
        if attempt["code"] is None:
            seconds, why = attempt["started"] and time.time() - attempt["started"], task["why"]
        yield [
            task["task"],
            attempt["attempt"],
            attempt["state"],
            attempt["node"],
            attempt["code"],
            duration(seconds),
            command,
            why,
        ]
    if not task["attempts"] or task["attempts"][-1]["state"] != task["state"]:
        yield [task["task"], None, task["state"], None, None, None, command, task["why"]]
