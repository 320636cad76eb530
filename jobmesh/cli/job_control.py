"""The commands that follow and change a standing controller's jobs."""

from collections.abc import Iterator

from jobmesh.cli.listing import spell_counts
from jobmesh.controller.client.client import Client
from jobmesh.frontend.arguments import Parser, add_controller_option, job_and_task, open_standing, whole_number
from jobmesh.frontend.notices import counted, say
from jobmesh.frontend.reruns import remark_on_job
from jobmesh.frontend.streams import write_all
from jobmesh.frontend.tables import printable
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import OutputPiece

MOST_FAILURES_COUNTED = 101


def _point_to_files(client: Client, job: int, task: int | None) -> None:
    """A batch job's output goes to files of its own."""
    for first in client.ask(requests.ShowJob(job, first=task or 0, limit=1))["tasks"]:
        files = client.ask(requests.ShowTask(job, task=first["task"]))["files"]
        if paths := dict.fromkeys(files[descriptor] for descriptor in "12" if descriptor in files):
            say(f"the output of task {first['task']} goes to {printable(' and '.join(paths))}")


def logs(arguments: list[str]) -> None:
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
    first, last = (0, requests.LAST_TASK) if task is None else (task, task)
    shown_task, shown_attempt = -1, 0
    with open_standing(options) as client:
        if task is not None:
            client.ask(requests.ShowTask(job, task))  # which refuses one that does not exist
        for (number, attempt, stream, data), is_late in _output(client, job, first, last, options.follow):
            if (number, attempt) != (shown_task, shown_attempt) and (number == shown_task or is_late):
                say(f"task {number} was restarted, and its output begins again")
            shown_task, shown_attempt = number, attempt
            write_all(stream, data)
        if shown_task < 0:
            _point_to_files(client, job, task)


def _output(client: Client, job: int, first: int, last: int, follow: bool) -> Iterator[tuple[OutputPiece, bool]]:
    """Each piece, and whether it is out of turn: after a retry, `follow` goes back for the tasks that it has passed."""
    round, feed_size = None, 0
    stretches = [requests.ReadOutput(job, (first, -1), last, follow)]
    while stretches:
        stretch = stretches[-1]
        stretch.round = round if follow else None
        page = client.ask(stretch)
        stretch.cursor, round = page["cursor"], page["round"]
        if stretch.round not in (None, round):
            stretches.append(requests.ReadOutput(job, (first, -1), stretch.cursor[0] - 1, follow, since=feed_size))
            continue
        feed_size = page["feed_size"]
        yield from ((piece, len(stretches) > 1) for piece in page["pieces"])
        if not page["pieces"]:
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


def cancel(arguments: list[str]) -> None:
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


def retry(arguments: list[str]) -> None:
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


def forget(arguments: list[str]) -> None:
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
