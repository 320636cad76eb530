"""Views of the nodes, from the core."""

from collections import Counter

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Node, NodeSource
from jobmesh.protocols.messages.views import NodeView


def node_views(core: ControllerCore, now: float) -> list[NodeView]:
    benched = {
        name: f"for job {job.id}: {reason}" for job in core.jobs.values() for name, reason in job.benched.items()
    }
    nodes = core.nodes_by_name.values()
    reached = {node.source for node in nodes}
    unreached = [_unreached_view(source) for source in core.sources.values() if source not in reached]
    return [_node_view(node, benched, now) for node in nodes] + unreached


def _node_view(node: Node, benched: dict[str, str], now: float) -> NodeView:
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


def _unreached_view(source: NodeSource) -> NodeView:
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
