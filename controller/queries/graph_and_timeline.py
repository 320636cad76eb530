"""A job at a glance: its dependency graph and its timeline. Neither costs more for a larger job."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from jobmesh.controller.queries import stored_jobs
from jobmesh.controller.queries.task_definitions import Definitions
from jobmesh.controller.queries.task_search import SLICE_SECONDS
from jobmesh.controller.storage.database import Database, JobRow

View = dict[str, Any]
MOST_GRAPH_TASKS = 60
MOST_GRAPH_RULES = 100
MOST_ATTEMPTS = 1000
MOST_LOSSES = 200
_REMEMBERED_GRAPHS = 4


class _RuleEdges:
    """Which rules wait for which. It reads a slice of the job's tasks each time, and goes on from there."""

    def __init__(self) -> None:
        self.edges: set[tuple[int, int]] = set()  # of profiles
        self._profiles: dict[int, int] = {}  # by task
        self._next = 0

    def read(self, definitions: Definitions) -> bool:
        """Returns whether it has come to the end."""
        deadline, profiles = time.monotonic() + SLICE_SECONDS, self._profiles
        for count, (number, profile, _, _, after) in enumerate(definitions.listed(self._next), 1):
            if count % 64 == 0 and time.monotonic() > deadline:
                return False
            profiles[number], self._next = profile, number + 1
            for earlier in after:
                if earlier in profiles:
                    self.edges.add((profiles[earlier], profile))
        return True


_graphs: WeakKeyDictionary[Database, dict[int, _RuleEdges]] = WeakKeyDictionary()


def graph(database: Database, job: JobRow, fold: bool) -> View:
    """A vertex for each task, or if the job is large, has no dependencies or is to be folded, for each rule."""
    definitions, rules = Definitions(database, job.id), stored_jobs.rules(database, job.id)
    dependent = any(rule["dependent"] for rule in rules)
    view = {"tasks": [], "rules": [], "edges": [], "dependent": dependent, "complete": True, "other_rules": 0}
    if dependent and not fold and sum(rule["total"] for rule in rules) <= MOST_GRAPH_TASKS:
        tasks = stored_jobs.task_views(database, job, definitions, list(definitions.upward_of(0)), None)
        edges = [(earlier, task["task"]) for task in tasks for earlier in task["after"]]
        return {**view, "folded": False, "tasks": tasks, "edges": edges}
    kept = {
        rule["rule"]
        for rule in sorted(rules, key=lambda r: (r["skipped"] - r["failed"], -r["total"]))[:MOST_GRAPH_RULES]
    }
    view.update(folded=True, rules=[rule for rule in rules if rule["rule"] in kept], other_rules=len(rules) - len(kept))
    if dependent:
        remembered = _graphs.setdefault(database, {})
        reader = remembered[job.id] = remembered.pop(job.id, _RuleEdges())
        if len(remembered) > _REMEMBERED_GRAPHS:
            del remembered[next(iter(remembered))]
        complete = reader.read(definitions)
        labels = stored_jobs.labels(database, job.id)
        pairs = {(labels[earlier], labels[later]) for earlier, later in reader.edges}
        view.update(complete=complete, edges=sorted(pair for pair in pairs if kept.issuperset(pair)))
    return view


def count_unfinished(rules: Iterable[View], running: Counter[str], is_live: bool) -> None:
    for rule in rules:
        rest = rule["total"] - rule["succeeded"] - rule["failed"] - rule["cancelled"]
        rule["running"] = min(rest, running[rule["rule"]])
        rule["waiting"] = rest - rule["running"] if is_live else 0
        rule["cancelled"] += 0 if is_live else rest  # array tasks that never had their turn


def timeline(database: Database, job: int, first: int, last: int) -> View:
    """The ended attempts of the tasks from `first` to `last`, or of an even sample of them. Losses are not sampled."""
    span = {"job": job, "first": first, "last": last, "most": MOST_ATTEMPTS, "losses": MOST_LOSSES}
    within = "FROM attempts WHERE job = :job AND task BETWEEN :first AND :last"
    low, high, count = database.sql.execute(
        f"""SELECT (SELECT min(task) {within}), (SELECT max(task) {within}),
        (SELECT count(*) FROM (SELECT 1 {within} LIMIT :most + 1))""",
        span,
    ).fetchone()
    stride = max(1, -((low - high) // MOST_ATTEMPTS)) if count > MOST_ATTEMPTS else 1
    # The rows come back as one text: fetched singly, each would have to win the GIL back from a busy thread.
    # Names are printable, so none holds a tab or a line end.
    (rows,) = database.sql.execute(
        f"""WITH RECURSIVE sample (task) AS (
            SELECT :low UNION ALL
            SELECT (SELECT min(task) FROM attempts WHERE job = :job AND task >= sample.task + :stride)
            FROM sample WHERE task < :last
        ), losses AS (
            SELECT task FROM attempts INDEXED BY lost_attempts
            WHERE job = :job AND task BETWEEN :first AND :last AND outcome = 'lost' LIMIT :losses
        ), failures AS (
            SELECT task FROM attempts INDEXED BY unsuccessful_attempts
            WHERE job = :job AND task BETWEEN :first AND :last AND {stored_jobs.UNSUCCESSFUL} LIMIT :losses
        )
        SELECT group_concat(task || :tab || attempt || :tab || node || :tab || outcome || :tab || code || :tab
            || started || :tab || seconds, :line_end) FROM (
            SELECT * FROM attempts WHERE job = :job AND +task <= :last AND node != '' AND started IS NOT NULL
            AND task IN (SELECT * FROM sample UNION ALL SELECT * FROM losses UNION ALL SELECT * FROM failures)
            LIMIT 4 * :most
        )""",
        {**span, "low": low, "stride": stride, "tab": "\t", "line_end": "\n"},
    ).fetchone()
    fields = (line.split("\t") for line in (rows or "").splitlines())
    attempts = [
        timeline_entry(
            int(task), int(attempt), node, stored_jobs.state_of(outcome, int(code)), float(start), float(seconds)
        )
        for task, attempt, node, outcome, code, start, seconds in fields
    ]
    return {"attempts": attempts, "stride": stride}


def timeline_entry(task: int, attempt: int, node: str, state: str, started: float, seconds: float) -> View:
    return {"task": task, "attempt": attempt, "node": node, "state": state, "started": started, "seconds": seconds}
