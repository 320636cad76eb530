"""Done-callbacks, and stopping a whole cluster."""

import os
import signal
import sys
import time
from concurrent import futures
from pathlib import Path

import pytest

from jobmesh import CallKilled, Cluster
from tests.support.processes import lines, wait_until


@pytest.fixture
def cluster():
    with Cluster(slots=2) as cluster:
        yield cluster


def test_a_done_callback_may_wait_for_the_mesh_while_results_pour_in(mesh):
    """More arrives than the client reads ahead, so the link pauses unless someone goes on reading."""

    def callback(_):
        futures.wait(flood)
        answers.append(queued.cancel())
        blocker.kill()

    mesh.controller("-S", mesh.agent().url)
    answers = []
    with Cluster.connect() as cluster:
        blocker = cluster.submit(time.sleep, 600)
        wait_until(blocker.running)
        gate = cluster.spawn("until [ -e go ]; do sleep 0.01; done")
        gate.add_done_callback(callback)
        flood = [cluster.submit(bytes, 2**24) for _ in range(3)]
        queued = cluster.options(cpus=2, priority=-1).submit(abs, 1)
        open("go", "w").close()
    assert answers == [True] and queued.cancelled()


def test_a_callback_that_exits_harms_nothing(cluster, caplog):
    call = cluster.submit(time.sleep, 600)
    call.add_done_callback(sys.exit)
    call.kill()
    wait_until(lambda: "callback has failed" in caplog.text)
    assert cluster.submit(abs, -1).result() == 1


@pytest.mark.parametrize(("method", "last_words"), [("terminate_workers", ["TERM"]), ("kill_workers", [])])
def test_stopping_all_workers(cluster, method, last_words):
    def work():
        signal.signal(signal.SIGTERM, lambda *_: (Path("words").write_text("TERM\n"), os._exit(1)))
        Path("ready").touch()
        time.sleep(600)

    calls = [cluster.options(cpus=2).submit(work) for _ in range(3)]
    wait_until(Path("ready").exists)
    getattr(cluster, method)()
    assert all(isinstance(call.exception(), CallKilled) for call in calls) and lines("words") == last_words
    with pytest.raises(RuntimeError, match="after shutdown"):
        cluster.submit(abs, 1)


def test_the_callback_of_a_cancelled_call_may_shut_down(cluster):
    blocker = cluster.options(cpus=2).submit(time.sleep, 600)
    wait_until(blocker.running)
    call = cluster.submit(abs, 1)
    call.add_done_callback(lambda _: (blocker.kill(), cluster.shutdown()))
    assert call.cancel() and blocker.done()
