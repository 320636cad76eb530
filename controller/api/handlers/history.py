"""Requests that change a job's stored history: they run it again, or forget it."""

from collections.abc import Sequence

from jobmesh.controller.api.context import Context
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests


async def retry(context: Context, request: requests.RetryJob) -> int:
    id, live, retries = request.job_id, context.core.jobs, context.submissions.retries
    while True:
        retries_before = retries[id]
        saved = await context.recall(lambda database: database.load(database.known_job(id)))
        if saved is None:
            raise JobmeshError("only a standing controller can retry a job: this one's program has taken the results")
        has_finished_since = saved.row.ended is None and id not in live
        if not has_finished_since and retries[id] == retries_before:
            break
        await context.commit()  # What was read is out of date.
    retries[id] += 1
    context.store.take_up(saved)
    count = context.core.retry(saved, context.reactor.seconds())
    if id in live:
        context.submissions.adopt(live[id], saved.edits)
    await context.commit()
    return count


async def forget(context: Context, request: requests.ForgetJobs) -> Sequence[int]:
    def query(database: Database) -> list[int]:
        if request.jobs is None:
            return [id for (id,) in database.sql.execute("SELECT id FROM jobs WHERE ended IS NOT NULL ORDER BY id")]
        return [database.known_job(id).id for id in request.jobs]

    found, live = await context.read(query), context.core.jobs
    if unfinished := [id for id in found if id in live]:
        raise JobmeshError(f"job {unfinished[0]} has not finished: cancel it first")
    awaited_by = {id: other.id for other in live.values() for id in other.spec.awaited_jobs}
    if needed := [id for id in request.jobs or () if id in awaited_by]:
        raise JobmeshError(f"job {awaited_by[needed[0]]} depends on job {needed[0]}, and has not finished")
    found = [id for id in found if id not in awaited_by]
    context.store.forget(found)
    for id in found:
        context.core.forget_job(id)
    await context.read(Database.shrink)
    await context.commit()
    return found
