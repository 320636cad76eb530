"""The controller's core alone, with agents that joined: lifted leases, slow beats and a full list."""

import pytest

from jobmesh.controller import roster as roster_module
from jobmesh.controller.core import ControllerCore
from jobmesh.controller.store import Transient
from jobmesh.protocols import messages as m
from jobmesh.protocols import orders as o
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.tasks import JobSpec, Profile


class Peer(list):
    send = send_ahead = drop = list.append

    def all(self, kind):
        return [message for message in self if type(message) is kind]


class Mesh:
    def __init__(self):
        self.now, self.ledger = 100.0, Transient()
        self.core = ControllerCore(self.ledger, lambda job, text: None, "c", standing=True)
        self.roster = self.core.roster

    def join(self, name, boot, host="host"):
        node = self.roster.greeted(Peer(), m.Facts(name, boot, 1, host=host), None, self.now)
        held = [(*key, task.attempt, 1.0) for key, task in node.tasks.items()]
        self.roster.received(node, m.Holding(boot, self.now, held, []), self.now)
        self.core.flush(self.now)
        return node

    def with_a_task(self):
        job = self.core.scheduler.open(1, "token", JobSpec())
        for step in (o.Define(0, Profile()), o.Add([(1, 0, b"", (), ())])):
            self.core.scheduler.apply(job, step)
        return self.join("a", "first")

    def wait(self, seconds, each_second=lambda: None, beating=()):
        for _ in range(seconds):
            self.now += 1
            each_second()
            for node in beating:
                self.roster.received(node, m.Beat(self.now, self.now - 1, 0.0), self.now)
            self.core.flush(self.now)


def test_a_lift_is_stored_before_it_is_sent_and_confirmed_by_a_beat():
    mesh, commits, confirmations = Mesh(), [], []
    node = mesh.with_a_task()
    mesh.ledger.after_commit = commits.append
    mesh.roster.lifts.lift(node, lambda: confirmations.append(mesh.now))
    mesh.wait(1, beating=[node])
    assert node.lifted and [echo.patience for echo in node.peer.all(m.Echo)] == [7.0]
    commits[0]()
    mesh.wait(2, beating=[node])
    assert [echo.patience for echo in node.peer.all(m.Echo)[1:]] == [24 * 3600.0] * 3
    assert confirmations == [103.0] and node.lifted


@pytest.mark.parametrize(
    ("host", "still_dials", "moves"), [("host", False, True), ("host", True, False), ("other", False, False)]
)
def test_a_namesake_takes_over_only_from_an_agent_that_must_be_dead(host, still_dials, moves):
    def dial():
        with pytest.raises(JobmeshError, match="a live node is named a"):
            mesh.join("a", "first")

    mesh = Mesh()
    old = mesh.with_a_task()
    mesh.roster.lifts.lift(old, lambda: None)
    mesh.roster.unlinked(old, "closed", False, mesh.now)
    new = mesh.join("a", "second", host)
    mesh.wait(20, dial if still_dials else lambda: None, beating=[new])
    assert (bool(new.tasks), bool(old.tasks)) == (moves, not moves)


def test_a_node_that_is_gone_makes_room_in_a_full_list(monkeypatch):
    monkeypatch.setattr(roster_module, "MAX_NODES", 3)
    mesh = Mesh()
    for name in "abc":
        node = mesh.join(name, name)
        mesh.now += 1
        if name != "a":
            mesh.roster.unlinked(node, "killed", True, mesh.now)
    mesh.join("d", "d")
    assert list(mesh.roster.by_name) == ["a", "c", "d"]
    mesh.join("e", "e")
    with pytest.raises(JobmeshError, match="which is its limit"):
        mesh.join("f", "f")


def test_a_node_whose_bytes_still_come_is_not_silent_though_its_beats_queue_behind_them():
    mesh = Mesh()
    slow, idle = mesh.with_a_task(), mesh.join("b", "b")
    mesh.wait(60, lambda: mesh.roster.heard_from(slow, mesh.now), beating=[idle])
    assert slow.up and slow.tasks
    mesh.wait(7, beating=[idle])
    assert idle.tasks
