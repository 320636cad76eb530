"""Notices a node that fails what succeeds elsewhere, before it has eaten the whole queue.

Failing is quick and succeeding slow, so such a node cannot wait for proof. It is benched on suspicion while
another node is at work without a failure, and let go if that one fails too. The evidence is kept per job:
a node that lacks one job's program may be fine for the next.
"""

from jobmesh.controller.core.model import Job, Node, NodeRecord, Task
from jobmesh.protocols.messages.tasks import RAISED, Result

OUTDONE_LIMIT = 3
FAILURES_IN_A_ROW = 8


def may_park(job: Job, node: Node) -> bool:
    """Not while it has only failed, unless it has long done so and is not the only one."""
    record = job.records.get(node.name)
    return record is not None and (record.succeeded > 0 or record.failed_in_a_row > FAILURES_IN_A_ROW)


def judge(job: Job, task: Task, result: Result) -> dict[str, str | None] | None:
    """Takes note of an attempt's end. Returns nodes to bench, each with the reason, or with None to let go."""
    node = result.node
    record = job.records.get(node) or job.records.setdefault(node, NodeRecord())
    if not result.succeeded:
        record.succeeded_in_a_row = 0
        record.failed_in_a_row += 1
        if result.cause == RAISED:
            record.raised += 1
        if job.suspects and not _has_flawless_node(job):
            return dict.fromkeys(job.suspects)
        # A function's own exception counts against a node only once the same work has succeeded elsewhere.
        unexplained = record.failed_in_a_row - record.raised
        if record.succeeded or unexplained < FAILURES_IN_A_ROW or task.family.profile.pinned:
            return None
        if node in job.benched or not _has_flawless_node(job):
            return None
        job.suspects.add(node)
        return {node: f"all {record.failed_in_a_row} tasks that ran there failed, and none has elsewhere"}
    record.succeeded += 1
    record.succeeded_in_a_row += 1
    record.failed_in_a_row = record.raised = record.outdone = 0
    if node in job.suspects:
        return {node: None}
    if record.succeeded_in_a_row == FAILURES_IN_A_ROW:
        job.suspects.clear()  # They stay benched.
    for name in set(task.past.failed_on) - {node} if task.past else ():
        other = job.records.setdefault(name, NodeRecord())
        other.outdone += bool(other.failed_in_a_row)
        # Where the good node fails often too, the tasks are flaky, and no node is to blame.
        if other.outdone >= OUTDONE_LIMIT <= record.succeeded_in_a_row and name not in job.benched:
            return {name: f"{other.outdone} tasks that failed there then succeeded elsewhere"}
    return None


def _has_flawless_node(job: Job) -> bool:
    for node in job.nodes:
        record = job.records.get(node.name)
        if record is None:
            if any(task.family.job is job for task in node.tasks.values()):
                return True
        elif record.succeeded and record.succeeded == record.succeeded_in_a_row and not record.failed_in_a_row:
            return True
    return False
