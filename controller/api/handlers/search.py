"""Finds a job's tasks by state, rule, node and text, in slices short enough not to hold up the journal."""

import heapq
import re
import time
from collections.abc import Iterator, Sequence

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers.task_definitions import Definitions
from jobmesh.controller.api.handlers.tasks import UNSUCCESSFUL, lowest_numbers, task_views, update_live_tasks
from jobmesh.controller.core.model import Job
from jobmesh.controller.core.saved_state import JobRow, text
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.requests import GetSearchChoices, SearchTasks
from jobmesh.protocols.messages.tasks import TaskRow
from jobmesh.protocols.messages.views import SearchChoices, TaskPage

SLICE_SECONDS = 0.05
MOST_PAGE_TASKS = MOST_RULE_CHOICES = 1000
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


async def choices(context: Context, request: GetSearchChoices) -> SearchChoices:
    labels = await context.read_job(request.job_id, rule_labels, whole=False)
    rules = list(dict.fromkeys(labels.values()))[:MOST_RULE_CHOICES]
    return {"rules": rules, "nodes": sorted(context.core.nodes_by_name)}


def rule_labels(database: Database, job: JobRow) -> dict[int, str]:
    """By profile."""
    rows = database.sql.execute("SELECT profile, label FROM rules WHERE job = ?", [job.id])
    return {profile: text(label) for profile, label in rows}


async def search(context: Context, request: SearchTasks) -> TaskPage:
    if request.state and request.state not in STATES:
        raise JobmeshError(f"there is no state {request.state!r}: choose from {', '.join(STATES)}")
    if not 0 < request.limit <= MOST_PAGE_TASKS:
        raise JobmeshError(f"a page holds from 1 to {MOST_PAGE_TASKS} tasks")
    among, more = None, None
    if request.state in _LIVE_STATES:  # which only the core knows
        most = _MOST_CANDIDATES if request.text or request.rule is not None else request.limit + 1
        job = context.core.jobs.get(request.job_id)
        among = _unfinished_numbers(job, request, most + 1) if job else []
        more = among.pop() if len(among) > most else None
    page = await context.read_job(
        request.job_id, lambda db, row: _Search(db, row, request).page(among, more), whole=False
    )
    update_live_tasks(context.core, request.job_id, page["tasks"])
    return page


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


class _Search:
    def __init__(self, database: Database, job: JobRow, wanted: SearchTasks) -> None:
        self._database, self._job, self._wanted = database, job, wanted
        self._definitions = Definitions(database, job)
        self._text = wanted.text.lower()
        # Any command that holds the text has this in its payload, which is much cheaper to look at.
        self._clue = max(re.findall(r"[a-z0-9]*", self._text), key=len).encode()

    def page(self, among: Sequence[int] | None, more: int | None) -> TaskPage:
        """`among` are the core's candidates, if it has the say, and `more` is where its next ones begin."""
        first, limit = self._wanted.first, self._wanted.limit
        deadline = time.monotonic() + SLICE_SECONDS
        found: list[TaskRow] = []
        for number, row in self._candidates(first, among):
            matches = row is not None and self._matches(row)
            if (matches and len(found) == limit) or (number > first and time.monotonic() > deadline):
                more = number
                break
            if row is not None and matches:
                found.append(row)
        return {"tasks": task_views(self._definitions, found), "next": more}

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
            for (number,) in sql.execute(query, [self._job.id, start, first - 1, wanted.node]):
                yield number, True

    def _matches(self, row: TaskRow) -> bool:
        rule = self._definitions.rule(row[1])
        if self._wanted.rule not in (None, rule.label):
            return False
        if not self._text:
            return True
        hopeful = rule.kind != "command" or self._clue in row[2].lower()
        return hopeful and self._text in self._definitions.describe(row).lower()
