"""Views of jobs. `job_view` makes one from the database, and `update_live_jobs` adds what only the core knows."""

import time
from collections.abc import Iterable, Sequence

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Job, Task
from jobmesh.controller.core.saved_state import AttemptRow, JobRow, text
from jobmesh.controller.queries.tasks import UNSUCCESSFUL, attempt_view, running_tasks
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import views
from jobmesh.protocols.messages.codec import build, unpack
from jobmesh.protocols.messages.tasks import JobSpec

# From the database, on its thread.


def job_view(row: JobRow) -> views.JobView:
    spec = build(JobSpec, unpack(row.spec))
    return {
        "id": row.id,
        "name": spec.name,
        "origin": spec.origin,
        "state": _stored_state(row),
        "why": text(row.reason),
        "total": row.total,
        "running": 0,
        "waiting": 0,
        "succeeded": row.succeeded,
        "failed": row.failed,
        "cancelled": row.cancelled,
        "submitted": row.submitted,
        "started": row.started,
        "ended": row.ended,
        "sealed": True,
        "seconds_left": None,
    }


def _stored_state(row: JobRow) -> str:
    if row.ended is None:
        return "running"
    if row.failed:
        return "failed"
    return "cancelled" if row.cancelled or row.reason else "succeeded"


def mean_seconds(database: Database, jobs: Iterable[views.JobView]) -> dict[int, float | None]:
    """The mean run time of the tasks of each unfinished job that has run any."""
    query = "SELECT sum(seconds) / sum(runs) FROM rules WHERE job = ?"
    begun = [job["id"] for job in jobs if job["ended"] is None and (job["succeeded"] or job["failed"])]
    return {id: database.sql.execute(query, [id]).fetchone()[0] for id in begun}


def listed(database: Database, finished: int) -> list[views.ListedJob]:
    """All that have not finished, and the latest that have. A negative count takes all."""
    rows = database.sql.execute(
        """SELECT * FROM jobs WHERE ended IS NULL UNION ALL
        SELECT * FROM (SELECT * FROM jobs WHERE ended IS NOT NULL ORDER BY id DESC LIMIT ?) ORDER BY id""",
        [finished],
    ).fetchall()
    return [{**job_view(row), **reruns_view(database.reruns(row.id))} for row in map(JobRow._make, rows)]


def finished_job(database: Database, row: JobRow) -> views.FinishedJob:
    # Tasks that were called off before they ran, as after a map's exception, must not hide the failure's status.
    query = f"""SELECT max(CASE WHEN code < 0 THEN 128 - code ELSE code END) FROM attempts
        WHERE job = ? AND {UNSUCCESSFUL} AND final AND (node != '' OR outcome != 'cancelled' OR NOT ?)"""
    (code,) = database.sql.execute(query, [row.id, row.failed]).fetchone()
    if _stored_state(row) == "succeeded":
        code = 0  # A call that one node could not load has failed there, and gone on as another task.
    return {**job_view(row), **reruns_view(database.reruns(row.id)), "code": code or 0}


def finished_ids(database: Database) -> list[int]:
    return [id for (id,) in database.sql.execute("SELECT id FROM jobs WHERE ended IS NOT NULL ORDER BY id")]


def reruns_view(had_started: dict[int, bool]) -> views.Reruns:
    return {
        "started_again": sorted(task for task in had_started if had_started[task]),
        "perhaps_started_again": sorted(task for task in had_started if not had_started[task]),
    }


def summaries(database: Database, unfinished: Sequence[int], finished: int, before: int) -> list[views.JobSummary]:
    """The jobs that are named, and then the latest that have finished, with ids below `before`."""
    query = "SELECT * FROM jobs WHERE ended IS NOT NULL AND id < ? ORDER BY id DESC LIMIT ?"
    rows = map(JobRow._make, database.sql.execute(query, [before, finished]))
    latest = [row for row in rows if row.id not in unfinished]
    return [summary(database, row) for row in (*map(database.job_row, unfinished), *latest) if row]


def summary(database: Database, row: JobRow) -> views.JobSummary:
    view: views.JobSummary = {**job_view(row), "skipped": 0, "failure": None}
    if row.failed:
        (view["skipped"],) = database.sql.execute("SELECT sum(skipped) FROM rules WHERE job = ?", [row.id]).fetchone()
        query = f"""SELECT * FROM (
            SELECT * FROM attempts INDEXED BY unsuccessful_attempts WHERE job = ? AND {UNSUCCESSFUL} LIMIT 1000
        ) WHERE final AND outcome NOT IN ('cancelled', 'skipped') LIMIT 1"""
        for attempt in map(AttemptRow._make, database.sql.execute(query, [row.id])):
            view["failure"] = {"task": attempt.task, **attempt_view(attempt)}
    return view


# From the core.


def backlog(core: ControllerCore) -> views.Backlog:
    jobs, running = core.jobs, running_tasks(core)
    busy = sum(map(len, running.values()))
    return {
        "running_jobs": len(running),
        "waiting_jobs": len(jobs) - len(running),
        "running_tasks": busy,
        "waiting_tasks": max(0, sum(job.counts.unfinished for job in jobs.values()) - busy),
    }


def update_live_jobs(core: ControllerCore, jobs: Iterable[views.JobView], means: dict[int, float | None]) -> None:
    """`means` are what `mean_seconds` has read."""
    running = running_tasks(core)
    for view in jobs:
        is_paused = core.pause and view["ended"] is None
        if job := core.jobs.get(view["id"]):
            tasks, counts = running.get(job.id, []), job.counts
            view.update(
                {
                    "state": _live_state(job, tasks),
                    "why": _why_waiting(core, job, tasks),
                    "total": counts.total,
                    "running": len(tasks),
                    "waiting": max(0, counts.unfinished - len(tasks)),
                    "succeeded": counts.succeeded,
                    "failed": counts.failed,
                    "cancelled": counts.cancelled,
                    "ended": None,
                    "sealed": job.sealed,
                    "seconds_left": _seconds_left(job, tasks, means.get(job.id)),
                }
            )
        if is_paused:
            view["why"] = core.pause


def _live_state(job: Job, running: list[Task]) -> str:
    if running or (job.active and job.succeeded):
        return "running"
    return "held" if job.held else "waiting"


def _why_waiting(core: ControllerCore, job: Job, running: list[Task]) -> str:
    if running:
        stranded = next((task for task in running if task.node and not task.node.up), None)
        return core.why(stranded) if stranded else ""
    if first := next(iter(job.tasks.values()), None):
        return core.why(first)
    if family := next((family for family in job.families.values() if family.unexpanded), None):
        return core.why_queued(family)
    return "waiting for its client to send tasks"


def _seconds_left(job: Job, running: list[Task], mean: float | None) -> float | None:
    """For the tasks that the job has so far."""
    counts = job.counts
    done = counts.succeeded + counts.failed
    if not (done and job.active and job.first_start):
        return None
    # The pace of short tasks is set by what happens between them, and a chunk's says little of an item's.
    if not (running and mean) or mean < 0.1 or counts.unfinished != job.unfinished:
        return round(max(0.0, time.time() - job.first_start) * counts.unfinished / done, 1)
    now = time.monotonic()
    behind = sum(min(now - task.since, mean) for task in running)
    return round((job.unfinished * mean - behind) / len(running), 1)
