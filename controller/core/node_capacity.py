"""How many tasks a node has room for: in its free slots, or prefetched behind those that run."""

from jobmesh.controller.core.failing_nodes import may_prefetch
from jobmesh.controller.core.model import Bucket, Family, Node, Usage
from jobmesh.controller.core.ready_queue import Demand

PREFETCHED_SECONDS = 0.1  # of work per slot, on top of two round trips
MOST_PREFETCHED_PER_SLOT = 4096
MOST_PREFETCHED_BYTES = 2**24


def _cpus_run_out_first(node: Node, family: Family) -> bool:
    """Whether a task that is prefetched there will find its memory free as soon as its CPUs are."""
    uses = ((family.profile.memory, family.profile.cpus), (node.usage.memory, node.usage.cpus))
    return all(memory * node.slots <= cpus * node.facts.memory for memory, cpus in uses)


def free_room(node: Node, demand: Demand, held: Usage) -> int:
    """`held` is what the node keeps free for more urgent tasks that do not fit yet."""
    profile = demand.profile
    if demand.alone:
        return 0 if node.tasks or held.cpus else 1
    room = (node.slots - node.usage.cpus - held.cpus) // profile.cpus
    if profile.memory:
        room = min(room, (node.facts.memory - node.usage.memory - held.memory) // profile.memory)
    for name, amount in profile.resources:
        free = node.resources.get(name, 0) - node.usage.resources[name] - held.resources[name]
        room = min(room, free // amount if amount else room)
    return min(room, demand.allowance_on(node)) if demand.job else room


def hold_back(node: Node, demand: Demand, held: Usage) -> None:
    """Keeps narrower tasks from starving this one. While it waits for a GPU, say, they may use the CPUs."""
    profile, usage = demand.profile, node.usage
    for name, amount in profile.resources:
        held.resources[name] += amount
    lacks_resource = any(usage.resources[name] + n > node.resources.get(name, 0) for name, n in profile.resources)
    if demand.alone or not lacks_resource:
        held.memory += profile.memory
        if demand.alone or not profile.memory or usage.memory + profile.memory <= node.facts.memory:
            held.cpus += node.slots if demand.alone else profile.cpus


def prefetch_room(node: Node, bucket: Bucket, held: Usage) -> int:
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
