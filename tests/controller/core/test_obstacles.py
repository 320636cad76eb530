"""Requests that cannot be met, and what is said of them, on the controller's core alone."""

import pytest

from jobmesh.controller.core.fit import misfit
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import BROKEN, Profile
from tests.support.cores import MEMORY, Mesh

GPU = (("gpus", 1),)


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        ({"cpus": 5}, "no node has 5 CPUs: the most is 4"),
        ({"cpus": 4, "memory": 2 * MEMORY + 1}, "no node has 2049 MiB of memory: the most is 2048"),
        ({"resources": (("gpus", 2),)}, "no node has 2 gpus: the most is 1"),
        ({"cpus": 3, "resources": GPU}, "no one node has all of 3 CPUs, 1 gpus"),
        ({"resources": (("gpus", 1), ("tapes", 1))}, "no node has 1 tapes: the most is 0"),
        ({"free_memory": 3 * MEMORY}, "no node has 3072 MiB of memory: the most is 2048"),
        ({"nodes": ("c", "d")}, "no node is named c or d (the nodes are: a, b)"),
        ({"excluded": ("a", "b")}, "no node is left once a, b is excluded (the nodes are: a, b)"),
        ({"python": "3.9"}, "no node has 3.9, which the function needs: a has 3.10, b has 3.11"),
        ({"python": "3.10", "cpus": 5}, "no node has 5 CPUs: the most is 4"),
    ],
)
@pytest.mark.parametrize("standing", [False, True])
def test_a_request_that_no_node_fits_fails_unless_more_nodes_may_come(standing, profile, reason):
    mesh = Mesh(standing)
    mesh.join("a", source=mesh.list_source("a"), resources=GPU, python="3.10")
    mesh.join("b", source=mesh.list_source("b"), slots=4, memory=2 * MEMORY, python="3.11")
    job = mesh.submit(tasks=2, **profile)
    mesh.core.drain("a", False)  # which has it look again
    mesh.flush()
    assert mesh.notices == [f"tasks are waiting: {reason}"] * standing
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(BROKEN, reason)] * 2 * (not standing)
    assert standing or not mesh.scheduler.queue.demands


@pytest.mark.parametrize(
    ("count", "listed"), [(0, "none"), (8, "0, 1, 2, 3, 4, 5, 6, 7"), (9, "0, 1, 2, 3, 4, 5, 6, 7, ...")]
)
def test_a_misfit_names_a_few_nodes(count, listed):
    mesh = Mesh()
    nodes = [mesh.join(str(number)) for number in range(count)]
    assert misfit(nodes, Profile(nodes=("x",))) == f"no node is named x (the nodes are: {listed})"
    assert not nodes or not misfit(nodes, Profile(nodes=("0",)))


def test_a_request_that_comes_later_is_judged_too():
    mesh = Mesh()
    mesh.join()
    mesh.submit()
    mesh.submit(cpus=3)
    assert len(mesh.notices) == 1


def test_a_wait_is_told_when_a_drain_causes_it():
    mesh = Mesh()
    mesh.join("a")
    mesh.submit(tasks=2, cpus=2)
    mesh.core.drain("a", True)
    mesh.flush()
    assert "(a is draining" in mesh.notices[0]


def test_nothing_is_said_or_failed_while_a_node_is_being_dialled():
    mesh = Mesh(standing=False)
    mesh.join("a", source=mesh.list_source("a"))
    late = mesh.list_source("b")
    job = mesh.submit(cpus=3)
    assert not mesh.notices
    mesh.core.unreachable(late, "refused")
    mesh.flush()
    assert mesh.notices[1:] == ["tasks are waiting: no node has 3 CPUs: the most is 2; not reached: agent://b: refused"]
    assert job.unfinished
    mesh.join("b", source=late)
    assert job.failed


def test_a_wait_for_a_node_is_told_once_its_redial_has_failed_and_again_the_next_time():
    mesh = Mesh()
    node = mesh.join(source=mesh.list_source("a"))
    job = mesh.submit(sealed=False)
    for number in (1, 2):
        mesh.end_one(node)
        mesh.unlink(node)
        mesh.notices.clear()
        mesh.core.edit_job(job, c.Add([(number, 0, b"", (), ())]))
        mesh.flush()
        assert not mesh.notices
        mesh.core.unreachable(node.source, "refused")
        mesh.flush()
        assert mesh.notices[1:] == ["tasks are waiting: no node that could run it is available (a is away: refused)"]
        mesh.rejoin(node)


def test_a_wait_for_a_drained_or_lost_node_is_told():
    mesh = Mesh()
    node = mesh.join()
    mesh.core.drain("a", True)
    mesh.submit()
    mesh.unlink(node)
    assert len(mesh.notices) == 1 and "(a is drained)" in mesh.notices[0]
    mesh.wait(8)
    assert len(mesh.notices) == 2 and "(a is lost: cut)" in mesh.notices[1]
    mesh.greet()
    mesh.submit()
    assert len(mesh.notices) == 2


@pytest.mark.parametrize("shortfall", ["", "its nodes are too small"])
def test_a_source_that_makes_nodes_is_waited_for_only_if_they_would_do(shortfall):
    mesh = Mesh(standing=False)
    source = mesh.list_source("long", "slurm")
    source.shortfall, source.greeted = lambda family: shortfall, True
    job = mesh.submit()
    assert job.failed == bool(shortfall) and not mesh.notices
    mesh.core.source_changed(source, "it is pending")
    mesh.flush()
    assert mesh.notices == ["tasks are waiting: no node is up (slurm://long: it is pending)"] * (not shortfall)
