"""A job as a whole: it is opened, filled by its client's edits, changed by users, and finished."""

from collections.abc import Callable, Iterable, Sequence

from jobmesh.controller.core.model import INCOMPLETE_MARK, Family, Job, StopRequest, Task
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import BATCH_RESULTS, Message
from jobmesh.protocols.messages.tasks import CANCELLED, JobSpec, Result


class JobLifecycle:
    def __init__(self, scheduler: Scheduler, on_finished: Callable[[Job], object]) -> None:
        self._scheduler, self._queue, self._recorder = scheduler, scheduler.queue, scheduler.recorder
        self._on_finished = on_finished
        self.on_changed: Callable[[Job, Sequence[Result]], None] = lambda job, results: None

    def open(self, id: int, token: str, spec: JobSpec) -> Job:
        job = self._scheduler.jobs[id] = Job(id, token, spec)
        self._recorder.job_changed(job)
        return job

    def apply(self, job: Job, edit: Message) -> None:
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

    def seal(self, job: Job) -> None:
        job.sealed = True
        self._touch(job)

    def cut_short(self, job: Job, cause: str) -> None:
        if not job.sealed:
            job.incomplete, job.reason = True, f"{INCOMPLETE_MARK}: {cause}"
            self.seal(job)

    def find(self, job: Job, number: int) -> Task | None:
        """The task, if it has not ended. One of an array is expanded."""
        if number not in job.tasks and (family := job.family_of_unexpanded(number)):
            self._queue.push(family.expand(number))
        return job.tasks.get(number)

    def cancel(self, job: Job, numbers: Iterable[int] | None, grace: float, reason: str) -> None:
        """With no numbers, the whole job: no task may be added after that."""
        if numbers is None:
            job.sealed, job.reason = True, job.reason or reason
            self.drop_unexpanded(job, 0, 2**63)
            # Last first, so that a dependant counts as cancelled and not as skipped.
            tasks = list(reversed(job.tasks.values()))
        else:
            tasks = [task for number in numbers if (task := self.find(job, number))]
        self._scheduler.stop(tasks, StopRequest(CANCELLED, reason, grace))

    def drop_unexpanded(self, job: Job, first: int, last: int) -> None:
        """Cancels the unexpanded array tasks with these numbers, at no cost for each."""
        for family in job.families.values():
            dropped = self._queue.remove_unexpanded(family, first, last)
            job.cancelled += len(dropped)
            job.dropped = TaskNumbers(job.dropped.rows() + dropped.rows())
        self._touch(job)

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
