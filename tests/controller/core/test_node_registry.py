"""Nodes that come, go silent and return, on the controller's core alone."""

import pytest

from jobmesh.controller.core import node_registry
from jobmesh.controller.core.model import NO_CHARGE, RUNNING, Node
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.census import Census
from jobmesh.protocols.messages.tasks import BROKEN, EXITED, LOST, STDOUT
from tests.support.cores import Mesh, key_of


def running_task(node_timeout=None, listed=False, **profile):
    mesh = Mesh(node_timeout=node_timeout)
    node = mesh.join(source=mesh.list_source("a") if listed else None)
    job = mesh.submit(**profile)
    mesh.start(node)
    return mesh, node, job, job.tasks[0]


# Greetings.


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
    assert list(mesh.scheduler.nodes) == [old] and task.node is old and old.up


@pytest.mark.parametrize("living", [[], [1]])
def test_a_task_moves_at_once_if_the_next_agent_has_seen_that_nothing_of_it_is_left(living):
    mesh = Mesh()
    old = mesh.join(census=Census("here", 1, 0.0, []))
    task = mesh.submit().tasks[0]
    mesh.unlink(old)
    new = mesh.join(boot="second", census=Census("here", 2, 1.0, living))
    assert task.node is (old if living else new) and ("lost a: its agent has died" in mesh.notices) == (not living)
    while new.tasks:
        mesh.end_one(new)
    mesh.unlink(new)
    mesh.notices.clear()
    mesh.join(boot="third", census=Census("here", 3, 2.0, living))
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
        assert a.first_slot == first and len(mesh.scheduler.nodes) == 2


def test_a_change_of_slots_is_passed_on_and_keeps_their_numbers_unique():
    mesh = Mesh()
    a, b, c = (mesh.join(name, source=mesh.list_source(name)) for name in "abc")
    mesh.join("joined", slots=1).first_slot = 0
    for node in (a, b, c):
        node.peer.take(m.Engage)
    peers = [a.peer, b.peer, c.peer]
    mesh.unlink(b)
    a.source.slots, b.source.slots, c.source.slots = (lambda _: 1), (lambda _: 2), (lambda _: 4)
    mesh.registry.recount_slots()
    assert [[engage[3:5] for engage in peer.take(m.Engage)] for peer in peers] == [[(1, 0)], [], [(4, 4)]]
    mesh.tell(a, m.Holding("s", 0.0, [], []))
    b.source.slots = lambda _: 3
    mesh.registry.recount_slots()
    assert (b.slots, b.first_slot) == (3, 8) and a.up


def test_a_full_mesh_forgets_the_joined_node_that_has_been_lost_longest(monkeypatch):
    monkeypatch.setattr(node_registry, "MAX_NODES", 5)
    mesh = Mesh()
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
        mesh.registry.unreachable(source, reason)
    node = mesh.join(source=source)
    mesh.unlink(node)
    for reason in ("no route", "refused"):
        mesh.registry.unreachable(source, reason)
    problems = ["refused", "timed out", None, "no route"]
    assert mesh.notices == [f"cannot reach agent://a: {problem}" if problem else "a is up" for problem in problems]
    source.departing, source.problem = True, ""
    mesh.registry.unreachable(source, "refused")
    assert len(mesh.notices) == 4 and mesh.greet(source=source).draining


def test_a_node_that_the_journal_recalls_is_known_by_its_facts_before_it_is_reached():
    mesh = Mesh()
    node = mesh.registry.enrol(Node("a", m.Facts("a", "boot", 4, resources=(("gpus", 1),), groups=["x"]), None))
    mesh.registry.by_name["a"] = node
    mesh.submit(cpus=4, resources=(("gpus", 1),), nodes=("@x",))
    assert mesh.notices == ["tasks are waiting: no node that could run it is available (a is lost)"]


def test_a_node_stays_drained_under_a_new_agent():
    mesh = Mesh()
    mesh.registry.drain("a", True)
    mesh.join()
    assert not mesh.submit().active


# Patience.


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
    assert node.peer.take(m.Echo)[-1].patience == node.recorded_patience == m.MOST_PATIENCE_SECONDS
    assert 10 < len(mesh.recorder.changed_nodes) < 30
    mesh.end(task)
    mesh.wait(2)
    assert node.recorded_patience == node.stored_patience == 7


def test_a_fixed_patience_is_stored_once_and_granted_at_once():
    mesh = Mesh(node_timeout=30.0)
    mesh.recorder.uncommitted = []
    node = mesh.join()
    mesh.recorder.changed_nodes.clear()
    mesh.wait(5)
    assert node.patience == node.recorded_patience == 30 and not mesh.recorder.changed_nodes


def test_no_long_lease_is_granted_while_a_short_one_is_being_stored():
    mesh, node, _, task = running_task()
    mesh.wait(200)
    mesh.recorder.uncommitted = stored = []
    mesh.wait(50)
    mesh.end(task)
    mesh.wait(30)
    assert node.stored_patience == 7
    stored[0]()
    assert node.stored_patience == 7


def test_a_long_lease_counts_until_the_node_has_reported_a_shorter_one():
    mesh, node, _, task = running_task()
    mesh.wait(200)
    long_lease = node.peer.echoed
    mesh.end(task)
    for _ in range(5):
        mesh.wait(1, silent=[node])
        mesh.tell(node, m.Beat(mesh.now, long_lease, 0.0))
    assert node.deadline == 220 and node.recorded_patience >= 20
    mesh.unlink(node)
    mesh.rejoin(node)
    assert node.deadline == 220 and node.recorded_patience >= 20


def test_a_lease_counts_until_its_node_has_reported_the_one_that_came_with_resume():
    mesh, node, _, _ = running_task()
    node.deadline, node.grants = 300.0, [(-1.0, 300.0)]  # as after a restart
    mesh.wait(1, silent=[node])
    mesh.rejoin(node)
    mesh.tell(node, m.Beat(2.0, 0.5, 0.0))
    assert node.deadline == 300
    mesh.tell(node, m.Beat(3.0, 1.0, 0.0))
    assert node.deadline == 8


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
        mesh.registry.heard_from(node, mesh.now)
    mesh.wait(5.9, silent=[node])
    assert node.up
    mesh.wait(0.2, silent=[node])
    assert node.expired


def test_no_node_is_blamed_while_the_journal_keeps_it_from_being_engaged():
    mesh, node, _, _ = running_task()
    mesh.unlink(node)
    mesh.greet()
    mesh.scheduler.pause = "the disk is full"
    mesh.wait(60)
    mesh.scheduler.pause = ""
    mesh.wait(5)
    assert not node.expired and not mesh.notices


def test_a_silent_node_that_beats_again_is_reconciled_and_keeps_its_task():
    mesh, node, _, task = running_task()
    mesh.wait(8, silent=[node])
    node.peer.sent.clear()
    for _ in range(2):
        mesh.tell(node, m.Beat(mesh.now, 0.0, 0.0))
    mesh.report(node, ended=[(*key_of(task), EXITED, 0, 1.0, 0.0, 0, "", b"")])
    assert [type(message) for message in node.peer.sent] == [m.Engage] and task.state is RUNNING
    mesh.tell(node, m.Holding("s", mesh.now, [(*key_of(task), 8.0)], []))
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
    assert mesh.recorder.removed_nodes == [node] and mesh.recorder.charges == [NO_CHARGE]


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
    assert list(mesh.scheduler.nodes) == [new] and job.failed
    mesh.tell(new, m.Holding("s", mesh.now, [], []))
    mesh.unlink(new)
    assert mesh.scheduler.nodes


def test_a_node_that_never_answered_is_given_up_once_its_link_is_gone():
    mesh = Mesh()
    node = mesh.greet()
    mesh.wait(20)
    assert not node.expired
    mesh.unlink(node)
    assert node.expired and not node.engaging


# Ends.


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
    mesh.registry.drain("a", case == "drained")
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
    assert job.tasks[1].attempt == 0 and mesh.recorder.charges == [NO_CHARGE] and peer.dropped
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
    mesh.registry.remove(linked)
    mesh.tell(linked, m.Leaving())
    mesh.registry.drain("listed", True)
    mesh.unlink(listed)
    mesh.registry.remove(listed)
    mesh.unlink(node)
    with pytest.raises(JobmeshError, match="drain it"):
        mesh.registry.remove(node)
    mesh.wait(8)
    mesh.registry.remove(node)
    assert list(mesh.scheduler.nodes) == [listed] and task.node is None and job.unfinished
    assert mesh.recorder.charges == [NO_CHARGE]


def test_a_node_is_forgotten_once_it_is_lost_and_no_longer_listed():
    mesh = Mesh()
    node = mesh.join(source=mesh.list_source("a"))
    mesh.unlink(node)
    mesh.wait(8)
    assert mesh.scheduler.nodes and not mesh.notices
    mesh.registry.sources.clear()
    mesh.wait(1)
    assert not mesh.scheduler.nodes


# Reconciling.


@pytest.mark.parametrize(
    ("session", "news", "attempt"), [("s", None, 1), ("new", None, 2), ("s", "start", 2), ("s", "output", 2)]
)
def test_an_attempt_that_a_node_does_not_hold_counts_as_unsent_only_if_it_cannot_have_run(session, news, attempt):
    mesh = Mesh()
    node = mesh.join()
    task = mesh.submit().tasks[0]
    mesh.start(node, int(news == "start"))
    task.offsets = {STDOUT: 1} if news == "output" else None  # as after a restart
    mesh.unlink(node)
    mesh.rejoin(node, session, held=[])
    assert task.attempt == attempt and set(mesh.recorder.charges) <= {NO_CHARGE}


def test_a_node_that_returns_gives_the_ages_of_its_tasks():
    mesh = Mesh()
    node = mesh.join(slots=3)
    job = mesh.submit(tasks=3)
    mesh.unlink(node)
    mesh.greet(slots=3)
    mesh.tell(node, m.Holding("s", 0.0, [(1, 0, 1, 500.0), (1, 1, 1, 5.0), (1, 2, 1, None)], [job.id, 9]))
    mesh.wait(2)
    assert node.peer.take(m.Echo)[-1].patience == pytest.approx(50.2) and len(node.running) == 2
    assert node.peer.take(m.Release) == [m.Release(9, None)]


def test_a_node_that_keeps_something_of_a_job_from_an_earlier_controller_is_told_of_its_end():
    mesh = Mesh()
    job = mesh.submit(tasks=0, sealed=False)
    node = mesh.greet()
    mesh.tell(node, m.Holding("s", 0.0, [], [job.id]))
    mesh.cancel(job)
    assert node.peer.take(m.Release) == [m.Release(job.id, None)]


# Reports.


def test_news_of_an_earlier_attempt_is_ignored():
    mesh, node, job, task = running_task(retries=1)
    old = key_of(task)
    mesh.end(task, 1)
    mesh.tell(node, m.Output(*old, STDOUT, 0, b"late"))
    mesh.report(node, started=[old], ended=[(*old, EXITED, 0, 1.0, 0.0, 0, "", b"")], returned=[old])
    mesh.tell(node, m.Output(9, 9, 1, STDOUT, 0, b"of no task"))
    mesh.report(node, started=[(9, 9, 1)], returned=[(9, 9, 1)])
    assert task.attempt == 2 and not node.running and not mesh.results(job) and not mesh.events(m.Output)
    assert len(node.peer.take(m.Assign)) == 2


def test_output_announces_the_start_and_must_leave_no_gap():
    mesh = Mesh()
    node = mesh.join()
    task = mesh.submit().tasks[0]
    mesh.tell(node, m.Output(*key_of(task), STDOUT, 0, b"ab"))
    assert task.state is RUNNING
    mesh.report(node, started=[key_of(task)], returned=[key_of(task)])
    assert mesh.events(c.Started) == [c.Started(1, "a", [0])] and task.state is RUNNING
    with pytest.raises(JobmeshError, match="does not continue"):
        mesh.tell(node, m.Output(*key_of(task), STDOUT, 3, b"d"))


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_task_whose_output_cannot_be_kept_is_killed_and_never_counts_as_a_success(is_cancelled):
    def refuse(job, event):
        raise JobmeshError("the disk is full")

    mesh, node, job, task = running_task()
    mesh.cancel(job, [0] * is_cancelled)
    mesh.recorder.publish = refuse
    for offset in (0, 1):
        mesh.tell(node, m.Output(*key_of(task), STDOUT, offset, b"a"))
    del mesh.recorder.publish
    mesh.end(task)
    assert node.peer.take(m.Stop)[-1].grace == 0
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(BROKEN, "the disk is full")]


def test_chatter_is_passed_on_with_its_node_while_its_job_lives():
    mesh, node, job, _ = running_task()
    for id in (job.id, 9):
        mesh.tell(node, m.JobOutput(id, STDOUT, b"hello"))
    assert mesh.events(m.JobOutput) == [m.JobOutput(job.id, STDOUT, b"hello", "a")]


def test_output_is_confirmed_at_once_and_results_in_passing():
    mesh, node, _, task = running_task()
    for number in (2, 3):
        mesh.report(node, number=number)
    assert not node.peer.take(m.Stored)
    mesh.wait(2)
    mesh.tell(node, m.Output(*key_of(task), STDOUT, 0, b"a"))
    for number in (4, 5, 64):
        mesh.report(node, number=number)
    for number, count in ((65, 256), (66, 257)):
        mesh.report(node, ended=[(9, 0, 1, EXITED, 0, 1.0, 0.0, 0, "", b"")] * count, number=number)
    mesh.registry.back_pressured = True
    mesh.report(node, number=128)
    assert [stored.report for stored in node.peer.take(m.Stored)] == [3, 4, 64, 66]


def test_a_report_is_not_confirmed_on_a_later_link():
    mesh, node, _, _ = running_task()
    mesh.unlink(node)
    mesh.rejoin(node)
    mesh.wait(2)
    assert not node.peer.take(m.Stored)
