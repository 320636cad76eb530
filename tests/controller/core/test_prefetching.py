"""Short tasks that are sent ahead, and called back, on the controller's core alone."""

import pytest

from jobmesh.controller.core import node_capacity
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import JobSpec
from tests.support.cores import MEMORY, Mesh


def prefetched(seconds=0.01, slots=2, round_trip=0.0, code=0, **job):
    """How many tasks a node holds once one has ended."""
    mesh = Mesh(validating=False)
    node = mesh.join(slots=slots)
    mesh.tell(node, m.Beat(0.0, 0.0, round_trip))
    mesh.submit(**{"tasks": 10**6, "array": True, **job})
    mesh.end_one(node, code, seconds)
    return len(node.tasks)


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ({}, 2 + 20),
        ({"seconds": 10}, 2),
        ({"seconds": 0.5}, 2 + 1),
        ({"seconds": 0}, 2 + 2 * node_capacity.MOST_PREFETCHED_PER_SLOT),
        ({"round_trip": 0.1}, 2 + 60),
        ({"round_trip": 60}, 2 + 220),
        ({"cpus": 2, "slots": 4}, 2 + 20),
        ({"cpus": 2, "slots": 5}, 2 + 20),
        ({"payload": bytes(2**22 - 1)}, 2 + 4),
        ({"payload": bytes(2**22 - 1), "array": False, "tasks": 50}, 2 + 4),
        ({"memory": MEMORY // 2}, 2 + 20),
        ({"memory": MEMORY // 2, "slots": 3}, 2),
        ({"requeue": False}, 2),
        ({"prefetchable": False}, 2),
        ({"resources": (("gpus", 0),)}, 2),
        ({"counters": (("solver", 1, 99),)}, 2),
        ({"spec": JobSpec(limit_per_node=99)}, 2),
        ({"code": 1}, 2),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_how_much_is_prefetched(case, count):
    assert prefetched(**case) == count


def busy_mesh(tasks=500):
    mesh = Mesh()
    node = mesh.join("a")
    job = mesh.submit(tasks=tasks)
    mesh.end_one(node, seconds=0.01)
    return mesh, node, job


def test_prefetched_tasks_are_topped_up_in_batches():
    mesh, node, _ = busy_mesh()
    counts = []
    for _ in range(11):
        mesh.end_one(node, seconds=0.01)
        counts.append(len(node.tasks))
    assert counts == [*range(21, 12, -1), 22, 21]


def test_the_estimate_follows_the_tasks():
    mesh, node, job = busy_mesh()
    mesh.end_one(node, seconds=0.09)
    assert job.families[0].mean_seconds == pytest.approx(0.02)


def test_nothing_is_prefetched_ahead_of_a_more_urgent_task():
    mesh, node, _ = busy_mesh()
    urgent = mesh.submit(priority=1)
    for _ in range(21):
        mesh.end_one(node, seconds=0.01)
    assert urgent.active


@pytest.mark.parametrize("wants", [{"cpus": 2}, {"memory": MEMORY}])
def test_prefetched_tasks_that_ask_for_memory_do_not_starve_an_urgent_one(wants):
    mesh = Mesh()
    node = mesh.join()
    mesh.submit(tasks=500, memory=MEMORY // 2)
    mesh.end_one(node, seconds=0.01)
    urgent = mesh.submit(priority=1, **wants)
    for _ in range(22):
        mesh.end_one(node, seconds=0.01)
    assert urgent.active


@pytest.mark.parametrize("blocker", [{"cpus": 3}, {"memory": MEMORY - 1}])
def test_nothing_is_prefetched_behind_a_task_that_takes_the_node(blocker):
    mesh = Mesh()
    node = mesh.join(slots=3)
    job = mesh.submit(sealed=False, memory=1)
    mesh.end_one(node, seconds=0.01)
    mesh.submit(**blocker)
    mesh.core.edit_job(job, c.Add([(number, 0, b"", (), ()) for number in range(1, 50)]))
    mesh.flush()
    assert job.active == ("memory" in blocker)


@pytest.mark.parametrize(("tasks", "slots", "count"), [(23, 2, 10), (23, 6, 15), (23, 1, 7), (6, 2, 2), (4, 2, 1)])
def test_an_idle_node_gets_its_share_of_the_last_prefetched_tasks(tasks, slots, count):
    mesh, node, _ = busy_mesh(tasks)
    idle = mesh.join("b", slots=slots)
    mesh.flush()
    assert [sorted(number for _, number in recall.tasks) for recall in node.peer.take(m.Recall)] == [
        list(range(tasks - count, tasks))
    ]
    mesh.report(node, returned=[(1, tasks - 1, 1)])
    assert list(idle.tasks) == [(1, tasks - 1)]


def test_the_node_with_most_prefetched_for_each_slot_gives_first():
    mesh = Mesh()
    small, large = mesh.join("small", slots=1), mesh.join("large", slots=4)
    for node, tasks in ((large, 13), (small, 8)):
        mesh.submit(tasks=tasks, excluded=("small" if node is large else "large",))
        mesh.end_one(node, seconds=0.01)
    mesh.join("idle")
    assert small.recalls.asked and not large.recalls.asked


def test_a_task_that_runs_or_has_failed_on_the_idle_node_is_not_recalled_for_it():
    mesh = Mesh()
    first, busy = mesh.join("first", slots=1), mesh.join("busy", slots=1)
    job = mesh.submit(tasks=2, retries=1, sealed=False)
    mesh.end_one(busy, seconds=0.01)
    mesh.core.edit_job(job, c.Add([(2, 0, b"", (), ())]))
    mesh.flush()
    mesh.start(busy)
    mesh.end_one(first, code=1, seconds=0.01)
    assert len(busy.tasks) == 2 and not busy.recalls.asked
    mesh.core.drain("first", True)
    mesh.join("other")
    assert [task.number for task in busy.recalls.asked] == [0]


def test_nothing_is_prefetched_on_a_node_that_is_giving_tasks_back():
    mesh, node, job = busy_mesh()
    node.recall([job.tasks[20]])
    for _ in range(15):
        mesh.end_one(node, seconds=0.01)
    assert len(node.tasks) == 7


@pytest.mark.parametrize("why", ["it does not fit", "it is drained", "it is cut off", "it is busy", "it is benched"])
def test_nothing_is_recalled_for_a_node_that_would_not_run_it(why):
    mesh = Mesh()
    node, other = mesh.join("a"), mesh.join("b", memory=int(why != "it does not fit") * MEMORY)
    mesh.submit(tasks=2 * (why == "it is busy"), nodes=("b",))
    if why == "it is cut off":
        mesh.unlink(other)
    mesh.core.drain("b", why == "it is drained")
    job = mesh.submit(JobSpec(held=True), tasks=9, memory=1)
    job.benched = {"b": "it fails"} if why == "it is benched" else {}
    mesh.core.hold(job, False)
    mesh.flush()
    mesh.end_one(node, seconds=0.01)
    assert len(node.tasks) == 8 and not node.recalls.asked


def test_tasks_that_are_prefetched_behind_long_ones_come_back_and_are_not_prefetched_again():
    mesh, node, _ = busy_mesh()
    mesh.start(node, 2)
    mesh.wait(1.5)
    assert not node.recalls.asked
    mesh.wait(1)
    assert len(node.recalls.asked) == 20
    mesh.answer_recall(node)
    assert len(node.tasks) == 2


def test_tasks_move_from_a_node_whose_slots_another_controller_uses():
    mesh = Mesh()
    crowded = mesh.join("crowded", slots=4)
    mesh.submit(tasks=4)
    mesh.start(crowded, 1)
    other = mesh.join("other", slots=3)
    mesh.submit(nodes=("other",))
    mesh.wait(2)
    assert not crowded.recalls.asked
    mesh.start(other)
    mesh.wait(1)
    assert [task.number for task in crowded.recalls.asked] == [3, 2]


def test_a_task_on_a_silent_node_is_not_prefetched_on_another():
    mesh, node, job = busy_mesh(tasks=9)
    mesh.start(node, 2)
    mesh.unlink(node)
    mesh.wait(8)
    spare = mesh.join("b")
    mesh.end_one(spare, seconds=0.01)
    assert len(spare.tasks) == 2 and job.active == 7
