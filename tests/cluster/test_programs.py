"""Cluster inside whole programs: scripts, their modules, their exits, and other frameworks."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from jobmesh import CallKilled, Cluster, JobmeshError
from tests.support.docs import examples
from tests.support.namespaces import as_root
from tests.support.processes import is_alive, lines, wait_until
from tests.support.programs import run_program, write
from tests.support.pythons import other_python
from tests.support.sshd import sshd  # noqa: F401


def test_a_script_needs_no_guard_and_its_globals_are_shared_as_in_a_pool():
    run_program("""
        import dataclasses, enum, multiprocessing, sys
        from concurrent.futures import ProcessPoolExecutor
        from jobmesh import Cluster

        MODEL, TABLE, SCALE, CALLS, MISSING = None, {}, 1, 0, object()

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int
            origin = None
            def scaled(self):
                return self.x * SCALE

        def load(name):
            global MODEL, NEW
            MODEL, NEW, TABLE["k"], Point.origin = name, "new", "v", 0

        def score(point, default=MISSING):
            global CALLS
            CALLS += 1
            return MODEL, NEW, TABLE, Point.origin, Point(point.scaled()), Colour.RED, default is MISSING

        SETTINGS = {"n": [0]}

        class Shape:
            sides, marks = 0, [0]

        def describe(shape):
            return SETTINGS["n"][0], shape.sides, shape.marks[0]

        def square(x):
            return x * x

        def nested():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                return pool.submit(square, 3).result()

        with Cluster(max_workers=1, initializer=load, initargs=["model"]) as cluster:
            for SCALE in (1, 1, 2, 1):
                expected = ("model", "new", {"k": "v"}, 0, Point(3 * SCALE), Colour.RED, True)
                assert cluster.submit(score, Point(3)).result() == expected
            assert cluster.submit(lambda: CALLS).result() == 4
            for number in range(12):
                SETTINGS["n"][0], Shape.sides, Shape.marks[0] = number // 3, number // 4, number // 5
                found = cluster.submit(lambda: SETTINGS["n"][0]), cluster.submit(describe, Shape())
                assert [call.result() for call in found] == [number // 3, (number // 3, number // 4, number // 5)]
            SCALE = 5
            assert Point(1).scaled() == 5 and MODEL is None
            assert cluster.submit(nested).result() == 9
        assert "twisted.internet.reactor" not in sys.modules
    """)


def test_what_a_pool_would_import_by_name_arrives_whole():
    run_program("""
        import functools, sqlite3, threading
        from jobmesh import Cluster

        LOCK, LOCAL, DATABASE = threading.Lock(), threading.local(), sqlite3.connect(":memory:")

        @functools.lru_cache(maxsize=99)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def kind(value):
            return "other"

        class Circle:
            lock = threading.RLock()

            @functools.cached_property
            def area(self):
                with self.lock:
                    return 3

        def connect():
            LOCAL.connection = "open"

        def guarded():
            with LOCK:
                return LOCAL.connection, fibonacci.cache_info().maxsize

        def query():
            return DATABASE.execute("select 1")

        with Cluster(1, initializer=connect) as cluster:
            run = lambda *call: cluster.submit(*call).result()
            assert run(fibonacci, 80) == 23416728348467685 and list(cluster.map(fibonacci, [5, 6])) == [5, 8]
            assert [run(kind, 1) for _ in range(3)] == ["other"] * 3
            kind.register(int, lambda value: "int")
            assert (run(kind, 1), run(kind, "")) == ("int", "other")
            assert run(getattr, Circle(), "area") == 3
            assert run(guarded) == ("open", 99)
            assert "query uses the global DATABASE" in str(cluster.submit(lambda: query()).exception())

            for number in range(4):
                def answer(number=number):
                    return number
                assert [run(lambda function: function(), answer) for _ in range(3)] == [number] * 3
    """)


def test_a_script_for_multiprocessing_gives_the_same_with_our_pool():
    program = """
        import itertools, multiprocessing, time
        from %s import Pool

        def start(value):
            global OFFSET
            OFFSET = value

        def add(a, b=0):
            return a + b + OFFSET

        def invert(number):
            return 1 / number

        def attempt(function, *arguments):
            try:
                return function(*arguments)
            except Exception as error:
                return type(error).__module__, type(error).__name__

        if __name__ == "__main__":
            pool, seen = Pool(2, start, [100]), []
            print(pool.map(add, range(3)), pool.map(add, []), pool.starmap(add, [(1,), [1, 2]]))
            print(pool.apply(add, [1], {"b": 2}), sorted(pool.imap_unordered(add, range(3))))
            results = pool.imap(invert, (2 // n for n in (1, 3, 2, 0)))
            print([attempt(next, results) for _ in range(5)], attempt(pool.map, invert, [1, 0]))
            good, bad = (pool.apply_async(invert, [n], {}, seen.append, lambda e: seen.append(0)) for n in (4, 0))
            print(good.get(), attempt(bad.get), good.successful(), bad.successful(), sorted(seen))
            late, lazy = pool.map_async(add, range(3), callback=seen.append), pool.imap(add, range(50))
            print(attempt(pool.join))
            pool.close()
            pool.join()
            print(late.ready(), seen[-1], sum(lazy), attempt(pool.map, add, [1]))
            with Pool(processes=2) as pool:
                print(list(itertools.islice(pool.imap(abs, range(-3, 10**4)), 3)))
                slow = pool.apply_async(time.sleep, [600])
                print(attempt(slow.get, 0.01), attempt(slow.successful), attempt(pool.imap(time.sleep, [600]).next, 0))
    """
    assert run_program(program % "jobmesh").stdout == run_program(program % "multiprocessing").stdout


PROJECT = """
    import importlib, sys, lib.maths, single
    from jobmesh import Cluster

    def lazily():
        import late
        return late.NAME

    with Cluster(sys.argv[1]) as cluster:
        print(*[cluster.submit(f).result() for f in (lib.maths.answer, lambda: single.NAME, lazily, lib.maths.where)])
        if sys.argv[2:]:
            open(single.__file__, "w").write("NAME = 'reloaded'")
            importlib.reload(single)
            print(cluster.submit(lambda: single.NAME).result())
"""


def write_project(folder, answer):
    write(f"{folder}/lib/__init__.py", "")
    write(
        f"{folder}/lib/maths.py", "def answer():\n from lib import deep\n return deep.N\ndef where(): return __file__"
    )
    write(f"{folder}/lib/deep.py", f"N = {answer}")
    write(f"{folder}/single.py", "NAME = 'single'")
    write(f"{folder}/late.py", "NAME = 'late'")


@as_root
def test_own_modules_are_shipped_when_a_node_lacks_them_or_has_others(mesh, tmp_path):
    (tmp_path / "project").mkdir()
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none project && exec "$@"', "sh"]
    agent = mesh.agent(prefix=hide, env={**os.environ, "PYTHONPATH": str(tmp_path / "old")})
    write_project("project", 41)
    assert run_program(PROJECT, agent.url, path="project/main.py").stdout.startswith("41 single late ")
    write_project("old", 41)
    same = run_program(PROJECT, agent.url, path="project/main.py").stdout
    assert same == f"41 single late {tmp_path}/old/lib/maths.py\n"
    write_project("project", 4242)
    edited = run_program(PROJECT, agent.url, "reload", path="project/main.py").stdout
    assert edited.startswith("4242 single late ") and edited.endswith("\nreloaded\n")


def test_a_call_goes_to_a_node_that_has_its_library_or_names_what_is_missing(mesh, tmp_path):
    write("site-packages/rare.py", "import os\ndef node(_=None): return os.environ['JOBMESH_NODE']")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site-packages")}
    bare, equipped = mesh.agent("bare"), mesh.agent("equipped", env=env)
    program = """
        import sys, rare, jobmesh
        with jobmesh.Cluster(sys.argv[1:]) as cluster:
            cluster.nodes()
            calls = [cluster.submit(rare.node) for _ in range(30)]
            print(*{call.result() for call in calls}, *set(cluster.map(rare.node, range(300))))
    """
    assert run_program(program, bare.url, equipped.url, env=env).stdout == "equipped equipped\n"
    last_line = run_program(program, bare.url, env=env, status=1).stderr.splitlines()[-1]
    assert last_line.startswith("ModuleNotFoundError: No module named 'rare' on bare: install it there")


def host_with(site, name, python):
    os.mkdir("bin")
    os.symlink(python, "bin/python3")
    return site.host(name, PATH=f"{os.getcwd()}/bin:/usr/bin:/bin")


def test_functions_go_only_to_nodes_of_the_same_python(sshd):  # noqa: F811
    python, version = other_python()
    host_with(sshd, "other", python)
    with Cluster([":", "other"], slots=2) as cluster:
        assert cluster.on_each_node("python3 -V")["other"].stdout.startswith(f"Python {version}.".encode())
        assert set(cluster.map(lambda _: os.environ["JOBMESH_NODE"], range(50), chunksize=1)) == {"local"}
        ours = "cpython {}.{}".format(*sys.version_info)
        with pytest.raises(JobmeshError, match=f"{ours}.*other has cpython {version}"):
            cluster.options(node="other").submit(lambda: 1).result()


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise KeyError", 1)])
def test_work_is_finished_and_waiters_wake_at_exit(ending, status):
    program = f"""
        import threading, time, jobmesh
        def work(number):
            time.sleep(0.5)
            open(f"done-{{number}}", "w").close()
            return number
        cluster = jobmesh.Cluster(2)
        calls = [cluster.submit(work, number) for number in range(3)]
        threading.Thread(target=lambda: print("woke", calls[2].result())).start()
        {ending}
    """
    assert run_program(program, status=status).stdout == "woke 2\n"
    assert all(os.path.exists(f"done-{number}") for number in range(3))


@pytest.mark.parametrize("last_line", ["with cluster: list(results)", "list(results)", "pass"])
def test_ctrl_c_ends_the_program_and_its_calls(last_line):
    write(
        "program.py",
        f"""
        import os, signal, time, jobmesh
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def work(number):
            print(os.getpid(), file=open("recorder", "a"), flush=True)
            time.sleep(600)
        cluster = jobmesh.Cluster(2)
        results = cluster.map(work, range(100))
        {last_line}
        """,
    )
    process = subprocess.Popen([sys.executable, "program.py"], stderr=subprocess.DEVNULL, start_new_session=True)
    wait_until(lambda: len(lines("recorder")) == 2)
    os.killpg(process.pid, signal.SIGINT)
    process.wait(30)
    assert len(lines("recorder")) == 2 and not any(map(is_alive, lines("recorder")))


def test_across_fork():
    run_program("""
        import multiprocessing, os, time, jobmesh
        cluster = jobmesh.Cluster(2)
        before = cluster.submit(time.sleep, 600)

        def child():
            assert cluster.submit(abs, -2).result() == 2
            with jobmesh.Cluster(1) as own:
                assert list(own.map(abs, [-3])) == [3]
            try:
                before.result()
            except RuntimeError:
                return
            raise AssertionError

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0 and not before.done()
        before.kill()
        assert cluster.submit(lambda: os.fork() and os.wait() and "parent").result() == "parent"
    """)


def test_inside_a_running_twisted_reactor():
    run_program("""
        from twisted.internet import defer, task
        import jobmesh

        async def main(reactor):
            with jobmesh.Cluster(1) as cluster:
                assert cluster.submit(abs, -1).result() == 1
                done = defer.Deferred()
                cluster.submit(abs, -2).add_done_callback(lambda call: reactor.callFromThread(done.callback, call))
                assert (await done).result() == 2

        task.react(main)
    """)


def test_clusters_leak_nothing_and_outlive_the_threads_that_made_them():
    run_program("""
        import gc, os, threading, time, jobmesh

        def held():
            time.sleep(0.1)
            children = [open(f"/proc/self/task/{task}/children").read() for task in os.listdir("/proc/self/task")]
            return len(os.listdir("/proc/self/fd")), threading.active_count(), "".join(children)

        jobmesh.Cluster(1).shutdown()
        before, clusters = held(), []
        makers = [threading.Thread(target=lambda: clusters.append(jobmesh.Cluster(1))) for _ in range(3)]
        [maker.start() for maker in makers], [maker.join() for maker in makers]
        assert [cluster.submit(len, bytes(2**21)).result() for cluster in clusters] == [2**21] * 3
        clusters.pop().shutdown()
        clusters.clear()
        while held() != before:
            gc.collect()
    """)


def test_nested_clusters_complete_and_die_with_their_parent():
    def parent(seconds):
        def child(number):
            print(os.getpid(), file=open(f"children-{seconds}", "a"), flush=True)  # noqa: SIM115
            time.sleep(seconds)
            return number

        with Cluster() as inner:
            return sum(inner.map(child, [1, 2]))

    with Cluster(slots=2) as cluster:
        assert list(cluster.map(parent, [0, 0])) == [3, 3]
        call = cluster.submit(parent, 600)
        (pid,) = wait_until(lambda: lines("children-600"))
        call.kill()
        assert isinstance(call.exception(), CallKilled) and not is_alive(pid)
        assert "Cluster() of its own" in str(cluster.submit(lambda: cluster.submit(abs, 1)).exception())


def test_a_function_may_not_wait_for_slots_of_its_own_node(mesh):
    url = mesh.agent().url
    with Cluster(url) as cluster, pytest.raises(JobmeshError, match="could fill every slot"):
        list(cluster.map(lambda _: Cluster(url).submit(abs, 1).result(), range(2)))


def test_asyncio_and_threads():
    async def main(cluster):
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(cluster, pow, number, 2) for number in range(20)))

    def work(number):
        results[number] = [call.result() for call in [cluster.submit(max, [number, -n]) for n in range(300)]]

    results = {}
    with Cluster(2) as cluster:
        threads = [threading.Thread(target=work, args=[number]) for number in range(6)]
        for thread in threads:
            thread.start()
        assert asyncio.run(main(cluster)) == [number**2 for number in range(20)]
        for thread in threads:
            thread.join()
    assert results == {number: [number] * 300 for number in range(6)}


def test_a_host_with_nothing_but_python(sshd):  # noqa: F811
    host = host_with(sshd, "far", os.path.realpath(sys.executable))  # outside the virtualenv
    with Cluster("far", setup="export A=$HOME") as cluster:
        assert cluster.submit(lambda name: os.environ[name], "A").result() == str(host.home)


@pytest.mark.parametrize("program", examples("docs/python.md", "python"), ids=lambda text: text.split()[1])
def test_the_manual(program):
    printed = "".join(line.partition("  # ")[2] + "\n" for line in program.splitlines() if "print(" in line)
    assert run_program(program).stdout == printed


def test_dask_and_joblib():
    run_program("""
        import os, time, dask, joblib, jobmesh

        def node(number):
            return os.environ["WHERE"] * number

        with jobmesh.Cluster(1, env={"WHERE": "x"}) as cluster:
            total = dask.delayed("".join)([dask.delayed(node)(number) for number in range(4)])
            assert total.compute(scheduler=cluster) == "x" * 6
            with joblib.parallel_config("jobmesh"):
                assert joblib.Parallel()(joblib.delayed(node)(n) for n in range(300)) == ["x" * n for n in range(300)]
                try:
                    joblib.Parallel()(joblib.delayed(time.sleep)(seconds) for seconds in (-1, 600, 600))
                except ValueError:
                    pass
                else:
                    raise AssertionError
            with joblib.parallel_config("jobmesh", cluster=cluster.options(env={"WHERE": "y"})):
                assert joblib.Parallel(n_jobs=4)([joblib.delayed(node)(2)]) == ["yy"]
    """)
