"""Turns what the core does into rows of the journal, gathered until the next commit."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from jobmesh.controller.core.model import RUNNING, Job, Node, Task
from jobmesh.controller.storage import database as db
from jobmesh.controller.storage import rule_totals
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.codec import Message, pack
from jobmesh.protocols.messages.tasks import EXITED, JobSpec, Result


def _bytes(reason: str) -> bytes | None:
    return reason.encode(errors="surrogateescape") if reason else None


def step_statements(job: int, token: str, number: int, step: Message, now: float) -> list[db.Statement]:
    statements = rule_totals.submitted(job, number, step)
    if isinstance(step, c.Open):
        statements.append((db.ADD_JOB, [(job, token, pack(step.spec), now, JobSpec(*step.spec).held)]))
        statements.append((db.SAVE_SETTING, [("last job", pack(job))]))
    first_task = step.tasks[0][0] if isinstance(step, c.Add) and step.tasks else None
    return [*statements, (db.ADD_STEP, [(job, number, first_task, db.pack_step(step))])]


class Records:
    """Only the last word on each attempt, job and node is written."""

    def __init__(self) -> None:
        self.statements: list[db.Statement] = []
        self._attempts: dict[tuple[int, int, int], tuple[str, tuple[Any, ...]]] = {}  # a statement and its row
        self.ended_counts: Counter[str] = Counter()
        self._jobs: dict[Job, None] = {}
        self._nodes: dict[str, Node | None] = {}

    @property
    def pending(self) -> bool:
        return bool(self.statements or self._attempts or self._jobs or self._nodes)

    def assigned(self, task: Task) -> None:
        node, family = task.node, task.family
        assert node is not None
        key = family.job.id, task.number, task.attempt
        row = *key, family.number, node.name, node.facts.boot
        if task.verdict is None:
            self._attempts[key] = db.SAVE_ASSIGNED, row
        else:
            self._attempts[key] = db.SAVE_STOPPING, (*row, pack(task.verdict))

    def unassigned(self, task: Task) -> None:
        key = task.family.job.id, task.number, task.attempt
        self._attempts[key] = db.DELETE_ATTEMPT, key

    def ended(self, task: Task, result: Result, charge: int, final: bool) -> None:
        job, attempt = task.family.job.id, task.attempt + (task.node is None)
        number, outcome, code, node, _, started, seconds, cpu, memory, reason, _, _ = result
        if not started and task.state is RUNNING:  # Its node never reported, so it ran until it was given up.
            seconds = max(0.0, time.monotonic() - task.since)
            started = time.time() - seconds
        row = job, number, attempt, task.family.number, node, started or None, seconds, cpu, memory
        if final and outcome == EXITED and not (code or reason or charge):
            self._attempts[job, number, attempt] = db.SAVE_SUCCEEDED, row
        else:
            self._attempts[job, number, attempt] = db.SAVE_ENDED, (*row, outcome, code, _bytes(reason), charge, final)

    def reopened(self, job: Job, numbers: Sequence[int]) -> None:
        self._close_attempts()
        keys = [(job.id, number) for number in numbers]
        self.statements += [(statement, keys) for statement in (rule_totals.REOPEN, *db.REOPEN_TASK)]

    def index(self, job: Job, event: Message, position: int, size: int) -> None:
        """Notes where in the job's feed the output of each task's latest attempt is."""
        if isinstance(event, Output):
            row = job.id, event.task, position, size, event.attempt, event.stream, event.offset + len(event.data)
            self.statements.append((db.ADD_OUTPUT, [row]))
        elif isinstance(event, c.Restarted):
            self.statements.append((db.VOID_OUTPUT, [(job.id, event.task, position)]))

    def job_changed(self, job: Job) -> None:
        self._jobs[job] = None

    def node_changed(self, node: Node) -> None:
        self._nodes[node.facts.boot] = node

    def node_removed(self, node: Node) -> None:
        self._nodes[node.facts.boot] = None

    def _close_attempts(self) -> None:
        rows: defaultdict[str, list[tuple[Any, ...]]] = defaultdict(list)
        for statement, row in self._attempts.values():
            rows[statement].append(row)
        self._attempts = {}
        totals = rule_totals.ended(rows.get(db.SAVE_SUCCEEDED, ()), rows.get(db.SAVE_ENDED, ()), self.ended_counts)
        self.statements += [*rows.items(), totals]

    def take(self, wall_time: float) -> list[db.Statement]:
        """Called between turns of the core, when its state is whole."""
        self._close_attempts()
        statements, self.statements = self.statements, []
        statements.append((db.UPDATE_JOB, [_job_row(job, wall_time) for job in self._jobs]))
        for boot, node in self._nodes.items():
            if node is None:
                statements.append((db.DELETE_NODE, [(boot,)]))
            else:
                statements.append((db.SAVE_NODE, [(boot, pack(_saved_node(node)))]))
        self._jobs, self._nodes = {}, {}
        return [statement for statement in statements if statement[1]]


def _saved_node(node: Node) -> db.SavedNode:
    return db.SavedNode(
        node.name,
        node.facts._replace(last_word=b""),
        node.source.spelling if node.source else "",
        node.session,
        node.recorded_patience,
        node.slots,
        node.first_slot,
        node.superseded,
        node.lifted_until,
        node.problem if node.expired else "",
        node.left,
    )


def _job_row(job: Job, wall_time: float) -> tuple[Any, ...]:
    return (
        job.first_start,
        wall_time if job.sealed and not job.unfinished else None,
        job.sealed,
        job.held,
        job.round,
        job.total,
        job.succeeded,
        job.failed,
        job.cancelled,
        _bytes(job.reason),
        pack(job.dropped.rows()) if job.dropped else None,
        job.id,
    )
