"""Jobs with their front ends' own records, and all their tasks in brief. Arrays stay ranges."""

from collections.abc import Collection, Sequence
from typing import Any

from jobmesh.controller.core import wait_reasons
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.fit import misfit
from jobmesh.controller.core.model import RUNNING, Job
from jobmesh.controller.queries import stored_jobs
from jobmesh.controller.storage.database import Database, JobRow, text
from jobmesh.protocols.messages.codec import unpack
from jobmesh.protocols.messages.tasks import JobSpec, Profile

View = dict[str, Any]
PAGE_RESULTS = 20_000


def refusal(core: ControllerCore, profile: Profile) -> str:
    """Why no node could ever run such a task. Empty if one could, or if one that has yet to be seen might."""
    nodes = list(core.registry.by_name.values())
    unseen = set(core.registry.sources.values()) - {node.source for node in nodes}
    return "" if unseen or not nodes else misfit(nodes, profile)


def unfinished(core: ControllerCore, jobs: Collection[int] | None, wall_offset: float) -> dict[int, View]:
    """The tasks that have not ended. `wall_offset` turns the core's time into wall-clock time."""
    chosen = [job for job in core.scheduler.jobs.values() if jobs is None or job.id in jobs]
    return {job.id: _unfinished(core, job, wall_offset) for job in chosen}


def _unfinished(core: ControllerCore, job: Job, wall_offset: float) -> View:
    running, waiting = [], [row for family in job.families.values() for row in family.unexpanded.rows()]
    for task in job.tasks.values():
        # Until its node is back, as after a restart, a task that was sent there may well be running.
        if task.node is not None and (task.state is RUNNING or not task.node.up):
            state = "stopping" if task.verdict else wait_reasons.task_state(task)
            running.append((task.number, state, task.node.name, task.since + wall_offset, task.attempt))
        else:
            waiting.append((task.number, task.number + 1, 1))
    families = job.families.values()
    causes = {
        "journal": core.scheduler.pause,
        "hold": job.held,
        "conditions": job.awaits or any(family.array_held for family in families),
        "nodes": waiting and any(wait_reasons.obstacle(core.scheduler, core.registry, family) for family in families),
        "limit": 0 < job.spec.limit <= job.active,
        "counters": any(map(core.scheduler.placer.scarce_counter, families)),
    }
    return {"running": running, "waiting": waiting, "cause": next((name for name in causes if causes[name]), "")}


def records(database: Database, jobs: Sequence[int] | None, since: float | None, live: dict[int, View]) -> list[View]:
    """Those of the named jobs that exist; or the `live` ones, and any that have ended `since` then."""
    if jobs is None:
        ended = database.sql.execute("SELECT id FROM jobs WHERE ended >= ?", [since]) if since is not None else ()
        jobs = [*live, *(id for (id,) in ended)]
    rows = (database.job_row(id) for id in sorted(set(jobs)) if 0 < id < 2**63)
    idle = {"running": (), "waiting": (), "cause": ""}
    return [{**_record(row), **live.get(row.id, idle)} for row in rows if row]


def _record(row: JobRow) -> View:
    spec = JobSpec(*unpack(row.spec))
    return {**stored_jobs.job(row), "details": spec.details, "limit": spec.limit, "dropped": row.dropped_ranges}


def results(database: Database, job: int, first: int, last: int) -> list[tuple[Any, ...]]:
    """A page of the job's `Result`s, in task order."""
    query = """SELECT task, outcome, code, node, attempt, coalesce(started, 0), seconds, cpu_seconds,
        peak_memory, reason
        FROM attempts WHERE job = ? AND task BETWEEN ? AND ? AND final ORDER BY task LIMIT ?"""
    return [(*row[:-1], text(row[-1])) for row in database.sql.execute(query, [job, first, last, PAGE_RESULTS])]
