"""The mesh as plain data, for tables, `--json` and the API. No view ever holds an environment."""

from typing import Any

from jobmesh.controller import explain
from jobmesh.controller.core import ControllerCore
from jobmesh.controller.model import RUNNING, Job, Node

View = dict[str, Any]


def nodes(core: ControllerCore, now: float) -> list[View]:
    views = [_node(core, node, now) for node in core.roster.by_name.values()]
    reached = {node.source for node in core.roster.by_name.values()}
    for source in core.roster.sources.values():
        if source not in reached:
            views.append(
                {
                    "name": source.name or source.spelling,
                    "address": source.spelling,
                    "state": "unreachable" if source.problem else "connecting",
                    "reason": source.problem,
                    **dict.fromkeys(("slots", "busy", "parked", "memory"), 0),
                    **dict.fromkeys(("host", "pid", "python", "heartbeat_age")),
                    "resources": {},
                    "groups": list(source.groups),
                }
            )
    return views


def _node(core: ControllerCore, node: Node, now: float) -> View:
    state = explain.node_state(node)
    reason = "" if node.up else (node.source.problem if node.source else "") or node.problem
    for job in core.scheduler.jobs.values() if node.up else ():
        if job.benched and node.name in job.benched:
            state, reason = "benched", f"for job {job.id}: {job.benched[node.name]}"
    return {
        "name": node.name,
        "address": node.source.spelling if node.source else "joined",
        "state": state,
        "reason": reason,
        "slots": node.slots,
        "busy": sum(task.cpus for task in node.running),
        "parked": len(node.tasks) - len(node.running),
        "memory": node.facts.memory,
        "host": node.facts.host,
        "pid": node.facts.pid,
        "python": node.facts.python,
        "heartbeat_age": round(max(0.0, now - node.heard), 3),
        "resources": dict(node.resources),
        "groups": sorted(label[1:] for label in node.labels if label.startswith("@")),
    }


def live_jobs(core: ControllerCore) -> dict[int, View]:
    """What only the core knows of the jobs that have not finished."""
    running = dict.fromkeys(core.scheduler.jobs, 0)
    for node in core.scheduler.nodes:
        for task in node.running:
            running[task.family.job.id] += 1
    return {id: _live_job(core, core.scheduler.jobs[id], count) for id, count in running.items()}


def _live_job(core: ControllerCore, job: Job, running: int) -> View:
    why = ""
    if not running:
        first = next(iter(job.tasks.values()), None)
        family = next((family for family in job.families.values() if family.unborn), None)
        if first is not None:
            why = explain.why(core.scheduler, core.roster, first)
        elif family is not None:
            why = explain.why_queued(core.scheduler, core.roster, family)
        else:
            why = "waiting for its client to send tasks"
    elif stranded := next(
        (task for node in job.nodes if not node.up for task in node.running if task.family.job is job), None
    ):
        why = explain.why(core.scheduler, core.roster, stranded)
    return {
        "state": "running" if running or (job.active and job.succeeded) else "held" if job.held else "waiting",
        "why": why,
        "total": job.total,
        "running": running,
        "waiting": job.unfinished - running,
        "succeeded": job.succeeded,
        "failed": job.failed,
        "cancelled": job.cancelled,
        "ended": None,
    }


def live_tasks(core: ControllerCore, job: Job, numbers: list[int], wall_offset: float) -> dict[int, View]:
    """`wall_offset` turns the core's time into wall-clock time."""
    views = {}
    for number in numbers:
        if (task := job.tasks.get(number)) is not None:
            views[number] = {
                "state": explain.task_state(task),
                "why": explain.why(core.scheduler, core.roster, task),
                "started": task.since + wall_offset if task.state is RUNNING else None,
            }
        elif family := next((family for family in job.families.values() if number in family.unborn), None):
            why = explain.why_queued(core.scheduler, core.roster, family)
            views[number] = {"state": "waiting", "why": why, "started": None}
    return views
