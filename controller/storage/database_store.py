"""What the stores that keep a history share: they turn what the core does into rows, and answer queries."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from twisted.logger import Logger

from jobmesh.controller.core.model import Charge, Job, Node, Task
from jobmesh.controller.core.saved_state import SavedNode
from jobmesh.controller.storage import database as db
from jobmesh.controller.storage import rule_totals
from jobmesh.controller.storage.store import Query, Store, T
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import Message, pack
from jobmesh.protocols.messages.tasks import EXITED, Result
from jobmesh.protocols.system.work_thread import Failed

_log = Logger()


def _bytes(reason: str) -> bytes | None:
    return reason.encode(errors="surrogateescape") if reason else None


def edit_statements(job: int, token: str, number: int, edit: Message, packed: bytes) -> list[db.Statement]:
    statements = rule_totals.submitted(job, number, edit)
    if isinstance(edit, c.Open):
        statements.append((db.ADD_JOB, [(job, token, pack(edit.spec), time.time(), edit.spec.held)]))
        statements.append((db.SAVE_SETTING, [("last job", pack(job))]))
    first_task = edit.tasks[0][0] if isinstance(edit, c.Add) and edit.tasks else None
    return [*statements, (db.ADD_EDIT, [(job, number, first_task, packed)])]


class DatabaseStore(Store):
    """It gathers rows until the next commit. Only the last state of each attempt, job and node is written."""

    def __init__(self, database: db.Database) -> None:
        super().__init__()
        self.database = database  # Once the reactor runs, only its own thread uses it.
        self.statements: list[db.Statement] = []
        self._attempts: dict[tuple[int, int, int], tuple[str, db.Row]] = {}  # a statement and its row
        self._jobs: dict[Job, None] = {}
        self._nodes: dict[str, Node | None] = {}

    def read(self, query: Query[T], then: Callable[[T], object], failed: Failed, whole: bool = True) -> None:
        def run() -> T:
            try:
                return query(self.database)
            except JobmeshError:
                raise
            except (OSError, sqlite3.Error) as error:
                raise JobmeshError(error) from None
            except Exception as error:  # A damaged row can cause any. A query changes nothing, so the work goes on.
                _log.failure("A query failed")
                raise JobmeshError(f"the query failed: {error!r}") from None

        self._database_thread.run(run, then, failed)

    def reruns(self, job: int, then: Callable[[dict[int, bool]], object], failed: Failed) -> None:
        self.read(lambda database: database.reruns(job), then, failed)

    @property
    def pending(self) -> bool:
        return bool(self.statements or self._attempts or self._jobs or self._nodes)

    def assigned(self, task: Task) -> None:
        node, family = task.node, task.family
        assert node is not None
        key = family.job.id, task.number, task.attempt
        row = *key, family.number, node.name, node.facts.boot
        if task.stop_request is None:
            self._attempts[key] = db.SAVE_ASSIGNED, row
        else:
            self._attempts[key] = db.SAVE_STOPPING, (*row, pack(task.stop_request))

    def unassigned(self, task: Task) -> None:
        key = task.family.job.id, task.number, task.attempt
        self._attempts[key] = db.DELETE_ATTEMPT, key

    def ended(self, task: Task, result: Result, charge: Charge, final: bool) -> None:
        job = task.family.job.id
        attempt = task.attempt if task.node else task.attempt + 1  # An end on no node has a row of its own.
        number, outcome, code, node, _, started, seconds, cpu, memory, reason, _, _ = result
        if not started and task.running:  # Its node never reported, so it ran until it was given up.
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

    def job_changed(self, job: Job) -> None:
        self._jobs[job] = None

    def node_changed(self, node: Node) -> None:
        self._nodes[node.facts.boot] = node

    def node_removed(self, node: Node) -> None:
        self._nodes[node.facts.boot] = None

    def _close_attempts(self) -> None:
        rows: defaultdict[str, list[db.Row]] = defaultdict(list)
        for statement, row in self._attempts.values():
            rows[statement].append(row)
        self._attempts = {}
        totals = rule_totals.ended(rows.get(db.SAVE_SUCCEEDED, ()), rows.get(db.SAVE_ENDED, ()), self.ended_counts)
        self.statements += [*rows.items(), totals]

    def take(self) -> list[db.Statement]:
        """Called between turns of the core, when its state is whole."""
        self._close_attempts()
        statements, self.statements = self.statements, []
        statements.append((db.UPDATE_JOB, [_job_row(job) for job in self._jobs]))
        for boot, node in self._nodes.items():
            if node is None:
                statements.append((db.DELETE_NODE, [(boot,)]))
            else:
                statements.append((db.SAVE_NODE, [(boot, pack(SavedNode.of(node)))]))
        self._jobs, self._nodes = {}, {}
        return [statement for statement in statements if statement[1]]


def _job_row(job: Job) -> db.Row:
    return (
        job.first_start,
        time.time() if job.sealed and not job.unfinished else None,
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
