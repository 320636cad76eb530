"""Which code and variables of the caller's own modules a worker sees."""

import subprocess
import sys

from tests.support.programs import ONE_WORKER, script, write


def test_edited_modules():
    write("eager.py", "def name(): return 'a'")
    write("lazy.py", "def name(): return 'a'")
    write("unseen.py", "def name(): return 'a'")
    write("early.py", "def name(): return 'a'")
    script("""
        import early, eager, lazy
        from eager import name as old
        write("early.py", "def name(): return 'edited'")
        def names():
            import lazy, unseen
            return eager.name() + lazy.name() + unseen.name() + old()
        assert [run(names) for _ in range(3)] == ["aaaa"] * 3
        for module in ("eager", "lazy", "unseen"):
            write(f"{module}.py", "def name(): return 'b'")
        assert run(names) == "aaba"
        importlib.reload(lazy)
        assert run(names) == "abba"
        importlib.reload(eager)
        assert run(names) == "bbba"
        error = cluster.submit(early.name).exception()
        assert isinstance(error, JobmeshError) and "importlib.reload(early)" in str(error)
        assert run(importlib.reload(early).name) == "edited"
    """)


def test_a_worker_that_imports_late_gets_the_callers_code():
    write("package/__init__.py", "")
    write("package/part.py", "def name(): return 'imported'")
    script("""
        import package.part
        assert run(lambda: importlib.import_module("package").__name__) == "package"
        write("package/part.py", "def name(): return 'edited'")
        assert run(lambda: package.part.name()) == "imported"
    """)


def test_importing_a_module_leaves_the_workers_as_they_are():
    write("unrelated.py", "NAME = 'unrelated'")
    write("elsewhere/other.py", "NAME = 'other'")
    script("""
        import os
        cluster = Cluster(1, initializer=lambda: print("loading"))
        first = run(os.getpid)
        import unrelated, xml.dom.minidom
        assert run(lambda: (os.getpid(), unrelated.NAME)) == (first, "unrelated")
        sys.path.append("elsewhere")
        import other
        assert run(lambda: (os.getpid(), other.NAME)) == (first, "other")
    """)


def test_a_global_that_was_imported_from_a_module_is_the_modules_own():
    write(
        "tables.py",
        """
        import os, random, sqlite3, threading, types
        SPACE = types.SimpleNamespace(model=None)
        class State:
            def __init__(self):
                self.model, self.pid, self.table, self.lock = None, os.getpid(), "test", threading.Lock()
        TABLE, MISSING, SETTINGS, DATABASE = {}, object(), {"rate": 1}, sqlite3.connect(":memory:")
        WORDS = set("the quick brown fox jumps over a lazy dog".split())
        STATE, CLIENT, rng = State(), State(), random.Random()
        CLIENT.connection = DATABASE
        def load():
            TABLE["k"], STATE.model, SPACE.model = 1, "loaded", "loaded"
            WORDS.add("new")
        def get(key): return TABLE.get(key, MISSING)
        def rate(): return SETTINGS["rate"]
        def seed(): rng.seed(1)
        """,
    )
    script("""
        import random
        from tables import CLIENT, DATABASE, MISSING, SETTINGS, SPACE, STATE, TABLE, WORDS, get, load, rate, rng, seed
        def look():
            TABLE["new"] = 2
            return TABLE["k"], get("new"), get("none") is MISSING, DATABASE.total_changes, "new" in WORDS, STATE.model
        def sweep(value):
            before, SETTINGS["rate"] = rate(), value
            return before, rate(), STATE.table
        STATE.table, SETTINGS["verbose"] = "real", True
        run(load)
        assert run(look) == (1, 2, True, 0, True, "loaded")
        assert run(lambda: SPACE.model) == "loaded"
        assert list(cluster.map(sweep, [5, 6])) == [(1, 5, "real"), (5, 6, "real")]
        for SETTINGS["rate"] in (2, 1, 2):
            assert run(sweep, 7) == (SETTINGS["rate"], 7, "real")
        assert run(lambda: rng.random()) != rng.random()
        assert run(lambda: seed() or rng.random()) == random.Random(1).random()
        assert "uses the global CLIENT" in str(cluster.submit(lambda: CLIENT.table).exception())
    """)


def test_a_module_whose_variable_imports_another_when_it_is_pickled():
    write("units.py", "NAMES = ['m', 's']")
    write(
        "settings.py",
        """
        class Lazy:
            def __reduce__(self):
                import units
                return Lazy, ()
        ALL = [["before"], Lazy(), *([n] for n in range(1000))]
        """,
    )
    script("""
        import settings, units
        assert run(lambda: (len(settings.ALL), units.NAMES)) == (1002, ["m", "s"])
        from settings import ALL
        run(lambda: settings.ALL.append("a call's"))
        assert run(lambda: ALL[-1]) == "a call's"
    """)


def test_a_relative_import_in_a_package_that_is_run_as_a_program():
    write("package/__init__.py", "")
    write("package/part.py", "NAME = 'part'")
    write("package/main.py", ONE_WORKER + "def name():\n    from .part import NAME\n    return NAME\nprint(run(name))")
    assert subprocess.check_output([sys.executable, "-m", "package.main"]) == b"part\n"
