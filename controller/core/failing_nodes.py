"""Notices a node that fails what succeeds elsewhere, before it has eaten the whole queue.

Failing is quick and succeeding slow, so such a node cannot wait for proof. It is benched on suspicion while
another node is at work without a failure, and let go if that one fails too. The evidence is kept per job:
a node that lacks one job's program may be fine for the next.
"""

from collections.abc import Iterable

from jobmesh.controller.core.model import Job, Node, Notify, Task
from jobmesh.controller.core.ready_queue import ReadyQueue
from jobmesh.protocols.messages.tasks import RAISED, Result

SUCCESSES_ELSEWHERE = 3
FAILURES_IN_A_ROW = 8


def may_prefetch(job: Job, node: Node) -> bool:
    """Not while it has only failed, unless it has long done so and is not the only one."""
    record = job.track_records.get(node.name)
    return record is not None and (record.succeeded > 0 or record.failed_in_a_row > FAILURES_IN_A_ROW)


class Benching:
    def __init__(self, queue: ReadyQueue, notify: Notify) -> None:
        self._queue, self._notify = queue, notify
        self.untold: dict[Job, set[str]] = {}

    def succeeded(self, job: Job, task: Task, name: str) -> None:
        record = job.track_records[name]
        record.succeeded += 1
        record.succeeded_in_a_row += 1
        record.failed_in_a_row = record.raised = record.succeeded_elsewhere = 0
        if name in job.suspects:
            self._acquit(job, [name])
            return
        if record.succeeded_in_a_row == FAILURES_IN_A_ROW:
            job.suspects.clear()  # They stay benched.
        for failed_on in set(task.history.failed_on) - {name} if task.history else ():
            other = job.track_records[failed_on]
            if other.failed_in_a_row:
                other.succeeded_elsewhere += 1
            # Where the good node fails often too, the tasks are flaky, and no node is to blame.
            evidence = min(other.succeeded_elsewhere, record.succeeded_in_a_row)
            if evidence >= SUCCESSES_ELSEWHERE and failed_on not in job.benched:
                reason = f"{other.succeeded_elsewhere} tasks that failed there then succeeded elsewhere"
                self._bench(job, failed_on, reason)
                return

    def failed(self, job: Job, task: Task, result: Result) -> None:
        name = result.node
        record = job.track_records[name]
        record.succeeded_in_a_row = 0
        record.failed_in_a_row += 1
        if result.cause == RAISED:
            record.raised += 1
        if job.suspects and not _has_flawless_node(job):
            self._acquit(job, list(job.suspects))
            return
        # A function's own exception counts against a node only once the same work has succeeded elsewhere.
        unexplained = record.failed_in_a_row - record.raised
        if record.succeeded or unexplained < FAILURES_IN_A_ROW or task.family.profile.pinned:
            return
        if name not in job.benched and _has_flawless_node(job):
            job.suspects.add(name)
            self._bench(job, name, f"all {record.failed_in_a_row} tasks that ran there failed, and none has elsewhere")

    def set_up_failed(self, job: Job, result: Result) -> None:
        job.set_up_failure, job.set_up_outcome = result.reason, result.outcome
        self._bench(job, result.node, result.reason)

    def pardon(self, name: str, jobs: Iterable[Job]) -> None:
        """When the user resumes the node."""
        for job in jobs:
            job.suspects.discard(name)
            if job.benched.pop(name, None):
                job.track_records.pop(name, None)
                self._queue.reindex(job)

    def start_afresh(self, job: Job) -> None:
        """For a retry, before which the user may have mended the nodes."""
        job.set_up_failure = job.set_up_outcome = ""
        job.benched.clear()
        job.suspects.clear()
        job.track_records.clear()
        self._queue.reindex(job)

    def tell(self) -> None:
        """A suspicion is told only at the next tick, since it is often over by then."""
        untold, self.untold = self.untold, {}
        for job, names in untold.items():
            for name in sorted(names & job.benched.keys()):
                text = f"{name} gets no more of this job's tasks: {job.benched[name]}"
                self._notify(job, text, job.set_up_outcome)

    def _bench(self, job: Job, name: str, reason: str) -> None:
        if name not in job.benched:
            job.benched[name] = reason
            self.untold.setdefault(job, set()).add(name)
            for node in job.nodes:
                if node.name == name:
                    node.recall([task for task in node.tasks.values() if task.family.job is job])
        self._changed(job)

    def _acquit(self, job: Job, names: list[str]) -> None:
        for name in names:
            job.suspects.discard(name)
            job.benched.pop(name, None)
        self._changed(job)

    def _changed(self, job: Job) -> None:
        self._queue.reindex(job)
        if not job.suspects:
            self.tell()


def _has_flawless_node(job: Job) -> bool:
    for node in job.nodes:
        record = job.track_records.get(node.name)
        if record is None:
            if any(task.family.job is job for task in node.tasks.values()):
                return True
        elif record.succeeded and record.succeeded == record.succeeded_in_a_row:
            return True
    return False
