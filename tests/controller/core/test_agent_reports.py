"""What agents say of their attempts, on the controller's core alone."""

import pytest

from jobmesh.controller.core.model import Charge
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import BROKEN, EXITED, STDOUT
from tests.support.cores import Mesh, key_of, running_task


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
    assert task.attempt == attempt and set(mesh.recorder.charges) <= {Charge.NONE}


def test_a_node_that_returns_gives_the_ages_of_its_tasks():
    mesh = Mesh()
    node = mesh.join(slots=3)
    job = mesh.submit(tasks=3)
    mesh.unlink(node)
    mesh.greet(slots=3)
    mesh.tell(node, m.Inventory("s", 0.0, [(1, 0, 1, 500.0), (1, 1, 1, 5.0), (1, 2, 1, None)], [job.id, 9]))
    mesh.wait(2)
    assert node.peer.take(m.Echo)[-1].patience == pytest.approx(50.2) and len(node.running) == 2
    assert node.peer.take(m.Release) == [m.Release(9, None)]


def test_a_node_that_keeps_something_of_a_job_from_an_earlier_controller_is_told_of_its_end():
    mesh = Mesh()
    job = mesh.submit(tasks=0, sealed=False)
    node = mesh.greet()
    mesh.tell(node, m.Inventory("s", 0.0, [], [job.id]))
    mesh.cancel(job)
    assert node.peer.take(m.Release) == [m.Release(job.id, None)]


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
    assert task.running
    mesh.report(node, started=[key_of(task)], returned=[key_of(task)])
    assert mesh.events(c.Started) == [c.Started(1, "a", [0])] and task.running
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
    mesh.core.set_back_pressure(True)
    mesh.report(node, number=128)
    assert [stored.report for stored in node.peer.take(m.Stored)] == [3, 4, 64, 66]


def test_a_report_is_not_confirmed_on_a_later_link():
    mesh, node, _, _ = running_task()
    mesh.unlink(node)
    mesh.rejoin(node)
    mesh.wait(2)
    assert not node.peer.take(m.Stored)
