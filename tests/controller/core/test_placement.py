"""Which task goes where, and when, on the controller's core alone."""

import pytest

from jobmesh.controller.core import placement
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import JobSpec, Profile
from tests.support.cores import MEMORY, Mesh

A, B = ("a", 1, 1), ("b", 1, 1)
GPU = (("gpus", 1),)


# Counters.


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
    "it is cancelled": lambda mesh, job: mesh.core.cancel(job, [0], 0.0, ""),
    "it is held": lambda mesh, job: mesh.core.hold(job, True),
    "its node is drained": lambda mesh, job: mesh.core.drain("a", True),
    "its node is cut off": lambda mesh, job: mesh.unlink(mesh.registry.by_name["a"]),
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


def test_no_licence_is_kept_for_a_job_that_is_at_its_limit_on_each_node():
    mesh = Mesh()
    mesh.join(slots=4)
    licence = (("solver", 1, 2),)
    mesh.submit(JobSpec(limit_per_node=1), tasks=2, counters=licence, priority=1)
    assert mesh.submit(counters=licence).active


def test_an_urgent_task_gets_a_licence_of_which_others_think_there_are_more():
    mesh = Mesh()
    node = mesh.join(slots=4)
    mesh.submit(tasks=99, counters=(("solver", 1, 3),))
    urgent = mesh.submit(counters=(("solver", 1, 1),), priority=1)
    for _ in range(3):
        mesh.end_one(node)
    assert urgent.active


def test_a_licence_goes_to_others_once_the_urgent_job_has_reached_its_limit():
    mesh = Mesh()
    mesh.join("idle"), mesh.join("busy", slots=1)
    mesh.submit(nodes=("busy",))
    urgent = mesh.submit(JobSpec(limit=1), sealed=False, counters=(A,), nodes=("busy",), priority=1)
    other = mesh.submit(counters=(A,), nodes=("idle",))
    mesh.core.edit_job(urgent, c.Define(1, Profile(nodes=("late",))))
    mesh.core.edit_job(urgent, c.Add([(1, 1, b"", (), ())]))
    mesh.flush()
    mesh.join("late")
    assert other.active


# A job's limits.


@pytest.mark.parametrize(("limit", "started"), [(1, 2), (2, 0), (0, 0)])
def test_room_is_kept_for_a_wide_task_only_below_its_jobs_limit_per_node(limit, started):
    mesh = Mesh()
    mesh.join(slots=5)
    wide = mesh.submit(JobSpec(limit_per_node=limit, held=True), tasks=2, cpus=3)
    wide.benched["another node"] = "it fails"
    mesh.core.hold(wide, False)
    assert mesh.submit(tasks=2).active == started


def test_a_task_on_a_silent_node_hands_its_place_under_each_limit_to_its_next_attempt():
    mesh = Mesh()
    node = mesh.join("a")
    task = mesh.submit(JobSpec(limit=1), tasks=2, counters=(A,)).tasks[0]
    spare = mesh.join("b")
    mesh.wait(8, silent=[node])
    assert list(spare.tasks.values()) == [task]


@pytest.mark.parametrize("limits", [(0, 2), (1, 2), (3, 0, 2)])
def test_a_limit_per_node_can_be_changed_to_and_from_none(limits):
    mesh = Mesh()
    node = mesh.join(slots=4)
    job = mesh.submit(JobSpec(limit_per_node=limits[0]), tasks=50)
    for limit in limits[1:]:
        mesh.end_one(node)
        mesh.core.set_limits(job, 0, limit)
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
    mesh.core.set_limits(job, *limits)
    mesh.answer_recall(node)
    assert len(node.tasks) == 2


def test_a_lost_agents_task_does_not_count_against_its_successors_limit():
    mesh = Mesh()
    old = mesh.join("a")
    mesh.submit(JobSpec(limit_per_node=1), tasks=3)
    mesh.unlink(old)
    new = mesh.join("a", boot="second")
    mesh.wait(8)
    mesh.drain(new)


def test_a_delay_spaces_the_starts():
    mesh = Mesh()
    node = mesh.join(slots=4)
    mesh.submit(JobSpec(delay=0.25), tasks=4)
    for count in (1, 2, 3):
        assert len(node.tasks) == count and mesh.core.wake_at == 0.25 * count
        mesh.wait(0.25)


def test_a_client_that_is_behind_stops_placement_without_a_busy_wait():
    mesh = Mesh()
    node = mesh.join()
    mesh.submit(JobSpec(delay=0.25), tasks=2)
    mesh.core.set_back_pressure(True)
    mesh.wait(0.5)
    mesh.flush()
    assert len(node.tasks) == 1
    mesh.core.set_back_pressure(False)
    mesh.flush()
    assert len(node.tasks) == 2


# Choosing nodes.


def test_tasks_are_spread_evenly_and_then_to_the_node_that_has_waited_longest():
    mesh = Mesh()
    nodes = [mesh.join(name, slots=8) for name in "abc"]
    mesh.submit(tasks=9, array=True)
    assert [len(node.tasks) for node in nodes] == [3, 3, 3]
    for _ in range(3):
        mesh.submit()
    assert [len(node.tasks) for node in nodes] == [4, 4, 4]
    mesh.submit(JobSpec(limit=6), tasks=100)
    assert [len(node.tasks) for node in nodes] == [6, 6, 6]
    assert [len(assign.tasks) for assign in nodes[0].peer.take(m.Assign)] == [3, 1, 2]


@pytest.mark.parametrize(
    ("profile", "count"),
    [
        ({"cpus": 3}, 2),
        ({"memory": MEMORY // 3}, 3),
        ({"free_memory": MEMORY}, 8),
        ({"resources": (("gpus", 2),)}, 2),
        ({"resources": (("gpus", 0),)}, 8),
        ({"counters": (("solver", 2, 7),)}, 3),
    ],
)
def test_a_node_gets_in_one_message_as_many_as_fit(profile, count):
    mesh = Mesh()
    node = mesh.join(slots=8, resources=(("gpus", 5),))
    mesh.submit(tasks=20, **profile)
    assert [len(assign.tasks) for assign in node.peer.take(m.Assign)] == [count]


def test_a_retry_goes_to_a_node_where_it_has_not_failed_while_there_is_one():
    mesh = Mesh()
    a, b = mesh.join("a", slots=1), mesh.join("b", slots=1)
    mesh.join("unfit", memory=1)
    task = mesh.submit(retries=9, memory=2).tasks[0]
    mesh.submit(nodes=("b",))
    mesh.end(task, code=1)
    assert task.node is None
    mesh.core.drain("b", True)
    mesh.flush()
    assert task.node is a
    mesh.core.drain("b", False)
    mesh.end(task, code=1)
    assert task.node is None
    mesh.unlink(b)
    assert task.node is a


def test_a_node_with_a_lifetime_gets_only_tasks_whose_limit_ends_before():
    mesh = Mesh()
    mesh.wait(10)
    long, short, unlimited = (mesh.submit(timeout=seconds) for seconds in (101, 99, None))
    mesh.join(slots=4, lifetime=100)
    assert (long.active, short.active, unlimited.active) == (0, 1, 1)


def test_a_task_keeps_off_the_nodes_and_groups_that_it_excludes():
    mesh = Mesh()
    nodes = mesh.join("a"), mesh.join("b", groups=["slow"]), mesh.join("c")
    mesh.submit(tasks=6, excluded=("a", "@slow"))
    assert [len(node.tasks) for node in nodes] == [0, 0, 2]


def test_a_function_goes_only_to_its_python():
    mesh = Mesh()
    nodes = mesh.join("old", python="3.10"), mesh.join("new", python="3.13")
    mesh.submit(tasks=4, python="3.13")
    assert [len(node.tasks) for node in nodes] == [0, 2]


# Keeping room for wide tasks.


def test_one_node_is_kept_for_a_wide_task_and_the_others_go_on():
    mesh = Mesh()
    nodes = mesh.join("a"), mesh.join("b")
    mesh.submit(tasks=50)
    wide = mesh.submit(cpus=2, priority=1)
    for node in nodes:
        mesh.end_one(node)
    kept, other = sorted(nodes, key=lambda node: len(node.tasks))
    assert (len(kept.tasks), len(other.tasks)) == (1, 2)
    mesh.end_one(kept)
    assert wide.active


@pytest.mark.parametrize("event", ["drained", "cut off"])
def test_another_node_is_kept_once_the_first_is_out_of_use(event):
    mesh = Mesh()
    nodes = mesh.join("a"), mesh.join("b")
    mesh.submit(tasks=50)
    mesh.submit(cpus=2, priority=1)
    for node in nodes:
        mesh.end_one(node)
    kept, other = sorted(nodes, key=lambda node: len(node.tasks))
    mesh.core.drain(kept.name, True) if event == "drained" else mesh.unlink(kept)
    mesh.end_one(other)
    assert len(other.tasks) == 1


@pytest.mark.parametrize(
    ("held", "urgent", "later", "started"),
    [
        ({"resources": GPU}, {"resources": (("gpus", 2),)}, {}, 3),
        ({"resources": GPU}, {"resources": (("gpus", 2),)}, {"resources": GPU}, 0),
        ({"resources": GPU}, {"resources": (("gpus", 2),), "memory": 8}, {"memory": 4}, 2),
        ({"resources": GPU}, {"resources": GPU, "cpus": 4}, {}, 0),
        ({"memory": 4}, {"memory": 6}, {}, 3),
        ({"memory": 4}, {"memory": 6}, {"memory": 1}, 0),
        ({"memory": 4}, {"memory": 4, "cpus": 4}, {}, 0),
    ],
)
def test_what_an_urgent_task_cannot_use_yet_is_left_to_others(held, urgent, later, started):
    mesh = Mesh()
    mesh.join(slots=4, memory=8, resources=(("gpus", 2),))
    mesh.submit(**held)
    assert not mesh.submit(priority=1, **urgent).active
    assert mesh.submit(tasks=9, **later).active == started


def test_what_is_kept_for_several_tasks_adds_up():
    mesh = Mesh()
    mesh.join(slots=8, memory=8, resources=GPU)
    mesh.submit(memory=4, resources=GPU)
    mesh.submit(memory=5)
    mesh.submit(resources=GPU)
    assert not mesh.submit(memory=1).active


def test_short_tasks_are_parked_while_an_urgent_one_waits_for_a_gpu():
    mesh = Mesh()
    node = mesh.join(resources=GPU)
    mesh.submit(tasks=2, resources=GPU)
    job = mesh.submit(tasks=99)
    mesh.end(job.tasks[0], seconds=0.01)
    assert len(node.tasks) == 22


def test_room_is_not_kept_for_a_task_whose_job_has_reached_its_limit_elsewhere():
    mesh = Mesh()
    mesh.join("a")
    mesh.submit()
    job = mesh.submit(JobSpec(limit=1), sealed=False, cpus=2)
    later = mesh.submit(nodes=("a",))
    mesh.core.edit_job(job, c.Define(1, Profile(nodes=("b",))))
    mesh.core.edit_job(job, c.Add([(1, 1, b"", (), ())]))
    mesh.flush()
    assert not later.active
    mesh.join("b", slots=1)
    assert job.active and later.active


@pytest.mark.parametrize(("ahead", "runs"), [(3, True), (4, False)])
def test_only_so_many_requests_are_passed_over(ahead, runs, monkeypatch):
    monkeypatch.setattr(placement, "MOST_PASSED_OVER", 3)
    mesh = Mesh()
    mesh.join()
    for number in range(ahead + 1):
        mesh.submit(memory=MEMORY - number)
    assert mesh.submit().active == runs


@pytest.mark.parametrize("need", [{"free_memory": 2**40}, {"niceness": 5}])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_task_that_no_node_can_take_is_told_from_one_that_is_otherwise_alike(need, is_first):
    mesh = Mesh()
    if is_first:
        misfit, plain = mesh.submit(**need), mesh.submit()
    else:
        plain, misfit = mesh.submit(tasks=2), mesh.submit(**need)
    node = mesh.greet(slots=4)
    mesh.core.describe_link(node, 0.0, None, ["niceness"])
    mesh.tell(node, m.Inventory("s", mesh.now, [], []))
    assert (misfit.active, plain.active) == (0, plain.total)
