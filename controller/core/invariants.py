"""Counts afresh all that the controller's core keeps count of. It looks at every task, so it is for tests."""

from collections import Counter

from jobmesh.controller.core.model import Bucket, Job, Node, Task, Usage
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import ReadyQueue
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.states import ASSIGNED, AWAY, DISPLACED, FORGOTTEN, LOST, PLACED, READY, RUNNING, WAITING


def validate(scheduler: Scheduler, registry: NodeRegistry) -> None:
    """Raises AssertionError unless the core's counts and indexes agree with its tasks."""
    named = set(registry.by_name.values())  # A node that its source has given up keeps its name until it is forgotten.
    assert {node for node in scheduler.nodes if not node.superseded} <= named <= set(scheduler.nodes)
    counters: Counter[str] = Counter()
    for node in scheduler.nodes:
        _validate_node(node, scheduler)
        for task in node.tasks.values():
            for name, amount, _ in task.family.profile.counters:
                counters[name] += amount
    assert scheduler.placer.counters == counters, "the counters in use are miscounted"
    for job in scheduler.jobs.values():
        _validate_job(job, scheduler.queue)
    _validate_queue(scheduler.queue)


def _validate_node(node: Node, scheduler: Scheduler) -> None:
    assert node.state is not FORGOTTEN and (node.peer is None) == (node.state in (AWAY, LOST)), node.state
    owes_answers = node.recalls.asked or any(node.recalls.queued.values())
    assert node.up or not (node.link.prepared or owes_answers), f"{node.name} is down, and owes answers"
    usage = Usage()
    for (job, number), task in node.tasks.items():
        assert task.node is node and scheduler.jobs[job].tasks[number] is task
        usage.cpus += task.cpus
        usage.memory += task.family.profile.memory
        for name, amount in task.family.profile.resources:
            usage.resources[name] += amount
    assert vars(node.usage) == vars(usage), f"{node.name}'s CPUs, memory or resources are miscounted"
    assert node.running.keys() == {task for task in node.tasks.values() if task.running}
    assert all(family.job.id in scheduler.jobs and node in family.job.nodes for family in node.link.prepared)


def _validate_job(job: Job, queue: ReadyQueue) -> None:
    unexpanded = sum(len(family.unexpanded) for family in job.families.values())
    assert job.unfinished == len(job.tasks) + unexpanded, f"job {job.id} has lost count of its tasks"
    assert job.failed + job.cancelled == len(job.unsuccessful) + len(job.dropped)
    nodes = [task.node for task in job.tasks.values() if task.node]
    assert job.active == len(nodes), f"job {job.id} has lost count of its tasks on nodes"
    assert job.active_on == Counter(nodes if job.spec.limit_per_node else ())
    blockers = Counter(dependant for task in job.tasks.values() for dependant in task.dependants or ())
    for task in job.tasks.values():
        _validate_task(task, blockers[task])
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
        assert (task.bucket is not None) == (task.state is READY), f"{name} is {task.state}, in {task.bucket}"
    else:
        assert task.attempt_state in (ASSIGNED, RUNNING) and node.tasks[task.family.job.id, task.number] is task
        assert task.state is (DISPLACED if task.bucket else PLACED), f"{name} is {task.state}, on a node"
        may_move = node.expired and task.family.movable
        assert task.bucket is None or (task.bucket.displaced and may_move), f"{name} must stay"


def _validate_bucket(bucket: Bucket, job: Job, queue: ReadyQueue) -> None:
    assert bucket.listed == (bucket in queue.demand_of or bucket in job.throttled), "a bucket is wrongly listed"
    members = {task for task in job.tasks.values() if task.bucket is bucket}
    assert members <= set(bucket.tasks) and (bucket.listed or not members), "a ready task is in no listed bucket"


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
