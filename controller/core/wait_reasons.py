"""Why a task or a job waits, for users who ask."""

from collections.abc import Collection

from jobmesh.controller.core.job_conditions import JobConditions
from jobmesh.controller.core.model import Family, Job, Task
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.unplaceable_tasks import Obstacles, trouble


class WaitReasons:
    def __init__(
        self, scheduler: Scheduler, obstacles: Obstacles, conditions: JobConditions, node_names: Collection[str]
    ) -> None:
        self._scheduler, self._obstacles, self._conditions = scheduler, obstacles, conditions
        self._node_names = node_names

    def code(self, job: Job, has_queued_tasks: bool) -> str:
        code, _ = self._cause(job, job.families.values(), has_queued_tasks)
        return code

    def of_queued(self, family: Family) -> str:
        _, reason = self._cause(family.job, [family])
        return reason

    def _cause(self, job: Job, families: Collection[Family], has_queued_tasks: bool = True) -> tuple[str, str]:
        """As a code and in words. There is no code for tasks that lack only a slot."""
        if self._scheduler.pause:
            return "journal", self._scheduler.pause
        if job.held:
            return "hold", "the job is held"
        if job.blocked:
            return "conditions", f"waiting for {self._conditions.describe(job)}"
        if any(family.array_held for family in families):
            return "conditions", "waiting for the task of the same number in another job"
        if has_queued_tasks and (obstacle := next(filter(None, map(self._obstacles.find, families)), "")):
            return "nodes", obstacle
        if 0 < job.spec.limit <= job.active:
            return "limit", f"the job may run only {job.spec.limit} at once"
        if counter := next(filter(None, map(self._scheduler.placer.scarce_counter, families)), ""):
            return "counters", f"waiting for the resource {counter}"
        return "", "waiting for a free slot"

    def of_task(self, task: Task) -> str:
        """Empty if it simply runs."""
        node, job, bucket = task.node, task.family.job, task.bucket
        if self._scheduler.pause and (not task.running or task.stop_request):
            return self._scheduler.pause
        if task.blockers:
            return f"waiting for {task.blockers} earlier task{'s' if task.blockers > 1 else ''} of the job"
        if node is None:
            code, reason = self._cause(job, [task.family])
            if code or bucket is None:
                return reason
            if bucket.alone:
                return "waiting for a node of its own, since two have gone down under it"
            could_go_elsewhere = bucket.avoid and not bucket.avoid.issuperset(self._node_names)
            return f"{reason} on a node where it has not failed" if could_go_elsewhere else reason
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
