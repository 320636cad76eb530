"""Requests that list, show and wait for jobs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import tasks
from jobmesh.controller.api.handlers.mesh import node_views
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Job, Task
from jobmesh.controller.core.saved_state import AttemptRow, JobRow, text
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import requests, views
from jobmesh.protocols.messages.codec import build, unpack
from jobmesh.protocols.messages.tasks import JobSpec

MOST_UNFINISHED_JOBS, MOST_FINISHED_JOBS = 50, 1000  # in an overview
_View = TypeVar("_View", bound=views.JobView)


async def list_jobs(context: Context, request: requests.ListJobs) -> Sequence[views.ListedJob]:
    def query(database: Database) -> list[views.ListedJob]:
        statement = """SELECT * FROM jobs WHERE ended IS NULL UNION ALL
            SELECT * FROM (SELECT * FROM jobs WHERE ended IS NOT NULL ORDER BY id DESC LIMIT ?) ORDER BY id"""
        rows = map(JobRow._make, database.sql.execute(statement, [request.finished]).fetchall())
        return [{**job_view(row), **_reruns_view(database.reruns(row.id))} for row in rows]

    return await _read_jobs(context, query)


async def overview(context: Context, request: requests.GetOverview) -> views.Overview:
    if request.paced:
        await context.sleep(1.0)
    running_first = chain(sorted(tasks.running_tasks(context.core)), islice(context.core.jobs, MOST_UNFINISHED_JOBS))
    unfinished = list(dict.fromkeys(running_first))[:MOST_UNFINISHED_JOBS]

    def query(database: Database) -> list[views.JobSummary]:
        statement = "SELECT * FROM jobs WHERE ended IS NOT NULL AND id < ? ORDER BY id DESC LIMIT ?"
        rows = database.sql.execute(statement, [request.before, min(request.finished, MOST_FINISHED_JOBS)])
        latest = [row for row in map(JobRow._make, rows) if row.id not in unfinished]
        return [_summary(database, row) for row in (*map(database.job_row, unfinished), *latest) if row]

    jobs = await _read_jobs(context, query, whole=False)
    throughput = context.daemon.throughput()
    return {**backlog(context.core), "nodes": node_views(context), "jobs": jobs, "throughput": throughput}


async def show(context: Context, request: requests.ShowJob) -> views.JobWithTasks:
    def query(database: Database) -> list[views.JobWithTasks]:
        row = database.known_job(request.job_id)
        page = tasks.task_page(database, row, request.first, request.limit, request.unsuccessful)
        return [{**job_view(row), "tasks": page}]

    (view,) = await _read_jobs(context, query)
    tasks.update_live_tasks(context.core, view["id"], view["tasks"])
    return view


async def summarise(context: Context, request: requests.SummariseJob) -> views.JobSummary:
    (view,) = await _read_jobs(context, lambda db: [_summary(db, db.known_job(request.job_id))], whole=False)
    return view


async def wait(context: Context, request: requests.WaitForJob) -> views.FinishedJob:
    while True:
        if request.job_id in context.core.jobs:
            context.subscribe(request.job_id)
            await context.until(context.submissions.on_finish.setdefault(request.job_id, []).append)
        else:
            view = await context.read_job(request.job_id, _finished_job)
            if view["ended"] is not None:
                return view
        await context.commit()


async def reruns(context: Context, request: requests.GetReruns) -> views.Reruns:
    return _reruns_view(await context.result_of(partial(context.store.reruns, request.job_id)))


async def _read_jobs(context: Context, query: Callable[[Database], list[_View]], whole: bool = True) -> list[_View]:
    """Reads views from the database, and adds what only the core knows."""

    def with_mean_seconds(database: Database) -> tuple[list[_View], dict[int, float | None]]:
        found = query(database)
        statement = "SELECT sum(seconds) / sum(runs) FROM rules WHERE job = ?"
        begun = [job["id"] for job in found if job["ended"] is None and (job["succeeded"] or job["failed"])]
        return found, {id: database.sql.execute(statement, [id]).fetchone()[0] for id in begun}

    found, means = await context.read(with_mean_seconds, whole)
    core, running = context.core, tasks.running_tasks(context.core)
    for view in found:
        is_paused = core.pause and view["ended"] is None
        if job := core.jobs.get(view["id"]):
            _update_live_job(view, core, job, running.get(job.id, []), means.get(job.id))
        if is_paused:
            view["why"] = core.pause
    return found


# From the database.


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


def _finished_job(database: Database, row: JobRow) -> views.FinishedJob:
    # Tasks that were called off before they ran, as after a map's exception, must not hide the failure's status.
    query = f"""SELECT max(CASE WHEN code < 0 THEN 128 - code ELSE code END) FROM attempts
        WHERE job = ? AND {tasks.UNSUCCESSFUL} AND final AND (node != '' OR outcome != 'cancelled' OR NOT ?)"""
    (code,) = database.sql.execute(query, [row.id, row.failed]).fetchone()
    if _stored_state(row) == "succeeded":
        code = 0  # A call that one node could not load has failed there, and gone on as another task.
    return {**job_view(row), **_reruns_view(database.reruns(row.id)), "code": code or 0}


def _reruns_view(had_started: dict[int, bool]) -> views.Reruns:
    return {
        "started_again": sorted(task for task in had_started if had_started[task]),
        "perhaps_started_again": sorted(task for task in had_started if not had_started[task]),
    }


def _summary(database: Database, row: JobRow) -> views.JobSummary:
    view: views.JobSummary = {**job_view(row), "skipped": 0, "failure": None}
    if row.failed:
        (view["skipped"],) = database.sql.execute("SELECT sum(skipped) FROM rules WHERE job = ?", [row.id]).fetchone()
        query = f"""SELECT * FROM (
            SELECT * FROM attempts INDEXED BY unsuccessful_attempts WHERE job = ? AND {tasks.UNSUCCESSFUL} LIMIT 1000
        ) WHERE final AND outcome NOT IN ('cancelled', 'skipped') LIMIT 1"""
        for attempt in map(AttemptRow._make, database.sql.execute(query, [row.id])):
            view["failure"] = {"task": attempt.task, **tasks.attempt_view(attempt)}
    return view


# From the core.


def backlog(core: ControllerCore) -> views.Backlog:
    jobs, running = core.jobs, tasks.running_tasks(core)
    busy = sum(map(len, running.values()))
    return {
        "running_jobs": len(running),
        "waiting_jobs": len(jobs) - len(running),
        "running_tasks": busy,
        "waiting_tasks": max(0, sum(job.counts.unfinished for job in jobs.values()) - busy),
    }


def _update_live_job(
    view: views.JobView, core: ControllerCore, job: Job, running: list[Task], mean: float | None
) -> None:
    view |= {
        "state": _live_state(job, running),
        "why": _why_waiting(core, job, running),
        "total": job.counts.total,
        "running": len(running),
        "waiting": max(0, job.counts.unfinished - len(running)),
        "succeeded": job.counts.succeeded,
        "failed": job.counts.failed,
        "cancelled": job.counts.cancelled,
        "ended": None,
        "sealed": job.sealed,
        "seconds_left": _seconds_left(job, running, mean),
    }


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
