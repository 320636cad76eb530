"""Counts afresh all that the controller's core keeps count of. It looks at every task, so it is for tests."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from jobmesh.controller.core.model import Bucket, Job, Node, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import ReadyQueue
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.states import ASSIGNED, AWAY, DISPLACED, FORGOTTEN, LOST, PLACED, READY, RUNNING, WAITING

_Key = TypeVar("_Key")


def validate(scheduler: Scheduler, registry: NodeRegistry) -> None:
    assert set(registry.by_boot.values()) == set(scheduler.nodes), (
        "the node registry and the scheduler know different nodes"
    )
    named = set(registry.by_name.values())  # A node that its source has given up keeps its name until it is forgotten.
    assert {node for node in scheduler.nodes if not node.superseded} <= named <= scheduler.nodes.keys()
    counters: Counter[str] = Counter()
    for node in scheduler.nodes:
        _validate_node(node, scheduler)
        for task in node.tasks.values():
            for name, amount, _ in task.family.profile.counters:
                counters[name] += amount
    assert _in_use(scheduler.placer.counters) == _in_use(counters), "the counters in use are miscounted"
    for job in scheduler.jobs.values():
        _validate_job(job, scheduler.queue)
    _validate_queue(scheduler.queue)


def _in_use(counts: Mapping[_Key, int]) -> dict[_Key, int]:
    return {name: count for name, count in counts.items() if count}


def _validate_node(node: Node, scheduler: Scheduler) -> None:
    assert node.state is not FORGOTTEN and (node.peer is None) == (node.state in (AWAY, LOST)), node.state
    assert node.up or not (node.link.prepared or node.recalls.asked or any(node.recalls.queued.values())), (
        f"{node.name} is down, and owes answers"
    )
    cpus = memory = 0
    resources: Counter[str] = Counter()
    for (job, number), task in node.tasks.items():
        assert task.node is node and scheduler.jobs[job].tasks[number] is task
        cpus += task.cpus
        memory += task.family.profile.memory
        for name, amount in task.family.profile.resources:
            resources[name] += amount
    assert (node.usage.cpus, node.usage.memory) == (cpus, memory), f"{node.name}'s CPUs or memory are miscounted"
    assert _in_use(node.usage.resources) == _in_use(resources), f"{node.name}'s resources are miscounted"
    assert node.running.keys() == {task for task in node.tasks.values() if task.running}
    assert all(family.job.id in scheduler.jobs and node in family.job.nodes for family in node.link.prepared)


def _validate_job(job: Job, queue: ReadyQueue) -> None:
    unexpanded = sum(len(family.unexpanded) for family in job.families.values())
    assert job.unfinished == len(job.tasks) + unexpanded, f"job {job.id} has lost count of its tasks"
    assert job.failed + job.cancelled == len(job.unsuccessful) + len(job.dropped)
    nodes = [task.node for task in job.tasks.values() if task.node]
    assert job.active == len(nodes), f"job {job.id} has lost count of its tasks on nodes"
    assert _in_use(job.active_on) == (Counter(nodes) if job.spec.limit_per_node else {})
    blockers = Counter(dependant for task in job.tasks.values() for dependant in task.dependants or ())
    for task in job.tasks.values():
        _validate_task(task, blockers.get(task, 0))
    for family in job.families.values():
        assert not family.unexpanded or family.array_held or family.fresh.listed
        for bucket in family.buckets.values():
            _validate_bucket(bucket, job, queue)


def _validate_task(task: Task, blockers: int) -> None:
    node, name = task.node, f"task {task.family.job.id}_{task.number}"
    assert task.blockers == blockers and (task.state is WAITING) == (blockers > 0), f"{name} waits for the wrong tasks"
    if node is None:
        assert task.state in (WAITING, READY) and task.stop_request is None, f"{name} is {task.state}, on no node"
        assert task.attempt_state not in (ASSIGNED, RUNNING), f"{name} has an attempt on no node"
        assert (task.bucket is not None) == (task.state is READY), (
            f"{name} is {task.state}, and its bucket is {task.bucket}"
        )
    else:
        assert task.attempt_state in (ASSIGNED, RUNNING) and node.tasks[task.family.job.id, task.number] is task
        assert task.state is (DISPLACED if task.bucket else PLACED), f"{name} is {task.state}, on a node"
        assert task.bucket is None or (task.bucket.displaced and node.expired and task.family.movable), (
            f"{name} must stay"
        )


def _validate_bucket(bucket: Bucket, job: Job, queue: ReadyQueue) -> None:
    assert bucket.listed == (bucket in queue.demand_of or bucket in job.throttled), (
        "a bucket is in no demand, nor throttled"
    )
    members = {task for task in job.tasks.values() if task.bucket is bucket}
    assert members <= set(bucket.tasks) and (bucket.listed or not members), (
        "a ready task is in no bucket that is listed"
    )


def _validate_queue(queue: ReadyQueue) -> None:
    for demand in queue.demands.values():
        assert demand.rank is min(demand.buckets.values())
    assert queue.demand_of == {bucket: demand for demand in queue.demands.values() for bucket in demand.buckets}
    by_rank = sorted(queue.demands.values(), key=lambda demand: demand.rank)
    by_pin: dict[str, list[object]] = {}
    by_counter: dict[str, list[object]] = {}
    for demand in by_rank:
        by_pin.setdefault(demand.pin, []).append(demand)
        for name, _, _ in demand.counters:
            by_counter.setdefault(name, []).append(demand)
    assert (queue.by_pin, queue.by_counter) == (by_pin, by_counter), "the demands are out of order"
