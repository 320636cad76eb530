"""Nodes that go silent and return, on the controller's core alone."""

import pytest

from jobmesh.controller.core.model import Charge
from jobmesh.protocols.heartbeats import MOST_PATIENCE_SECONDS
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import EXITED, LOST
from tests.support.cores import Mesh, key_of, running_task


@pytest.mark.parametrize(("age", "timeout", "patience"), [(0, None, 7), (200, None, 20), (200, 3.0, 3), (0, 30.0, 30)])
def test_a_task_moves_just_when_the_patience_that_its_age_has_earned_is_over(age, timeout, patience):
    mesh, node, _, task = running_task(timeout)
    mesh.wait(0.3)
    mesh.wait(age + 1)
    spare = mesh.join("spare")
    granted = node.peer.take(m.Echo)[-1].patience
    assert granted == pytest.approx(patience, abs=0.2)
    mesh.wait(granted - 0.01, silent=[node])
    assert task.node is node
    mesh.wait(0.02, silent=[node])
    assert task.node is spare
    assert mesh.notices == [f"no word from a for {patience} s (it has gone silent): its tasks may move"]


def test_no_lease_outgrows_what_the_journal_holds_and_the_journal_is_seldom_written():
    mesh, node, _, task = running_task()
    mesh.recorder.uncommitted = []
    mesh.wait(100)
    assert node.peer.take(m.Echo)[-1].patience == 7
    for callback in mesh.recorder.uncommitted:
        callback()
    mesh.recorder.uncommitted = None
    mesh.recorder.changed_nodes.clear()
    mesh.wait(3500)
    assert node.peer.take(m.Echo)[-1].patience == node.lease.recorded_patience == MOST_PATIENCE_SECONDS
    assert 10 < len(mesh.recorder.changed_nodes) < 30
    mesh.end(task)
    mesh.wait(2)
    assert node.lease.recorded_patience == node.lease.stored_patience == 7


def test_a_fixed_patience_is_stored_once_and_granted_at_once():
    mesh = Mesh(node_timeout=30.0)
    mesh.recorder.uncommitted = []
    node = mesh.join()
    mesh.recorder.changed_nodes.clear()
    mesh.wait(5)
    assert node.lease.patience == node.lease.recorded_patience == 30 and not mesh.recorder.changed_nodes


def test_no_long_lease_is_granted_while_a_short_one_is_being_stored():
    mesh, node, _, task = running_task()
    mesh.wait(200)
    mesh.recorder.uncommitted = stored = []
    mesh.wait(50)
    mesh.end(task)
    mesh.wait(30)
    assert node.lease.stored_patience == 7
    stored[0]()
    assert node.lease.stored_patience == 7


def test_a_long_lease_counts_until_the_node_has_reported_a_shorter_one():
    mesh, node, _, task = running_task()
    mesh.wait(200)
    long_lease = node.peer.echoed
    mesh.end(task)
    for _ in range(5):
        mesh.wait(1, silent=[node])
        mesh.tell(node, m.Beat(mesh.now, long_lease, 0.0))
    assert node.lease.deadline == 220 and node.lease.recorded_patience >= 20
    mesh.unlink(node)
    mesh.rejoin(node)
    assert node.lease.deadline == 220 and node.lease.recorded_patience >= 20


def test_a_lease_counts_until_its_node_has_reported_the_one_that_came_with_resume():
    mesh, node, _, _ = running_task()
    node.lease.deadline, node.lease.grants = 300.0, [(-1.0, 300.0)]  # as after a restart
    mesh.wait(1, silent=[node])
    mesh.rejoin(node)
    mesh.tell(node, m.Beat(2.0, 0.5, 0.0))
    assert node.lease.deadline == 300
    mesh.tell(node, m.Beat(3.0, 1.0, 0.0))
    assert node.lease.deadline == 8


@pytest.mark.parametrize("timeout", [None, 3.0])
def test_a_stall_of_the_controller_gives_each_node_a_new_patience(timeout):
    mesh, node, _, _ = running_task(timeout)
    mesh.wait((timeout or 7) - 1, silent=[node])
    mesh.now += 1.6
    mesh.flush()
    mesh.wait((timeout or 7) - 0.1, silent=[node])
    assert node.up
    mesh.wait(0.2, silent=[node])
    assert node.expired


def test_a_node_whose_bytes_still_come_is_not_silent_though_its_beats_queue_behind_them():
    mesh, node, _, _ = running_task()
    for _ in range(60):
        mesh.wait(1, silent=[node])
        mesh.core.heard_from(node, mesh.now)
    mesh.wait(5.9, silent=[node])
    assert node.up
    mesh.wait(0.2, silent=[node])
    assert node.expired


def test_no_node_is_blamed_while_the_journal_keeps_it_from_being_engaged():
    mesh, node, _, _ = running_task()
    mesh.unlink(node)
    mesh.greet()
    mesh.core.set_pause("the disk is full")
    mesh.wait(60)
    mesh.core.set_pause("")
    mesh.wait(5)
    assert not node.expired and not mesh.notices


def test_a_silent_node_that_beats_again_is_reconciled_and_keeps_its_task():
    mesh, node, _, task = running_task()
    mesh.wait(8, silent=[node])
    node.peer.sent.clear()
    for _ in range(2):
        mesh.tell(node, m.Beat(mesh.now, 0.0, 0.0))
    mesh.report(node, ended=[(*key_of(task), EXITED, 0, 1.0, 0.0, 0, "", b"")])
    assert [type(message) for message in node.peer.sent] == [m.Engage] and task.running
    mesh.tell(node, m.Inventory("s", mesh.now, [(*key_of(task), 8.0)], []))
    mesh.unlink(node)
    mesh.rejoin(node)
    mesh.join("spare")
    assert task.attempt == 1 and mesh.notices.count("a is up") == 1 and not node.problem


def test_a_no_requeue_task_waits_for_its_node_until_a_new_agent_has_its_name():
    mesh, node, job, _ = running_task(requeue=False)
    mesh.unlink(node)
    mesh.wait(100)
    assert mesh.notices == ["no word from a for 7 s (cut): its tasks wait for it"] and job.unfinished
    mesh.join(boot="second")
    reason = "the agent on a was replaced by a new one, and the task must not run twice"
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(LOST, reason)]
    assert mesh.recorder.removed_nodes == [node] and mesh.recorder.charges == [Charge.NONE]


def test_a_nodes_session_and_its_loss_are_recorded():
    mesh, node, _, _ = running_task()
    mesh.submit(requeue=False)
    for event in (lambda: mesh.rejoin(node, "new"), lambda: mesh.wait(8, silent=[node])):
        mesh.recorder.changed_nodes.clear()
        event()
        assert mesh.recorder.changed_nodes == [node]
    assert mesh.notices[0].endswith("may move") and node.heard == 0
    mesh.tell(node, m.Beat(mesh.now, 0.0, 0.0))
    assert node.heard == 8


def test_a_node_is_not_given_up_before_its_patience_is_over_or_while_it_has_a_link():
    mesh, node, job, _ = running_task(listed=True, requeue=False)
    mesh.unlink(node)
    new = mesh.join(boot="second", source=node.source)
    mesh.wait(6)
    assert job.unfinished
    mesh.registry.sources.clear()
    mesh.wait(9, silent=[new])
    assert list(mesh.core.nodes) == [new] and job.failed
    mesh.tell(new, m.Inventory("s", mesh.now, [], []))
    mesh.unlink(new)
    assert mesh.core.nodes


def test_a_node_that_never_answered_is_given_up_once_its_link_is_gone():
    mesh = Mesh()
    node = mesh.greet()
    mesh.wait(20)
    assert not node.expired
    mesh.unlink(node)
    assert node.expired and not node.engaging
