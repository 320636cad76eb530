"""Whether a node could ever run a task, and if no node can, why not."""

from collections.abc import Collection
from math import ceil

from jobmesh.controller.core.model import Job, Node
from jobmesh.protocols.messages.tasks import Profile


def could_run(node: Node, profile: Profile) -> bool:
    if node.link.unknown_fields and _unknown_options(node, profile):
        return False
    facts = node.facts
    return profile.selects(node.labels) and profile.fits(node.slots, facts.memory, facts.python, node.resources)


def _unknown_options(node: Node, profile: Profile) -> list[str]:
    """The fields that the profile sets, and that the node's agent is too old to know."""
    return [name for name in node.link.unknown_fields if getattr(profile, name) != Profile._field_defaults[name]]


def is_benched(node: Node, job: Job, profile: Profile, nodes: Collection[Node]) -> bool:
    """Only a failed set-up keeps off tasks that have nowhere else to go."""
    return node.name in job.benched and (
        bool(job.set_up_failure) or any(other.name not in job.benched and could_run(other, profile) for other in nodes)
    )


def misfit(nodes: Collection[Node], profile: Profile) -> str:
    """Empty if one of the nodes could run it."""
    if any(could_run(node, profile) for node in nodes):
        return ""
    selected = [node for node in nodes if profile.selects(node.labels)]
    if not selected:
        wanted = f"named {' or '.join(profile.nodes)}" if profile.nodes else "left"
        without = f" once {', '.join(profile.excluded)} is excluded" if profile.excluded else ""
        return f"no node is {wanted}{without} (the nodes are: {_few([node.name for node in nodes]) or 'none'})"
    if profile.python and all(node.facts.python != profile.python for node in selected):
        found = _few([f"{node.name} has {node.facts.python}" for node in selected])
        return f"no node has {profile.python}, which the function needs: {found}"
    if outdated := [node for node in selected if _unknown_options(node, profile)]:
        options, names = ", ".join(_unknown_options(outdated[0], profile)), _few([node.name for node in outdated])
        return f"no node that could run it knows the option {options}: upgrade jobmesh on {names}"
    wants = [(profile.cpus, max(node.slots for node in selected), "CPUs")]
    memory = max(profile.memory, profile.free_memory)
    wants.append((ceil(memory / 2**20), max(node.facts.memory for node in selected) >> 20, "MiB of memory"))
    wants += [(n, max(node.resources.get(name, 0) for node in selected), name) for name, n in profile.resources]
    for amount, most, unit in wants:
        if amount > most:
            return f"no node has {amount} {unit}: the most is {most}"
    return "no one node has all of " + ", ".join(f"{amount} {unit}" for amount, _, unit in wants if amount)


def _few(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
