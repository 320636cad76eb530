"""Writes a script as a user would in a notebook, runs its calls on one worker, and compares with a model of the rule.

The caller's namespace is the real `__main__`. The model has a second one, in which it runs each call by itself.
"""

import copy
import functools
import importlib
import itertools
import re
import sys
from pathlib import Path

import joblib
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

GLOBALS, ATTRIBUTES = ["A_", "B_"], ["K_.x", "K_.y"]
CAPTURED = "g_.__closure__[0].cell_contents"
VARIABLES = [*GLOBALS, *ATTRIBUTES]
FUNCTIONS = ["f0_", "f1_", "f2_"]
LARGE = "'x' * 20_000"  # past what is compared for calls that do not name it

OPENING = """
import functools, lib
from lib import version as imported_
def show_(value):
    return [item for item in value if type(item) is int] if type(value) is list else value
def peek_(name):
    return show_(eval(name))
def make_(seen):
    def closure(n):
        seen.append(n)
        return list(seen), f0_(n)
    return closure
def with_list_(numbers, function, n):
    numbers.append(n)
    return numbers, function(n)
A_, B_, g_ = 0, [0], make_([])
"""
CLASS = """
class K_:
    x, y = {}, [0]
    def __init__(self, n=None):
        self.result = n and f0_(n)
    def __eq__(self, other):
        return self.result == other.result
    def run(self, n):
        return show_(self.x), f0_(n)
    @classmethod
    def on_class(cls, n):
        return show_(cls.y), f0_(n)
"""
LINES = {
    "read": "out.append(show_({0}))",
    "mutate": "type({0}) is list and {0}.append(n)",
    "assign": "{0} = [n]",
    "call": "out.append({0}(n))",
    "module": "out.append(lib.version())",
    "import": "from lib import version; out.append(version())",
    "imported": "out.append(imported_())",
}
CALLABLES = [
    *FUNCTIONS * 2,
    "g_",
    "K_",
    "K_().run",
    "K_.on_class",
    "lambda n: f2_(n)",
    "(lambda step: lambda n: f1_(n + step))(0)",
    "functools.partial(with_list_, [0], f1_)",
]
WAYS = {
    "submit": lambda pool, function, items: [pool.cluster.submit(function, n).result() for n in items],
    "map": lambda pool, function, items: list(pool.cluster.map(function, items)),
    "chunk": lambda pool, function, items: list(pool.cluster.map(function, items, chunksize=3)),
    "apply": lambda pool, function, items: [pool.apply(function, [n]) for n in items],
    "starmap": lambda pool, function, items: pool.starmap(function, zip(items)),
    "imap": lambda pool, function, items: list(pool.imap(function, items)),
    "joblib": lambda pool, function, items: _with_joblib(pool, function, items),
}

variables, numbers = st.sampled_from(VARIABLES), st.integers(0, 2)
lines = st.one_of(
    st.tuples(st.sampled_from(["read", "read", "mutate", "assign"]), variables),
    st.tuples(st.just("call"), st.sampled_from(FUNCTIONS)),
    st.tuples(st.sampled_from(["module", "import", "imported"]), st.just("")),
)
bodies = st.lists(lines, max_size=4)
changes = st.tuples(
    st.sampled_from(["{0} = {1}", "{0} = [{1}]", "type({0}) is list and {0}.append({1})"]), variables, numbers
)


def _with_joblib(pool, function, items):
    with joblib.parallel_config("jobmesh", cluster=pool.cluster):
        return joblib.Parallel(n_jobs=2)(joblib.delayed(function)(n) for n in items)


class Model:
    """The rule. Variables are expressions, such as `A` and `K.x`."""

    def __init__(self, caller):
        self.caller, self.worker = caller, {"__name__": "model"}
        self.sent = {}  # the caller's object and its contents, at the last call that named the variable
        self.unassigned = {}  # the worker's value without calls' assignments
        self.assigned_through = {}  # the definitions through which a call last assigned it
        self.initialized = {}  # what the initializer was sent, and what it made of that

    def has_changed(self, variable):
        value = eval(variable, self.caller)
        return variable not in self.sent or self.sent[variable][0] is not value or self.sent[variable][1] != value

    def give(self, variable, value):
        self.unassigned[variable], self.assigned_through[variable] = value, {}
        exec(f"{variable} = value", self.worker, {"value": value}) if "." in variable else self.worker.update(
            {variable: value}
        )

    def call(self, named, run, assigners):
        for variable in filter(self.has_changed, named):
            value = eval(variable, self.caller)
            self.sent[variable] = value, copy.copy(value)
            self.give(variable, copy.copy(value))
        for variable, definitions in self.assigned_through.items():
            if any(self.caller[name] is not definition for name, definition in definitions.items()):
                self.give(variable, self.unassigned[variable])
        before = {variable: eval(variable, self.worker) for variable in named}
        result = run()
        for variable in named:
            if eval(variable, self.worker) is not before[variable]:
                self.assigned_through[variable] = {name: self.caller[name] for name in assigners(variable)}
        return result

    def keep_initializers_work(self):
        for variable, sent in self.sent.items():
            self.give(variable, eval(variable, self.worker))
            self.initialized[variable] = sent, copy.copy(self.unassigned[variable])

    def replace_worker(self):
        for variable, sent in self.sent.items():
            first, initialized = self.initialized.get(variable, (None, None))
            self.give(variable, copy.copy(initialized if first is sent else sent[1]))

    def forget(self, variable):
        for table in (self.sent, self.unassigned, self.assigned_through):
            table.pop(variable, None)


class Library:
    """The user's own module."""

    def __init__(self):
        self.version = self.at_last_call = 0
        self.edit(0)
        self.module = importlib.import_module("lib")

    def edit(self, version):
        Path("lib.py").write_text(f"def version():\n    return {version}\n")

    def reload(self, version):
        self.edit(version)
        self.version = version
        importlib.reload(self.module)


class ScriptMachine(RuleBasedStateMachine):
    """Examples take turns on one pool, since a new one costs more than an example does. Each has names of its own."""

    def __init__(self, pools, library):
        super().__init__()
        self.pools, self.library = pools, library
        self.suffix = str(next(pools.examples))
        self.caller = vars(sys.modules["__main__"])
        self.model = Model(self.caller)
        self.bodies, self.history = {}, {name: [] for name in [*VARIABLES, *FUNCTIONS]}
        self.counter = itertools.count(1000)
        self.calls_have_written = False

    def own(self, text):
        return re.sub(r"(?<=[A-Za-z0-9])_\b", f"_{self.suffix}", text)

    def run(self, text, in_model_too=False):
        for namespace in (self.caller, self.model.worker)[: 1 + in_model_too]:
            exec(self.own(text), namespace)

    def value(self, text):
        return eval(self.own(text), self.caller)

    def names(self, text):
        """All that some code leads to."""
        found, pending = set(), re.findall(r"\b(?:[AB]|f\d|g|K)_", text)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                inside = {"g_": [CAPTURED, "f0_"], "K_": [*ATTRIBUTES, "f0_"]}.get(name, [])
                pending += inside + [operand.partition(".")[0] for _, operand in self.bodies.get(name, ()) if operand]
        return found

    def does(self, text, *kinds):
        return {operand for name in self.names(text) for kind, operand in self.bodies.get(name, ()) if kind in kinds}

    def only_reads(self, text):
        return "g_" not in text and not self.does(text, "mutate", "assign")

    def expect(self, text, items):
        if self.library.at_last_call != self.library.version:
            self.library.at_last_call = self.library.version
            self.model.replace_worker()
        names = self.names(text)

        def assigners(variable):
            definitions = names & {*FUNCTIONS, "K_"}
            return [self.own(name) for name in definitions if variable in map(self.own, self.does(name, "assign"))]

        def run(namespace):
            return [eval(self.own(text), namespace)(n) for n in items]

        named = [self.own(name) for name in names & {*VARIABLES, CAPTURED}]
        expected = self.model.call(named, functools.partial(run, self.model.worker), assigners)
        self.calls_have_written |= not self.only_reads(text)
        if not self.calls_have_written:
            assert expected == run(self.caller), "the model differs from a serial run"
        return expected

    @initialize(first=st.tuples(bodies, bodies, bodies), initializer=st.sampled_from([None] * 21 + FUNCTIONS))
    def begin(self, first, initializer):
        self.library.edit(self.library.version)
        self.run(OPENING + CLASS.format(0), in_model_too=True)
        for name, body in zip(FUNCTIONS, first, strict=True):
            self.define(name, body)
        self.pool = self.pools.get(initializer and self.value(initializer), 999)
        self.library.at_last_call = self.library.version
        if initializer:
            self.expect(initializer, [999])
            self.model.keep_initializers_work()

    def teardown(self):
        for name in [name for name in self.caller if name.endswith(f"_{self.suffix}")]:
            del self.caller[name]

    @rule(name=st.sampled_from(FUNCTIONS), body=bodies)
    def define(self, name, body):
        self.bodies[name] = body = [(kind, operand) for kind, operand in body if kind != "call" or operand < name]
        assigned = [f"global {operand}" for kind, operand in body if kind == "assign" and operand in GLOBALS]
        text = [*assigned, "out = []", *(LINES[kind].format(operand) for kind, operand in body), "return out"]
        self.run("\n    ".join([f"def {name}(n):", *text]), in_model_too=True)
        self.history[name].append((body, self.value(name), self.model.worker[self.own(name)]))

    @rule(name=st.sampled_from(FUNCTIONS), back=numbers)
    def run_a_cell_again(self, name, back):
        self.define(name, self.history[name][-1 - back % len(self.history[name])][0])

    @precondition(lambda self: not any(self.model.assigned_through.values()))
    @rule(name=st.sampled_from(FUNCTIONS), back=numbers)
    def restore_function(self, name, back):
        earlier = self.history[name][-1 - back % len(self.history[name])]
        self.bodies[name], self.caller[self.own(name)], self.model.worker[self.own(name)] = earlier

    @rule(x=numbers)
    def define_class(self, x):
        self.run(CLASS.format(x), in_model_too=True)
        for attribute in ATTRIBUTES:
            self.model.forget(self.own(attribute))
            self.history[attribute] = []

    @rule(anew=st.booleans())
    def change_closure(self, anew):
        self.run("g_ = make_([])" if anew else f"{CAPTURED}.append(1)")

    @rule(change=changes)
    def change(self, change):
        template, variable, number = change
        value = self.value(variable)
        if not _is_large(value):
            self.history[variable].append((value, copy.copy(value)))
        self.run(template.format(variable, number))

    @rule(variable=variables, number=numbers)
    def assign_large(self, variable, number):
        self.run(f"{variable} = [{number}, {LARGE}]")

    @rule(variable=variables, back=numbers)
    def restore(self, variable, back):
        """The same object, with the contents that it had."""
        if history := self.history[variable]:
            value, contents = history[-1 - back % len(history)]
            if type(value) is list:
                value[:] = contents
            self.caller["restored"] = value
            self.run(f"{variable} = restored; del restored")

    @rule(version=numbers, action=st.sampled_from(["reload", "edit", "edit", "same", "same"]))
    def edit_module(self, version, action):
        if action != "edit":
            self.library.reload(version if action == "reload" else self.library.version)
        elif self.library.at_last_call == self.library.version:  # Or else nobody has the text that the caller runs.
            self.library.edit(version)

    @rule(text=st.sampled_from(CALLABLES), way=st.sampled_from(sorted(WAYS)), count=st.integers(1, 3))
    def call(self, text, way, count):
        items = [next(self.counter) for _ in range(count)]
        assert WAYS[way](self.pool, self.value(text), items) == self.expect(text, items)

    @rule(change=changes, text=st.sampled_from(CALLABLES), way=st.sampled_from(sorted(WAYS)))
    def call_change_and_call(self, change, text, way):
        self.call(text, way, 2)
        self.change(change)
        self.call(text, way, 1)

    @precondition(lambda self: not any(_is_large(value) for value, _ in self.model.sent.values()))
    @rule(steps=st.lists(st.tuples(changes, st.sampled_from(CALLABLES), numbers), min_size=2, max_size=4))
    def change_while_calls_wait(self, steps):
        """Higher priorities overtake."""
        calls = []
        for change, text, priority in steps:
            if self.only_reads(text) and not any(_is_large(self.value(variable)) for variable in VARIABLES):
                call = self.pool.cluster.options(priority=priority).submit(self.value(text), 1)
                calls.append((call, *self.expect(text, [1])))
            self.change(change)
        assert [call.result() for call, _ in calls] == [expected for _, expected in calls]

    @rule(variable=st.sampled_from(GLOBALS))
    def read_without_naming(self, variable):
        """The right value, or an error."""
        call, name = self.pool.cluster.submit(self.value("peek_"), self.own(variable)), self.own(variable)
        self.expect("abs", [])
        if not isinstance(call.exception(), NameError):
            namespace = self.caller if self.model.has_changed(name) else self.model.worker
            assert call.result() == self.value("show_")(namespace[name])


def _is_large(value):
    return type(value) is list and str in map(type, value)
