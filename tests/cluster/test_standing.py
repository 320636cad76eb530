"""What a standing controller tells of a Python program's job, and what users may do to it meanwhile."""

import gc
import os
import time

import pytest

from jobmesh import CallKilled, Cluster, JobmeshError
from jobmesh.controller.client import embed
from jobmesh.frontend.futures import blobs
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import JobSpec
from tests.support.daemons import ask
from tests.support.processes import jobmesh, lines, wait_until
from tests.support.programs import run_program, write


@pytest.fixture
def controller(mesh):
    mesh.controller("-S", mesh.agent().url)


def counts(job=1):
    (view,) = [view for view in ask("jobs") if view["id"] == job]
    return view["state"], view["total"], view["succeeded"], view["failed"], view["cancelled"]


def blocker():
    def block():
        while not os.path.exists("go"):
            time.sleep(0.01)
        return "done"

    return block


@pytest.mark.parametrize("chunksize", [None, 1, 100])
def test_a_map_is_counted_by_its_items(controller, chunksize):
    with Cluster.connect() as cluster:
        assert sum(cluster.map(abs, range(1000), chunksize=chunksize)) == 499500
        wait_until(lambda: counts() == ("waiting", 1000, 1000, 0, 0))
    assert counts() == ("succeeded", 1000, 1000, 0, 0)
    with Cluster.connect() as cluster, pytest.raises(ZeroDivisionError):
        list(cluster.map(lambda n: 1 / (n - 999), range(1000), chunksize=chunksize))
    assert counts(2) == ("failed", 1000, 999, 1, 0)
    assert "999 succeeded, 1 failed" in jobmesh("wait", "2", status=1).stderr
    assert "it raised ZeroDivisionError" in jobmesh("show", "--failed", "2").stdout
    with embed.connect("home") as client:
        (rule,) = [rule for rule in client.ask(requests.GetUsage()) if "lambda" in rule["rule"]]
    assert (rule["succeeded"], rule["failed"]) == (999, 1)


def test_the_items_that_a_failed_map_never_ran_count_as_cancelled(controller, mesh):
    def invert(number):
        with open("recorder", "a") as file:
            file.write("x")
        time.sleep(0.002)
        return 1 / (number - 30)

    with Cluster.connect() as cluster:
        with pytest.raises(ZeroDivisionError):
            list(cluster.map(invert, range(20_000)))
        wait_until(lambda: sum(counts()[2:]) == 20_000)
        ran = os.path.getsize("recorder")
        assert counts()[1:] == (20_000, ran - 1, 1, 20_000 - ran) and ran < 20_000
    expected = "failed", 20_000, ran - 1, 1, 20_000 - ran
    assert counts() == expected
    jobmesh("retry", "1", status=None)
    jobmesh("wait", "1", status=1)
    assert counts() == expected and os.path.getsize("recorder") <= ran + 1


def test_a_chunk_is_not_retried_into_a_success(controller):
    with Cluster.connect() as cluster, pytest.raises(JobmeshError, match="status 3"):
        list(cluster.map(lambda n: n == 9 and os._exit(3), range(10), chunksize=10))
    assert "only its program" in jobmesh("retry", "1", status=None).stderr
    assert counts() == ("failed", 10, 9, 1, 0)


def test_cancelling_a_chunk_kills_only_its_running_item(controller):
    def work(number):
        with open("recorder", "a") as file:
            print(number, file=file)
        time.sleep(600 if number == 0 else 0)

    with Cluster.connect() as cluster:
        results = cluster.map(work, range(4), chunksize=4)
        wait_until(lambda: lines("recorder"))
        cluster._job.session.job.cancel([1], 0)
        wait_until(lambda: counts()[1:] == (4, 3, 0, 1))
        with pytest.raises(CallKilled):
            next(results)
    assert lines("recorder") == ["0", "1", "2", "3"]


def test_a_call_that_moved_to_a_node_with_its_library_has_not_failed(mesh, tmp_path):
    write("site-packages/rare.py", "def answer(_=None): return 42")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site-packages")}
    mesh.controller("-S", mesh.agent("bare").url, "-S", mesh.agent("equipped", env=env).url)
    program = """
        import rare, jobmesh
        with jobmesh.Cluster.connect() as cluster:
            cluster.nodes()
            calls = [cluster.submit(rare.answer) for _ in range(20)]
            assert {call.result() for call in calls} == set(cluster.map(rare.answer, range(80))) == {42}
    """
    run_program(program, env=env)
    assert any(task["state"] == "failed" for task in ask("show", 1)["tasks"])
    assert counts() == ("succeeded", 100, 100, 0, 0)
    jobmesh("wait", "1")


def test_a_retry_leaves_a_live_programs_other_futures_alone(controller):
    with Cluster.connect() as cluster:
        waiting = cluster.submit(blocker())
        failed = cluster.submit(lambda: print("trying") or 1 / (int(os.environ["JOBMESH_ATTEMPT"]) - 1))
        assert isinstance(failed.exception(), ZeroDivisionError)
        jobmesh("retry", "1")
        wait_until(lambda: counts()[2] == 1)
        write("go", "")
        assert waiting.result() == "done" and cluster.submit(abs, -1).result() == 1


def test_what_the_controller_refuses_is_an_error(controller):
    with Cluster.connect() as cluster:
        with pytest.raises(TypeError, match="name must be a string"):
            cluster.group(name=7)
        assert cluster.submit(abs, -1).result() == 1
    with embed.connect("home") as client, pytest.raises(JobmeshError, match="refused a message"):
        client.open(JobSpec(name=7)).wait_until_stored()
    with Cluster.connect() as cluster:
        cluster._job.session._spec = JobSpec(name=7)
        with pytest.raises(JobmeshError, match="refused a message"):
            cluster.submit(abs, -1).result()


def test_a_functions_own_exceptions_bench_no_node(mesh):
    with Cluster([mesh.agent(name, slots=1).url for name in "ab"]) as cluster:
        cluster.nodes()
        long = cluster.submit(blocker())
        wait_until(long.running)
        try:
            for _ in range(20):
                assert isinstance(cluster.submit(lambda: 1 / 0).exception(30), ZeroDivisionError)
            assert [node.state for node in cluster.nodes()] == ["up", "up"]
        finally:
            write("go", "")
        assert cluster.on_each_node(abs, -1) == {"a": 1, "b": 1}


def test_a_failed_calls_data_stays_for_a_retry(controller, monkeypatch):
    def second_time(data):
        return len(data) / (int(os.environ["JOBMESH_ATTEMPT"]) - 1)

    monkeypatch.setattr(blobs, "SPARE_BLOBS", 1)
    with Cluster.connect() as cluster:
        assert isinstance(cluster.submit(second_time, os.urandom(200_000)).exception(), ZeroDivisionError)
        with pytest.raises(ZeroDivisionError):
            list(cluster.map(second_time, [os.urandom(200_000)]))
        gc.collect()
        assert [cluster.submit(len, os.urandom(200_000)).result() for _ in range(3)] == [200_000] * 3
    jobmesh("retry", "1")
    jobmesh("wait", "1")
    assert counts() == ("succeeded", 5, 5, 0, 0)


def test_a_retried_command_still_gets_its_inputs_and_returns_its_outputs(controller, tmp_path):
    write("in", "data")
    with Cluster.connect() as cluster:
        command = "[ $JOBMESH_ATTEMPT = 2 ] && cp in out"
        assert cluster.spawn(command, cwd=tmp_path / "node", inputs="in", outputs="out").wait() == 1
        jobmesh("retry", "1")
        wait_until(lambda: lines("out") == ["data"])
    assert counts() == ("succeeded", 1, 1, 0, 0)


@pytest.mark.parametrize("standing", [False, True])
def test_an_unknown_group_is_refused(mesh, standing):
    url = mesh.agent("a", "--group", "gpu").url
    if standing:
        mesh.controller("-S", url)
    with Cluster.connect() if standing else Cluster(url) as cluster:
        assert cluster.options(node="@gpu").submit(abs, -1).result() == 1
        with pytest.raises(JobmeshError, match="gup"):
            cluster.options(node="@gup").submit(abs, -1).result(60)
