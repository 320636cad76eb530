"""Requests that act on a job that has not finished."""

from collections.abc import Callable, Sequence

from jobmesh.controller.api.context import Context
from jobmesh.controller.core.model import Job
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.system.signals import linux_number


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
