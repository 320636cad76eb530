"""Notices a node that fails what succeeds elsewhere, before it has eaten the whole queue.

The evidence is kept per job: a node that lacks one job's program may be fine for the next.
"""

from jobmesh.controller.model import Job, NodeRecord, Task

OUTDONE_LIMIT = 3
FAILURES_IN_A_ROW = 8


def judge(job: Job, task: Task, node: str, succeeded: bool) -> dict[str, str] | None:
    """Takes note of an attempt's end. Returns the nodes to bench, each with the reason."""
    record = job.records.get(node) or job.records.setdefault(node, NodeRecord())
    if not succeeded:
        record.succeeded_in_a_row = 0
        record.failed_in_a_row += 1
        return _hopeless(job) if record.failed_in_a_row >= FAILURES_IN_A_ROW else None
    record.succeeded += 1
    record.succeeded_in_a_row += 1
    record.failed_in_a_row = record.outdone = 0
    if task.past is not None:
        for name in set(task.past.failed_on) - {node}:
            other = job.records.setdefault(name, NodeRecord())
            other.outdone += bool(other.failed_in_a_row)
            # Where the good node fails often too, the tasks are flaky, and no node is to blame.
            if other.outdone >= OUTDONE_LIMIT <= record.succeeded_in_a_row and name not in job.benched:
                return {name: f"{other.outdone} tasks that failed there then succeeded elsewhere"}
    return _hopeless(job) if record.succeeded == 2 else None


def _hopeless(job: Job) -> dict[str, str]:
    records = job.records
    if not any(record.succeeded >= 2 and record.succeeded == record.succeeded_in_a_row for record in records.values()):
        return {}
    return {
        name: f"all {record.failed_in_a_row} tasks that ran there failed, and none has on another node"
        for name, record in records.items()
        if not record.succeeded and record.failed_in_a_row >= FAILURES_IN_A_ROW and name not in job.benched
    }
