"""Why a task or a job waits, for users who ask."""

from collections.abc import Collection

from jobmesh.controller.core.job_conditions import JobConditions
from jobmesh.controller.core.model import Family, Job, Task
from jobmesh.controller.core.obstacles import Obstacles, trouble
from jobmesh.controller.core.scheduler import Scheduler

_FOR_A_SLOT = "waiting for a free slot"


class WaitReasons:
    def __init__(
        self, scheduler: Scheduler, obstacles: Obstacles, conditions: JobConditions, node_names: Collection[str]
    ) -> None:
        self._scheduler, self._obstacles, self._conditions = scheduler, obstacles, conditions
        self._node_names = node_names

    def code(self, job: Job, has_queued_tasks: bool) -> str:
        families = job.families.values()
        causes = {
            "journal": self._scheduler.pause,
            "hold": job.held,
            "conditions": job.blocked or any(family.array_held for family in families),
            "nodes": has_queued_tasks and any(map(self._obstacles.find, families)),
            "limit": 0 < job.spec.limit <= job.active,
            "counters": any(map(self._scheduler.placer.scarce_counter, families)),
        }
        return next((name for name in causes if causes[name]), "")

    def of_queued(self, family: Family) -> str:
        return self._more_than_a_slot(family) or _FOR_A_SLOT

    def _more_than_a_slot(self, family: Family) -> str:
        job = family.job
        if self._scheduler.pause:
            return self._scheduler.pause
        if job.held:
            return "the job is held"
        if job.blocked:
            return f"waiting for {self._conditions.describe(job)}"
        if family.array_held:
            return "waiting for the task of the same number in another job"
        if obstacle := self._obstacles.find(family):
            return obstacle
        if 0 < job.spec.limit <= job.active:
            return f"the job may run only {job.spec.limit} at once"
        if counter := self._scheduler.placer.scarce_counter(family):
            return f"waiting for the resource {counter}"
        return ""

    def of_task(self, task: Task) -> str:
        """Empty if it simply runs."""
        node, job, bucket = task.node, task.family.job, task.bucket
        if self._scheduler.pause and (not task.running or task.stop_request):
            return self._scheduler.pause
        if task.blockers:
            return f"waiting for {task.blockers} earlier task{'s' if task.blockers > 1 else ''} of the job"
        if node is None:
            if reason := self._more_than_a_slot(task.family):
                return reason
            if bucket and bucket.alone:
                return "waiting for a node of its own, since two have gone down under it"
            if bucket and bucket.avoid and any(name not in bucket.avoid for name in self._node_names):
                return f"{_FOR_A_SLOT} on a node where it has not failed"
            return _FOR_A_SLOT
        if not node.up and node.lease.extended:
            return f"{trouble(node, job)}; it may be running there, and stays until the node answers or is removed"
        if node.expired:
            moves = "it moves when another node has room" if task.family.movable else "it must not run twice"
            return f"{trouble(node, job)}; {moves}"
        if not node.up:
            return trouble(node, job)
        if task.stop_request:
            return "it is being stopped"
        return "" if task.running else f"waiting for a slot on {node.name}"
