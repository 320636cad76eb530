"""Nodes that come and go, on the controller's core alone."""

import pytest

from jobmesh.controller.core.model import Charge, Node
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.agent_messages import ProcessSnapshot
from jobmesh.protocols.messages.tasks import LOST
from tests.support.cores import Mesh, running_task


def test_a_name_and_an_agent_are_in_the_mesh_once():
    mesh = Mesh()
    source, other = mesh.list_source("a"), mesh.list_source("b", name="b")
    node = mesh.join(source=source)
    with pytest.raises(JobmeshError, match="a live node is named a already"):
        mesh.greet(boot="another")
    with pytest.raises(JobmeshError, match="it is the node a"):
        mesh.greet()
    assert node.up
    mesh.unlink(node)
    with pytest.raises(JobmeshError, match="it is the node a"):
        mesh.greet(source=other)


def test_an_agent_that_dials_again_keeps_its_name_and_tasks_and_loses_its_old_link():
    mesh, node, _, task = running_task(listed=True)
    old, node.source.name = node.peer, "renamed"
    mesh.rejoin(node, age=1.0)
    assert old.dropped and node.up and node.name == "a" and task.node is node and task.attempt == 1


def test_a_node_that_greets_again_is_taken_at_its_new_word():
    mesh, node, _, _ = running_task()
    mesh.core.dismiss(node, "enough")
    mesh.greet(groups=["new"], resources=(("gpus", 1),))
    assert not node.up and (node.labels, node.resources, node.dismissal) == ({"a", "@new"}, {"gpus": 1}, "")


def test_a_node_that_was_superseded_takes_its_name_back_when_it_returns():
    mesh, old, _, task = running_task(requeue=False)
    mesh.unlink(old)
    mesh.recorder.changed_nodes.clear()
    new = mesh.greet(boot="second")
    assert mesh.recorder.changed_nodes == [old]
    mesh.unlink(new)
    mesh.rejoin(old)
    assert list(mesh.core.nodes) == [old] and task.node is old and old.up


@pytest.mark.parametrize("living", [[], [1]])
def test_a_task_moves_at_once_if_the_next_agent_has_seen_that_nothing_of_it_is_left(living):
    mesh = Mesh()
    old = mesh.join(snapshot=ProcessSnapshot("here", 1, 0.0, []))
    task = mesh.submit().tasks[0]
    mesh.unlink(old)
    new = mesh.join(boot="second", snapshot=ProcessSnapshot("here", 2, 1.0, living))
    assert task.node is (old if living else new) and ("lost a: its agent has died" in mesh.notices) == (not living)
    while new.tasks:
        mesh.end_one(new)
    mesh.unlink(new)
    mesh.notices.clear()
    mesh.join(boot="third", snapshot=ProcessSnapshot("here", 3, 2.0, living))
    assert not mesh.notices


@pytest.mark.parametrize("is_linked", [False, True])
def test_nothing_moves_while_an_agent_is_being_started_that_will_end_what_was_left(is_linked):
    mesh, node, _, _ = running_task(listed=True)
    if not is_linked:
        mesh.unlink(node)
    node.source.answer_due = True
    mesh.wait(20, silent=[node])
    assert node.expired == is_linked


def test_a_source_names_counts_and_groups_its_node():
    mesh = Mesh()
    source = mesh.list_source("host", "ssh", name="named", groups=["far"])
    source.slots = lambda offered: offered + 1
    node = mesh.join(source=source, groups=["big"])
    assert node.labels == {"named", "ssh://host", "@far", "@big"}
    assert node.peer.take(m.Engage) == [m.Engage("c", True, "named", 3, 0, "ssh")]


def test_slot_numbers_are_unique_across_the_mesh_and_pass_to_a_successor_that_fits_them():
    mesh = Mesh()
    a, b = mesh.join("a"), mesh.join("b", slots=3)
    assert (a.first_slot, b.first_slot) == (0, 2)
    for boot, slots, first in (("second", 2, 0), ("third", 3, 5)):
        mesh.unlink(a)
        a = mesh.join("a", slots, boot=boot)
        assert a.first_slot == first and len(mesh.core.nodes) == 2


def test_a_change_of_slots_is_passed_on_and_keeps_their_numbers_unique():
    mesh = Mesh()
    a, b, c = (mesh.join(name, source=mesh.list_source(name)) for name in "abc")
    mesh.join("joined", slots=1).first_slot = 0
    for node in (a, b, c):
        node.peer.take(m.Engage)
    peers = [a.peer, b.peer, c.peer]
    mesh.unlink(b)
    a.source.slots, b.source.slots, c.source.slots = (lambda _: 1), (lambda _: 2), (lambda _: 4)
    mesh.core.recount_slots()
    assert [[engage[3:5] for engage in peer.take(m.Engage)] for peer in peers] == [[(1, 0)], [], [(4, 4)]]
    mesh.tell(a, m.Inventory("s", 0.0, [], []))
    b.source.slots = lambda _: 3
    mesh.core.recount_slots()
    assert (b.slots, b.first_slot) == (3, 8) and a.up


def test_a_retired_node_that_dials_again_shares_no_slot_numbers():
    mesh = Mesh()
    mesh.join("a")
    mesh.core.retire(mesh.join("b"))
    assert mesh.join("b").first_slot == 2


def test_a_full_mesh_forgets_the_joined_node_that_has_been_lost_longest():
    mesh = Mesh(max_nodes=5)
    holder = mesh.join("holder")
    mesh.submit(requeue=False)
    listed, first, second, cut = mesh.join("listed", source=mesh.list_source("l")), *map(mesh.join, "12c")
    for node in (holder, listed, first, second):
        mesh.unlink(node)
        mesh.wait(8)
    mesh.unlink(cut)
    mesh.join("3")
    assert mesh.recorder.removed_nodes == [first]
    mesh.greet("2")
    with pytest.raises(JobmeshError, match="5 nodes"):
        mesh.join("4")
    assert mesh.join("c", boot="its successor").up


def test_a_node_that_cannot_be_reached_is_told_of_once_and_so_is_its_return():
    mesh = Mesh()
    source = mesh.list_source("a")
    for reason in ("refused", "refused", "timed out"):
        mesh.core.unreachable(source, reason)
    node = mesh.join(source=source)
    mesh.unlink(node)
    for reason in ("no route", "refused"):
        mesh.core.unreachable(source, reason)
    problems = ["refused", "timed out", None, "no route"]
    assert mesh.notices == [f"cannot reach agent://a: {problem}" if problem else "a is up" for problem in problems]
    source.departing, source.problem = True, ""
    mesh.core.unreachable(source, "refused")
    assert len(mesh.notices) == 4 and mesh.greet(source=source).draining


def test_a_node_that_the_journal_recalls_is_known_by_its_facts_before_it_is_reached():
    mesh = Mesh()
    node = Node("a", m.Facts("a", "boot", 4, resources=(("gpus", 1),), groups=["x"]), None)
    mesh.registry.by_boot["boot"] = mesh.registry.by_name["a"] = node
    mesh.submit(cpus=4, resources=(("gpus", 1),), nodes=("@x",))
    assert mesh.notices == ["tasks are waiting: no node that could run it is available (a is lost)"]


def test_a_node_stays_drained_under_a_new_agent():
    mesh = Mesh()
    mesh.core.drain("a", True)
    mesh.join()
    assert not mesh.submit().active


def test_a_killed_agent_is_told_of_and_so_is_its_return():
    mesh, node, _, _ = running_task(listed=True)
    mesh.unlink(node, dead=True)
    assert mesh.notices[0] == "lost a: killed; 1 of its tasks had started" and node.source.parted
    mesh.rejoin(node)
    assert mesh.notices[-1] == "a is up" and not node.source.parted


@pytest.mark.parametrize("case", ["no jobs", "drained", "cut off before", "idle"])
def test_the_loss_of_a_node_is_told_only_if_it_matters(case):
    mesh = Mesh()
    node, _ = mesh.join("a"), mesh.join("b")
    mesh.submit(tasks=int(case != "no jobs"), nodes=("b",))
    mesh.core.drain("a", case == "drained")
    if case == "cut off before":
        mesh.unlink(node)
    mesh.unlink(node, dead=True)
    assert mesh.notices == ["lost a: killed"] * (case == "idle")


def test_a_dismissed_agent_blames_no_task_and_gives_back_those_that_it_had_not_started():
    mesh = Mesh()
    node = mesh.join()
    job, peer = mesh.submit(tasks=2, requeue=False), node.peer
    for _ in range(2):
        mesh.core.dismiss(node, "enough")
    assert peer.take(m.Dismiss) == [m.Dismiss("enough", False)] and node.draining
    mesh.tell(node, m.Leaving([(job.id, 0), (99, 0)]))
    node.dismissal = ""
    mesh.core.dismiss(node, "again")
    assert [(result.task, result.outcome) for result in mesh.results(job)] == [(0, LOST)]
    assert job.tasks[1].attempt == 0 and mesh.recorder.charges == [Charge.NONE] and peer.dropped
    assert mesh.notices[0] == "lost a: enough; 1 of its tasks had started"


def test_an_agent_that_leaves_before_it_is_reconciled_may_have_run_what_it_was_sent():
    mesh = Mesh()
    node = mesh.join()
    job = mesh.submit(requeue=False)
    mesh.greet()
    mesh.tell(node, m.Leaving())
    assert job.failed


def test_a_joined_node_that_has_left_stays_listed_only_to_stand_for_its_group():
    mesh = Mesh()
    nodes = [mesh.join("a", groups=["x"]), mesh.join("b", groups=["x"]), mesh.join("c", groups=["x", "y"])]
    nodes.append(mesh.join("d"))
    for node in (nodes[0], nodes[2], nodes[1], nodes[3]):
        mesh.tell(node, m.Leaving())
    assert list(mesh.registry.by_name) == ["c"] and nodes[2].problem == "its agent was stopped"


def test_a_joined_node_can_be_removed_once_its_tasks_are_suspended():
    mesh, node, job, task = running_task()
    linked, listed = mesh.join("linked", groups=["x"]), mesh.join("listed", source=mesh.list_source("l"))
    mesh.core.remove_node(linked.name)
    mesh.tell(linked, m.Leaving())
    mesh.core.drain("listed", True)
    mesh.unlink(listed)
    mesh.core.remove_node(listed.name)
    mesh.unlink(node)
    with pytest.raises(JobmeshError, match="drain it"):
        mesh.core.remove_node(node.name)
    mesh.wait(8)
    mesh.core.remove_node(node.name)
    assert list(mesh.core.nodes) == [listed] and task.node is None and job.unfinished
    assert mesh.recorder.charges == [Charge.NONE]


def test_a_node_is_forgotten_once_it_is_lost_and_no_longer_listed():
    mesh = Mesh()
    node = mesh.join(source=mesh.list_source("a"))
    mesh.unlink(node)
    mesh.wait(8)
    assert mesh.core.nodes and not mesh.notices
    mesh.registry.sources.clear()
    mesh.wait(1)
    assert not mesh.core.nodes
