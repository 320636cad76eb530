"""Rebuilds nodes and jobs from what the journal has kept: after a restart, and to run a job's failed tasks again."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from jobmesh.controller.core.job_commands import JobCommands
from jobmesh.controller.core.job_conditions import JobConditions
from jobmesh.controller.core.model import AttemptHistory, Charge, Departure, Job, Node, StopRequest, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import LOSSES_BEFORE_RUNNING_ALONE
from jobmesh.controller.core.saved_state import AttemptRow, JobSummary, SavedJob, SavedNode, text
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.messages.codec import build, unpack
from jobmesh.protocols.messages.tasks import CANCELLED, LOST, JobSpec, TaskRow


def _by_task(saved: SavedJob) -> dict[int, list[AttemptRow]]:
    return {number: list(rows) for number, rows in groupby(saved.attempts, attrgetter("task"))}


class Recovery:
    def __init__(
        self, scheduler: Scheduler, jobs: JobCommands, registry: NodeRegistry, conditions: JobConditions
    ) -> None:
        self._scheduler, self._jobs, self._registry, self._conditions = scheduler, jobs, registry, conditions

    def restore(self, nodes: Iterable[SavedNode], jobs: Iterable[SavedJob], now: float) -> None:
        """After a restart, once the sources have been added."""
        for node in nodes:
            self._restore_node(node, now)
        for job in jobs:
            self._restore_job(job, now)

    def _restore_node(self, saved: SavedNode, now: float) -> None:
        registry = self._registry
        node = Node(saved.name, build(Facts, saved.facts), registry.sources.get(saved.spelling))
        registry.by_boot[node.facts.boot] = node
        node.session, node.slots, node.first_slot = saved.session, saved.slots, saved.first_slot
        node.heard = now
        node.problem = saved.problem or "the controller has restarted"
        lease = node.lease
        lease.patience = lease.recorded_patience = lease.stored_patience = saved.patience
        lease.deadline = now + saved.patience  # The last controller may have granted this a moment before it died.
        lease.grants = [(-1.0, lease.deadline)]
        lease.extended_until = saved.extended_until
        registry.leases.link_closed(node)
        if saved.superseded:
            node.departure = Departure.SUPERSEDED
            return
        registry.by_name[saved.name] = node
        if saved.left or (saved.spelling and node.source is None):  # It did not join: its source is gone.
            node.departure = Departure.LEFT

    def remember_finished(self, summaries: Iterable[JobSummary]) -> None:
        """For the conditions of a job that is about to be opened."""
        for row, unsuccessful in summaries:
            job = Job(row.id, row.token, JobSpec())
            job.first_start, job.unsuccessful = row.started, set(unsuccessful)
            job.total, job.succeeded, job.failed, job.cancelled = row.total, row.succeeded, row.failed, row.cancelled
            job.dropped = TaskNumbers(row.dropped_ranges)
            self._conditions.finished[job.id] = job.summary()

    def _restore_job(self, saved: SavedJob, now: float) -> Job:
        row, attempts_of = saved.row, _by_task(saved)
        self.remember_finished(saved.awaited)
        job = self._jobs.open(row.id, row.token, saved.spec)
        job.held, job.round, job.first_start = bool(row.held), row.round, row.started
        job.reason, job.incomplete = text(row.reason), row.incomplete
        job.dropped = TaskNumbers(row.dropped_ranges)
        _count_results(job, [attempts[-1] for attempts in attempts_of.values() if attempts[-1].final])
        for edit in saved.edits[1:]:
            if isinstance(edit, c.Add):
                job.edits += 1
                job.total += len(edit.tasks)
                for number, profile, payload, blobs, after in edit.tasks:
                    task = Task(job.families[profile], number, payload, blobs)
                    self._restore_task(task, after, attempts_of.get(number, ()), now)
                continue
            self._jobs.edit(job, edit)
            if isinstance(edit, c.AddArray):
                family = job.families[edit.profile]
                for number, attempts in attempts_of.items():
                    if family.unexpanded.discard(number):
                        self._restore_task(Task(family, number, edit.payload, ()), (), attempts, now)
                for dropped in job.dropped.upward_of(0):
                    family.unexpanded.cut(dropped[0], dropped[-1])
        for number, attempt, stream, size in saved.offsets:
            if (found := job.tasks.get(number)) is not None and found.attempt == attempt:
                found.offsets = {**(found.offsets or {}), stream: size}
        if row.sealed:
            self._jobs.seal(job)
        if job.reason and not job.incomplete and row.ended is None:
            # Edits that were stored just as the job was cancelled.
            self._jobs.cancel(job, None, float("inf"), job.reason)
        return job

    def _restore_task(self, task: Task, after: Sequence[int], attempts: Sequence[AttemptRow], now: float) -> None:
        if not attempts:
            self._scheduler.admit(task, after)
            return
        last = attempts[-1]
        if last.final:
            return
        task.attempt = last.attempt
        if ended := [attempt for attempt in attempts if attempt.outcome is not None]:
            history = task.history = AttemptHistory()
            history.failed_on = [attempt.node for attempt in ended if attempt.charge == Charge.FAILURE]
            history.lost_with = [attempt.node for attempt in ended if attempt.charge == Charge.LOSS]
            history.moved_from = next((attempt.node for attempt in reversed(ended) if attempt.outcome == LOST), "")
        if last.outcome is not None:
            self._scheduler.admit(task, after)
            return
        assert last.boot is not None
        node = self._registry.by_boot[last.boot]
        alone = task.history is not None and len(task.history.lost_with) >= LOSSES_BEFORE_RUNNING_ALONE
        task.family.job.tasks[task.number] = task
        task.stop_request = StopRequest(*unpack(last.stop_request)) if last.stop_request else None
        self._scheduler.placer.bind(task, node, node.slots if alone else task.family.profile.cpus, now)

    def retry(self, saved: SavedJob, now: float) -> int:
        """Queues the tasks that failed, or were skipped for a failure. Returns how many, or raises JobmeshError."""
        failed = {number: attempts for number, attempts in _by_task(saved).items() if _has_failed(attempts[-1])}
        if not failed:
            return 0
        if refusal := saved.spec.retry_refusal:
            raise JobmeshError(f"job {saved.row.id} cannot be retried: {refusal}")
        for edit in saved.edits:
            for number in edit.not_retried if isinstance(edit, c.Recount) else ():
                failed.pop(number, None)
        if not failed:
            raise JobmeshError(f"job {saved.row.id} cannot be retried: only its program can run a map's items again")
        if (job := self._scheduler.jobs.get(saved.row.id)) is None:
            if saved.spec.attached:
                cause = "it needs the command that submitted it, which has ended; run that command again"
                raise JobmeshError(f"job {saved.row.id} cannot be retried: {cause}")
            job = self._restore_job(saved, now)
            job.held = False  # Nobody could release it once it had finished.
        wanted = {number: attempts for number, attempts in failed.items() if number in job.unsuccessful}
        self._reopen(job, list(wanted))
        for number, profile, payload, blobs, after in _definitions(saved, wanted):
            task = Task(job.families[profile], number, payload, blobs)
            task.attempt = max((attempt.attempt for attempt in wanted[number] if attempt.node), default=0)
            self._scheduler.recorder.publish(job, c.Restarted(job.id, number, "it is being retried"))
            self._scheduler.admit(task, after)
        self._scheduler.recorder.job_changed(job)
        return len(wanted)

    def _reopen(self, job: Job, numbers: Sequence[int]) -> None:
        job.unsuccessful.difference_update(numbers)
        job.failed -= len(numbers)
        job.round += 1
        if not job.incomplete:
            job.reason = ""
        self._scheduler.benching.start_afresh(job)
        self._scheduler.recorder.reopened(job, numbers)


def _definitions(saved: SavedJob, numbers: Collection[int]) -> Iterator[TaskRow]:
    """Of these tasks, in the order of their submission."""
    for edit in saved.edits:
        if isinstance(edit, c.Add):
            yield from (row for row in edit.tasks if row[0] in numbers)
        elif isinstance(edit, c.AddArray):
            members = TaskNumbers(edit.ranges)
            yield from ((number, edit.profile, edit.payload, (), ()) for number in numbers if number in members)


def _has_failed(attempt: AttemptRow) -> bool:
    return bool(attempt.final) and not attempt.succeeded and attempt.outcome != CANCELLED


def _count_results(job: Job, results: Sequence[AttemptRow]) -> None:
    unsuccessful = [result for result in results if not result.succeeded]
    job.unsuccessful = {result.task for result in unsuccessful}
    job.succeeded = len(results) - len(unsuccessful)
    job.failed = sum(map(_has_failed, unsuccessful))
    job.cancelled = len(unsuccessful) - job.failed + len(job.dropped)
