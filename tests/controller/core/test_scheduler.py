"""The life of tasks, on the controller's core alone."""

import pytest

from jobmesh.controller.core import job_commands, scheduler
from jobmesh.controller.core.model import INCOMPLETE_MARK, Charge
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import CANCELLED, EXITED, LOST, SKIPPED, TIMED_OUT, Condition, JobSpec
from tests.support.cores import EPOCH, Mesh, key_of


def one_task(**profile):
    mesh = Mesh()
    node = mesh.join()
    job = mesh.submit(**profile)
    return mesh, node, job, job.tasks[0]


def outcomes(mesh, job):
    return [(result.task, result.outcome) for result in mesh.results(job)]


@pytest.mark.parametrize(("retries", "attempts"), [(0, 1), (2, 3), (-1, 20)])
def test_a_failure_is_tried_again_as_often_as_asked(retries, attempts):
    mesh, node, job, task = one_task(retries=retries)
    mesh.end(task, 0, outcome=TIMED_OUT, reason="too slow")
    while node.tasks and task.attempt < 20:
        mesh.end(task, 3)
    assert task.attempt == attempts and job.failed == (retries >= 0)
    assert set(mesh.recorder.charges) == {Charge.FAILURE}
    reasons = ["too slow", "it ended with status 3 on a"]
    assert [event.reason for event in mesh.events(c.Restarted)][:2] == (reasons if retries else [])


@pytest.mark.parametrize("event", ["fails", "is lost", "is recalled", "is on a silent node"])
def test_a_task_that_starts_again_goes_first(event):
    mesh = Mesh()
    node = mesh.join(slots=2)
    job = mesh.submit(tasks=9, retries=1)
    if event == "fails":
        mesh.end_one(node, 1)
        mesh.end_one(node, 1)
    elif event == "is recalled":
        mesh.core.drain("a", True)
        mesh.answer_recall(node)
    else:
        mesh.unlink(node, dead=event == "is lost")
        mesh.wait(8)
    taker = node if event == "fails" else mesh.join("b")
    assert list(taker.tasks) == [(job.id, 0), (job.id, 1)]


@pytest.mark.parametrize("reason", ["", "out of memory"])
def test_a_failure_says_that_it_was_a_rerun(reason):
    mesh, node, job, task = one_task()
    mesh.unlink(node, dead=True)
    mesh.join("b")
    mesh.end(task, 1, reason=reason)
    rerun = "this was a rerun: an earlier attempt was lost with a, and may have left files"
    assert mesh.results(job)[0].reason == (f"{reason}; {rerun}" if reason else rerun)


@pytest.mark.parametrize("dead", [True, False])
def test_a_task_that_three_nodes_went_down_under_fails_and_had_the_last_to_itself(dead):
    mesh = Mesh()
    job = mesh.submit()
    task = job.tasks[0]
    for name in "abc":
        node = mesh.join(name)
        assert task.node is node and task.cpus == (2 if name == "c" else 1)
        mesh.start(node)
        mesh.unlink(node, dead)
        mesh.wait(8)
    spare = mesh.join("d")
    (result,) = mesh.results(job)
    assert (result.outcome, result.code, result.reason) == (LOST, 1, "its node went down 3 times while it ran: a, b, c")
    assert mesh.recorder.charges == [Charge.LOSS] * 3 and not spare.peer.take(m.Assign)


def test_a_node_is_emptied_for_a_suspect_once_its_turn_has_come():
    mesh = Mesh()
    job = mesh.submit(sealed=False)
    suspect = job.tasks[0]
    for name in "ab":
        node = mesh.join(name)
        mesh.start(node)
        mesh.unlink(node, dead=True)
    mesh.core.edit_job(job, c.Add([(number, 0, b"", (), ()) for number in (997, 998, 999, 1001, 1002)]))
    node = mesh.join("c", slots=3)
    mesh.end_one(node)
    mesh.end_one(node)
    assert list(node.tasks) == [(job.id, 999)]
    mesh.end_one(node)
    assert list(node.tasks.values()) == [suspect]


def test_a_task_that_had_not_started_is_not_blamed_for_its_node_and_is_not_parked_again():
    mesh = Mesh()
    job = mesh.submit()
    for name in "abcd":
        node = mesh.join(name)
        assert node.peer.take(m.Assign)[0].queueable == (name == "a")
        mesh.unlink(node, dead=True)
    assert job.unfinished and mesh.recorder.charges == [Charge.NONE] * 4


@pytest.mark.parametrize(("code", "outcome"), [(0, EXITED), (1, CANCELLED)])
def test_a_task_that_succeeds_as_it_is_cancelled_counts_as_a_success(code, outcome):
    mesh, _, job, task = one_task(retries=3)
    mesh.cancel(job, [0], reason="enough")
    mesh.end(task, code)
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(outcome, "enough" * code)]


def test_the_first_reason_to_stop_a_task_counts_with_the_shortest_grace():
    mesh, node, job, task = one_task()
    for grace, reason in ((5.0, "first"), (1.0, "second"), (3.0, "third")):
        mesh.cancel(job, None, grace, reason)
    assert mesh.recorder.stop_requests[-1] == (CANCELLED, "first", 1.0)
    mesh.unlink(node)
    mesh.rejoin(node)
    assert node.peer.take(m.Stop) == [m.Stop([(job.id, 0)], 1.0)]
    mesh.end(task, -9)
    assert mesh.results(job)[0].reason == mesh.events(c.Finished)[0].reason == "first"


@pytest.mark.parametrize("cancelled_first", [True, False])
@pytest.mark.parametrize(
    ("requeue", "reason", "told"), [(True, "", "it is suspended"), (False, "enough", "enough; it may still be running")]
)
def test_a_task_that_is_cancelled_on_a_silent_node_ends_with_its_patience(cancelled_first, requeue, reason, told):
    mesh, node, job, _ = one_task(requeue=requeue)
    mesh.wait(0 if cancelled_first else 8, silent=[node])
    mesh.cancel(job, [0], reason=reason)
    mesh.wait(8 if cancelled_first else 0, silent=[node])
    (result,) = mesh.results(job)
    assert (result.outcome, result.code, result.node) == (CANCELLED, -9, "a")
    assert result.reason == f"{told} on a, which is silent, and is killed when that returns"


@pytest.mark.parametrize("event", ["dies", "returns it"])
def test_a_cancelled_task_does_not_start_again(event):
    mesh, node, job, task = one_task()
    mesh.cancel(job, [0, 0], reason="enough")
    mesh.unlink(node, dead=True) if event == "dies" else mesh.report(node, returned=[key_of(task)])
    assert [(result.outcome, result.reason) for result in mesh.results(job)] == [(CANCELLED, "enough")]


def test_what_depends_on_a_failure_is_skipped_once_even_if_it_comes_later():
    mesh, _, job, task = one_task(tasks=5, sealed=False, after={1: (0,), 2: (0, 1), 3: (2,), 4: (4,)})
    mesh.end(task, 1)
    mesh.core.edit_job(job, c.Add([(5, 0, b"", (), (4, 3))]))
    mesh.flush()
    assert sorted(outcomes(mesh, job)) == [(0, EXITED), *((number, SKIPPED) for number in (1, 2, 3, 5))]
    assert job.tasks[4].node


@pytest.mark.parametrize("late", [c.Add([(1, 0, b"", (), ())]), c.AddArray([(1, 2, 1)], 0, b"")])
def test_tasks_that_arrive_after_their_job_was_cancelled_cost_the_running_ones_no_grace(late):
    mesh, node, job, task = one_task(sealed=False)
    mesh.cancel(job, None, grace=5.0, reason="enough")
    mesh.core.edit_job(job, late)
    mesh.flush()
    assert node.peer.take(m.Stop) == [m.Stop([(job.id, 0)], 5.0)]
    mesh.end(task, -15)
    assert [finished.cancelled for finished in mesh.events(c.Finished)] == [2]


def test_a_task_that_was_cancelled_while_it_waited_does_not_start_when_its_turn_comes():
    mesh, node, job, task = one_task(tasks=2, sealed=False, after={1: (0,)})
    mesh.cancel(job, [1])
    mesh.end(task)
    assert not node.tasks


def test_a_recall_that_had_to_wait_is_sent_next_and_a_returned_attempt_is_struck_from_the_journal():
    mesh, node, job, first = one_task(tasks=2)
    struck = []
    mesh.recorder.unassigned = struck.append
    for task in job.tasks.values():
        node.recall([task])
    mesh.report(node, returned=[key_of(first)])
    assert struck == [first] and node.peer.take(m.Recall) == [m.Recall([(job.id, 0)]), m.Recall([(job.id, 1)])]


def test_the_dependants_of_a_cancelled_job_count_as_cancelled():
    mesh = Mesh()
    job = mesh.submit(tasks=2, sealed=False, after={1: (0,)})
    mesh.cancel(job)
    assert mesh.events(c.Finished) == [c.Finished(job.id, 0, 0, 2, "", 0)] and not mesh.scheduler.queue.demands


def test_a_cancelled_array_costs_nothing_for_each_task():
    mesh, _, job, _ = one_task(tasks=10**7, array=True)
    mesh.cancel(job, [5])
    mesh.cancel(job)
    assert outcomes(mesh, job) == [(5, CANCELLED)] and job.cancelled == 10**7 - 2


def test_a_job_that_is_cut_short_runs_on_and_says_so():
    mesh, node, job, _ = one_task(sealed=False)
    whole = mesh.submit()
    for each in (job, whole):
        mesh.core.cut_short(each, "its client went")
    mesh.drain(node)
    assert [event.reason for event in mesh.events(c.Finished)] == [f"{INCOMPLETE_MARK}: its client went", ""]


@pytest.mark.parametrize(("kind", "ends"), [("failed", 4), ("succeeded", 3), ("ended", 2)])
def test_a_job_is_held_before_another_task_starts(kind, ends):
    mesh = Mesh()
    node = mesh.join(slots=1)
    job = mesh.submit(JobSpec(hold_after=(kind, 2)), tasks=9)
    for code in (0, 1, 0, 1)[:ends]:
        mesh.cancel(job, [max(job.tasks)])
        assert not job.held
        mesh.end_one(node, code)
    assert job.held and not node.tasks


def withdrawing(mesh, job, numbers):
    answers = []
    mesh.core.withdraw(job, numbers, lambda number, withdrawn: answers.append((number, withdrawn)))
    mesh.flush()
    return answers


def test_only_a_task_that_has_never_started_is_withdrawn():
    mesh = Mesh()
    node = mesh.join(slots=4)
    job = mesh.submit(tasks=9, retries=1)
    mesh.end_one(node, 1)
    mesh.start(node, 1)
    answers = withdrawing(mesh, job, [0, 1, 2, 3, 8, 99])
    assert answers == [(0, False), (1, False), (8, True), (99, False)]
    mesh.report(node, returned=[(job.id, 3, 1)])
    assert answers[4:] == [(3, True), (2, False)] and outcomes(mesh, job) == [(8, CANCELLED), (3, CANCELLED)]


def test_every_withdrawal_is_answered_when_the_link_is_lost():
    mesh, node, job, _ = one_task()
    answers = [withdrawing(mesh, job, [0]) for _ in range(3)]
    assert answers == [[], [], [(0, False)]] and len(node.peer.take(m.Recall)) == 1
    mesh.unlink(node)
    assert [*answers, withdrawing(mesh, job, [0])] == [[(0, False)]] * 4


@pytest.mark.parametrize("is_recalled_already", [False, True])
def test_a_withdrawal_waits_for_an_earlier_recall(is_recalled_already):
    mesh, node, job, task = one_task(tasks=3, sealed=False)
    node.recall([task if is_recalled_already else job.tasks[1]])
    mesh.cancel(job, [0], reason="enough")
    answers = withdrawing(mesh, job, [0])
    mesh.report(node, returned=[key_of(task)] * is_recalled_already)
    mesh.report(node, returned=[(job.id, 0, 1)])
    assert answers == [(0, True)] and mesh.results(job)[0].reason == "enough"


def test_a_node_that_is_not_reconciled_is_sent_no_order():
    mesh, node, job, _ = one_task(sealed=False)
    mesh.unlink(node)
    mesh.greet()
    mesh.cancel(job, [0])
    mesh.core.drain("a", True)
    mesh.core.edit_job(job, c.Drop(1))
    assert [type(message) for message in node.peer.sent] == [m.Engage]


def test_a_hold_and_a_first_start_are_recorded_at_once_and_the_end_is_announced():
    mesh = Mesh()
    job = mesh.submit()
    node = mesh.join()
    assert mesh.recorder.changed_jobs[-1] == (job.id, False, EPOCH)
    mesh.core.hold(job, True)
    mesh.flush()
    assert mesh.recorder.changed_jobs[-1] == (job.id, True, EPOCH)
    mesh.drain(node)
    assert mesh.finished == [job]


def test_a_job_starts_in_the_turn_that_meets_its_condition():
    mesh, node, first, _ = one_task()
    second = mesh.submit(JobSpec(conditions=(Condition("succeeded", first.id),)))
    third = mesh.submit(JobSpec(conditions=(Condition("started", second.id, None, 2.5),)))
    timed = mesh.submit(JobSpec(conditions=(Condition("time", delay=EPOCH + 3.25),)))
    assert not second.active
    mesh.end_one(node)
    assert second.active
    mesh.end_one(node)
    for job, moment in ((third, 2.5), (timed, 3.25)):
        mesh.wait(moment - 0.01 - mesh.now)
        assert not job.active
        mesh.wait(0.02)
        assert job.active


def test_a_task_that_must_not_start_unseen_is_never_queued_on_its_node():
    _, node, _, _ = one_task(requeue=False)
    assert not node.peer.take(m.Assign)[0].queueable


@pytest.mark.parametrize("reach", ["local", "ssh", None])
def test_the_clients_environment_goes_only_to_its_own_machine(reach):
    mesh = Mesh()
    node = mesh.join(source=reach and mesh.list_source("a", reach))
    mesh.submit(tasks=3, local_env=((b"SECRET", b"1"),))
    mesh.end_one(node)
    (prepare,) = node.peer.take(m.Prepare)
    assert (prepare.profile.local_env is not None) == (reach == "local")


def test_nodes_are_told_what_they_need_keep_no_longer():
    mesh, node, job, task = one_task(sealed=False)
    mesh.core.edit_job(job, c.Drop(7))
    mesh.core.edit_job(job, c.Seal())
    mesh.end(task)
    assert node.peer.take(m.Release) == [m.Release(job.id, 7), m.Release(job.id, None)] and job.edits == 5


def test_long_messages_are_split(monkeypatch):
    monkeypatch.setattr(scheduler, "BATCH_BYTES", 20)
    monkeypatch.setattr(job_commands, "BATCH_RESULTS", 4)
    mesh = Mesh()
    node = mesh.join(slots=5)
    job = mesh.submit(tasks=14, payload=bytes(10))
    assert [len(assign.tasks) for assign in node.peer.take(m.Assign)] == [2, 2, 1]
    wordy = mesh.submit(tasks=0, sealed=False)
    mesh.core.edit_job(wordy, c.Add([(number, 0, b"", (1, 2, 3), ()) for number in range(2)]))
    mesh.cancel(job)
    assert [len(assign.tasks) for assign in mesh.join("b").peer.take(m.Assign)] == [1, 1]
    assert [len(event.results) for event in mesh.events(c.Ended)] == [4, 4, 1]


def test_results_and_jobs_say_when_they_started():
    mesh = Mesh()
    node = mesh.join(slots=1)
    mesh.wait(1)
    job = mesh.submit(tasks=3)
    for is_announced, seconds in ((True, 0.5), (True, 3.0), (False, 0.5)):
        mesh.start(node, int(is_announced))
        mesh.wait(2)
        mesh.end_one(node, seconds=seconds)
    assert [result.started - EPOCH for result in mesh.results(job)] == [1.0, 2.0, 6.5]
    assert job.first_start == EPOCH + 1
