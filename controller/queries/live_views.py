"""The mesh as plain data, for tables, `--json` and the API. No view ever holds an environment."""

import heapq
import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from jobmesh.controller.core import wait_reasons
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import RUNNING, Job, Node, Task

View = dict[str, Any]


def nodes(core: ControllerCore, now: float) -> list[View]:
    benched = {
        name: f"for job {job.id}: {reason}"
        for job in core.scheduler.jobs.values()
        for name, reason in job.benched.items()
    }
    views = [_node(node, benched, now) for node in core.registry.by_name.values()]
    reached = {node.source for node in core.registry.by_name.values()}
    for source in core.registry.sources.values():
        if source not in reached:
            views.append(
                {
                    "name": source.name or source.spelling,
                    "address": source.spelling,
                    "state": "unreachable" if source.problem else "on demand" if source.shortfall else "connecting",
                    "reason": source.problem or source.status,
                    **dict.fromkeys(("slots", "busy", "parked", "memory"), 0),
                    **dict.fromkeys(("host", "pid", "python", "heartbeat_age")),
                    "resources": {},
                    "jobs": [],
                    "groups": list(source.groups),
                }
            )
    return views


def _node(node: Node, benched: dict[str, str], now: float) -> View:
    state = wait_reasons.node_state(node)
    reason = "" if node.up else (node.source.problem if node.source else "") or node.problem
    if node.up and node.name in benched:
        state, reason = "benched", benched[node.name]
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
        "jobs": [
            {"id": job.id, "name": job.spec.name, "running": count}
            for job, count in Counter(task.family.job for task in node.running).items()
        ],
        "groups": sorted(label[1:] for label in node.labels if label.startswith("@")),
    }


def running_tasks(core: ControllerCore) -> dict[int, list[Task]]:
    """By job."""
    running: dict[int, list[Task]] = {}
    for node in core.scheduler.nodes:
        for task in node.running:
            running.setdefault(task.family.job.id, []).append(task)
    return running


def live_jobs(core: ControllerCore, paces: dict[int, float | None]) -> dict[int, View]:
    """What only the core knows of those of these jobs that have not finished. A pace is a task's mean run time."""
    jobs, running = core.scheduler.jobs, running_tasks(core)
    return {id: _live_job(core, jobs[id], running.get(id, []), pace) for id, pace in paces.items() if id in jobs}


def counts(core: ControllerCore) -> View:
    """Of all that has not finished."""
    jobs, running = core.scheduler.jobs, running_tasks(core)
    busy = sum(map(len, running.values()))
    return {
        "running_jobs": len(running),
        "waiting_jobs": len(jobs) - len(running),
        "running_tasks": busy,
        "waiting_tasks": max(0, sum(job.counts.unfinished for job in jobs.values()) - busy),
    }


def _seconds_left(job: Job, running: list[Task], mean: float | None) -> float | None:
    """For the tasks that the job has so far."""
    counts = job.counts
    done = counts.succeeded + counts.failed
    if not (done and job.active and job.first_start):
        return None
    # The pace of short tasks is set by what happens between them, and a chunk's says little of an item's.
    if not (running and mean) or mean < 0.1 or counts.unfinished != job.unfinished:
        return round(max(0.0, time.time() - job.first_start) * counts.unfinished / done, 1)
    now = time.monotonic()
    behind = sum(min(now - task.since, mean) for task in running)
    return round((job.unfinished * mean - behind) / len(running), 1)


def _live_job(core: ControllerCore, job: Job, tasks: list[Task], pace: float | None) -> View:
    running = len(tasks)
    why = ""
    if not running:
        first = next(iter(job.tasks.values()), None)
        family = next((family for family in job.families.values() if family.unexpanded), None)
        if first is not None:
            why = wait_reasons.why(core.scheduler, core.registry, first)
        elif family is not None:
            why = wait_reasons.why_queued(core.scheduler, core.registry, family)
        else:
            why = "waiting for its client to send tasks"
    elif stranded := next((task for task in tasks if task.node and not task.node.up), None):
        why = wait_reasons.why(core.scheduler, core.registry, stranded)
    return {
        "state": "running" if running or (job.active and job.succeeded) else "held" if job.held else "waiting",
        "why": why,
        **job.counts._asdict(),
        "running": running,
        "waiting": max(0, job.counts.unfinished - running),
        "ended": None,
        "sealed": job.sealed,
        "seconds_left": _seconds_left(job, tasks, pace),
    }


def live_tasks(core: ControllerCore, job: Job, numbers: list[int], wall_offset: float) -> dict[int, View]:
    """`wall_offset` turns the core's time into wall-clock time."""
    views = {}
    for number in numbers:
        if (task := job.tasks.get(number)) is not None:
            views[number] = {
                "state": wait_reasons.task_state(task),
                "why": wait_reasons.why(core.scheduler, core.registry, task),
                "started": task.since + wall_offset if task.state is RUNNING else None,
            }
        elif family := next((family for family in job.families.values() if number in family.unexpanded), None):
            why = wait_reasons.why_queued(core.scheduler, core.registry, family)
            views[number] = {"state": "waiting", "why": why, "started": None}
    return views


def bring_up_to_date(core: ControllerCore, id: int, tasks: list[View]) -> None:
    """Adds what only the core knows to tasks that were read from the journal."""
    job = core.scheduler.jobs.get(id)
    states = live_tasks(core, job, [task["task"] for task in tasks], time.time() - time.monotonic()) if job else {}
    for task in tasks:
        open_attempt = task["attempts"] and task["attempts"][-1]["state"] == "running"
        if state := states.get(task["task"]):
            started = state.pop("started")
            task.update(state, code=None)
            if open_attempt:
                task["attempts"][-1].update(state=state["state"], started=started)
        elif open_attempt:
            task["state"] = "running"  # It has ended since the journal was read.


def waiting_numbers(job: Job, first: int, most: int) -> list[int]:
    """The lowest numbers, from `first` on, of the tasks that have neither started nor ended."""
    numbers = (number for number, task in job.tasks.items() if number >= first and task.state is not RUNNING)
    return lowest_numbers(job, numbers, first, most)


def lowest_numbers(job: Job, numbers: Iterable[int], first: int, most: int) -> list[int]:
    """Of `numbers`, which come in the order of `job.tasks`, and of the arrays' unexpanded tasks from `first` on."""
    arrays = [family.unexpanded for family in job.families.values() if family.array_payload]
    # Only retries and arrays put tasks out of order, and to sort a million would hold the mesh up.
    listed = heapq.nsmallest(most, numbers) if job.round or arrays else numbers
    return list(islice(heapq.merge(listed, *(part for array in arrays for part in array.upward_of(first))), most))
