"""Rebuilds the core from the journal: after a restart, and to run a job's failed tasks again."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import FAILURE, INCOMPLETE, LOSS, Job, Node, Past, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import LOSSES_BEFORE_RUNNING_ALONE
from jobmesh.controller.core.task_numbers import Numbers
from jobmesh.controller.storage.database import AttemptRow, JobRow, SavedJob, SavedNode, text
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.messages.codec import unpack
from jobmesh.protocols.messages.tasks import CANCELLED, EXITED, LOST, JobSpec


def restore(core: ControllerCore, nodes: Iterable[SavedNode], jobs: Iterable[SavedJob], now: float) -> None:
    for saved_node in nodes:
        _restore_node(core.registry, saved_node, now)
    for saved in jobs:
        _restore_job(core, saved, now)


def _restore_node(registry: NodeRegistry, saved: SavedNode, now: float) -> None:
    node = registry.enrol(Node(saved.name, Facts(*saved.facts), registry.sources.get(saved.spelling)))
    node.session, node.slots, node.first_slot = saved.session, saved.slots, saved.first_slot
    node.patience = node.recorded_patience = node.stored_patience = saved.patience
    # The last controller may have granted this much a moment before it died.
    node.deadline, node.heard = now + saved.patience, now
    node.grants = [(-1.0, node.deadline)]
    node.problem = saved.problem or "the controller has restarted"
    node.superseded, node.lifted_until = saved.superseded, saved.lifted_until
    node.left = saved.left or (bool(saved.spelling) and node.source is None)  # It did not join: its source is gone.
    registry.lifts.presume(node)
    if not saved.superseded:
        registry.by_name[saved.name] = node


def remember_finished(core: ControllerCore, summaries: Iterable[tuple[JobRow, list[int]]]) -> None:
    for row, unsuccessful in summaries:
        job = Job(row.id, row.token, JobSpec())
        job.first_start, job.unsuccessful = row.started, set(unsuccessful)
        job.total, job.succeeded, job.failed, job.cancelled = row.total, row.succeeded, row.failed, row.cancelled
        job.dropped = Numbers(row.dropped_ranges)
        core.conditions.remember(job.summary())


def _by_task(saved: SavedJob) -> dict[int, list[AttemptRow]]:
    return {number: list(rows) for number, rows in groupby(saved.attempts, attrgetter("task"))}


def _restore_job(core: ControllerCore, saved: SavedJob, now: float) -> Job:
    scheduler, row = core.scheduler, saved.row
    remember_finished(core, saved.awaited)
    job = scheduler.open(row.id, row.token, saved.spec)
    job.held, job.round, job.reason, job.first_start = (
        bool(row.held),
        row.round,
        text(row.reason),
        row.started,
    )
    job.dropped = Numbers(row.dropped_ranges)
    job.cancelled = len(job.dropped)
    history = _by_task(saved)
    for number, attempts in history.items():
        if (last := attempts[-1]).final:
            if last.outcome == EXITED and last.code == 0:
                job.succeeded += 1
                continue
            job.unsuccessful.add(number)
            job.cancelled += last.outcome == CANCELLED
            job.failed += last.outcome != CANCELLED

    def bring_back(task: Task, after: Sequence[int]) -> None:
        attempts = history.get(task.number)
        if not attempts or not attempts[-1].final:
            if attempts:
                _recall_attempts(core, task, attempts, now)
            if task.node is None:
                scheduler.admit(task, after)

    for step in saved.steps[1:]:
        if isinstance(step, c.Add):
            job.steps += 1
            job.total += len(step.tasks)
            for number, profile, payload, blobs, after in step.tasks:
                bring_back(Task(job.families[profile], number, payload, blobs), after)
            continue
        scheduler.apply(job, step)
        if isinstance(step, c.AddArray):
            family = job.families[step.profile]
            for number, attempts in history.items():
                if family.unexpanded.discard(number) and not attempts[-1].final:
                    bring_back(Task(family, number, step.payload, ()), ())
            for dropped in job.dropped.upward_of(0):
                family.unexpanded.cut(dropped[0], dropped[-1])
    for number, attempt, stream, size in saved.offsets:
        if (task := job.tasks.get(number)) is not None and task.attempt == attempt:
            task.offsets = {**(task.offsets or {}), stream: size}
    if row.sealed:
        scheduler.seal(job)
    if job.reason and not job.reason.startswith(INCOMPLETE) and row.ended is None:
        # Steps that were stored just as the job was cancelled.
        scheduler.cancel(job, None, float("inf"), job.reason)
    return job


def _recall_attempts(core: ControllerCore, task: Task, attempts: list[AttemptRow], now: float) -> None:
    last = attempts[-1]
    task.attempt = last.attempt
    if ended := [attempt for attempt in attempts if attempt.outcome is not None]:
        past = task.past = Past()
        past.failed_on = [attempt.node for attempt in ended if attempt.charge == FAILURE]
        past.lost_with = [attempt.node for attempt in ended if attempt.charge == LOSS]
        past.moved_from = next((attempt.node for attempt in reversed(ended) if attempt.outcome == LOST), "")
    if last.outcome is None:
        assert last.boot is not None
        node = core.registry.by_boot[last.boot]
        alone = task.past is not None and len(task.past.lost_with) >= LOSSES_BEFORE_RUNNING_ALONE
        task.family.job.tasks[task.number] = task
        task.verdict = unpack(last.verdict) if last.verdict else None
        core.scheduler.bind(task, node, node.slots if alone else task.family.profile.cpus, now)


def retry(core: ControllerCore, saved: SavedJob, now: float) -> int:
    """Queues the tasks that failed, or were skipped for a failure. Returns how many."""
    scheduler, history = core.scheduler, _by_task(saved)
    failed = {
        number: attempts
        for number, attempts in history.items()
        if (last := attempts[-1]).final and last.outcome != CANCELLED and (last.outcome != EXITED or last.code)
    }
    if not failed:
        return 0
    if refusal := saved.spec.retry_refusal:
        raise JobmeshError(f"job {saved.row.id} cannot be retried: {refusal}")
    for step in saved.steps:
        for number in step.not_retried if isinstance(step, c.Recount) else ():
            failed.pop(number, None)
    if not failed:
        raise JobmeshError(f"job {saved.row.id} cannot be retried: only its program can run a map's items again")
    if (job := scheduler.jobs.get(saved.row.id)) is None:
        if saved.spec.attached:
            cause = "it needs the command that submitted it, which has ended; run that command again"
            raise JobmeshError(f"job {saved.row.id} cannot be retried: {cause}")
        job = _restore_job(core, saved, now)
        job.held = False  # Nobody could release it once it had finished.
    numbers = [number for number in failed if number in job.unsuccessful]
    job.unsuccessful.difference_update(numbers)
    job.failed -= len(numbers)
    job.round += 1
    job.reason, job.set_up_failure = job.reason * job.reason.startswith(INCOMPLETE), ""
    job.benched.clear()
    job.suspects.clear()
    job.records.clear()
    scheduler.recorder.reopened(job, numbers)
    wanted = set(numbers)

    def requeue(profile: int, number: int, payload: bytes, blobs: Sequence[int], after: Sequence[int]) -> None:
        task = Task(job.families[profile], number, payload, blobs)
        task.attempt = max((attempt.attempt for attempt in failed[number] if attempt.node), default=0)
        scheduler.recorder.publish(job, c.Restarted(job.id, number, "it is being retried"))
        scheduler.admit(task, after)

    for step in saved.steps:
        if isinstance(step, c.Add):
            for number, profile, payload, blobs, after in step.tasks:
                if number in wanted:
                    requeue(profile, number, payload, blobs, after)
        elif isinstance(step, c.AddArray):
            members = Numbers(step.ranges)
            for number in numbers:
                if number in members:
                    requeue(step.profile, number, step.payload, (), ())
    scheduler.recorder.job_changed(job)
    return len(numbers)
