"""Views of tasks. `task_views` makes them from the database, and `update_live_tasks` adds what only the core knows."""

import heapq
import time
from collections.abc import Container, Iterable, Sequence
from functools import partial
from itertools import islice

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers.task_definitions import Definitions, shown_command, spell
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Job, Task
from jobmesh.controller.core.saved_state import AttemptRow, JobRow, text
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, LOST, UNFIT, Command, TaskRow
from jobmesh.protocols.messages.views import AttemptView, TaskDetails, TaskView

LONGEST_LINE = 2**16
MOST_NEIGHBOURS = 50
UNSUCCESSFUL = "(outcome != 'exited' OR code != 0)"


async def show_task(context: Context, request: requests.ShowTask) -> TaskDetails:
    job = context.core.jobs.get(request.job_id)
    unfinished = job.tasks if job else {}
    view = await context.read_job(request.job_id, partial(_details, request.task, unfinished), whole=False)
    update_live_tasks(context.core, request.job_id, [view, *view["needs"]])
    if (task := unfinished.get(request.task)) and task.dependants:
        view["awaited_by"] = [later.number for later in task.dependants[:MOST_NEIGHBOURS]]
    return view


def task_page(database: Database, job: JobRow, first: int, limit: int, unsuccessful: bool) -> list[TaskView]:
    """From the task numbered `first`. A negative limit takes all."""
    definitions = Definitions(database, job)
    if unsuccessful:
        query = f"""SELECT task FROM attempts WHERE job = ? AND task >= ? AND {UNSUCCESSFUL} AND final
            ORDER BY task LIMIT ?"""
        numbers = [number for (number,) in database.sql.execute(query, [job.id, first, limit]).fetchall()]
        rows = list(filter(None, map(definitions.get, numbers)))
    else:
        rows = list(islice(definitions.upward_of(first), limit if limit >= 0 else None))
    return task_views(definitions, rows, None)


def task_views(
    definitions: Definitions, rows: Sequence[TaskRow], most_after: int | None = MOST_NEIGHBOURS
) -> list[TaskView]:
    numbers = ", ".join(str(int(row[0])) for row in rows)
    query = f"SELECT * FROM attempts WHERE job = ? AND task IN ({numbers}) ORDER BY task, attempt"
    by_task: dict[int, list[AttemptRow]] = {}
    for attempt in map(AttemptRow._make, definitions.database.sql.execute(query, [definitions.job.id])):
        by_task.setdefault(attempt.task, []).append(attempt)
    dropped = TaskNumbers(definitions.job.dropped_ranges)

    def view(row: TaskRow) -> TaskView:
        number, profile, _, _, after = row
        attempts = by_task.get(number, [])
        last = attempts[-1] if attempts and attempts[-1].final else None
        unrecorded_state = CANCELLED if number in dropped else "waiting"
        return {
            "task": number,
            "label": definitions.rule(profile).label,
            "command": definitions.describe(row),
            "after": list(after[:most_after]),
            "after_count": len(after),
            "state": state_of(last.outcome, last.code) if last else unrecorded_state,
            "why": text(last.reason) if last else "",
            "code": _exit_status(last) if last else None,
            "attempts": [attempt_view(attempt) for attempt in attempts if attempt.node],
        }

    return list(map(view, rows))


def state_of(outcome: str | None, code: int | None) -> str:
    if outcome == EXITED:
        return "failed" if code else "succeeded"
    return outcome or "running"


def _exit_status(attempt: AttemptRow) -> int | None:
    """None where the code is the controller's own, and not how a process ended."""
    return attempt.code if attempt.node and attempt.outcome not in (LOST, BROKEN, UNFIT) else None


def attempt_view(attempt: AttemptRow) -> AttemptView:
    return {
        "attempt": attempt.attempt,
        "node": attempt.node,
        "code": _exit_status(attempt),
        "started": attempt.started or None,
        "seconds": attempt.seconds if attempt.started else None,
        "cpu_seconds": attempt.cpu_seconds if attempt.started else None,
        "peak_memory": attempt.peak_memory if attempt.started else None,
        "state": state_of(attempt.outcome, attempt.code),
        "why": text(attempt.reason),
    }


def _details(number: int, unfinished: Container[int], database: Database, job: JobRow) -> TaskDetails:
    """With some of the tasks that it comes after: first those that it still waits for."""
    definitions = Definitions(database, job)
    _, profile_number, payload, _, after = row = definitions.known(number)
    awaited = (earlier for earlier in after if earlier in unfinished) if number in unfinished else ()
    shown = list(dict.fromkeys([*islice(awaited, MOST_NEIGHBOURS), *after[:MOST_NEIGHBOURS]]))[:MOST_NEIGHBOURS]
    view, *needs = task_views(definitions, [row, *filter(None, map(definitions.get, shown))])
    profile = definitions.profile(profile_number)
    command = shown_command(payload) if profile.kind == "command" else Command(b"")
    node = view["attempts"][-1]["node"] if view["attempts"] else ""
    blanks = {"JOB_ID": str(job.id), "TASK_ID": str(number), "NODE": node}
    return {
        **view,
        "job": job.id,
        "line": spell(command.line, blanks, LONGEST_LINE),
        "directory": spell(command.cwd or (b"" if profile.login_cwd else profile.cwd), blanks),
        "files": {str(descriptor): spell(path, blanks) for descriptor, path, _ in command.redirects},
        "cpus": profile.cpus,
        "memory": profile.memory,
        "timeout": profile.timeout,
        "retries": profile.retries,
        "resources": dict(profile.resources) | {name: amount for name, amount, _ in profile.counters},
        "needs": needs,
        "awaited_by": [],
    }


def update_live_tasks(core: ControllerCore, job_id: int, views: Iterable[TaskView]) -> None:
    job, wall_offset = core.jobs.get(job_id), time.time() - time.monotonic()
    families = job.families.values() if job else ()
    for view in views:
        number, started = view["task"], None
        open_attempt = next((attempt for attempt in view["attempts"][-1:] if attempt["state"] == "running"), None)
        if job and (task := job.tasks.get(number)):
            state, why = task.shown_state, core.why(task)
            started = task.since + wall_offset if task.running else None
        elif family := next((family for family in families if number in family.unexpanded), None):
            state, why = "waiting", core.why_queued(family)
        else:
            if open_attempt:
                view["state"] = "running"  # It has ended since the database was read.
            continue
        view.update({"state": state, "why": why, "code": None})
        if open_attempt:
            open_attempt.update({"state": state, "started": started})


def running_tasks(core: ControllerCore) -> dict[int, list[Task]]:
    """By job."""
    running: dict[int, list[Task]] = {}
    for node in core.nodes:
        for task in node.running:
            running.setdefault(task.family.job.id, []).append(task)
    return running


def lowest_numbers(job: Job, numbers: Iterable[int], first: int, most: int) -> list[int]:
    """Of `numbers`, which come in the order of `job.tasks`, and of the arrays' unexpanded tasks from `first` on."""
    arrays = [family.unexpanded for family in job.families.values() if family.array_payload]
    # Only retries and arrays put tasks out of order, and to sort a million would hold the mesh up.
    listed = heapq.nsmallest(most, numbers) if job.round or arrays else numbers
    return list(islice(heapq.merge(listed, *(part for array in arrays for part in array.upward_of(first))), most))
