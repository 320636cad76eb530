"""Requests for what tasks have printed."""

from functools import partial

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import handler
from jobmesh.controller.core.model import Job
from jobmesh.controller.queries import output, tasks
from jobmesh.controller.queries.task_definitions import Definitions
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import requests, views
from jobmesh.protocols.messages.requests import LAST_TASK


@handler
async def read(context: Context, request: requests.ReadOutput) -> views.OutputPage:
    id, store, live = request.job_id, context.store, context.core.jobs
    path = store.feed_path(id)

    if not request.follow:
        return await context.read(partial(output.page, path, request, request.last))
    while True:
        # No later task's output is read until this one has ended, which keeps it all in task order.
        frontier = _first_unfinished(live[id], request.cursor[0]) if id in live else LAST_TASK
        size_before = store.feed(id).end if id in live else 0
        page = await context.read(partial(output.page, path, request, min(request.last, frontier)))
        has_ended = frontier > request.last or frontier == LAST_TASK
        if store.trouble:  # Tasks that have ended may have output that the page lacks.
            await context.commit()
        elif page["pieces"] or has_ended or request.round not in (None, page["round"]):
            return page
        elif id in live and store.feed(id).committed <= size_before:
            context.subscribe(id)
            await context.until(store.feed(id).on_growth.append)


def _first_unfinished(job: Job, start: int) -> int:
    """Of the tasks numbered `start` or higher, counting those that a client may yet add."""
    numbers = tasks.lowest_numbers(job, (number for number in job.tasks if number >= start), start, 1)
    return min(numbers, default=LAST_TASK if job.sealed else LAST_TASK - 1)


@handler
async def tail(context: Context, request: requests.TailOutput) -> views.OutputTail:
    def query(database: Database) -> views.OutputTail:
        Definitions(database, database.known_job(request.job_id).id).known(request.task)
        pieces, cursor = context.store.tail(database, request.job_id, request.task, request.after)
        return {"cursor": cursor, "pieces": output.tail_pieces(pieces)}

    return await context.read(query, whole=False)
