"""Which nodes a run uses: -S, --slf and groups."""

import os

from jobmesh.controller.client.client import Client
from jobmesh.controller.client.embed import NodeSpec, count_slots, parse_nodes
from jobmesh.frontend.arguments import is_standing
from jobmesh.frontend.node_groups import has_groups
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import NodeView
from jobmesh.run.options import RunOptions
from jobmesh.run.value_sources import file_source

SPREAD_WAIT_SECONDS = 5.0  # that nodes have to answer before -m and -X count their slots
_USUAL_LISTS = {"..": "~/.parallel/sshloginfile", ".": "/etc/parallel/sshloginfile"}


def choose_nodes(options: RunOptions) -> None:
    """Leaves the nodes to start in `options.nodes`, and the groups for a standing controller in `options.groups`."""
    entries = [entry.strip() for text in options.nodes for entry in text.split(",")]
    lists = [*options.node_files, *(entry for entry in entries if entry in ("..", "-"))]
    groups = [name for entry in entries if _is_group(entry) for name in entry.strip("@/").split("+")]
    named = [entry for entry in entries if entry not in ("..", "-") and not _is_group(entry)]
    options.nodes = named = [*named, *(entry for path in lists for entry in _listed(path))]
    if is_standing(options):
        options.groups = groups
    elif groups:
        options.nodes = [spec.text for spec in parse_nodes(named) if {spec.spelling, *spec.groups} & {*groups}]
        if not options.nodes:
            raise JobmeshError(f"no node that -S or --slf names is in the group {' or '.join(groups)}")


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
    with error_context(path, JobmeshError):
        parse_nodes(entries)
    return entries


def specs(options: RunOptions) -> list[NodeSpec]:
    return parse_nodes(options.nodes or ":")


def is_local(options: RunOptions) -> bool:
    """Whether every task runs on this machine, under a controller of our own."""
    return not is_standing(options) and all(spec.reach == "local" for spec in specs(options))


def is_serial(options: RunOptions) -> bool:
    """Whether the run is known to have one slot, for all of its length."""
    if is_standing(options) or options.jobs_file:
        return False
    first, *others = specs(options)
    is_known = first.reach == "local" or first.slots or options.jobs.isdecimal()
    return bool(is_known) and not others and first.reach != "slurm" and guess_slots(options) == 1


def has_one_slot(client: Client, options: RunOptions) -> bool:
    """Whether a standing controller, with the nodes that it has now, runs one of these tasks at a time."""
    slots = [view["slots"] for view in settled_nodes(client, options, 0.0)]
    return slots == [1] or (len(slots) <= 1 and is_one_per_node(options))


def is_one_per_node(options: RunOptions) -> bool:
    return bool(options.jobs) and not options.jobs_file and _local_slots(options.jobs) == 1


def _local_slots(rule: str) -> int:
    """What a rule of -j comes to on this machine."""
    return count_slots(rule, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def job_limits(options: RunOptions, rule: str) -> tuple[int, int]:
    """On the job's tasks at once, and on each node. Our own controller takes -j as the nodes' slots instead."""
    given = _local_slots(rule) if rule else 0
    if options.every_node:
        return given, 1
    return 0, given if is_standing(options) else 0


def guess_slots(options: RunOptions) -> int:
    """Without asking the nodes."""
    each = _local_slots(options.jobs)
    return sum(spec.slots or each for spec in specs(options)) or each


def all_slots(client: Client, options: RunOptions) -> int:
    """How many tasks can run at once."""
    if options.every_node:
        return 1
    if is_standing(options) and options.jobs:
        return guess_slots(options)
    views = settled_nodes(client, options, SPREAD_WAIT_SECONDS)
    return sum(view["slots"] for view in views if is_usable(view)) or guess_slots(options)


def settled_nodes(client: Client, options: RunOptions, seconds: float) -> list[NodeView]:
    """Waits for so long at most until each has been reached, or has failed."""
    views = client.ask(requests.ListNodes(settled=seconds))
    return [view for view in views if not options.groups or {*options.groups} & {*view["groups"]}]


def check_groups(client: Client, options: RunOptions) -> None:
    if options.groups:
        has_groups(client.ask(requests.ListNodes(settled=SPREAD_WAIT_SECONDS)), options.groups)


def is_usable(view: NodeView) -> bool:
    """False for a node that was never reached, or that joined and has gone. Any other is being dialled."""
    return bool(view["slots"]) and (view["address"], view["state"]) != ("joined", "lost")


def host(node: str) -> str:
    """A node as GNU parallel spells it."""
    return ":" if node == "local" else node
