"""Nodes that fail what succeeds elsewhere, on the controller's core alone."""

import pytest

from jobmesh.controller.core.saved_state import AttemptRow, JobRow, SavedJob
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import BROKEN, UNFIT, Profile
from tests.support.cores import Mesh

SUSPICION = "all 8 tasks that ran there failed, and none has elsewhere"


def two_nodes(**profile):
    mesh = Mesh()
    bad, good = mesh.join("bad", slots=1), mesh.join("good", slots=1)
    return mesh, bad, good, mesh.submit(tasks=100, **profile)


def end(mesh, node, *codes):
    for code in codes:
        mesh.end_one(node, code)


@pytest.mark.parametrize("successes", [0, 1])
def test_a_node_is_benched_at_its_eighth_failure_while_another_is_at_work_without_one(successes):
    mesh, bad, good, job = two_nodes()
    end(mesh, good, *[0] * successes)
    end(mesh, bad, *[1] * 7)
    assert not job.benched
    end(mesh, bad, 1)
    assert job.benched == {"bad": SUSPICION} and not bad.tasks and not mesh.notices
    mesh.wait(2)
    assert mesh.notices == [f"bad gets no more of this job's tasks: {SUSPICION}"]


@pytest.mark.parametrize(("here", "there"), [([0], []), ([], [1]), ([], [0, 1]), ([], [0, 1, 0])])
def test_no_node_is_benched_for_tasks_that_are_flaky(here, there):
    mesh, bad, good, job = two_nodes()
    end(mesh, good, *there)
    end(mesh, bad, *here, *[1] * 10)
    assert not job.benched


def test_a_node_that_is_alone_at_work_is_not_benched_and_gets_tasks_prefetched_after_a_while():
    mesh = Mesh()
    node, other = mesh.join("a", slots=1), mesh.join("b", slots=1)
    job = mesh.submit(tasks=100)
    mesh.core.drain("b", True)
    mesh.answer_recall(other)
    for _ in range(9):
        assert len(node.tasks) == 1
        mesh.end_one(node, 1, 0.001)
    assert len(node.tasks) > 1 and not job.benched


@pytest.mark.parametrize(("successes", "is_let_go"), [(0, True), (7, True), (8, False)])
def test_a_suspect_is_let_go_if_the_other_node_soon_fails_too(successes, is_let_go):
    mesh, bad, good, job = two_nodes()
    end(mesh, bad, *[1] * 8)
    end(mesh, good, *[0] * successes, 1)
    mesh.wait(2)
    assert bool(bad.tasks) == is_let_go == (not job.benched) == (not mesh.notices)
    assert not job.suspects


def test_a_suspect_is_let_go_when_a_task_succeeds_there():
    mesh = Mesh()
    bad, _ = mesh.join("bad", slots=3), mesh.join("good")
    job = mesh.submit(tasks=100)
    end(mesh, bad, *[1] * 9)
    assert job.benched == {"bad": SUSPICION} and bad.recalls.asked
    end(mesh, bad, 0)
    assert not job.benched


def test_a_benching_is_told_before_the_job_finishes():
    mesh, bad, good, job = two_nodes()
    end(mesh, bad, *[1] * 8)
    mesh.cancel(job)
    end(mesh, good, 0)
    assert len(mesh.notices) == 1


def test_a_benched_node_still_gets_other_jobs_and_tasks_that_have_nowhere_else_to_go():
    mesh, bad, _, job = two_nodes(sealed=False)
    end(mesh, bad, *[1] * 8)
    assert mesh.submit().active
    end(mesh, bad, 0)
    mesh.core.edit_job(job, c.Define(1, Profile(nodes=("bad",))))
    mesh.core.edit_job(job, c.Add([(100, 1, b"", (), ())]))
    mesh.flush()
    assert list(bad.tasks) == [(1, 100)]


def test_a_node_is_not_blamed_for_tasks_that_are_pinned_to_it():
    mesh, bad, good, job = two_nodes(sealed=False)
    mesh.core.edit_job(job, c.Define(1, Profile(nodes=("bad",), priority=1)))
    mesh.core.edit_job(job, c.Add([(number, 1, b"", (), ()) for number in range(100, 120)]))
    end(mesh, good, 0)
    end(mesh, bad, *[1] * 10)
    assert not job.benched


@pytest.mark.parametrize("recovers", [False, True])
def test_a_node_is_benched_once_three_of_its_failures_have_succeeded_elsewhere(recovers):
    mesh, bad, good, job = two_nodes(retries=1)
    end(mesh, bad, 0, 1, 1, 1, *[0] * recovers)
    end(mesh, good, 0, 0, 0)
    assert not job.benched
    end(mesh, good, 0)
    assert job.benched == ({} if recovers else {"bad": "3 tasks that failed there then succeeded elsewhere"})
    assert len(mesh.notices) == len(job.benched)


def test_a_node_that_fails_often_itself_outdoes_no_other():
    mesh, bad, good, job = two_nodes(retries=1)
    end(mesh, bad, 0, 1, 1, 1, 1, 1)
    end(mesh, good, 0, 0, 0, 1, 0, 0)
    assert not job.benched


def test_resuming_a_node_ends_its_benching_and_its_record():
    mesh, bad, _, job = two_nodes()
    end(mesh, bad, *[1] * 8)
    mesh.core.drain("bad", False)
    mesh.flush()
    assert bad.tasks
    end(mesh, bad, *[1] * 7)
    assert not job.benched and not job.suspects


def test_a_failed_set_up_moves_the_task_unblamed_and_fails_the_job_only_when_no_node_is_left():
    mesh, bad, good, job = two_nodes()
    mesh.end_one(bad, 126, outcome=UNFIT, reason="no such module")
    assert mesh.notices == ["bad gets no more of this job's tasks: no such module"]
    assert not bad.tasks and not mesh.results(job)
    mesh.unlink(good)
    assert not mesh.results(job)
    mesh.rejoin(good)
    mesh.end_one(good, 126, outcome=UNFIT, reason="no such module")
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(BROKEN, "no such module")] * 100


def as_saved(mesh, job, tasks):
    """What the journal would hold of a job of `Mesh.submit`."""
    row = JobRow(job.id, "", b"", 0.0, job.first_start, None, 1, 0, 0, tasks, 0, job.failed, 0, None, None, 0)
    edits = [c.Open(job.spec), c.Define(0, Profile()), c.Add([(number, 0, b"", (), ()) for number in range(tasks)])]
    attempts = [
        AttemptRow(job.id, r.task, 1, 0, r.node, None, None, r.outcome, r.code, 0, 0, 0, 0, None, 1, 1)
        for r in sorted(mesh.results(job))
    ]
    return SavedJob(row, edits, attempts, [], [])


def test_a_retry_of_a_live_job_gives_its_waiting_tasks_to_the_node_that_was_benched():
    mesh, bad, _, job = two_nodes()
    end(mesh, bad, *[1] * 8)
    assert job.benched and not bad.tasks
    assert mesh.core.retry(as_saved(mesh, job, 100), mesh.now) == 8 and mesh.flush_requested
    mesh.flush()
    assert not job.benched and bad.tasks
