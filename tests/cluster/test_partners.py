"""Cluster with the tools that users have around it: Jupyter, mypy, and old versions of libraries."""

import os
import subprocess
import sys
import textwrap

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.processes import ROOT, missing
from tests.support.programs import run_program, write

OLDEST = ROOT / ".venv-test/oldest"


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell in a real kernel, and returns what it printed."""
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".jupyter"))
    manager, client = start_new_kernel(startup_timeout=120)

    def run(text):
        printed = []
        reply = client.execute_interactive(
            textwrap.dedent(text), timeout=120, output_hook=lambda message: printed.append(message["content"])
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(part["text"] for part in printed if part.get("name") == "stdout").strip()

    yield run
    client.stop_channels()
    manager.shutdown_kernel()


def test_cells_that_are_edited_and_run_again(cell):
    model = """
        PATH = %r
        MODEL = None
        class Settings:
            scale = %d
        def predict(x):
            global MODEL
            if MODEL is None:
                MODEL = PATH
            seen.append(x)
            return f"{MODEL}:{x * Settings.scale}:{len(seen)}"
    """
    cell("from jobmesh import Cluster\ncluster = Cluster(1)\nseen = []")
    found = []
    for edit in [("v1", 1), ("v2", 1), ("v1", 10)]:
        cell(model % edit)
        found.append(cell("print(cluster.submit(predict, 1).result(), *cluster.map(predict, [2]))"))
    assert found == ["v1:1:1 v1:2:2", "v2:1:3 v2:2:4", "v1:10:5 v1:20:6"]
    assert cell("seen = []\nSettings.scale = 3\nprint(cluster.submit(predict, 1).result())") == "v1:3:1"
    cell("cluster.shutdown()")


@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_autoreload(cell, mode):
    def edit(version, extra=""):
        write(
            "lib.py",
            f"def f():\n    return {version}\nclass Box:\n    def get(self):\n        return {version}\n{extra}",
        )
        os.utime("lib.py", (version * 1e6 + 2e9,) * 2)  # Python's bytecode cache goes by whole seconds.

    if "--full" in mode and "--full" not in cell(
        "%load_ext autoreload\nprint(get_ipython().find_magic('autoreload').__doc__)"
    ):
        mode = "2"
    edit(1)
    cell(f"%load_ext autoreload\n%autoreload {mode}")
    cell("""
        import lib
        from lib import f
        from jobmesh import Cluster
        cluster, box = Cluster(1), lib.Box()
        def all_ways():
            import lib as inner
            return lib.f(), f(), inner.f(), box.get()
    """)
    compare = "print(*all_ways(), *cluster.submit(all_ways).result(), cluster.submit(f).result())"
    assert cell(compare) == " ".join("1" * 9)
    for version, extra in [(2, ""), (3, "import os\nLIMIT = [os.sep]\nif LIMIT: pass"), (4, "")]:
        edit(version, extra)
        assert cell(compare) == " ".join(str(version) * 9)
    cell("cluster.shutdown()")


def test_mypy_checks_it_like_the_standard_pool(monkeypatch):
    program = """
        from concurrent.futures import Executor, Future, as_completed, wait
        from %s as Pool

        def length(text: str) -> int:
            return len(text)

        with Pool() as pool:
            pool.submit(length, 5)
            pool.submit(length)
            wrong: str = pool.submit(length, "a").result()
            futures: list[Future[int]] = [pool.submit(length, "a")]
            by_future = {pool.submit(length, text): text for text in "ab"}
            for future in as_completed(by_future):
                print(by_future[future].upper(), future.result() + 1)
            print(list(as_completed([pool.submit(length, "a")])), wait(by_future))
            executor: Executor = pool
    """
    write("ours.py", program % "jobmesh import Call, Cluster")
    with open("ours.py", "a") as file:
        file.write("call: Call[int] = pool.submit(length, 'a')\ncall.kill()\npool.submit(length, 'a').kill()\n")
    write("standard.py", program % "concurrent.futures import ProcessPoolExecutor")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "ours.py", "standard.py"]
    errors = [
        line.split(":")[:2] for line in subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    ]
    refused = {name: [line[1] for line in errors if line[0] == f"{name}.py"] for name in ("ours", "standard")}
    assert refused["ours"] == refused["standard"] == ["9", "10", "11"]


def with_libraries(folder):
    if not folder.is_dir():
        missing("the libraries in tests/oldest.txt, which `make test` installs")
    return {**os.environ, "PYTHONPATH": str(folder)}


def test_the_oldest_versions_that_the_manual_names():
    program = """
        import dataclasses, dask, joblib, jobmesh, sys, time
        assert dask.__version__ == "2023.1.0" and (joblib.__version__ == "1.3.0" or sys.version_info >= (3, 14))

        @dataclasses.dataclass
        class Box:
            size: int

        def double(box):
            return Box(2 * box.size)

        with jobmesh.Cluster(2) as cluster, joblib.parallel_config("jobmesh"):
            assert dask.delayed(double)(dask.delayed(Box)(1)).compute(scheduler=cluster) == Box(2)
            doubled = joblib.Parallel()(joblib.delayed(double)(Box(n)) for n in range(99))
            assert doubled == [Box(2 * n) for n in range(99)]
            try:
                joblib.Parallel()(joblib.delayed(time.sleep)(seconds) for seconds in (-1, 600))
            except ValueError:
                print("raised")
    """
    assert run_program(program, env=with_libraries(OLDEST)).stdout == "raised\n"


def test_a_joblib_that_is_too_old_stops_only_its_own_backend():
    program = """
        import joblib, jobmesh
        with jobmesh.Cluster(1) as cluster:
            print(cluster.submit(abs, -1).result())
            joblib.parallel_backend("jobmesh")
    """
    done = run_program(program, env=with_libraries(OLDEST / "too-old"), status=1)
    assert done.stdout == "1\n" and done.stderr.endswith("needs joblib 1.3 or later\n")


def test_a_recipe_leaves_twisted_as_it_is():
    run_program("""
        import gc
        from jobmesh.frontend.futures.options import TaskOptions
        from jobmesh.protocols.messages.tasks import Command
        from jobmesh.recipes import BaseRecipe, run_recipe

        class Step(BaseRecipe):
            def go(self):
                super().go()
                assert self._hosts._open(None, [":"]).spawn(Command(b"true"), TaskOptions()).wait() == 0
                import asyncio
                from twisted.internet import defer, interfaces, reactor
                assert defer.Future is asyncio.Future and interfaces.IReactorSSL.providedBy(reactor)
                assert not gc.get_freeze_count()
                return 0

        raise SystemExit(Step().main())
    """)


def test_reading_the_umask_never_changes_it():
    run_program("""
        import os, sys, threading
        from jobmesh.frontend import caller
        os.umask(0o022)
        sys.setswitchinterval(1e-6)
        found = set()
        def read():
            found.update(caller.umask() for _ in range(20_000))
        threads = [threading.Thread(target=read) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert found == {0o022} == {os.umask(0)}
    """)
