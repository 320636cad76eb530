"""Which task goes where, and when, on the controller's core alone."""

import pytest

from jobmesh.protocols.tasks import JobSpec
from tests.support.cores import Mesh

A, B = ("a", 1, 1), ("b", 1, 1)


@pytest.mark.parametrize("priority", [100, 0])
def test_a_task_that_needs_two_licences_is_not_starved_by_those_that_need_one(priority):
    mesh = Mesh()
    node = mesh.join(slots=4)
    first = [mesh.submit(counters=(licence,)) for licence in (A, B)]
    both = mesh.submit(counters=(A, B), priority=priority)
    for licence in (A, B):
        mesh.submit(tasks=100, counters=(licence,))
    mesh.drain(node)
    assert mesh.order[:3] == [first[0].id, first[1].id, both.id]


def test_a_task_that_needs_all_of_a_licence_gets_it_from_other_nodes():
    mesh = Mesh()
    nodes = mesh.join("a"), mesh.join("b")
    mesh.submit(tasks=100, counters=(("solver", 1, 2),), nodes=("b",))
    urgent = mesh.submit(counters=(("solver", 2, 2),), nodes=("a",), priority=1)
    mesh.drain(*nodes)
    assert mesh.order.index(urgent.id) == 2


def test_a_licence_is_kept_for_an_urgent_task_that_waits_for_a_slot():
    mesh = Mesh()
    busy, idle = mesh.join("busy", slots=1), mesh.join("idle")
    mesh.submit(tasks=5, nodes=("busy",))
    urgent = mesh.submit(counters=(A,), nodes=("busy",), priority=1)
    other = mesh.submit(counters=(A,))
    assert not idle.tasks
    mesh.end_one(busy)
    assert urgent.active
    mesh.end_one(busy)
    assert other.active


def test_a_licence_does_not_stand_idle_for_an_equal_that_waits_for_a_slot():
    mesh = Mesh()
    mesh.join("busy", slots=1), mesh.join("idle")
    mesh.submit(nodes=("busy",))
    mesh.submit(counters=(A,), nodes=("busy",))
    assert mesh.submit(counters=(A,)).active


WAYS_TO_STOP_WAITING = {
    "it is cancelled": lambda mesh, job: mesh.scheduler.cancel(job, [0], 0.0, ""),
    "it is held": lambda mesh, job: mesh.scheduler.hold(job, True),
    "its node is drained": lambda mesh, job: mesh.roster.drain("a", True),
}


@pytest.mark.parametrize("way", WAYS_TO_STOP_WAITING)
def test_a_licence_is_kept_only_for_a_task_that_can_use_it(way):
    mesh = Mesh()
    mesh.join("a"), mesh.join("b")
    mesh.submit(counters=(B,))
    urgent = mesh.submit(counters=(A, B), nodes=("a",), priority=1, sealed=False)
    other = mesh.submit(counters=(A,), nodes=("b",))
    assert not other.active
    WAYS_TO_STOP_WAITING[way](mesh, urgent)
    mesh.flush()
    assert other.active


@pytest.mark.parametrize("limits", [(0, 2), (1, 2), (3, 0, 2)])
def test_a_limit_per_node_can_be_changed_to_and_from_none(limits):
    mesh = Mesh()
    node = mesh.join(slots=4)
    job = mesh.submit(JobSpec(limit_per_node=limits[0]), tasks=50)
    for limit in limits[1:]:
        mesh.end_one(node)
        mesh.scheduler.set_limits(job, 0, limit)
        mesh.flush()
    for _ in range(8):
        mesh.end_one(node)
    assert len(node.tasks) == 2


@pytest.mark.parametrize("limits", [(2, 0), (0, 2)])
def test_a_lower_limit_calls_parked_tasks_back(limits):
    mesh = Mesh()
    node = mesh.join(slots=4)
    job = mesh.submit(tasks=500)
    mesh.end_one(node, seconds=0.001)
    assert len(node.tasks) > 100
    mesh.scheduler.set_limits(job, *limits)
    mesh.answer_recall(node)
    assert len(node.tasks) == 2
