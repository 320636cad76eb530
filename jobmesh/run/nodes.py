"""Which nodes a run uses: -S, --slf and groups."""

import os
from collections.abc import Iterator

from jobmesh.controller.client.client import Client
from jobmesh.controller.client.embed import count_slots, parse_nodes
from jobmesh.frontend.arguments import is_standing
from jobmesh.frontend.node_groups import has_groups
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import NodeView
from jobmesh.run.input.sources import file_source
from jobmesh.run.options import RunOptions

_USUAL_LISTS = {"..": "~/.parallel/sshloginfile", ".": "/etc/parallel/sshloginfile"}


def choose_nodes(options: RunOptions) -> tuple[str, ...]:
    """Leaves the nodes to start in `options.nodes`, and returns the groups that a standing controller is to use."""
    entries = [entry.strip() for text in options.nodes for entry in text.split(",")]
    lists = [*options.node_files, *(entry for entry in entries if entry in ("..", "-"))]
    groups = [name for entry in entries if _is_group(entry) for name in entry.strip("@/").split("+")]
    named = [entry for entry in entries if entry not in ("..", "-") and not _is_group(entry)]
    options.nodes = named = [*named, *(entry for path in lists for entry in _listed(path))]
    if groups and not is_standing(options):
        specs = parse_nodes(named)
        options.nodes = [spec.text for spec in specs if {spec.spelling, *spec.groups} & {*groups}]
        if not options.nodes:
            raise JobmeshError(f"no node that -S or --slf names is in the group {' or '.join(groups)}")
        return ()
    return tuple(f"@{group}" for group in groups)


def _is_group(entry: str) -> bool:
    return entry.startswith("@") and "/" not in entry.rstrip("/")


def _listed(path: str) -> list[str]:
    from jobmesh.frontend.parsets.clusterdesc import ClusterDesc, get_compute_nodes, is_clusterdesc

    path = os.path.expanduser(_USUAL_LISTS.get(path, path))
    lines = [os.fsdecode(line) for line in file_source(path, None).entries if line]
    if is_clusterdesc("\n".join(lines)):
        entries = get_compute_nodes(ClusterDesc(path))
    else:
        entries = [entry for line in lines if (entry := line.partition("#")[0].strip())]
    if not entries:
        raise JobmeshError(f"{path} names no node")
    try:
        parse_nodes(entries)
    except JobmeshError as error:
        raise JobmeshError(f"{path}: {error}") from None
    return entries


def is_local(options: RunOptions) -> bool:
    """Whether every task runs on this machine, under a controller of our own."""
    return not is_standing(options) and all(spec.reach == "local" for spec in parse_nodes(options.nodes))


def is_serial(options: RunOptions) -> bool:
    """Whether the run is known to have one slot, for all of its length."""
    if is_standing(options) or options.jobs_file:
        return False
    first, *others = parse_nodes(options.nodes or ":")
    is_known = first.reach == "local" or first.slots or options.jobs.isdecimal()
    return bool(is_known) and not others and first.reach != "slurm" and guess_slots(options) == 1


def has_one_slot(client: Client, options: RunOptions, groups: tuple[str, ...]) -> bool:
    """Whether a standing controller, with the nodes that it has now, runs one of these tasks at a time."""
    slots = [view["slots"] for view in settled_nodes(client, groups, 0.0)]
    return slots == [1] or (len(slots) <= 1 and is_one_per_node(options))


def is_one_per_node(options: RunOptions) -> bool:
    return bool(options.jobs) and not options.jobs_file and count_slots(options.jobs, local_cpus()) == 1


def uses_ssh(options: RunOptions) -> bool:
    return any(spec.reach == "ssh" for spec in parse_nodes(options.nodes))


def spellings(options: RunOptions) -> list[str]:
    return sorted(spec.spelling for spec in parse_nodes(options.nodes or ":"))


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def guess_slots(options: RunOptions) -> int:
    """Without asking the nodes."""
    each = count_slots(options.jobs, local_cpus())
    return sum(spec.slots or each for spec in parse_nodes(options.nodes)) or each


def settled_nodes(client: Client, groups: tuple[str, ...], seconds: float) -> Iterator[NodeView]:
    """Waits for so long at most until each has been reached, or has failed."""
    for view in client.ask(requests.ListNodes(settled=seconds)):
        if not groups or any(f"@{group}" in groups for group in view["groups"]):
            yield view


def check_groups(client: Client, groups: tuple[str, ...], seconds: float) -> None:
    if groups:
        has_groups(client.ask(requests.ListNodes(settled=seconds)), [group.removeprefix("@") for group in groups])


def is_usable(view: NodeView) -> bool:
    """False for a node that was never reached, or that joined and has gone. Any other is being dialled."""
    return bool(view["slots"]) and (view["address"], view["state"]) != ("joined", "lost")


def host(node: str) -> str:
    """A node as GNU parallel spells it."""
    return ":" if node == "local" else node
