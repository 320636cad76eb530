"""Which task goes where, and when, on the controller's core alone."""

import pytest

from jobmesh.controller import placement
from jobmesh.controller.fit import misfit
from jobmesh.protocols import messages as m
from jobmesh.protocols import orders as o
from jobmesh.protocols.tasks import BROKEN, JobSpec, Profile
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
    "it is cancelled": lambda mesh, job: mesh.scheduler.cancel(job, [0], 0.0, ""),
    "it is held": lambda mesh, job: mesh.scheduler.hold(job, True),
    "its node is drained": lambda mesh, job: mesh.roster.drain("a", True),
    "its node is cut off": lambda mesh, job: mesh.unlink(mesh.roster.by_name["a"]),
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
    mesh.scheduler.apply(urgent, o.Define(1, Profile(nodes=("late",))))
    mesh.scheduler.apply(urgent, o.Add([(1, 1, b"", (), ())]))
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
    mesh.scheduler.hold(wide, False)
    assert mesh.submit(tasks=2).active == started


def test_a_task_on_a_silent_node_hands_its_place_under_each_limit_to_its_next_attempt():
    mesh = Mesh()
    node = mesh.join("a")
    task = mesh.submit(JobSpec(limit=1), tasks=2, counters=(A,)).tasks[0]
    spare = mesh.join("b")
    mesh.wait(8, silent=[node])
    assert list(spare.tasks.values()) == [task]


def test_a_task_on_a_silent_node_is_not_parked_on_another():
    mesh, node, job = busy_mesh(tasks=9)
    mesh.start(node, 2)
    mesh.unlink(node)
    mesh.wait(8)
    spare = mesh.join("b")
    mesh.end_one(spare, seconds=0.01)
    assert len(spare.tasks) == 2 and job.active == 7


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
    mesh.roster.choked = True
    mesh.wait(0.5)
    mesh.flush()
    assert len(node.tasks) == 1
    mesh.roster.choked = False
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
    mesh.roster.drain("b", True)
    mesh.flush()
    assert task.node is a
    mesh.roster.drain("b", False)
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
    mesh.roster.drain(kept.name, True) if event == "drained" else mesh.unlink(kept)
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
    mesh.scheduler.apply(job, o.Define(1, Profile(nodes=("b",))))
    mesh.scheduler.apply(job, o.Add([(1, 1, b"", (), ())]))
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


# Parking.


def parked(seconds=0.01, slots=2, round_trip=0.0, code=0, **job):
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
        ({"seconds": 0}, 2 + 2 * placement.MOST_PARKED_PER_SLOT),
        ({"round_trip": 0.1}, 2 + 60),
        ({"round_trip": 60}, 2 + 220),
        ({"cpus": 2, "slots": 4}, 2 + 20),
        ({"cpus": 2, "slots": 5}, 2 + 20),
        ({"payload": bytes(2**22 - 1)}, 2 + 4),
        ({"payload": bytes(2**22 - 1), "array": False, "tasks": 50}, 2 + 4),
        ({"memory": MEMORY // 2}, 2 + 20),
        ({"memory": MEMORY // 2, "slots": 3}, 2),
        ({"requeue": False}, 2),
        ({"parkable": False}, 2),
        ({"resources": (("gpus", 0),)}, 2),
        ({"counters": (("solver", 1, 99),)}, 2),
        ({"spec": JobSpec(limit_per_node=99)}, 2),
        ({"code": 1}, 2),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_how_much_is_parked(case, count):
    assert parked(**case) == count


def busy_mesh(tasks=500):
    mesh = Mesh()
    node = mesh.join("a")
    job = mesh.submit(tasks=tasks)
    mesh.end_one(node, seconds=0.01)
    return mesh, node, job


def test_parked_tasks_are_topped_up_in_batches():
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


def test_nothing_is_parked_ahead_of_a_more_urgent_task():
    mesh, node, _ = busy_mesh()
    urgent = mesh.submit(priority=1)
    for _ in range(21):
        mesh.end_one(node, seconds=0.01)
    assert urgent.active


@pytest.mark.parametrize("wants", [{"cpus": 2}, {"memory": MEMORY}])
def test_parked_tasks_that_ask_for_memory_do_not_starve_an_urgent_one(wants):
    mesh = Mesh()
    node = mesh.join()
    mesh.submit(tasks=500, memory=MEMORY // 2)
    mesh.end_one(node, seconds=0.01)
    urgent = mesh.submit(priority=1, **wants)
    for _ in range(22):
        mesh.end_one(node, seconds=0.01)
    assert urgent.active


@pytest.mark.parametrize("blocker", [{"cpus": 3}, {"memory": MEMORY - 1}])
def test_nothing_is_parked_behind_a_task_that_takes_the_node(blocker):
    mesh = Mesh()
    node = mesh.join(slots=3)
    job = mesh.submit(sealed=False, memory=1)
    mesh.end_one(node, seconds=0.01)
    mesh.submit(**blocker)
    mesh.scheduler.apply(job, o.Add([(number, 0, b"", (), ()) for number in range(1, 50)]))
    mesh.flush()
    assert job.active == ("memory" in blocker)


@pytest.mark.parametrize(("tasks", "slots", "count"), [(23, 2, 10), (23, 6, 15), (23, 1, 7), (6, 2, 2), (4, 2, 1)])
def test_an_idle_node_gets_its_share_of_the_last_parked_tasks(tasks, slots, count):
    mesh, node, _ = busy_mesh(tasks)
    idle = mesh.join("b", slots=slots)
    mesh.flush()
    assert [sorted(number for _, number in recall.tasks) for recall in node.peer.take(m.Recall)] == [
        list(range(tasks - count, tasks))
    ]
    mesh.report(node, returned=[(1, tasks - 1, 1)])
    assert list(idle.tasks) == [(1, tasks - 1)]


def test_the_node_with_most_parked_for_each_slot_gives_first():
    mesh = Mesh()
    small, large = mesh.join("small", slots=1), mesh.join("large", slots=4)
    for node, tasks in ((large, 13), (small, 8)):
        mesh.submit(tasks=tasks, excluded=("small" if node is large else "large",))
        mesh.end_one(node, seconds=0.01)
    mesh.join("idle")
    assert small.recalling and not large.recalling


def test_a_task_that_runs_or_has_failed_on_the_idle_node_is_not_recalled_for_it():
    mesh = Mesh()
    first, busy = mesh.join("first", slots=1), mesh.join("busy", slots=1)
    job = mesh.submit(tasks=2, retries=1, sealed=False)
    mesh.end_one(busy, seconds=0.01)
    mesh.scheduler.apply(job, o.Add([(2, 0, b"", (), ())]))
    mesh.flush()
    mesh.start(busy)
    mesh.end_one(first, code=1, seconds=0.01)
    assert len(busy.tasks) == 2 and not busy.recalling
    mesh.roster.drain("first", True)
    mesh.join("other")
    assert [task.number for task in busy.recalling] == [0]


def test_nothing_is_parked_on_a_node_that_is_giving_tasks_back():
    mesh, node, job = busy_mesh()
    mesh.scheduler.recall(node, [job.tasks[20]])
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
    mesh.roster.drain("b", why == "it is drained")
    job = mesh.submit(JobSpec(held=True), tasks=9, memory=1)
    job.benched = {"b": "it fails"} if why == "it is benched" else {}
    mesh.scheduler.hold(job, False)
    mesh.flush()
    mesh.end_one(node, seconds=0.01)
    assert len(node.tasks) == 8 and not node.recalling


def test_tasks_that_are_parked_behind_long_ones_come_back_and_are_not_parked_again():
    mesh, node, _ = busy_mesh()
    mesh.start(node, 2)
    mesh.wait(1.5)
    assert not node.recalling
    mesh.wait(1)
    assert len(node.recalling) == 20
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
    assert not crowded.recalling
    mesh.start(other)
    mesh.wait(1)
    assert [task.number for task in crowded.recalling] == [3, 2]


# Requests that cannot be met.


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        ({"cpus": 5}, "no node has 5 CPUs: the most is 4"),
        ({"cpus": 4, "memory": 2 * MEMORY + 1}, "no node has 2049 MiB of memory: the most is 2048"),
        ({"resources": (("gpus", 2),)}, "no node has 2 gpus: the most is 1"),
        ({"cpus": 3, "resources": GPU}, "no one node has all of 3 CPUs, 1 gpus"),
        ({"resources": (("gpus", 1), ("tapes", 1))}, "no node has 1 tapes: the most is 0"),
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
    mesh.roster.drain("a", False)  # which has it look again
    mesh.flush()
    assert mesh.notices == [f"tasks are waiting: {reason}"] * standing
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(BROKEN, reason)] * 2 * (not standing)
    assert standing or not mesh.scheduler.queue.shapes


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
    mesh.roster.drain("a", True)
    mesh.flush()
    assert "(a is draining" in mesh.notices[0]


def test_nothing_is_said_or_failed_while_a_node_is_being_dialled():
    mesh = Mesh(standing=False)
    mesh.join("a", source=mesh.list_source("a"))
    late = mesh.list_source("b")
    job = mesh.submit(cpus=3)
    assert not mesh.notices
    mesh.roster.unreachable(late, "refused")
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
        mesh.scheduler.apply(job, o.Add([(number, 0, b"", (), ())]))
        mesh.flush()
        assert not mesh.notices
        mesh.roster.unreachable(node.source, "refused")
        mesh.flush()
        assert mesh.notices[1:] == ["tasks are waiting: no node that could run it is available (a is away: refused)"]
        mesh.rejoin(node)


def test_a_wait_for_a_drained_or_lost_node_is_told():
    mesh = Mesh()
    node = mesh.join()
    mesh.roster.drain("a", True)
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
    source.status = "it is pending"
    mesh.scheduler.version += 1
    mesh.flush()
    assert mesh.notices == ["tasks are waiting: no node is up (slurm://long: it is pending)"] * (not shortfall)
