"""Quick calls of `submit` travel together, and each must behave as if it had gone alone."""

import os
import time
from concurrent import futures
from unittest import mock

import pytest

from jobmesh import CallCrashed, CallKilled, Cluster
from jobmesh.cluster import submitter as submitting
from tests.support.processes import is_alive, lines, wait_until


def make_work():
    def work(number, action=""):
        if number is None:
            return None
        recorder = os.open("recorder", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(recorder, b"%d\n" % number)
        os.close(recorder)
        if action == "crash":
            os._exit(1)
        if action == "block" and os.environ["JOBMESH_NODE"] != "spare":
            with open("blocked", "a") as file:
                print(os.getpid(), file=file)
            while not os.path.exists("go"):
                time.sleep(0.01)
        return 1 // 0 if action == "raise" else (number, os.environ["JOBMESH_TASK_ID"])

    return work


@pytest.fixture
def cluster():
    with Cluster(slots=2) as cluster:
        yield cluster
        open("go", "w").close()


def in_one_chunk(executor, count, actions, before=lambda: None):
    """Submits numbered calls as one chunk, once the function has proved quick."""
    work = make_work()

    def is_quick():
        futures.wait([executor.submit(work, None) for _ in range(50)])
        wait_until(lambda: not submitter.session.pending)
        (spec,) = submitter.headers.current(work, {}).specs.values()
        return spec.sizer.size > 200 and submitter.slots()

    submitter = executor._job.submitter
    wait_until(is_quick)
    before()
    with submitter.session.lock, mock.patch.object(submitting, "BACKLOG", 0):  # The lock holds the chunk open.
        calls = [executor.submit(work, number, actions.get(number, "")) for number in range(count)]
        assert calls[0].chunk is calls[-1].chunk is not None
    return calls


def ran():
    return sorted(map(int, lines("recorder")))


def test_only_a_backlog_of_quick_calls_travels_together(cluster):
    def count_chunked(executor, function, argument):
        calls = [(call := executor.submit(function, argument), call.chunk is not None) for _ in range(60)]
        futures.wait([call for call, _ in calls])
        return sum(chunked for _, chunked in calls)

    wait_until(lambda: count_chunked(cluster, abs, 1))
    for executor, function in ((cluster, time.sleep), (cluster.options(retries=1), abs)):
        assert not any(count_chunked(executor, function, 0.001) for _ in range(3))


def test_each_call_has_its_own_outcome_and_task_id(cluster):
    calls = in_one_chunk(cluster, 100, {10: "raise", 20: "crash", 70: "crash"})
    failures = {number: type(call.exception()) for number, call in enumerate(calls) if call.exception()}
    assert failures == {10: ZeroDivisionError, 20: CallCrashed, 70: CallCrashed}
    results = dict(call.result() for call in calls if not call.exception())
    assert list(results) == [n for n in range(100) if n not in failures] and len(set(results.values())) == 97
    assert ran() == list(range(100))


def test_a_slow_call_holds_up_no_other_and_is_killed_alone(cluster):
    calls = in_one_chunk(cluster, 100, {30: "block"})
    (pid,) = wait_until(lambda: lines("blocked"))
    assert [call.result()[0] for call in calls if call is not calls[30]] == [*range(30), *range(31, 100)]
    assert calls[30].running() and not calls[30].cancel()
    calls[30].kill()
    assert isinstance(calls[30].exception(), CallKilled) and not is_alive(pid) and ran() == list(range(100))


def test_a_kill_finds_its_own_call_in_a_running_chunk(cluster):
    calls = in_one_chunk(cluster, 100, {30: "block", 31: "block", 32: "block"})
    wait_until(lambda: lines("blocked"))
    calls[31].kill()
    assert isinstance(calls[31].exception(), CallKilled)
    open("go", "w").close()
    assert [call.result()[0] for call in calls if call is not calls[31]] == [*range(31), *range(32, 100)]


def test_calls_behind_a_slow_one_can_be_cancelled(cluster):
    calls = in_one_chunk(cluster, 100, dict.fromkeys(range(30, 100), "block"))
    wait_until(lambda: lines("blocked"))
    cancelled = {number for number in range(99, -1, -1) if calls[number].cancel()}
    open("go", "w").close()
    futures.wait(calls)
    assert len(cancelled) >= 68 and ran() == sorted(set(range(100)) - cancelled)


def test_calls_of_a_waiting_chunk_are_cancelled_and_killed_singly(cluster):
    def fill_the_slots():
        blocker.append(cluster.options(cpus=2).submit(time.sleep, 600))
        wait_until(blocker[0].running)

    blocker = []
    calls = in_one_chunk(cluster, 100, {}, fill_the_slots)
    calls[5].kill()
    assert calls[7].cancel() and isinstance(calls[5].exception(), CallKilled)
    blocker[0].kill()
    cluster.shutdown()
    assert ran() == [n for n in range(100) if n not in (5, 7)] and all(call.done() for call in calls)


@pytest.mark.parametrize("stop", [lambda c: c.shutdown(False, cancel_futures=True), lambda c: c.kill_workers()])
@pytest.mark.parametrize("view", [False, True])
def test_nothing_more_starts_after_a_shutdown_that_cancels(cluster, stop, view):
    executor = cluster.options() if view else cluster
    calls = in_one_chunk(executor, 100, dict.fromkeys(range(30, 100), "block"))
    wait_until(lambda: lines("blocked"))
    stop(executor)
    assert futures.wait([calls[99]], 60).done
    open("go", "w").close()
    assert not futures.wait(calls, 60).not_done
    assert len(ran()) <= 32 and all(calls[number].result() for number in range(30))


def test_a_lost_node_costs_no_result(mesh):
    first, spare = mesh.agent("first"), mesh.agent("spare")
    with Cluster(first.url) as cluster:
        calls = in_one_chunk(cluster, 100, {30: "block"})
        wait_until(lambda: lines("blocked"))
        first.kill()
        calls[-1].kill()
        assert isinstance(calls.pop().exception(), CallKilled)  # though there is no node
        cluster.add_nodes(spare.url)
        assert [call.result()[0] for call in calls] == list(range(99))
