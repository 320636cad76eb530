"""What a worker sees of a script and its modules, case by case. docs/python.md states the rule."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.namespaces import as_root
from tests.support.programs import run_program, write

ONE_WORKER = """
import functools, importlib, sys
from jobmesh import Cluster, JobmeshError, Pool
sys.dont_write_bytecode = True
cluster = Cluster(1)
def run(*call):
    return cluster.submit(*call).result()
def write(path, text):
    with open(path, "w") as file:
        file.write(text)
"""


def script(text, *arguments, **options):
    return run_program(ONE_WORKER + textwrap.dedent(text), *arguments, **options)


def test_class_attributes_that_change_and_change_back():
    script("""
        class Base:
            lr = None
        class Config(Base):
            lr = None
        def rate():
            return Config.lr, getattr(Config, "extra", "none")
        found = []
        for Config.lr in [1, 2, 3] * 3:
            found.append(run(rate)[0])
        assert found == [1, 2, 3] * 3
        Config.lr, Base.lr, Config.extra = None, "base", "extra"
        assert run(rate) == (None, "extra")
        del Config.lr, Config.extra
        assert run(rate) == ("base", "none")
    """)


def test_functions_share_one_copy_of_each_global():
    script("""
        import numpy
        seen, rng = [], numpy.random.default_rng(0)
        def add():
            seen.append(1)
            return len(seen)
        def count():
            return len(seen)
        assert [run(add) for _ in range(4)] == [1, 2, 3, 4] and run(count) == 4
        def draw():
            return rng.random()
        def draw_negative():
            return -rng.random()
        functions = [draw, draw, draw_negative, draw, draw_negative, draw_negative]
        assert [run(function) for function in functions] == [function() for function in functions]
    """)


def test_the_callers_change_wins_over_calls_and_the_initializer():
    script("""
        W, MODEL, TABLE = [0], None, {}
        def load():
            global MODEL
            MODEL, TABLE["k"] = "loaded", 1
        def step():
            global W
            W = [W[0] + 1]
            return W[0], MODEL, TABLE
        cluster = Cluster(1, initializer=load)
        assert [run(step)[0] for _ in range(3)] == [1, 2, 3]
        W = [100]
        assert run(step) == (101, "loaded", {"k": 1})
        W, MODEL = [100], "mine"
        assert run(step) == (101, "mine", {"k": 1})
        TABLE["j"] = 2
        assert run(step) == (102, "mine", {"j": 2})
    """)


@pytest.mark.parametrize("decorator", ["", "@functools.cache", "@(lambda f: lambda: f())"])
def test_a_cell_that_is_run_again_drops_what_its_calls_assigned(decorator):
    script(f'''
        CELL = """
        PATH = %r
        MODEL = None
        {decorator}
        def predict():
            global MODEL, CALLS
            if MODEL is None:
                MODEL = PATH
            return MODEL, READY
        """
        READY, COUNT = False, 0
        def start():
            global READY
            READY = True
        def count():
            global COUNT
            COUNT += 1
            return COUNT
        cluster = Cluster(1, initializer=start)
        for number, path in enumerate(["v1", "v2", "v1"], 1):
            exec(CELL % path)
            assert [run(predict), run(predict), run(count)] == [(path, True), (path, True), number]
    ''')


def test_a_global_that_is_reached_without_being_named():
    script("""
        import pandas
        THR, LARGE, SCALE, MODEL, WEIGHTS = 1, list(range(50_000)), 1, None, list(range(50_000))
        def select(query):
            return len(pandas.DataFrame({"x": range(9)}).query(query))
        def literal():
            return len(pandas.DataFrame({"x": range(9)}).query("x > @THR"))
        assert "has only the globals that its code names" in str(cluster.submit(select, "x > @THR").exception())
        assert run(literal) == 7 and run(lambda: len(LARGE)) == 50_000
        for THR in (5, 3, 5):
            assert run(select, "x > @THR") == 8 - THR
        LARGE[0] = 8
        assert isinstance(cluster.submit(select, "x > @LARGE[0]").exception(), NameError)
        assert run(lambda: LARGE[0]) == 8

        class Model:
            def predict(self):
                return SCALE * WEIGHTS[1]
        def load():
            global MODEL
            MODEL = Model()
        run(load)
        for SCALE, WEIGHTS[1] in [(2, 1), (3, 5), (2, 1)]:
            assert run(lambda: MODEL.predict()) == SCALE * WEIGHTS[1]
    """)


def test_globals_that_share_an_object_share_it_in_the_worker():
    script("""
        weights = [0]
        optimizer = {"weights": weights, "rate": 1}
        def step():
            optimizer["weights"][0] += optimizer["rate"]
        def read():
            return weights[0]
        run(step), run(step)
        assert run(read) == 2
        optimizer["rate"] = 10
        run(step)
        assert run(read) == 12
        weights[0] = 100
        run(step)
        assert run(read) == 110

        def make():
            total = 0
            def add():
                nonlocal total
                total += 1
            return add, lambda: total
        add, get = make()
        run(add), run(add)
        assert run(get) == 2
    """)


def test_calls_see_the_script_as_it_was_when_they_were_asked_for():
    script("""
        import os, threading, time
        SCALE, gate = 1, threading.Event()
        def scaled(n, function=None):
            return function() if function else n * SCALE
        class Box:
            pass
        def items():
            global SCALE, answer
            for SCALE in range(2, 300):
                def answer(found=SCALE):
                    return found
                yield (1, None) if SCALE % 2 else (type("Box", (), {})(), answer)
        def late():
            gate.wait()
            yield 1
        pool = Pool(1)
        assert pool.starmap(scaled, items()) == [1 if n % 2 else n for n in range(2, 300)]
        SCALE = 7
        results, SCALE = pool.imap(scaled, late()), 8
        gate.set()
        assert list(results) == [7]

        seen = []
        def add():
            seen.append(0)
            return len(seen)
        def block():
            while not os.path.exists("go"):
                time.sleep(0.01)
        assert run(add) == 1
        blocker, early = cluster.submit(block), cluster.options(priority=-1).submit(add)
        seen = [0] * 10
        later, last = cluster.submit(add), cluster.options(priority=-2).submit(add)
        write("go", "")
        assert [call.result() for call in (early, later, last)] == [2, 11, 12]
    """)


def test_classes_arrive_as_they_are():
    script("""
        import abc, collections, dataclasses, enum, typing
        PLUGINS, Point, T = [], collections.namedtuple("Point", "x y"), typing.TypeVar("T")
        class Plugin(abc.ABC):
            def __init_subclass__(cls):
                PLUGINS.append(cls.title)
            @abc.abstractmethod
            def go(self): ...
        class Counted(type):
            def __init__(cls, *arguments):
                PLUGINS.append(cls.__name__)
        class Mode(enum.Flag):
            READ, WRITE = 1, 2
        @dataclasses.dataclass(frozen=True, slots=True)
        class Box(typing.Generic[T]):
            size: Point = Point(1, 2)
        class Shape(metaclass=Counted):
            KNOWN = {Box(), Mode.READ | Mode.WRITE}
        def look(value):
            class Inner:
                found = isinstance(value, Plugin)
            return PLUGINS, Inner.found, Box() in Shape.KNOWN, value
        assert run(look, Box()) == (["Shape"], False, True, Box())
        class First(Plugin):
            title = "first"
            def go(self):
                return super().go(), __class__
        class Circle(Shape):
            pass
        Plugin.register(Box)
        assert run(look, [First, Circle]) == (["Shape", "first", "Circle"], False, True, [First, Circle])
        assert run(look, Box())[1] and run(First().go) == (None, First)
        assert isinstance(cluster.submit(Plugin).exception(), TypeError)
    """)


def test_what_is_replaced_is_let_go_of_at_both_ends():
    script("""
        import gc, weakref
        class Model:
            def __init__(self, size):
                self.data, self.number = bytes(size), []
                sys.models = getattr(sys, "models", weakref.WeakSet())
                sys.models.add(self)
            def __reduce__(self):
                return Model, (len(self.data),), vars(self)
        def alive():
            gc.collect()
            return len(sys.models)
        def local(model):
            return lambda: len(model.data)
        for size in (10, 10**6):
            for _ in range(5):
                MODEL = Model(size)
                assert run(lambda: len(MODEL.data)) == run(local(Model(size))) == size
            del MODEL
            assert "NameError" in repr(cluster.submit(lambda: MODEL).exception())
            assert run(alive) <= 2 and alive() == 0
    """)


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


def test_a_cache_forgets_what_it_made_of_a_global_that_has_changed():
    script("""
        FACTOR, OTHER, runs = 3, 0, []
        @functools.cache
        def scaled(n):
            runs.append(n)
            return n * FACTOR
        for FACTOR, OTHER, count in [(3, 0, 1), (3, 1, 1), (10, 1, 2)]:
            assert run(lambda: (scaled(2), OTHER, len(runs))) == (2 * FACTOR, OTHER, count)
    """)


def test_enumerations_keep_their_members_attributes_and_aliases():
    script("""
        import enum
        class Unit(enum.Enum):
            KM = KILOMETRE = "km", 1000
            def __init__(self, label, factor):
                self.factor = factor
        class Code(int, enum.Enum):
            def __new__(cls, number, text):
                member = int.__new__(cls, number)
                member._value_, member.text = number, text
                return member
            GONE = 410, "gone"
        class Mode(enum.IntFlag):
            READ, WRITE, BOTH = 1, 2, 3
        class Colour(str, enum.Enum):
            RED = "red"
        def look(unit):
            found = unit.factor, list(Unit.__members__), Code(410).text, Code.GONE + 1, Colour("red").upper()
            return found, Mode.READ | Mode.WRITE, list(Mode), ~Mode.READ, Unit.KILOMETRE, repr(Code.GONE)
        assert run(look, Unit.KM) == look(Unit.KM)
    """)


def test_a_generic_pydantic_model_is_one_class_for_each_subscript():
    write(
        "crates.py",
        """
        import typing, pydantic
        T = typing.TypeVar("T")
        class Crate(pydantic.BaseModel, typing.Generic[T]):
            value: T
        """,
    )
    run_program("""
        import typing, pydantic
        from crates import Crate, T
        from jobmesh import Cluster

        class Item(pydantic.BaseModel):
            n: int

        class Tree(pydantic.BaseModel, typing.Generic[T]):
            value: T
            children: list["Tree[T]"] = []

        def look(tree, crate):
            found = type(tree) is type(tree.children[0]) is Tree[int], isinstance(crate, Crate[Item])
            return found, Tree[str](value="a"), Crate[float](value=1)

        with Cluster(1) as cluster:
            arguments = Tree[int](value=1, children=[{"value": 2}]), Crate[Item](value={"n": 1})
            found, tree, crate = cluster.submit(look, *arguments).result()
        assert found == (True, True), found
        assert type(tree) is Tree[str] and type(crate) is Crate[float]
    """)


def test_code_that_looks_through_the_script():
    script("""
        import pickle, threading
        class Model:
            pass
        class First(Model):
            pass
        def feature_a():
            return 1
        def features():
            return [function() for name, function in sorted(globals().items()) if name.startswith("feature_")]
        assert run(lambda: [cls.__name__ for cls in Model.__subclasses__()]) == ["First"]
        assert [run(features) for _ in range(3)] == [[1]] * 3
        def feature_b():
            return 2
        assert run(features) == [1, 2]
        cluster = Cluster(1)
        assert type(pickle.loads(run(pickle.dumps, First()))) is First
        assert run(lambda: {"step": feature_a})["step"] is feature_a
    """)


def test_the_initializer_may_replace_a_global_that_cannot_be_sent():
    script("""
        import sqlite3, threading
        connection = sqlite3.connect(":memory:")
        def connect():
            global connection
            connection = sqlite3.connect(":memory:")
        def locked(function, lock=threading.Lock()):
            def wrapper():
                with lock:
                    return function()
            return wrapper
        @locked
        def query():
            return connection.execute("select 1").fetchall()
        cluster = Cluster(1, initializer=connect)
        assert run(query) == [(1,)]
        try:
            Cluster(1, initializer=query)
        except TypeError as error:
            assert "uses the global connection" in str(error)
        else:
            raise AssertionError
    """)


def test_a_relative_import_in_a_package_that_is_run_as_a_program():
    write("package/__init__.py", "")
    write("package/part.py", "NAME = 'part'")
    write("package/main.py", ONE_WORKER + "def name():\n    from .part import NAME\n    return NAME\nprint(run(name))")
    assert subprocess.check_output([sys.executable, "-m", "package.main"]) == b"part\n"


def test_no_two_workers_draw_the_same_numbers():
    script("""
        import random as module
        from random import gauss, random
        from numpy.random import rand
        import numpy
        class Distribution:
            source = numpy.random.mtrand._rand
        def draw(_):
            return random(), gauss(0, 1), rand(), Distribution.source.rand()
        with Pool(2) as pool:
            drawn = [number for numbers in pool.map(draw, range(10_000), 100) for number in numbers]
            drawn += [pool.apply(function) for function in [random, rand, functools.partial(gauss, 0, 1)] * 5]
            drawn += pool.starmap(module.uniform, [(0, 1)] * 100)
        assert len(set(drawn)) == len(drawn) == 40_115
    """)


MEMMAP = """
    import joblib, numpy
    output = numpy.memmap("private/out", "f8", "w+", 16, (4, 300))
    def fill(row, array):
        array[row] = row + 1
    def fill_global(row):
        output.T[::2, row] = -1
    cluster = Cluster(sys.argv[1], slots=2)
"""


def test_workers_fill_a_memmap():
    os.mkdir("private")
    script(
        MEMMAP
        + """
    with joblib.parallel_config("jobmesh"):
        joblib.Parallel()(joblib.delayed(fill)(row, output) for row in range(2))
    run(fill, 0, numpy.asarray(output)[2:]), run(fill_global, 3), run(lambda array: array.flush(), output[::-1])
    expected = numpy.array([[1] * 300, [2] * 300, [1] * 300, [-1, 0] * 150])
    assert (numpy.fromfile("private/out", offset=16).reshape(4, 300) == expected).all()
    assert (run(lambda array: array, output[::-1, 5]) == expected[::-1, 5]).all()
    run(fill, 2, numpy.memmap("private/out", "f8", "c", 16, (4, 300)))
    assert "read-only" in str(cluster.submit(fill, 2, numpy.memmap("private/out", "f8", "r", 16, (4, 300))).exception())
    assert (output == expected).all()
    """,
        ":",
    )


def agent_without(mesh, folder):
    os.makedirs(folder)
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    hide = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "sh"]
    return mesh.agent(prefix=hide, env={**os.environ, "HOME": os.getcwd()})


@as_root
def test_a_node_that_does_not_share_a_memmap_reads_it_and_cannot_write(mesh):
    script(
        MEMMAP
        + """
    for output[1] in (5, 6):
        assert run(lambda part: (part.sum(), output.sum()), output[1, ::2]) == (150 * output[1, 0], 300 * output[1, 0])
    for call in (cluster.submit(fill, 0, output), cluster.submit(fill_global, 0)):
        assert "read-only" in str(call.exception())
    """,
        agent_without(mesh, "private").url,
    )


@as_root
def test_files_are_kept_on_a_node_that_lacks_the_directory(mesh, tmp_path):
    url = agent_without(mesh, "private").url
    os.mkdir("private/project")
    program = """
        import os
        os.chdir("private/project")
        for call in [abs, 1], [write, "model.bin", "weights"], [lambda: write("last.bin", "") or os._exit(1)]:
            with Cluster(sys.argv[1]) as cluster:
                [cluster.submit(*call).exception() for _ in range(3)]
    """
    told = script(program, url).stderr.splitlines()
    kept = sorted(tmp_path.glob("jobmesh-files-*"), key=os.listdir, reverse=True)
    assert [os.listdir(folder) for folder in kept] == [["model.bin"], ["last.bin"]]
    assert len(told) == 2 and all(str(folder) in line for folder, line in zip(kept, told, strict=True))


def test_each_call_starts_in_the_same_directory(tmp_path):
    os.makedirs("inner/deeper")
    script("""
        import os
        def move(_):
            before = os.getcwd()
            os.chdir("deeper")
            return before
        cluster = Cluster(1, initializer=os.chdir, initargs=["inner"])
        assert {run(move, 0), run(move, 0), *cluster.map(move, range(9), chunksize=9)} == {os.path.abspath("inner")}
    """)


def test_a_hidden_global_keeps_its_functions_and_classes_current():
    write("steps.py", "SCALE = 1\ndef make():\n    return lambda: SCALE")
    script("""
        import enum, steps
        STEPS = [steps.make(), enum.Enum("Mode", "ON")(1)]
        for steps.SCALE in (1, 2, 3):
            assert run(lambda mode: (STEPS[0](), STEPS[1] is mode), STEPS[1]) == (steps.SCALE, True)
            for _ in range(40):
                run(id, type("Other", (), {}))
    """)
