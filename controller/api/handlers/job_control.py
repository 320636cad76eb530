"""Requests that change a job."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jobmesh.controller.api.context import Context
from jobmesh.controller.core.model import Job
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.system.signals import linux_number

if TYPE_CHECKING:
    from jobmesh.controller.storage.database import Database


async def _live_job(context: Context, request: requests.JobRequest[object]) -> Job | None:
    """None if it has finished. Raises NotFound if a journal knows that there is no such job."""
    if (job := context.core.jobs.get(request.job_id)) is None:
        await context.recall(lambda database: database.known_job(request.job_id))
    return job


async def _change(context: Context, request: requests.JobRequest[object], change: Callable[[Job], object]) -> bool:
    if job := await _live_job(context, request):
        change(job)
        await context.commit()
    return job is not None


async def cancel(context: Context, request: requests.CancelTasks) -> bool:
    if (job := await _live_job(context, request)) is None:
        return False
    reason = request.reason or ("" if request.tasks else "the job was cancelled")
    found = context.core.cancel(job, request.tasks, request.grace, reason)
    await context.commit()
    return found


async def cancel_waiting(context: Context, request: requests.CancelWaiting) -> bool:
    if request.first > request.last:
        raise JobmeshError(f"no task lies from {request.first} to {request.last}")
    return await _change(context, request, lambda job: context.core.drop_waiting(job, request.first, request.last))


async def withdraw(context: Context, request: requests.WithdrawTasks) -> Sequence[int]:
    job, wanted = await _live_job(context, request), dict.fromkeys(request.tasks)
    if job is None or not wanted:
        return []
    was_withdrawn: dict[int, bool] = {}

    def start(all_answered: Callable[[], object]) -> None:
        def answered(number: int, withdrawn: bool) -> None:
            was_withdrawn[number] = withdrawn
            if len(was_withdrawn) == len(wanted):
                context.store.after_commit(all_answered)

        context.core.withdraw(job, wanted, answered)

    await context.until(start)
    return [number for number in wanted if was_withdrawn[number]]


async def signal(context: Context, request: requests.SignalTasks) -> bool:
    if not linux_number(request.name):
        raise JobmeshError(f"there is no signal {request.name}")
    return await _change(
        context, request, lambda job: context.core.signal(job, request.tasks, request.name, request.below)
    )


async def time_out(context: Context, request: requests.TimeOutTasks) -> bool:
    return await _change(context, request, lambda job: context.core.interrupt(job, request.tasks, request.after))


async def set_limits(context: Context, request: requests.SetLimits) -> bool:
    return await _change(context, request, lambda job: context.core.set_limits(job, request.at_once, request.per_node))


async def hold(context: Context, request: requests.HoldJob) -> bool:
    return await _change(context, request, lambda job: context.core.hold(job, request.held))


async def evict(context: Context, request: requests.EvictBlob) -> None:
    job = context.core.jobs.get(request.job_id)
    if job is not None and not job.round:  # After a retry the nodes may be using it again.
        context.core.release_blob(job, request.blob)


async def notices(context: Context, request: requests.GetNotices) -> Sequence[str]:
    await context.until(context.daemon.after_flush.append)
    return context.submissions.notices(request.job_id)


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
    def named_jobs(database: "Database") -> list[int]:
        if request.jobs is None:
            return [id for (id,) in database.sql.execute("SELECT id FROM jobs WHERE ended IS NOT NULL ORDER BY id")]
        return [database.known_job(id).id for id in request.jobs]

    found, live = await context.read(named_jobs), context.core.jobs
    if unfinished := [id for id in found if id in live]:
        raise JobmeshError(f"job {unfinished[0]} has not finished: cancel it first")
    awaited_by = {id: other.id for other in live.values() for id in other.spec.awaited_jobs}
    if needed := [id for id in request.jobs or () if id in awaited_by]:
        raise JobmeshError(f"job {awaited_by[needed[0]]} depends on job {needed[0]}, and has not finished")
    found = [id for id in found if id not in awaited_by]
    context.store.forget(found)
    for id in found:
        context.core.forget_job(id)
    await context.read(lambda database: database.shrink())
    await context.commit()
    return found
