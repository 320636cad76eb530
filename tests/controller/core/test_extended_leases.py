"""Leases that outlast a standing controller, on the controller's core alone."""

import pytest

from jobmesh.controller.core.model import NEVER
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.heartbeats import MOST_PATIENCE_SECONDS, STANDING_HOLD_SECONDS
from jobmesh.protocols.messages import agent_messages as m
from tests.support.cores import Mesh

EXTENSION_SECONDS = STANDING_HOLD_SECONDS + MOST_PATIENCE_SECONDS


def running_task(reach=None, standing=True):
    mesh = Mesh(standing)
    node = mesh.join(source=reach and mesh.list_source("a", reach), host="one")
    task = mesh.submit().tasks[0]
    mesh.start(node)
    mesh.wait(2)
    return mesh, node, task


def extended_and_away(reach=None):
    """As the next controller finds it, with room elsewhere."""
    mesh, node, task = running_task(reach)
    node.lease.extended_until, node.lease.resumed_at = mesh.recorder.wall_time() + EXTENSION_SECONDS, NEVER
    mesh.unlink(node)
    mesh.join("spare")
    return mesh, node, task


def test_an_extension_is_stored_before_it_is_sent_and_repeated_until_a_beat_confirms_it():
    mesh, node, _ = running_task()
    confirmations, mesh.recorder.uncommitted = [], []
    mesh.recorder.changed_nodes.clear()
    node.peer.sent.clear()
    mesh.core.extend_lease(node, lambda: confirmations.append(mesh.now))
    assert (
        mesh.recorder.changed_nodes == [node]
        and node.lease.extended_until == mesh.recorder.wall_time() + EXTENSION_SECONDS
    )
    mesh.tell(node, m.Beat(2.0, 2.0, 0.0))
    assert node.lease.extended and [echo.patience for echo in node.peer.take(m.Echo)] == [7]
    mesh.recorder.uncommitted.pop()()
    mesh.tell(node, m.Beat(2.0, 2.0, 0.0))
    first, again = node.peer.take(m.Echo)
    assert first == again and first.stamp > 2 and first.patience == STANDING_HOLD_SECONDS and not confirmations
    mesh.wait(1)
    assert confirmations == [3] and node.peer.take(m.Echo) == [m.Echo(3, STANDING_HOLD_SECONDS)]


def test_no_extension_is_sent_on_a_link_that_is_not_reconciled():
    mesh, node, _ = running_task()
    mesh.recorder.uncommitted = []
    mesh.core.extend_lease(node, lambda: None)
    mesh.greet()
    mesh.recorder.uncommitted.pop()()
    mesh.tell(node, m.Beat(3.0, 2.0, 0.0))
    assert not node.peer.take(m.Echo)


@pytest.mark.parametrize(
    ("reach", "standing", "silence", "moves"),
    [("local", True, 0, False), ("local", True, 8, True), ("local", False, 0, True), ("agent", True, 0, True)],
)
def test_only_the_agent_beside_a_standing_controller_extends_its_own_lease(reach, standing, silence, moves):
    mesh, node, task = running_task(reach, standing)
    mesh.wait(silence, silent=[node])
    mesh.unlink(node)
    mesh.join("spare")
    mesh.wait(20)
    assert (task.node is not node) == moves != node.lease.extended


def test_an_extended_attempt_moves_when_the_day_is_over_however_the_wall_clock_jumps():
    mesh, node, task = extended_and_away()
    mesh.wait(20)
    mesh.recorder.wall_time = lambda: 0.0
    for seconds, stays in ((EXTENSION_SECONDS - 22, True), (3, False)):
        mesh.now += seconds
        mesh.flush()
        assert (task.node is node) == stays


def test_a_second_extension_lasts_a_whole_day_too():
    mesh, node, task = running_task("local")
    for _ in range(2):
        mesh.greet(source=node.source)
        mesh.unlink(node)
        mesh.wait(1)
        mesh.now += EXTENSION_SECONDS * 0.75
        mesh.flush()
    assert node.lease.extended and task.node is node


def test_an_extension_ends_once_the_node_has_reported_an_ordinary_lease():
    mesh, node, _ = extended_and_away()
    mesh.wait(1)
    mesh.rejoin(node)
    node.peer.sent.clear()
    mesh.tell(node, m.Beat(mesh.now, 2.5, 0.0))
    assert node.lease.extended and node.peer.take(m.Echo)
    mesh.recorder.changed_nodes.clear()
    mesh.wait(1)
    assert not node.lease.extended and mesh.recorder.changed_nodes == [node]


@pytest.mark.parametrize("reach", [None, "agent"])
@pytest.mark.parametrize("event", ["is removed", "is killed"])
def test_an_extension_ends_at_the_users_word_or_with_proof_of_death(event, reach):
    mesh, node, task = extended_and_away(reach)
    mesh.core.remove_node(node.name) if event == "is removed" else mesh.unlink(node, dead=True)
    mesh.wait(8)
    assert not node.lease.extended and task.node is not node


@pytest.mark.parametrize(
    ("reach", "same_way", "host", "moves"),
    [
        ("agent", True, "two", True),
        ("agent", False, "one", False),
        (None, True, "one", True),
        (None, True, "two", False),
    ],
)
def test_an_extension_ends_when_another_agent_answers_in_the_nodes_place(reach, same_way, host, moves):
    mesh, node, task = extended_and_away(reach)
    mesh.wait(10)
    mesh.greet(source=node.source, host="one")
    mesh.unlink(node)
    mesh.join(boot="second", source=node.source if same_way else None, host=host)
    mesh.wait(6)
    assert reach or task.node is node
    mesh.wait(2)
    assert (task.node is not node) == moves


def test_a_joined_agent_that_still_dials_keeps_its_extension_though_another_has_its_name():
    mesh, node, task = extended_and_away()
    mesh.join(boot="second", host="one")
    for _ in range(20):
        with pytest.raises(JobmeshError, match="a live node is named a"):
            mesh.greet(host="one")
        mesh.wait(1)
    assert task.node is node
