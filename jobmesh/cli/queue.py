"""The commands that follow and change a standing controller's jobs."""

from collections.abc import Iterator
from typing import Any

from jobmesh.cli.listing import spell_counts
from jobmesh.controller.client.client import Client
from jobmesh.frontend.arguments import Parser, add_controller_option, job_and_task, open_standing, whole_number
from jobmesh.frontend.notices import counted, say
from jobmesh.frontend.reruns import remark_on_job
from jobmesh.frontend.streams import write_all
from jobmesh.frontend.tables import printable
from jobmesh.protocols.messages import requests

MOST_FAILURES_COUNTED = 101

Piece = tuple[int, int, int, bytes]  # task, attempt, stream and data


def _point_to_files(client: Client, job: int, task: int | None) -> None:
    """A batch job's output goes to files of its own."""
    for first in client.ask(requests.ShowJob(job, first=task or 0, limit=1))["tasks"]:
        files = client.ask(requests.ShowTask(job, task=first["task"]))["files"]
        if paths := dict.fromkeys(files[descriptor] for descriptor in "12" if descriptor in files):
            say(f"the output of task {first['task']} goes to {printable(' and '.join(paths))}")


def logs(arguments: list[str]) -> int:
    parser = Parser(
        "logs",
        "Prints the tasks' stdout on stdout and their stderr on stderr, in task order.",
        "jobmesh logs -f 12",
    )
    parser.add_argument("job", type=job_and_task, metavar="JOB[_TASK]")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job has finished")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    job, task = options.job
    stretch = {"cursor": (0, -1)} if task is None else {"cursor": (task, -1), "last": task}
    read, showing = _followed_output if options.follow else _stored_output, (-1, 0)
    with open_standing(options) as client:
        if task is not None:
            client.ask(requests.ShowTask(job, task))  # which refuses one that does not exist
        for (number, attempt, stream, data), is_late in read(client, job, stretch):
            if (number, attempt) != showing and (number == showing[0] or is_late):
                say(f"task {number} was restarted, and its output begins again")
            showing = number, attempt
            write_all(stream, data)
        if showing[0] < 0:
            _point_to_files(client, job, task)
    return 0


def _stored_output(client: Client, job: int, stretch: dict[str, Any]) -> Iterator[tuple[Piece, bool]]:
    while True:
        pieces, stretch["cursor"] = client.ask("output", job=job, **stretch)
        if not pieces:
            return
        yield from ((piece, False) for piece in pieces)


def _followed_output(client: Client, job: int, whole: dict[str, Any]) -> Iterator[tuple[Piece, bool]]:
    """Each piece, and whether it is out of turn: after a retry, this goes back for the tasks that it has passed."""
    round, stored = client.ask("round", job=job), 0
    stretches = [dict(whole)]
    while stretches:
        stretch = stretches[-1]
        pieces, stretch["cursor"], now, length = client.ask("output", job=job, follow=True, round=round, **stretch)
        if now != round:
            stretches.append({"cursor": whole["cursor"], "last": stretch["cursor"][0] - 1, "since": stored})
            round = now
            continue
        stored = length
        yield from ((piece, len(stretches) > 1) for piece in pieces)
        if not pieces:
            stretches.pop()


def wait(arguments: list[str]) -> int:
    parser = Parser(
        "wait",
        "Waits for jobs, and exits with the highest of their statuses. The status of a `run` job is the\n"
        "number of its tasks that did not succeed, up to 101.",
        "jobmesh wait $(jobmesh run --detach gzip ::: *.log)",
    )
    parser.add_argument("jobs", type=whole_number, nargs="+", metavar="JOB")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    statuses = []
    with open_standing(options) as client:
        for job in options.jobs:
            view = client.ask(requests.WaitForJob(job))
            if remark := remark_on_job(view):
                say(f"job {job}: {remark}")
            unsuccessful = view["failed"] + view["cancelled"]
            status = min(unsuccessful, MOST_FAILURES_COUNTED) if view["origin"] == "run" else view["code"]
            statuses.append(status or int(view["state"] != "succeeded"))
            if statuses[-1]:
                why = printable(view["why"]) or spell_counts(view)
                say(f"job {job}: {why}; `jobmesh show --failed {job}` says more")
    return max(statuses)


def cancel(arguments: list[str]) -> int:
    parser = Parser(
        "cancel",
        "Cancels jobs or tasks. Those that run get TERM, and KILL 2 s later.",
        "jobmesh cancel 12 13_4",
    )
    parser.add_argument("jobs", type=job_and_task, nargs="+", metavar="JOB[_TASK]")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    with open_standing(options) as client:
        chosen: dict[int, list[int]] = {job: [] for job, _ in options.jobs}
        for job, task in options.jobs:
            if task is not None:
                client.ask(requests.ShowTask(job, task))  # which refuses one that does not exist
                chosen[job].append(task)
        # A job's tasks go in one request, or the slot of the first would go to the second.
        for job, tasks in chosen.items():
            if (job, None) in options.jobs:
                if not client.ask(requests.CancelTasks(job)):
                    say(f"job {job} has finished already")
            elif not client.ask(requests.CancelTasks(job, tasks)):
                say(f"those tasks of job {job} have ended already")
    return 0


def retry(arguments: list[str]) -> int:
    parser = Parser(
        "retry",
        "Runs a job's failed tasks again, and those that were skipped because of them.",
        "jobmesh retry 12 && jobmesh wait 12",
    )
    parser.add_argument("jobs", type=whole_number, nargs="+", metavar="JOB")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    with open_standing(options) as client:
        for job in options.jobs:
            if count := client.ask(requests.RetryJob(job)):
                say(f"job {job}: retrying {counted(count, 'task')}")
            else:
                say(f"job {job} has no failed task; cancelled ones are not retried")
    return 0


def forget(arguments: list[str]) -> int:
    parser = Parser(
        "forget", "Deletes finished jobs, with their output and history.", "jobmesh forget 12 13\njobmesh forget --all"
    )
    parser.add_argument("jobs", type=whole_number, nargs="*", metavar="JOB")
    parser.add_argument("--all", action="store_true", help="every job that has finished")
    add_controller_option(parser)
    options = parser.parse_args(arguments)
    if options.all == bool(options.jobs):
        parser.error("name the jobs, or give --all")
    with open_standing(options) as client:
        client.ask(requests.ForgetJobs(jobs=options.jobs or None))
    return 0
