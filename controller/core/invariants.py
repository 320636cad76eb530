"""Counts afresh all that the controller's core keeps count of. It looks at every task, so it is for tests."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from jobmesh.controller.core.model import ASSIGNED, READY, RUNNING, WAITING, Job, Node, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import Line, ReadyQueue
from jobmesh.controller.core.scheduler import Scheduler


def validate(scheduler: Scheduler, registry: NodeRegistry) -> None:
    assert set(registry.by_boot.values()) == set(scheduler.nodes), (
        "the node registry and the scheduler know different nodes"
    )
    assert set(registry.by_name.values()) == {node for node in scheduler.nodes if not node.superseded}
    counters: Counter[str] = Counter()
    for node in scheduler.nodes:
        _validate_node(node, scheduler)
        for task in node.tasks.values():
            for name, amount, _ in task.family.profile.counters:
                counters[name] += amount
    assert _in_use(scheduler.placer.counters) == _in_use(counters), "the counters in use are miscounted"
    for job in scheduler.jobs.values():
        _validate_job(job)
    _validate_queue(scheduler.queue)


def _in_use(counts: Mapping[Any, int]) -> dict[Any, int]:
    return {name: count for name, count in counts.items() if count}


def _validate_node(node: Node, scheduler: Scheduler) -> None:
    assert not node.up or (node.peer and not node.expired and not node.engaging), f"{node.name} cannot be up"
    assert node.up or not (node.known or node.recalling or any(node.to_recall.values())), (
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
    assert (node.used_cpus, node.used_memory) == (cpus, memory), f"{node.name}'s CPUs or memory are miscounted"
    assert _in_use(node.used_resources) == _in_use(resources), f"{node.name}'s resources are miscounted"
    assert node.running.keys() == {task for task in node.tasks.values() if task.state is RUNNING}
    assert all(family.job.id in scheduler.jobs and node in family.job.nodes for family in node.known)


def _validate_job(job: Job) -> None:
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
        assert not family.unexpanded or family.array_held or family.lines[None].filed
        for line in family.lines.values():
            _validate_line(line, job)


def _validate_task(task: Task, blockers: int) -> None:
    node, name = task.node, f"task {task.family.job.id}_{task.number}"
    assert task.blockers == blockers and (task.state is WAITING) == (blockers > 0), f"{name} waits for the wrong tasks"
    if node is None:
        assert task.state in (WAITING, READY) and task.verdict is None, f"{name} is {task.state}, on no node"
        assert (task.line is not None) == (task.state is READY), f"{name} is {task.state}, and its line is {task.line}"
    else:
        assert task.state in (ASSIGNED, RUNNING) and node.tasks[task.family.job.id, task.number] is task
        assert task.line is None or (task.line.displaced and node.expired and task.family.movable), f"{name} must stay"


def _validate_line(line: Line, job: Job) -> None:
    assert line.filed == (line.shape is not None or line in job.shelved), "a line is in no shape, and on no shelf"
    assert line.shape is None or line in line.shape.lines
    members = {task for task in job.tasks.values() if task.line is line}
    assert members <= set(line.tasks) and (line.filed or not members), "a ready task is in no line that is filed"


def _validate_queue(queue: ReadyQueue) -> None:
    for shape in queue.shapes.values():
        assert all(line.shape is shape for line in shape.lines) and shape.rank is min(shape.lines.values())
    by_rank = sorted(queue.shapes.values(), key=lambda shape: shape.rank)
    by_pin: dict[str, list[object]] = {}
    by_counter: dict[str, list[object]] = {}
    for shape in by_rank:
        by_pin.setdefault(shape.pin, []).append(shape)
        for name, _, _ in shape.counters:
            by_counter.setdefault(name, []).append(shape)
    assert (queue.by_pin, queue.by_counter) == (by_pin, by_counter), "the shapes are out of order"
