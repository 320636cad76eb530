"""Requests about the controller and its nodes."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from jobmesh.controller.api.context import Context
from jobmesh.controller.core.model import Node, NodeSource
from jobmesh.controller.settings import parse_nodes
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests, views
from jobmesh.protocols.release import __version__
from jobmesh.protocols.system.work_thread import Failed


async def about(context: Context, request: requests.GetAbout) -> views.About:
    return {"version": __version__, "host": os.uname().nodename, "standing": context.daemon.home is not None}


async def info(context: Context, request: requests.GetInfo) -> views.ControllerInfo:
    expires = context.nodes.certified_until()
    basics, warnings = await about(context, requests.GetAbout()), context.submissions.warnings()
    return {**basics, "pid": os.getpid(), "time": time.time(), "expires": expires, "warnings": warnings}


async def stop(context: Context, request: requests.StopController) -> views.Stopping:
    if context.daemon.on_stop_request is None:
        raise JobmeshError("this controller belongs to a running program")
    left_running = () if request.kill else context.core.nodes
    held = sum(len(node.running) for node in left_running if node.up)
    away = [node.name for node in left_running if node.running and not (node.up or node.lease.extended)]
    context.daemon.on_stop_request(request.kill)  # which takes effect after this turn, and so after the answer
    return {"held": held, "away": away}


async def open_dashboard(context: Context, request: requests.OpenDashboard) -> str:
    return await context.result_of(partial(context.daemon.serve_dashboard, request.port))


async def list_nodes(context: Context, request: requests.ListNodes) -> Sequence[views.NodeView]:
    seconds_left = request.settled
    while True:
        found = node_views(context)
        if seconds_left <= 0 or all(view["state"] != "connecting" for view in found):
            return found
        pause = 0.01 + len(found) / 5000
        await context.sleep(pause)
        seconds_left -= pause


async def diagnose(context: Context, request: requests.DiagnoseNodes) -> Sequence[views.NodeDiagnosis]:
    diagnoses: list[views.NodeDiagnosis] = []
    for view in await list_nodes(context, requests.ListNodes(request.settled)):
        heard = views.Installation(version=None, clock=None, expires=None)
        if node := context.core.nodes_by_name.get(view["name"]):
            heard = {
                "version": node.facts.version,
                "clock": node.link.clock_offset,
                "expires": node.link.certified_until,
            }
        connector = context.nodes.connectors.get(view["address"])
        diagnoses.append({**view, "installation": heard, "cause": connector.last_cause if connector else ""})
    return diagnoses


async def explain_misfit(context: Context, request: requests.ExplainMisfit) -> str:
    return context.core.refusal(request.profile)


async def drain(context: Context, request: requests.DrainNodes) -> None:
    context.nodes.drain_nodes(request.nodes, request.draining)
    await context.commit()


async def add_nodes(context: Context, request: requests.AddNodes) -> None:
    def add(then: Callable[[None], object], failed: Failed) -> None:
        context.nodes.add_nodes(parse_nodes(request.nodes), partial(then, None), failed)

    await context.result_of(add)
    await context.commit()


async def remove_nodes(context: Context, request: requests.RemoveNodes) -> None:
    context.nodes.remove_nodes(request.nodes)
    await context.commit()


async def set_slots(context: Context, request: requests.SetSlots) -> None:
    context.nodes.set_slots(request.rule)


def node_views(context: Context) -> list[views.NodeView]:
    core, now = context.core, context.reactor.seconds()
    benched = {
        name: f"for job {job.id}: {reason}" for job in core.jobs.values() for name, reason in job.benched.items()
    }
    nodes = core.nodes_by_name.values()
    reached = {node.source for node in nodes}
    unreached = [_unreached_view(source) for source in core.sources.values() if source not in reached]
    return [_node_view(node, benched, now) for node in nodes] + unreached


def _node_view(node: Node, benched: dict[str, str], now: float) -> views.NodeView:
    state, reason = node.shown_state, ""
    if not node.up:
        reason = (node.source and node.source.problem) or node.problem
    elif node.name in benched:
        state, reason = "benched", benched[node.name]
    running = Counter(task.family.job for task in node.running)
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
        "jobs": [{"id": job.id, "name": job.spec.name, "running": count} for job, count in running.items()],
        "groups": sorted(node.groups),
    }


def _unreached_view(source: NodeSource) -> views.NodeView:
    state = "on demand" if source.shortfall else "connecting"
    return {
        "name": source.name or source.spelling,
        "address": source.spelling,
        "state": "unreachable" if source.problem else state,
        "reason": source.problem or source.status,
        "slots": 0,
        "busy": 0,
        "parked": 0,
        "memory": 0,
        "host": None,
        "pid": None,
        "python": None,
        "heartbeat_age": None,
        "resources": {},
        "jobs": [],
        "groups": list(source.groups),
    }
