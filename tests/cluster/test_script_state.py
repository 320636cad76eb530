"""What a worker sees of a script, case by case. docs/python.md states the rule."""

import pytest

from tests.support.programs import run_program, script, write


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
