"""Jobs with their front ends' own records, their tasks in brief, and what they have used. Arrays stay ranges."""

import time
from collections.abc import Sequence

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers.jobs import job_view
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Job
from jobmesh.controller.core.saved_state import JobRow, text
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.codec import build, unpack
from jobmesh.protocols.messages.tasks import JobSpec
from jobmesh.protocols.messages.views import JobRecord, ResultRow, RuleUsage, UnfinishedTasks

PAGE_RESULTS = 20_000
_NO_TASKS = UnfinishedTasks(running=(), waiting=(), cause="")


async def records(context: Context, request: requests.GetRecords) -> Sequence[JobRecord]:
    core, wall_offset = context.core, time.time() - context.reactor.seconds()
    ids = set(core.jobs if request.jobs is None else request.jobs)
    live = {id: _unfinished(core, core.jobs[id], wall_offset) for id in ids if id in core.jobs}

    def query(database: Database) -> list[JobRecord]:
        if request.jobs is None and request.since is not None:
            ids.update(id for (id,) in database.sql.execute("SELECT id FROM jobs WHERE ended >= ?", [request.since]))
        return [_record(row, live.get(row.id, _NO_TASKS)) for row in map(database.job_row, sorted(ids)) if row]

    return await context.read(query)


def _unfinished(core: ControllerCore, job: Job, wall_offset: float) -> UnfinishedTasks:
    """`wall_offset` turns the core's time into wall-clock time."""
    running, waiting = [], [row for family in job.families.values() for row in family.unexpanded.rows()]
    for task in job.tasks.values():
        # Until its node is back, as after a restart, a task that was sent there may well be running.
        if task.node is not None and (task.running or not task.node.up):
            state = "stopping" if task.stop_request else task.shown_state
            running.append((task.number, state, task.node.name, task.since + wall_offset, task.attempt))
        else:
            waiting.append((task.number, task.number + 1, 1))
    return {"running": running, "waiting": waiting, "cause": core.cause_of_wait(job, bool(waiting))}


def _record(row: JobRow, tasks: UnfinishedTasks) -> JobRecord:
    spec = build(JobSpec, unpack(row.spec))
    return {**job_view(row), **tasks, "details": spec.details, "limit": spec.limit, "dropped": row.dropped_ranges}


async def results(context: Context, request: requests.GetResults) -> Sequence[ResultRow]:
    query = """SELECT task, outcome, code, node, attempt, coalesce(started, 0), seconds, cpu_seconds, peak_memory,
        reason FROM attempts WHERE job = ? AND task BETWEEN ? AND ? AND final ORDER BY task LIMIT ?"""
    span = [request.job_id, request.first, request.last, PAGE_RESULTS]
    return await context.read(lambda db: [(*row[:-1], text(row[-1])) for row in db.sql.execute(query, span)])


async def usage(context: Context, request: requests.GetUsage) -> Sequence[RuleUsage]:
    def query(database: Database) -> list[RuleUsage]:
        statement = """SELECT spec, label, id, submitted, sum(rules.succeeded), sum(rules.failed - skipped), sum(runs),
            sum(seconds), sum(cpu_seconds), max(longest), max(peak_memory)
            FROM (SELECT id, spec, submitted FROM jobs ORDER BY id DESC LIMIT ?) JOIN rules ON job = id
            WHERE total GROUP BY id, label ORDER BY id DESC"""
        groups: dict[tuple[str, str], list[list[float]]] = {}
        for spec, label, *figures in database.sql.execute(statement, [request.latest]):
            groups.setdefault((build(JobSpec, unpack(spec)).name, text(label)), []).append(figures)
        return [
            _usage(name, rule, jobs) for (name, rule), jobs in groups.items() if request.name.lower() in name.lower()
        ]

    return await context.read(query, whole=False)


def _usage(name: str, rule: str, jobs: list[list[float]]) -> RuleUsage:
    ids, submitted, succeeded, failed, runs, seconds, cpu_seconds, longest, memory = zip(*jobs, strict=True)
    return {
        "name": name,
        "rule": rule,
        "jobs": len(ids),
        "succeeded": sum(succeeded),
        "failed": sum(failed),
        "runs": sum(runs),
        "mean_seconds": sum(seconds) / sum(runs) if any(runs) else None,
        "longest_seconds": max(longest) if any(runs) else None,
        "total_seconds": sum(seconds),
        "cpu_seconds": sum(cpu_seconds),
        "peak_memory": max(memory) or None,
        "last_job": ids[0],
        "last_submitted": submitted[0],
    }
