"""The controller's core, with nodes that end each task at once. Work is counted in calls, which load does not alter."""

import pytest

from jobmesh.controller.settings import MAX_NODES
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Condition, JobSpec
from tests.support.cores import MEMORY, Mesh
from tests.support.growth import calls_made

WORK = {
    "alike": lambda n: {},
    "priorities": lambda n: {"priority": n * 7919 % 10007},
    "memory sizes": lambda n: {"memory": 1000 + n},
    "sizes that leave a CPU idle": lambda n: {"memory": MEMORY - n},
    "one licence": lambda n: {"counters": (("solver", 1, 1),)},
    "a chain that fails": lambda n: {"spec": JobSpec(conditions=(Condition("succeeded", n),) * (n > 0))},
}


@pytest.mark.parametrize("node_comes_late", [False, True])
@pytest.mark.parametrize("work", WORK)
def test_four_times_the_jobs_take_four_times_the_calls(work, node_comes_late, monkeypatch):
    monkeypatch.setattr("jobmesh.controller.core.placement.MOST_PASSED_OVER", 5)

    def run(size):
        mesh = Mesh(validating=False)
        node = None if node_comes_late else mesh.join()
        for number in range(size):
            mesh.submit(**WORK[work](number))
        mesh.drain(node or mesh.join(), code=int("fails" in work))

    calls = [calls_made(run, size) for size in (100, 400)]
    assert calls[1] < 4.4 * calls[0]


def test_jobs_start_by_priority_and_then_in_order_whatever_they_ask_for():
    mesh, priorities = Mesh(), [n * 7 % 5 for n in range(40)]
    for number, priority in enumerate(priorities):
        mesh.submit(priority=priority, memory=number % 3)
    mesh.drain(mesh.join())
    assert mesh.order == sorted(range(1, 41), key=lambda id: -priorities[id - 1])


def test_one_node_too_many_is_refused_by_name():
    mesh = Mesh(validating=False)
    for number in range(MAX_NODES):
        mesh.greet(f"n{number}")
    with pytest.raises(JobmeshError, match="1000 nodes, which is its limit"):
        mesh.join("one more")
