"""A job as a whole: it is opened, filled by its client's edits, changed by users, and finished."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from jobmesh.controller.core.model import INCOMPLETE_MARK, Family, Job, Node, StopRequest, Task
from jobmesh.controller.core.scheduler import WITHDRAWN, Scheduler
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import BATCH_RESULTS, Message
from jobmesh.protocols.messages.tasks import CANCELLED, JobSpec, Result
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS


class JobCommands:
    def __init__(self, scheduler: Scheduler, on_finished: Callable[[Job], object]) -> None:
        self._scheduler, self._queue, self._recorder = scheduler, scheduler.queue, scheduler.recorder
        self._on_finished = on_finished
        self.on_changed: Callable[[Job, Sequence[Result]], None] = lambda job, results: None

    def open(self, id: int, token: str, spec: JobSpec) -> Job:
        job = self._scheduler.jobs[id] = Job(id, token, spec)
        self._recorder.job_changed(job)
        return job

    def edit(self, job: Job, edit: Message) -> None:
        job.edits += 1
        if isinstance(edit, c.Add):
            admit = self._scheduler.admit
            for number, profile, payload, blobs, after in edit.tasks:
                admit(Task(job.families[profile], number, payload, blobs), after)
            job.total += len(edit.tasks)
        elif isinstance(edit, c.Define):
            job.families[edit.number] = Family(job, edit.number, edit.profile)
        elif isinstance(edit, c.AddArray):
            family = job.families[edit.profile]
            family.unexpanded, family.array_payload = TaskNumbers(edit.ranges), edit.payload
            job.total += len(family.unexpanded)
            self._queue.add(family.fresh)
        elif isinstance(edit, c.Recount):
            job.recounted = job.recounted.plus(edit.changes)
        elif isinstance(edit, c.Drop):
            self.release(job, edit.blob)
        elif isinstance(edit, c.Seal):
            self.seal(job)
        if job.sealed and isinstance(edit, c.Add | c.AddArray):  # It was on its way when the job was cancelled.
            self.drop_unexpanded(job, 0, 2**63)
            late = [number for number, task in reversed(job.tasks.items()) if task.stop_request is None]
            self.cancel(job, late, 0.0, job.reason)

    def seal(self, job: Job) -> None:
        job.sealed = True
        self._touch(job)

    def cut_short(self, job: Job, cause: str) -> None:
        """The job takes no more tasks. Those that it has run on, but it will not count as a success."""
        if not job.sealed:
            job.incomplete, job.reason = True, f"{INCOMPLETE_MARK}: {cause}"
            self.seal(job)

    def find(self, job: Job, number: int) -> Task | None:
        """The task, if it has not ended. One of an array is expanded."""
        if number not in job.tasks and (family := job.family_of_unexpanded(number)):
            self._queue.push(family.expand(number))
        return job.tasks.get(number)

    def cancel(self, job: Job, numbers: Iterable[int] | None, grace: float, reason: str) -> bool:
        """With no numbers, the whole job, which then takes no more tasks. Returns whether anything was left."""
        if numbers is None:
            job.sealed, job.reason = True, job.reason or reason
            self.drop_unexpanded(job, 0, 2**63)
            # Last first, so that a dependant counts as cancelled and not as skipped.
            tasks = list(reversed(job.tasks.values()))
        else:
            tasks = [task for number in numbers if (task := self.find(job, number))]
        self._scheduler.stop(tasks, StopRequest(CANCELLED, reason, grace))
        return numbers is None or bool(tasks)

    def drop_waiting(self, job: Job, first: int, last: int) -> None:
        """Cancels the tasks from `first` to `last` that do not run, however many they are."""
        self.drop_unexpanded(job, first, last)
        numbers = [number for number, task in job.tasks.items() if first <= number <= last and not task.running]
        self.cancel(job, numbers, STOP_GRACE_SECONDS, "")

    def drop_unexpanded(self, job: Job, first: int, last: int) -> None:
        """Cancels the unexpanded array tasks with these numbers, at no cost for each."""
        for family in job.families.values():
            dropped = self._queue.remove_unexpanded(family, first, last)
            job.cancelled += len(dropped)
            job.dropped = TaskNumbers(job.dropped.rows() + dropped.rows())
        self._touch(job)

    def withdraw(self, job: Job, numbers: Iterable[int], answer: Callable[[int, bool], None]) -> None:
        """Cancels each task only if it has never started, which its node may have to confirm."""
        asked: dict[Node, None] = {}
        for number in numbers:
            task = self.find(job, number)
            if task is None or task.running or task.attempt > (1 if task.node else 0):
                answer(number, False)
            elif task.node is None:
                self._scheduler.stop([task], WITHDRAWN)
                answer(number, True)
            elif task.node.up and task.node.recalls.queued.get(task) is None:
                task.node.recalls.queued[task] = partial(answer, number)
                asked[task.node] = None
            else:
                answer(number, False)
        for node in asked:
            node.recall([])

    def hold(self, job: Job, held: bool) -> None:
        self._queue.set_held(job, held)
        self._touch(job)

    def set_limits(self, job: Job, at_once: int, per_node: int) -> None:
        """Running tasks go on. Those that have not started come back, and are placed under the new limits."""
        job.spec = job.spec._replace(limit=at_once, limit_per_node=per_node)
        for family in job.families.values():
            family.follow_limits()
        job.active_on.clear()
        for node in self._scheduler.nodes:
            tasks = [task for task in node.tasks.values() if task.family.job is job]
            if per_node:
                job.active_on[node] = len(tasks)
            node.recall([task for task in tasks if not task.running])
        self._queue.unthrottle(job)
        self._queue.reindex(job)

    def signal(self, job: Job, numbers: Collection[int] | None, name: str, below: str) -> None:
        """With no numbers, all its tasks that run."""
        for node in job.nodes:
            for task in node.running:
                if task.family.job is job and (numbers is None or task.number in numbers):
                    node.send_if_up(m.Signal(job.id, task.number, name, below))

    def interrupt(self, job: Job, numbers: Iterable[int], after: float) -> None:
        """Has the tasks' running attempts time out once they have run so long, by their nodes' count."""
        for task in filter(None, map(job.tasks.get, numbers)):
            if task.node and task.running:
                task.node.send_if_up(m.TimeLimit([(job.id, task.number)], after))

    def relay_input(self, job: Job, piece: m.Input) -> None:
        if (task := job.tasks.get(piece.task)) and task.node:
            task.node.send_if_up(piece)

    def release(self, job: Job, blob: int | None) -> None:
        """Has the nodes delete their copies of the blob, or with none all that they keep for the job."""
        for node in job.nodes:
            node.send_if_up(m.Release(job.id, blob))

    def _touch(self, job: Job) -> None:
        self._scheduler.changed_jobs[job] = None

    def publish_results(self) -> None:
        scheduler = self._scheduler
        while scheduler.changed_jobs:
            changed, scheduler.changed_jobs = scheduler.changed_jobs, {}
            for job in changed:
                results, job.results = job.results, []
                for at in range(0, len(results), BATCH_RESULTS):
                    self._recorder.publish(job, c.Ended(job.id, results[at : at + BATCH_RESULTS]))
                self.on_changed(job, results)
                self._recorder.job_changed(job)
                if job.sealed and not job.unfinished and scheduler.jobs.get(job.id) is job:
                    del scheduler.jobs[job.id]
                    self._finish(job)

    def _finish(self, job: Job) -> None:
        if job in self._scheduler.benching.untold:
            self._scheduler.benching.tell()
        job.settle_counts()
        self._recorder.publish(job, c.Finished(job.id, job.succeeded, job.failed, job.cancelled, job.reason, job.round))
        self.release(job, None)
        for node in job.nodes:
            node.link.prepared.difference_update(job.families.values())
        if job.cancelled or job.failed:
            self._queue.reindex(job)
        self._on_finished(job)
