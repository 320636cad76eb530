"""Finds a job's tasks by state, rule, node and text, in slices short enough not to hold up the journal."""

import heapq
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobmesh.controller.core.model import Job
from jobmesh.controller.core.saved_state import JobRow
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.controller.queries.task_definitions import Definitions
from jobmesh.controller.queries.tasks import UNSUCCESSFUL, lowest_numbers, task_views
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages.requests import SearchTasks
from jobmesh.protocols.messages.tasks import TaskRow
from jobmesh.protocols.messages.views import TaskPage

SLICE_SECONDS = 0.05
_WINDOW_TASKS = 10_000
_MOST_CANDIDATES = 5000

# Each names its index's condition in full, or SQLite would not use the index.
STORED_STATES = {
    "succeeded": "outcome = 'exited' AND code = 0",
    "failed": f"{UNSUCCESSFUL} AND final AND outcome NOT IN ('cancelled', 'skipped')",
    "skipped": f"{UNSUCCESSFUL} AND final AND outcome = 'skipped'",
    "cancelled": f"{UNSUCCESSFUL} AND final AND outcome = 'cancelled'",
    "moved": "outcome = 'lost' AND NOT final",
}
_INDEXES = {"succeeded": "", "moved": "INDEXED BY lost_attempts", "": ""}
_LIVE_STATES = ("running", "waiting")
STATES = (*_LIVE_STATES, *STORED_STATES)


class LiveCandidates(NamedTuple):
    numbers: Sequence[int]
    next: int | None  # where the core's next ones begin


def live_candidates(job: Job | None, wanted: SearchTasks) -> LiveCandidates | None:
    """The tasks in the wanted state, if that is one that only the core knows."""
    if wanted.state not in _LIVE_STATES:
        return None
    most = _MOST_CANDIDATES if wanted.text or wanted.rule is not None else wanted.limit + 1
    numbers = _unfinished_numbers(job, wanted, most + 1) if job else []
    return LiveCandidates(numbers[:most], numbers[most] if len(numbers) > most else None)


def _unfinished_numbers(job: Job, wanted: SearchTasks, most: int) -> list[int]:
    if wanted.state == "waiting" and not wanted.node:
        waiting = (number for number, task in job.tasks.items() if number >= wanted.first and not task.running)
        return lowest_numbers(job, waiting, wanted.first, most)
    nodes = [node for node in job.nodes if wanted.node in ("", node.name)]
    numbers = [
        number
        for node in nodes
        for (id, number), task in node.tasks.items()
        if id == job.id and number >= wanted.first and (task in node.running) == (wanted.state == "running")
    ]
    return sorted(numbers)[:most]


class Search:
    def __init__(self, database: Database, job: JobRow, wanted: SearchTasks) -> None:
        self._database, self._job, self._wanted = database, job, wanted
        self._definitions = Definitions(database, job.id)
        self._text = wanted.text.lower()
        # Any command that holds the text has this in its payload, which is much cheaper to look at.
        self._clue = max(re.findall(r"[a-z0-9]*", self._text), key=len).encode()

    def page(self, live: LiveCandidates | None) -> TaskPage:
        first, limit = self._wanted.first, self._wanted.limit
        among, more = live or (None, None)
        deadline = time.monotonic() + SLICE_SECONDS
        found: list[TaskRow] = []
        for number, row in self._candidates(first, among):
            matches = row is not None and self._matches(row)
            if (matches and len(found) == limit) or (number > first and time.monotonic() > deadline):
                more = number
                break
            if row is not None and matches:
                found.append(row)
        return {"tasks": task_views(self._database, self._job, self._definitions, found), "next": more}

    def _candidates(self, first: int, among: Sequence[int] | None) -> Iterator[tuple[int, TaskRow | None]]:
        """In rising order. One with no row only marks how far the search has come."""
        wanted, definitions = self._wanted, self._definitions
        if among is not None:
            return ((number, definitions.get(number)) for number in among)
        if not (wanted.state or wanted.node):
            return ((row[0], row) for row in definitions.upward_of(first))
        dropped = self._job.dropped_ranges if wanted.state == "cancelled" and not wanted.node else ()
        unexpanded = TaskNumbers(dropped).upward_of(first)
        marked = heapq.merge(self._recorded(first), ((number, True) for number in heapq.merge(*unexpanded)))
        return ((number, definitions.get(number) if is_task else None) for number, is_task in marked)

    def _recorded(self, first: int) -> Iterator[tuple[int, bool]]:
        sql, wanted = self._database.sql, self._wanted
        table = f"attempts {_INDEXES.get(wanted.state, 'INDEXED BY unsuccessful_attempts')}"
        query = f"""SELECT DISTINCT task FROM {table} WHERE job = ?1 AND task BETWEEN ?2 AND ?3
            AND {STORED_STATES.get(wanted.state, "1")} AND ?4 IN ('', node) ORDER BY task"""
        upcoming = "SELECT min(task) FROM attempts WHERE job = ? AND task >= ?"
        while (start := sql.execute(upcoming, [self._job.id, first]).fetchone()[0]) is not None:
            yield start, False
            first = start + _WINDOW_TASKS
            yield from (
                (number, True) for (number,) in sql.execute(query, [self._job.id, start, first - 1, wanted.node])
            )

    def _matches(self, row: TaskRow) -> bool:
        if self._wanted.rule is None and not self._text:
            return True
        rule = self._definitions.rule(row[1])
        if self._wanted.rule not in (None, rule.label):
            return False
        if not self._text:
            return True
        hopeful = rule.kind != "command" or self._clue in row[2].lower()
        return hopeful and self._text in self._definitions.describe(row).lower()
