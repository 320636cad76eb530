"""How the agent's core alone shares its slots, and keeps them fed."""

import pytest

from jobmesh.agent.core.dispatcher import MOST_OPENED
from jobmesh.protocols.messages import agent_messages as m
from tests.support.agent_core import Controller, Node, running


def test_thousands_of_slots_are_filled_over_many_turns():
    node, _, _ = running(tasks=4096, slots=4096)
    assert len(node.runners) == MOST_OPENED
    while node.supervisor.wake_at == node.now:
        node.core.flush(node.now)
    assert len(node.runners) == 4096


def test_thirty_milliseconds_of_work_are_queued_and_topped_up_at_half():
    node, _, runner = running(tasks=100)
    lengths = []
    for _ in range(7):
        runner.end(seconds=0.00299)
        lengths.append(len(runner.attempts))
    assert lengths == [11, 10, 9, 8, 7, 11, 10] and node.runners == [runner]
    runner.end(seconds=0.08299)
    assert runner.lane.family.mean_seconds == pytest.approx(0.01299)


def test_waiting_tasks_are_shared_among_the_lanes_and_taken_back_for_one_that_is_idle():
    node, _, first = running(tasks=11, slots=2)
    second = node.runners[1]
    first.end(seconds=0.001, flush=False)
    second.end(seconds=0.001)
    assert node.queues == [[2, 4, 5, 6, 7, 10], [3, 8, 9]]
    for _ in range(3):
        second.end(seconds=0.001)
    assert [queue[0] for queue in node.queues] == [2, 4]


def test_queued_tasks_are_taken_back_for_a_slot_that_comes_free():
    node = Node(slots=2)
    controller = Controller(node)
    controller.assign(job=2)
    controller.assign(tasks=4)
    other, runner = node.runners
    runner.end(seconds=0.001)
    assert node.queues == [[0], [1, 2, 3]]
    other.end()
    assert sorted(queue[0] for queue in node.queues) == [1, 2]


def test_a_single_queued_task_is_taken_back_for_an_idle_lane():
    node, _, first = running(tasks=4, slots=2)
    second = node.runners[1]
    first.end(seconds=0.001)
    assert node.queues == [[2, 3], [1]]
    second.end(seconds=0.001)
    assert node.queues == [[2], [3]]


@pytest.mark.parametrize(("share", "cpus", "slots", "tasks"), [(1, 1, 2, 3), (3, 2, 3, 3), (1, 1, 1, 999)])
def test_nothing_is_taken_back_that_could_start_nowhere_else(share, cpus, slots, tasks):
    node, calls = Node(slots), []
    Controller(node, slots=share).assign(tasks, cpus=cpus)
    (runner,) = node.runners
    runner.end(seconds=0.001)
    runner.take_back = lambda: calls.append("take back") or 0
    runner.end(seconds=0.001) if tasks > 3 else node.flush()
    assert len(runner.attempts) > 1 and not calls


def test_nothing_is_queued_behind_a_task_that_is_being_stopped():
    node, controller, runner = running(tasks=4)
    runner.end(seconds=0.001)
    controller.tell(m.Stop([(1, 1)], 30.0))
    assert node.queues == [[1]]


def test_a_task_waits_for_each_of_its_resources():
    node = Node(slots=2, gpus=["0", "1"])
    Controller(node).assign(2, resources=(("gpus", 1), ("tapes", 1)))
    assert len(node.runners) == 1


@pytest.mark.parametrize("obstacle", [{"job": 2}, {"queueable": False}])
def test_nothing_is_queued_past_a_task_that_cannot_be(obstacle):
    node, controller, runner = running(tasks=3)
    controller.assign(first=3, **obstacle)
    controller.assign(first=4)
    runner.end(seconds=0.001)
    assert node.queues == [[1, 2]]


def test_a_lane_keeps_its_slot_number_and_gpus_and_a_new_one_gets_the_lowest_that_is_free():
    node = Node(slots=3, gpus=["4", "6"])
    controller = Controller(node)
    controller.assign(3, resources=(("gpus", 1),))
    assert [(runner.lane.slot, runner.lane.gpus) for runner in node.runners] == [(1, ["4"]), (2, ["6"])]
    for runner in (node.runners[1], *node.runners):
        runner.end()
    controller.assign(job=2)
    assert [(runner.lane.slot, runner.lane.gpus) for runner in node.runners] == [(1, [])]


def test_controllers_share_the_slots_evenly_and_take_turns():
    node = Node(slots=3)
    first, second = Controller(node, "first"), Controller(node, "second")
    first.assign(9)
    second.assign(9)
    shares = []
    for _ in range(5):
        node.runners[0].end(seconds=0.001)
        shares.append(second.session.used_cpus)
    assert shares == [1, 1, 2, 1, 2] and all(len(queue) == 1 for queue in node.queues)


def test_narrow_tasks_do_not_starve_another_controllers_wide_one():
    node = Node(slots=2)
    narrow, wide = Controller(node, "narrow"), Controller(node, "wide")
    narrow.assign(9)
    wide.assign(cpus=2)
    for _ in range(2):
        node.runners[0].end()
    assert wide.starts == [0]


def test_a_controller_that_waits_for_memory_holds_no_other_up():
    node, first, _ = running(slots=2, memory=8)
    second = Controller(node, "second")
    second.assign(memory=1)
    first.assign(job=2)
    assert len(node.runners) == 2 and not second.starts


def test_a_controller_that_waits_for_memory_gets_no_lane_of_anothers():
    node, _, runner = running(tasks=3, memory=8)
    runner.end(seconds=0.001)
    second = Controller(node, "second")
    second.assign(memory=1)
    runner.end(seconds=0.001)
    assert node.queues == [[2]] and not second.starts


def test_a_controller_gets_no_more_than_its_share_even_after_that_has_shrunk():
    node = Node(slots=2)
    node.core.resize(4)
    Controller(node, slots=3).assign(9)
    assert len(node.runners) == 3
    Controller(node, slots=2)
    for _ in range(2):
        node.runners[0].end()
        assert len(node.runners) == 2


@pytest.mark.parametrize(("descriptors", "kind", "lanes"), [(9, "command", 3), (29, "call", 2), (1, "call", 1)])
def test_few_descriptors_mean_few_lanes_but_never_none(descriptors, kind, lanes):
    node = Node(slots=9, descriptors=descriptors)
    Controller(node).assign(9, kind=kind)
    assert len(node.runners) == lanes and set(node.complaints) == {lanes}
