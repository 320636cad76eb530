"""Functions here are local, and so go by value: a worker need not import pytest."""

import ctypes
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool

import numpy
import pytest

from jobmesh import BrokenCluster, CallCrashed, CallKilled, CallTimedOut, Cluster, JobmeshError, RemoteError
from tests.support.daemons import ask
from tests.support.processes import is_alive, jobmesh, lines, wait_until


@pytest.fixture
def cluster():
    with Cluster(slots=2) as cluster:
        yield cluster


def bytes_read(pid):
    return int(lines(f"/proc/{pid}/io")[0].removeprefix("rchar:"))


def stuck_in_c():
    """Holds the GIL, so no handler of Python's can run."""

    def stuck(recorder):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
        signal.signal(signal.SIGTERM, lambda *_: None)
        with open(recorder, "a") as file:
            print(os.getpid(), child, file=file)
        while True:
            sum(range(2**62))

    return stuck


def test_kill_stops_c_code_before_the_slot_is_used_again():
    with Cluster(slots=1) as cluster:
        stuck = cluster.submit(stuck_in_c(), "recorder")
        pids = wait_until(lambda: lines("recorder"))[0].split()
        after = cluster.submit(lambda: [pid for pid in pids if os.path.exists(f"/proc/{pid}")])
        assert not stuck.cancel()
        stuck.kill()
        assert after.result() == []
        assert isinstance(stuck.exception(), CallKilled)


def test_a_timeout_stops_c_code_and_does_not_count_the_initializer():
    with Cluster(slots=1, initializer=time.sleep, initargs=[1.5]) as cluster:
        limited = cluster.options(timeout=1)
        assert limited.submit(abs, -1).result() == 1
        with pytest.raises(CallTimedOut, match="time limit of 1 s") as caught:
            limited.submit(stuck_in_c(), "recorder").result()
        assert isinstance(caught.value, TimeoutError)
        assert not any(map(is_alive, lines("recorder")[0].split()))


def test_kills_and_crashes_among_queued_calls_touch_no_other(cluster):
    def call(number):
        with open("recorder", "a") as file:
            print(number, file=file)
        if number % 500 == 250:
            os._exit(0)
        time.sleep(600 if number == 1000 else 0)
        return number

    calls = [cluster.submit(call, number) for number in range(2000)]
    wait_until(lambda: "1000" in lines("recorder"))
    calls[1000].kill()
    assert [number for number, call in enumerate(calls) if call.exception()] == [250, 750, 1000, 1250, 1750]
    assert all(call.exception() or call.result() == number for number, call in enumerate(calls))
    assert sorted(map(int, lines("recorder"))) == list(range(2000))


def test_cancel_succeeds_only_for_what_never_runs(cluster):
    def note(number):
        time.sleep(0.001)
        with open("ran", "a") as file:
            print(number, file=file)

    calls = [cluster.submit(note, number) for number in range(1500)]
    calls[50].result()
    cancelled = {number for number in range(1499, 0, -7) if calls[number].cancel()}
    assert not futures.wait(calls).not_done
    assert cancelled and sorted(map(int, lines("ran"))) == sorted(set(range(1500)) - cancelled)


def test_every_future_settles_whatever_does_not_round_trip(cluster):
    class Picky(Exception):
        def __init__(self, code, text):
            super().__init__(f"{code}: {text}")
            self.code = code

    class Locked(Exception):
        def __init__(self):
            self.lock = threading.Lock()

    class Unloadable:
        def __reduce__(self):
            return divmod, (1, 0)

    def throw(make):
        raise make()

    calls = {
        "picky": cluster.submit(throw, lambda: Picky(7, "no")),
        "locked": cluster.submit(throw, Locked),
        "result": cluster.submit(threading.Lock),
        "argument": cluster.submit(id, threading.Lock()),
        "there": cluster.submit(id, Unloadable()),
        "here": cluster.submit(Unloadable),
        "exit": cluster.submit(sys.exit, 3),
        "_exit": cluster.submit(os._exit, 4),
        "segfault": cluster.submit(ctypes.string_at, 0),
    }
    good = [cluster.submit(pow, number, 2) for number in range(20)]
    errors = {name: call.exception() for name, call in calls.items()}
    assert [call.result() for call in good] == [number**2 for number in range(20)]
    assert (type(errors["picky"]), errors["picky"].code, str(errors["picky"])) == (Picky, 7, "7: no")
    assert "on local" in str(errors["picky"].__cause__) and "raise make()" in str(errors["picky"].__cause__)
    assert isinstance(errors["locked"], RemoteError) and "Locked" in str(errors["locked"])
    assert "lock" in str(errors["result"]) and "lock" in str(errors["argument"])
    assert type(errors["there"]) is type(errors["here"]) is ZeroDivisionError
    assert type(errors["exit"]) is SystemExit and errors["exit"].code == 3
    assert isinstance(errors["_exit"], CallCrashed) and "status 4" in str(errors["_exit"])
    assert isinstance(errors["segfault"], BrokenProcessPool) and "SIGSEGV" in str(errors["segfault"])


def test_retries_cover_exceptions_and_crashes(cluster):
    def flaky():
        attempt = int(os.environ["JOBMESH_ATTEMPT"])
        return os._exit(0) if attempt == 1 else 6 // (attempt - 2)

    assert cluster.options(retries=2).submit(flaky).result() == 6
    assert isinstance(cluster.options(retries=1).submit(flaky).exception(), ZeroDivisionError)
    assert list(cluster.options(retries=2).map(lambda _: flaky(), range(2), chunksize=2)) == [6, 6]


def test_sizes_around_every_ceiling(cluster):
    def throw(text):
        raise ValueError(text)

    for size in (0, 65535, 65536, 2**20, 2**20 + 1, 40 * 2**20):
        data = os.urandom(size)
        assert cluster.submit(lambda data, copy: (data, data is copy), data, copy=data).result() == (data, True)
    assert cluster.submit(throw, "é" * 10**6).exception().args == ("é" * 10**6,)


def test_a_call_or_result_just_past_2_gib_is_refused_without_being_touched(cluster):
    """Memory that is never written costs nothing, so the limit on it would catch any copy."""

    def halves():
        return [numpy.empty(2**30, "u1"), bytes(2**30 + 1)]

    small = cluster.options(memory="300M")
    for make in (lambda: numpy.empty(2**31 + 1, "u1"), lambda: bytes(2**31 + 1), halves):
        assert "the pickled call is past the limit of 2 GiB" in str(cluster.submit(len, make()).exception())
        assert "the pickled result on local is past the limit of 2 GiB" in str(small.submit(make).exception())
        with pytest.raises(JobmeshError, match="limit of 2 GiB"):
            list(cluster.map(len, [b"", make()]))


def test_callables_made_anew_for_each_call_keep_their_own_state(cluster):
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, value, *, plus=0):
            return self.factor * value + plus

        @classmethod
        def name(cls):
            return cls.__name__

    def counter(start):
        def count(step, seen=[], **named):  # noqa: B006
            nonlocal start
            start += step
            seen.append(start)
            return seen, named

        return count

    for n in range(5):
        calls = [
            cluster.submit(Scale(n), 10),
            cluster.submit(Scale(n).__call__, 10, plus=1),
            cluster.submit(Scale(n).name),
            cluster.submit(functools.partial(Scale(n), plus=2), 10),
            cluster.submit(functools.partial(dict, {"n": n}, a=1, function=1), a=2),
            cluster.submit(counter(n // 2), 1, default_count=n),
            cluster.submit(lambda *, n=n: n),
        ]
        assert [call.result() for call in calls] == [
            *(10 * n, 10 * n + 1, "Scale", 10 * n + 2, {"n": n, "a": 2, "function": 1}),
            *(([n // 2 + 1], {"default_count": n}), n),
        ]
    assert str(cluster.submit(lambda: 1 / (n - n)).exception().__cause__).count("\n  File ") == 1


def test_each_call_records_its_own_cpu_time_and_peak_memory(mesh):
    def hungry():
        return len(b"x" * 2**27)

    def idle():
        time.sleep(0.1)

    def busy():
        until = time.process_time() + 0.2
        while time.process_time() < until:
            pass

    def parent():
        os.wait() if os.fork() else os._exit(busy() or 0)

    def crashing():
        os._exit(busy() or 1)

    mesh.controller("-S", mesh.agent(slots=1).url)
    with Cluster.connect() as cluster:
        for function in (hungry, idle, busy, parent, crashing):
            cluster.submit(function).exception()
    hungry, idle, *burners = (task["attempts"][0] for task in ask("show", 1)["tasks"])
    assert 2**20 < idle["peak_memory"] < 2**27 < hungry["peak_memory"] and idle["cpu_seconds"] < 0.05
    assert all(0.19 < burner["cpu_seconds"] < 0.38 for burner in burners)


def test_arrays_are_private_writable_copies(cluster):
    def add(arrays):
        for array in arrays:
            array += 1
        return arrays

    arrays = [numpy.arange(5_000_000.0), numpy.ones((700, 701), "u2", "F"), numpy.ones((99, 999), "u2", "F")]
    arrays.append(numpy.arange(10**6)[::2])
    for _ in range(2):
        for before, after in zip(arrays, cluster.submit(add, arrays).result(), strict=True):
            assert (after == before + 1).all() and after.flags.writeable and after.flags.aligned


def test_what_calls_share_crosses_once_and_again_when_it_changes(mesh):
    agent = mesh.agent()
    table, array = {number: os.urandom(100) for number in range(20_000)}, numpy.random.default_rng(1).random(250_000)
    weights = os.urandom(2_000_000)

    def look(key, table, array):
        return table[key[0]], array[0], len(weights)

    with Cluster(agent.url) as cluster:
        cluster.submit(abs, 0).result()
        before = bytes_read(agent.pid)
        for key in range(6):
            assert cluster.submit(look, [key, *map(str, range(key))], table, array=array).result()[0] == table[key]
        assert len(list(cluster.map(look, [[1]] * 6, [table] * 6, [array] * 6))) == 6
        assert 6_000_000 < bytes_read(agent.pid) - before < 7_000_000
        table[0], array[0] = b"new", -1
        assert cluster.submit(look, [0], table, array).result()[:2] == (b"new", -1)


def test_a_function_is_sent_as_it_is_at_each_call(cluster):
    factor, items = 1, []

    def scaled():
        return factor * 10

    def count():
        return len(items)

    for factor in (1, 1, 1, 2, 1):
        items.append(factor)
        assert (cluster.submit(scaled).result(), cluster.submit(count).result()) == (factor * 10, len(items))
    assert [cluster.submit([1, 2].pop).result() for _ in range(4)] == [2] * 4


def test_one_slot_runs_calls_in_order():
    def note(text, ballast=None):
        with open("order", "a") as file:
            print(text, file=file)

    with Cluster(1) as cluster:
        futures.wait([cluster.submit(abs, 1) for _ in range(500)])
        for number in range(60):
            cluster.submit(note, number, os.urandom(200_000 * (number % 3 == 0)))
    assert lines("order") == [str(number) for number in range(60)]


def test_a_higher_priority_goes_first():
    with Cluster(1) as cluster:
        blocker = cluster.submit(time.sleep, 600)
        wait_until(blocker.running)
        low, high = (cluster.options(priority=priority).submit(time.monotonic) for priority in (-1, 5))
        blocker.kill()
    assert high.result() < low.result()


def test_prints_and_logs_arrive_marked_and_ahead_of_the_result(cluster, capsys, caplog):
    def talk():
        print("one\ntwo", end="")
        os.system("echo child >&2")
        ctypes.CDLL(None).printf(b" in C\n")
        logging.getLogger("app").info("%d%% done", 50, extra={"stage": "fit"})
        logging.getLogger("app").debug("unwanted")
        try:
            raise KeyError("k")
        except KeyError:
            logging.exception("caught")

    cluster.submit(talk).result()
    out, err = capsys.readouterr()
    assert out.startswith("[local] one\n[local] ") and "two" in out and "in C" in out and err == "[local] child\n"
    assert caplog.messages == ["[local] caught"] and "KeyError: 'k'" in caplog.text
    caplog.clear()
    caplog.set_level(logging.INFO, "app")
    cluster.submit(talk).result()
    assert caplog.messages == ["[local] 50% done", "[local] caught"]
    assert (caplog.records[0].name, caplog.records[0].node, caplog.records[0].stage) == ("app", "local", "fit")
    capsys.readouterr()
    cluster.submit(lambda: [print("x" * 99) for _ in range(30_000)] and None).result()
    assert capsys.readouterr().out == f"[local] {'x' * 99}\n" * 30_000


def test_blas_threads_follow_the_grant_unless_the_user_set_them(monkeypatch):
    def threads():
        import numpy
        import threadpoolctl

        numpy.ones((64, 64)) @ numpy.ones((64, 64))
        return threadpoolctl.threadpool_info()[0]["num_threads"], os.environ["OMP_NUM_THREADS"]

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    cores = len(os.sched_getaffinity(0))  # OpenBLAS takes no more
    with Cluster(slots=4) as cluster:
        found = [cluster.options(cpus=cpus).submit(threads).result() for cpus in (1, 4, 1)]
        assert found == [(1, "1"), (min(4, cores), "4"), (1, "1")]
        assert cluster.options(cpus=3).spawn("echo $OMP_NUM_THREADS").result().stdout == b"3\n"
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        assert cluster.submit(threads).result() == (min(2, cores), "2")


def test_memory_and_resources(mesh):
    with Cluster(mesh.agent("a", "--resource", "gpus=2").url) as cluster:
        greedy = cluster.options(memory="100M").submit(lambda: (b"x" * 2**28, time.sleep(600)))
        assert "of its 100 MiB" in str(greedy.exception())
        assert cluster.options(resources={"gpus": 2}).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "0,1"
        assert "no node has 9 CPUs" in str(cluster.options(cpus=9).submit(abs, 1).exception())


def test_a_warm_worker_takes_on_another_memory_limit_unless_it_is_too_full():
    def hold(size, seconds=0.5):
        sys.kept = b"x" * size
        time.sleep(seconds)
        return os.getpid()

    with Cluster(slots=1) as cluster:
        first = cluster.options(memory="200M").submit(os.getpid).result()
        assert cluster.options(memory="900M").submit(hold, 300 << 20).result() == first
        second = cluster.options(memory="250M").submit(hold, 0).result()
        assert second != first and cluster.submit(hold, 0).result() == second
        assert "of its 260 MiB" in str(cluster.options(memory="260M").submit(hold, 300 << 20, 600).exception())


def test_bad_options_are_refused_at_once(cluster):
    for bad in ({"cpus": 0}, {"memory": "lots"}, {"memory": 4}, {"timeout": -1}, {"resources": {"gpus": -1}}):
        with pytest.raises(ValueError):
            cluster.options(**bad)
    for bad in ({"max_workers": 0}, {"slots": 1, "max_workers": 2}, {"max_tasks_per_child": 0}, {"setup": "\0"}):
        with pytest.raises(ValueError):
            Cluster(**bad)
    with pytest.raises(TypeError):
        cluster.options(cpus=1.5)
    with pytest.raises(TypeError, match="variable 'N' must be a string"):
        cluster.options(env={"N": 1})
    with pytest.raises(TypeError, match=r"write initargs=\(5,\)"):
        Cluster(initializer=id, initargs=5)
    with pytest.raises(TypeError, match="write initializer="):
        Cluster(2, print)
    with pytest.raises(TypeError, match="lock"):
        Cluster(initializer=id, initargs=[threading.Lock()])


def test_a_view_shuts_down_only_its_own_work(cluster):
    other = cluster.submit(time.sleep, 600)
    with cluster.options(env={"WHO": "view"}) as view:
        call = view.submit(lambda: time.sleep(0.2) or os.environ["WHO"])
    assert isinstance(view, futures.Executor) and call.result(0) == "view" and not other.done()
    other.kill()
    with pytest.raises(RuntimeError):
        view.submit(abs, 1)
    assert cluster.submit(os.getenv, "WHO").result() is None


def test_workers_stay_warm_until_max_tasks_per_child():
    with Cluster(max_workers=1, max_tasks_per_child=3) as cluster:
        pids = [call.result() for call in [cluster.submit(os.getpid) for _ in range(7)]]
        assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 3, 1]
        os.kill(pids[-1], signal.SIGKILL)
        wait_until(lambda: not is_alive(pids[-1]))
        assert len(set(cluster.map(lambda _: os.getpid(), range(6)))) == 2


def test_directory_and_variables(mesh, tmp_path):
    def where():
        return os.getcwd(), os.popen("echo $JOBMESH_NODE $JOBMESH_TASK_ID $JOBMESH_ATTEMPT $X").read()

    with Cluster(mesh.agent().url, env={"X": "x"}) as cluster:
        assert [cluster.submit(where).result() for _ in range(2)] == [(str(tmp_path), f"a {n} 1 x\n") for n in (1, 2)]
        with pytest.raises(FileNotFoundError, match="a has no directory /no/such"):
            cluster.options(cwd="/no/such").submit(where).result()


def test_set_up_runs_once_per_node_and_leaves_its_environment(mesh, capsys, tmp_path):
    setup = "echo $JOBMESH_NODE >> recorder; export MODEL='a\n'$JOBMESH_NODE; unset HOME; greet() { echo hi; }; "
    urls = [agent.url for agent in (mesh.agent("a"), mesh.agent("b"))]
    with Cluster(urls, setup=setup + "export -f greet; echo loaded; exit") as cluster:
        found = cluster.on_each_node(lambda name: (os.environ[name], os.getenv("HOME")), "MODEL")
        assert found == {"a": ("a\na", None), "b": ("a\nb", None)}
        assert {node: done.stdout for node, done in cluster.on_each_node("greet").items()} == dict.fromkeys(
            "ab", b"hi\n"
        )
        with cluster.group("second") as group:
            assert group.options(cpus=2, node="b").submit(os.getenv, "MODEL").result() == "a\nb"
    assert sorted(lines("recorder")) == ["a", "b"]
    assert sorted(capsys.readouterr().out.splitlines()) == ["[a] loaded", "[b] loaded"]


def test_a_failed_set_up_benches_its_node(mesh, caplog):
    urls = [agent.url for agent in (mesh.agent("a"), mesh.agent("b"))]
    with Cluster(urls, setup="[ $JOBMESH_NODE = a ] || { echo no licence >&2; exit 3; }") as cluster:
        cluster.nodes()
        assert set(cluster.map(lambda _: os.environ["JOBMESH_NODE"], range(50))) == {"a"}
        (benched,) = [node for node in cluster.nodes() if node.state == "benched"]
        assert benched.name == "b" and "status 3): no licence" in benched.reason and "no licence" in caplog.text
        with pytest.raises(JobmeshError, match="no licence"):
            cluster.options(node="b").submit(abs, 1).result()
        assert cluster.submit(abs, -1).result() == 1


def test_a_set_up_or_initializer_that_fails_everywhere_breaks_the_cluster():
    cases = {"nonesuch: command not": {"setup": "nonesuch"}, "SIGABRT": {"initializer": os.abort}}
    for words, options in cases.items():
        with Cluster(**options) as cluster:
            with pytest.raises(BrokenCluster, match=words):
                list(cluster.map(abs, range(100)))
            with pytest.raises(futures.BrokenExecutor, match=words):
                cluster.submit(abs, 1).result()


@pytest.mark.parametrize(
    ("setup", "initializer", "logger"),
    [
        ("exit 3", int, "jobmesh"),
        ("true", lambda: 1 / 0, "concurrent.futures"),
        ("true", os.abort, "concurrent.futures"),
    ],
)
def test_only_an_initializers_failure_is_logged_where_a_pool_logs_it(caplog, setup, initializer, logger):
    with Cluster(1, setup=setup, initializer=initializer) as cluster, pytest.raises(BrokenCluster):
        cluster.submit(abs, 1).result()
    assert [record.name for record in caplog.records if "gets no more" in record.message] == [logger]


def test_a_set_up_may_activate_a_virtualenv(tmp_path):
    with Cluster(setup=f"{sys.executable} -m venv --without-pip env && . env/bin/activate") as cluster:
        assert cluster.submit(lambda: sys.prefix).result() == str(tmp_path / "env")


def test_a_held_gil_at_either_end_is_not_taken_for_death(mesh):
    def hold():
        with open("recorder", "a") as file:
            print("ran", file=file)
        return ctypes.PyDLL(None).sleep(7)

    with Cluster([mesh.agent("a").url, mesh.agent("b").url], node_timeout=3) as cluster:
        call = cluster.submit(hold)
        wait_until(lambda: lines("recorder"))
        ctypes.PyDLL(None).sleep(4)
        assert call.result() == 0 and lines("recorder") == ["ran"]


def test_a_cluster_that_takes_no_task_leaves_no_job(mesh):
    mesh.controller("-S", mesh.agent().url)
    with Cluster.connect() as cluster:
        for name in ("first", "unused", "second"):
            with cluster.group(name) as group:
                assert name == "unused" or group.spawn(["true"]).wait() == 0
    Cluster.connect().kill_workers()
    assert [job["name"] for job in ask("jobs")] == ["first", "second"]


def test_through_a_standing_controller(mesh):
    mesh.controller("-S", mesh.agent().url)
    with Cluster.connect(setup="export A=1") as cluster:
        assert cluster.submit(lambda data: data + os.environb[b"A"], b"x" * 10**6).result() == b"x" * 10**6 + b"1"
        assert isinstance(cluster.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        assert "it raised ZeroDivisionError" in jobmesh("show", "1").stdout
        assert list(cluster.map(abs, range(5000))) == list(range(5000))
