"""How many tasks a node has room for: in its free slots, or prefetched behind those that run."""

from jobmesh.controller.core.benching import may_prefetch
from jobmesh.controller.core.model import Bucket, Family, Node
from jobmesh.controller.core.ready_queue import Demand

PREFETCHED_SECONDS = 0.1  # of work per slot, on top of two round trips
MOST_PREFETCHED_PER_SLOT = 4096
MOST_PREFETCHED_BYTES = 2**24


class HeldBack:
    """What a node keeps free for a more urgent task that does not fit yet."""

    def __init__(self) -> None:
        self.cpus = self.memory = 0
        self.resources: dict[str, int] = {}


NOTHING_HELD = HeldBack()


def _cpus_run_out_first(node: Node, family: Family) -> bool:
    """Whether a task that is prefetched there will find its memory free as soon as its CPUs are."""
    uses = ((family.profile.memory, family.profile.cpus), (node.usage.memory, node.usage.cpus))
    return all(memory * node.slots <= cpus * node.facts.memory for memory, cpus in uses)


def free_room(node: Node, demand: Demand, held: HeldBack) -> int:
    profile = demand.profile
    if demand.alone:
        return 0 if node.tasks or held.cpus else 1
    room = (node.slots - node.usage.cpus - held.cpus) // profile.cpus
    if profile.memory:
        room = min(room, (node.facts.memory - node.usage.memory - held.memory) // profile.memory)
    for name, amount in profile.resources:
        free = node.resources.get(name, 0) - node.usage.resources.get(name, 0) - held.resources.get(name, 0)
        room = min(room, free // amount if amount else room)
    if demand.job is not None and demand.job.spec.limit_per_node:
        room = min(room, demand.job.spec.limit_per_node - demand.job.active_on.get(node, 0))
    return room


def hold_back(node: Node, demand: Demand, before: HeldBack) -> HeldBack:
    """Keeps narrower tasks from starving this one. While it waits for a GPU, say, they may use the CPUs."""
    profile, held = demand.profile, HeldBack()
    held.cpus, held.memory, held.resources = before.cpus, before.memory, dict(before.resources)
    lacks_resource = False
    for name, amount in profile.resources:
        held.resources[name] = held.resources.get(name, 0) + amount
        if node.usage.resources.get(name, 0) + amount > node.resources.get(name, 0):
            lacks_resource = True
    if demand.alone or not lacks_resource:
        held.memory += profile.memory
        if demand.alone or not profile.memory or node.usage.memory + profile.memory <= node.facts.memory:
            held.cpus += node.slots if demand.alone else profile.cpus
    return held


def prefetch_room(node: Node, bucket: Bucket, held: HeldBack) -> int:
    family = bucket.family
    if not (family.prefetchable and bucket.prefetchable) or family.mean_seconds is None or node.recalls.asked:
        return 0
    if not may_prefetch(family.job, node):
        return 0
    if family.profile.memory and (held.memory or not _cpus_run_out_first(node, family)):
        return 0
    if len(node.tasks) == 1 and node.usage.cpus > family.profile.cpus:
        return 0  # A wide task, or one that must run alone, has the node, for who knows how long.
    per_slot = (PREFETCHED_SECONDS + 2 * node.link.round_trip) / (family.mean_seconds + 1e-6)
    lanes = node.slots // family.profile.cpus
    size = len(bucket.tasks[0].payload) if bucket.tasks else len(family.array_payload)
    depth = min(int(lanes * min(per_slot, MOST_PREFETCHED_PER_SLOT) + 0.75), MOST_PREFETCHED_BYTES // (size + 1))
    room = depth + (node.slots - node.usage.cpus) // family.profile.cpus
    return room if room * 2 >= depth else 0  # A few large batches cost less than many small ones.
