"""A job's dependency graph. It costs no more for a larger job."""

import time
from collections import Counter
from functools import partial
from weakref import WeakKeyDictionary

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers.search import SLICE_SECONDS, rule_labels
from jobmesh.controller.api.handlers.task_definitions import Definitions
from jobmesh.controller.api.handlers.tasks import running_tasks, task_views, update_live_tasks
from jobmesh.controller.core.saved_state import JobRow, text
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import JobGraph, RuleCounts

MOST_GRAPH_TASKS = 60
MOST_GRAPH_RULES = 100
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


async def graph(context: Context, request: requests.GetGraph) -> JobGraph:
    view = await context.read_job(request.job_id, partial(_stored_graph, request.fold), whole=False)
    update_live_tasks(context.core, request.job_id, view["tasks"])
    running = Counter(task.family.profile.label for task in running_tasks(context.core).get(request.job_id, ()))
    for rule in view["rules"]:
        rest = rule["total"] - rule["succeeded"] - rule["failed"] - rule["cancelled"]
        rule["running"] = min(rest, running[rule["rule"]])
        if request.job_id in context.core.jobs:
            rule["waiting"] = rest - rule["running"]
        else:
            rule["cancelled"] += rest  # array tasks that never had their turn
    return view


def _stored_graph(fold: bool, database: Database, job: JobRow) -> JobGraph:
    """A vertex for each task, or if the job is large, has no dependencies or is to be folded, for each rule."""
    definitions, rules = Definitions(database, job), _rules(database, job)
    dependent = any(rule["dependent"] for rule in rules)
    folded = fold or not dependent or sum(rule["total"] for rule in rules) > MOST_GRAPH_TASKS
    view = JobGraph(tasks=[], rules=[], edges=[], dependent=dependent, complete=True, other_rules=0, folded=folded)
    if not folded:
        view["tasks"] = task_views(definitions, list(definitions.upward_of(0)), None)
        view["edges"] = [(earlier, task["task"]) for task in view["tasks"] for earlier in task["after"]]
        return view
    failing_first = sorted(rules, key=lambda rule: (rule["skipped"] - rule["failed"], -rule["total"]))
    kept = {rule["rule"] for rule in failing_first[:MOST_GRAPH_RULES]}
    view["rules"] = [rule for rule in rules if rule["rule"] in kept]
    view["other_rules"] = len(rules) - len(kept)
    if dependent:
        reader, labels = _edge_reader(database, job), rule_labels(database, job)
        view["complete"] = reader.read(definitions)
        pairs = {(labels[earlier], labels[later]) for earlier, later in reader.edges}
        view["edges"] = sorted(pair for pair in pairs if kept.issuperset(pair))
    return view


def _edge_reader(database: Database, job: JobRow) -> _RuleEdges:
    """Those of the jobs that were looked at last are kept."""
    remembered = _graphs.setdefault(database, {})
    reader = remembered[job.id] = remembered.pop(job.id, _RuleEdges())
    if len(remembered) > _REMEMBERED_GRAPHS:
        del remembered[next(iter(remembered))]
    return reader


def _rules(database: Database, job: JobRow) -> list[RuleCounts]:
    rows = database.sql.execute(
        """SELECT label, sum(total), sum(succeeded), sum(failed), sum(skipped), sum(cancelled), max(dependent)
        FROM rules WHERE job = ? AND total GROUP BY label ORDER BY min(profile)""",
        [job.id],
    )
    return [
        {
            "rule": text(label),
            "total": total,
            "succeeded": succeeded,
            "failed": failed,
            "skipped": skipped,
            "cancelled": cancelled,
            "dependent": dependent,
            "running": 0,
            "waiting": 0,
        }
        for label, total, succeeded, failed, skipped, cancelled, dependent in rows
    ]
