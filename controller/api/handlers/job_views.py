"""Requests that list and show jobs."""

import time
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import TypeVar

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import handler
from jobmesh.controller.queries import accounting, jobs, nodes, tasks
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import requests, views

MOST_UNFINISHED_JOBS, MOST_FINISHED_JOBS = 50, 1000  # in an overview
_View = TypeVar("_View", bound=views.JobView)


async def _read_jobs(context: Context, query: Callable[[Database], list[_View]], whole: bool = True) -> list[_View]:
    """Reads views from the database, and brings them up to date."""

    def with_means(database: Database) -> tuple[list[_View], dict[int, float | None]]:
        found = query(database)
        return found, jobs.mean_seconds(database, found)

    found, means = await context.read(with_means, whole)
    jobs.update_live_jobs(context.core, found, means)
    return found


@handler
async def list_jobs(context: Context, request: requests.ListJobs) -> Sequence[views.ListedJob]:
    return await _read_jobs(context, lambda database: jobs.listed(database, request.finished))


@handler
async def overview(context: Context, request: requests.GetOverview) -> views.Overview:
    core, finished = context.core, min(request.finished, MOST_FINISHED_JOBS)
    running_first = chain(sorted(tasks.running_tasks(core)), islice(core.jobs, MOST_UNFINISHED_JOBS))
    ids = list(dict.fromkeys(running_first))[:MOST_UNFINISHED_JOBS]
    found = await _read_jobs(context, lambda db: jobs.summaries(db, ids, finished, request.before), whole=False)
    return {
        **jobs.backlog(core),
        "nodes": nodes.node_views(core, context.reactor.seconds()),
        "jobs": found,
        "throughput": context.daemon.throughput(),
    }


@handler
async def next_overview(context: Context, request: requests.NextOverview) -> views.Overview:
    await context.sleep(1.0)
    return await overview(context, requests.GetOverview(request.finished))


@handler
async def show(context: Context, request: requests.ShowJob) -> views.JobWithTasks:
    def query(database: Database) -> list[views.JobWithTasks]:
        row = database.known_job(request.job_id)
        page = tasks.task_page(database, row, request.first, request.limit, request.unsuccessful)
        return [{**jobs.job_view(row), "tasks": page}]

    (view,) = await _read_jobs(context, query)
    tasks.update_live_tasks(context.core, view["id"], view["tasks"])
    return view


@handler
async def summarise(context: Context, request: requests.SummariseJob) -> views.JobSummary:
    (view,) = await _read_jobs(context, lambda db: [jobs.summary(db, db.known_job(request.job_id))], whole=False)
    return view


@handler
async def records(context: Context, request: requests.GetRecords) -> Sequence[views.JobRecord]:
    live = accounting.unfinished(context.core, request.jobs, time.time() - context.reactor.seconds())
    return await context.read(lambda database: accounting.records(database, request.jobs, request.since, live))


@handler
async def usage(context: Context, request: requests.GetUsage) -> Sequence[views.RuleUsage]:
    return await context.read(lambda database: accounting.usage(database, request.name, request.latest), whole=False)
