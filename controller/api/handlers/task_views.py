"""Requests that find and show a job's tasks."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import handler
from jobmesh.controller.core.saved_state import JobRow
from jobmesh.controller.queries import accounting, graph, nodes, task_search, tasks, timeline
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests, views

MOST_PAGE_TASKS = MOST_RULE_CHOICES = 1000
_T = TypeVar("_T")


def _read_job(context: Context, job: int, query: Callable[[Database, JobRow], _T]) -> Awaitable[_T]:
    return context.read(lambda database: query(database, database.known_job(job)), whole=False)


@handler
async def results(context: Context, request: requests.GetResults) -> Sequence[views.ResultRow]:
    return await context.read(lambda db: accounting.results(db, request.job_id, request.first, request.last))


@handler
async def search(context: Context, request: requests.SearchTasks) -> views.TaskPage:
    if request.state and request.state not in task_search.STATES:
        raise JobmeshError(f"there is no state {request.state!r}: choose from {', '.join(task_search.STATES)}")
    if not 0 < request.limit <= MOST_PAGE_TASKS:
        raise JobmeshError(f"a page holds from 1 to {MOST_PAGE_TASKS} tasks")
    live = task_search.live_candidates(context.core.jobs.get(request.job_id), request)
    page = await _read_job(context, request.job_id, lambda db, row: task_search.Search(db, row, request).page(live))
    tasks.update_live_tasks(context.core, request.job_id, page["tasks"])
    return page


@handler
async def search_choices(context: Context, request: requests.GetSearchChoices) -> views.SearchChoices:
    labels = await _read_job(context, request.job_id, graph.rule_labels)
    rules = list(dict.fromkeys(labels.values()))[:MOST_RULE_CHOICES]
    return {"rules": rules, "nodes": sorted(context.core.nodes_by_name)}


@handler
async def show_task(context: Context, request: requests.ShowTask) -> views.TaskDetails:
    job = context.core.jobs.get(request.job_id)
    unfinished = job.tasks if job else {}
    view = await _read_job(
        context, request.job_id, lambda db, row: tasks.task_details(db, row, request.task, unfinished)
    )
    tasks.update_live_tasks(context.core, request.job_id, [view, *view["needs"]])
    if (task := unfinished.get(request.task)) and task.dependants:
        view["awaited_by"] = [later.number for later in task.dependants[: tasks.MOST_NEIGHBOURS]]
    return view


@handler
async def job_graph(context: Context, request: requests.GetGraph) -> views.JobGraph:
    view = await _read_job(context, request.job_id, lambda database, row: graph.graph(database, row, request.fold))
    graph.count_unfinished(context.core, request.job_id, view["rules"])
    tasks.update_live_tasks(context.core, request.job_id, view["tasks"])
    return view


@handler
async def job_timeline(context: Context, request: requests.GetTimeline) -> views.Timeline:
    bars, stride = await _read_job(context, request.job_id, lambda database, _: timeline.ended(database, request))
    now = context.reactor.seconds()
    bars += timeline.running(context.core, request, now, time.time())
    names = {bar["node"] for bar in bars}
    used = [node for node in nodes.node_views(context.core, now) if node["name"] in names]
    return {"attempts": bars, "stride": stride, "nodes": used}
