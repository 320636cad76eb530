"""Why things wait, in words."""

from jobmesh.controller.core.fit import could_run, is_benched, misfit
from jobmesh.controller.core.model import ASSIGNED, RUNNING, WAITING, Family, Job, Node, NodeSource, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.scheduler import Scheduler

_FOR_A_SLOT = "waiting for a free slot"


def node_state(node: Node) -> str:
    return node.shown_state


def certificate_warning(node: Node) -> str:
    if node.certified_until is None:
        return ""
    from jobmesh.protocols.net.credentials import expiry_warning

    return expiry_warning(f"{node.name}'s certificate", node.certified_until)


def obstacle(scheduler: Scheduler, registry: NodeRegistry, family: Family) -> str:
    """What keeps these tasks from every node, however long they wait their turn. Empty if nothing does."""
    nodes, job = registry.by_name.values(), family.job
    able = []
    for node in nodes:
        if could_run(node, family.profile):
            if node.up and not node.draining and not is_benched(node, job, family.profile, nodes):
                return ""
            able.append(node)
    reached = {node.source for node in nodes}
    absent = [
        f"{source.spelling}: {_absence(source, family)}"
        for source in registry.sources.values()
        if source.shortfall or source not in reached
    ]
    if not able:
        if not nodes:
            return "no node is up" + (f" ({'; '.join(absent)})" if absent else ": the mesh has no nodes")
        return misfit(nodes, family.profile) + (f"; not reached: {'; '.join(absent)}" if absent else "")
    causes = [f"{node.name} is {_trouble(node, job)}" for node in able[:8]]
    return f"no node that could run it is available ({'; '.join(causes + absent)})"


def _absence(source: NodeSource, family: Family) -> str:
    if source.shortfall is None:
        return source.problem or "connecting"
    return source.shortfall(family) or source.problem or source.status or "a node is being asked for"


def _trouble(node: Node, job: Job) -> str:
    if node.name in job.benched:
        return f"benched: {job.benched[node.name]}"
    problem = (node.source.problem if node.source else "") or node.problem
    return node_state(node) + (f": {problem}" if problem else "")


def why_queued(scheduler: Scheduler, registry: NodeRegistry, family: Family) -> str:
    job = family.job
    if scheduler.pause:
        return scheduler.pause
    if job.held:
        return "the job is held"
    if job.awaits:
        return f"waiting for {job.awaits}"
    if family.array_held:
        return "waiting for the task of the same number in another job"
    if found := obstacle(scheduler, registry, family):
        return found
    if 0 < job.spec.limit <= job.active:
        return f"the job may run only {job.spec.limit} at once"
    if counter := scheduler.placer.scarce_counter(family):
        return f"waiting for the resource {counter}"
    return _FOR_A_SLOT


def task_state(task: Task) -> str:
    return task.shown_state


def cause_of_wait(scheduler: Scheduler, registry: NodeRegistry, job: Job, has_queued_tasks: bool) -> str:
    families = job.families.values()
    causes = {
        "journal": scheduler.pause,
        "hold": job.held,
        "conditions": job.awaits or any(family.array_held for family in families),
        "nodes": has_queued_tasks and any(obstacle(scheduler, registry, family) for family in families),
        "limit": 0 < job.spec.limit <= job.active,
        "counters": any(map(scheduler.placer.scarce_counter, families)),
    }
    return next((name for name in causes if causes[name]), "")


def why(scheduler: Scheduler, registry: NodeRegistry, task: Task) -> str:
    node = task.node
    if scheduler.pause and (task.state is not RUNNING or task.verdict):
        return scheduler.pause
    if task.state is WAITING:
        return f"waiting for {task.blockers} earlier task{'s' * (task.blockers > 1)} of the job"
    if node is None:
        queued = why_queued(scheduler, registry, task.family)
        if queued == _FOR_A_SLOT and task.line is not None:
            if task.line.alone:
                return "waiting for a node of its own, since two have gone down under it"
            if any(name not in task.line.avoid for name in registry.by_name) and task.line.avoid:
                return f"{_FOR_A_SLOT} on a node where it has not failed"
        return queued
    if not node.up and node.lifted:
        stays = "it may be running there, and stays until the node answers or is removed"
        return f"{node.name} is {_trouble(node, task.family.job)}; {stays}"
    if not node.up:
        moves = "it moves when another node has room" if task.family.movable else "it must not run twice"
        return f"{node.name} is {_trouble(node, task.family.job)}" + (f"; {moves}" if node.expired else "")
    if task.verdict:
        return "it is being stopped"
    return f"waiting for a slot on {node.name}" if task.state is ASSIGNED else ""
