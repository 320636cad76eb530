"""The scancel shim."""

from jobmesh.batch import option_values, records
from jobmesh.batch.records import SlurmRow
from jobmesh.batch.shims import columns
from jobmesh.batch.step_environment import STEP_NAME
from jobmesh.controller.client.client import Client
from jobmesh.frontend.arguments import open_standing
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS
from jobmesh.protocols.system.signals import parse_signal

LONG_RUN = 1000  # tasks, past which it would hold the controller up to cancel them one by one


def main(arguments: list[str]) -> int:
    parser = columns.parser_for(
        "scancel",
        "Cancels or signals jobs and tasks. One that has ended is left as it is.",
        "scancel 12 13_[4-8]\nscancel --me -t PENDING",
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB[_TASKS]")
    parser.add_argument("-s", "--signal", help="send this to the tasks that srun started, and cancel nothing")
    parser.add_argument("-b", "--batch", action="store_true", help="signal the script instead")
    parser.add_argument("-f", "--full", action="store_true", help="signal every process of the job")
    parser.add_argument("-t", "--state", help="only tasks in this state")
    parser.add_argument("-Q", "--quiet", "-v", "--verbose", action="store_true", help="has no effect")
    columns.add_job_filters(parser, ["-n", "--name", "--jobname"], "-p")
    options = parser.parse_intermixed_args(arguments)
    selection = records.parse_selection(options.jobs)
    if not (selection or options.name or options.partition or options.account or options.user or options.state):
        raise JobmeshError("name the jobs to cancel, or select them with --me, --name or --state")
    signal = option_values.read(columns.given(options), "signal", parse_signal, "")
    states = records.parse_states(options.state or "all")
    kills = signal == "KILL" and not options.batch
    with open_standing(options, start=True) as client:
        # Latest first, so that no job starts because the one that it waits for has been cancelled.
        for job, details in reversed(records.fetch_jobs(client, selection)):
            only = selection.get(job["id"])
            if not columns.passes_filters(options, job, details):
                continue
            rows = list(records.rows(client, job, details, only, ended=False))
            chosen = [row for row in rows if row.state in states]
            whole = only is None and len(chosen) == len(rows)
            if signal and not kills:
                steps = STEP_NAME if details.has_steps and not options.batch else ""
                below = "*" if options.full else steps
                running = [row.indices[0][0] for row in chosen if row.node]
                client.ask(requests.SignalTasks(job["id"], name=signal, tasks=running, below=below))
            elif chosen:
                tasks = None if whole else _drop_long_runs(client, job["id"], chosen, only)
                client.ask(requests.CancelTasks(job["id"], tasks, grace=0 if kills else STOP_GRACE_SECONDS))
    return 0


def _drop_long_runs(client: Client, job: int, rows: list[SlurmRow], only: list[range] | None) -> list[int]:
    """Cancels long runs of waiting tasks as ranges, and returns the other tasks."""
    rest: list[int] = []
    for numbers in (numbers for row in rows for numbers in row.indices):
        if len(numbers) > LONG_RUN and all(asked.step == 1 for asked in only or ()):
            client.ask(requests.CancelWaiting(job, first=numbers[0], last=numbers[-1]))
        else:
            rest += numbers
    return rest
