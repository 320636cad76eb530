"""The caller's `__main__`, as it exists in a worker.

A script cannot be imported there, so each of its functions arrives with the values of the globals that it
names. They all share one namespace, as they do in the caller. What the initializer or an earlier call has put
there must survive the next function's arrival.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MISSING = object()

module = types.ModuleType("__main__")
initialized_names: set[str] = set()
initialized_classes: set[type] = set()
arrivals: dict[str, object] = {}  # since the worker last emptied it
tokens: dict[type, int] = {}  # by which the caller knows the classes that it sent by value
companions: list[Any] = []  # of the function that is being called
_given: dict[str, object] = {}


def namespace() -> dict[str, Any]:
    return module.__dict__


def bind(values: dict[str, object]) -> None:
    present = module.__dict__
    for name, value in values.items():
        before = _given.get(name, _MISSING)
        untouched = present.get(name, _MISSING) is before
        if name not in initialized_names and (untouched or _has_changed(before, value)):
            present[name] = value
            _given[name] = value


def _has_changed(before: object, value: object) -> bool:
    """Whether the caller has plainly assigned it anew."""
    return before is not _MISSING and (type(value) is not type(before) or (type(value) in ATOMS and value != before))


# Pickles name the functions below.


def fill_function(function: types.FunctionType, state: tuple[Callable[..., None], Any, dict[str, object]]) -> None:
    fill, rest, values = state
    arrivals.update(values)
    bind(values)
    fill(function, rest)


def make_class(token: int, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    cls = make(*arguments)
    tokens[cls] = token
    return cls


def make_cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def fill_cases(dispatcher: Any, cases: dict[type, object]) -> None:
    for cls, function in cases.items():
        dispatcher.register(cls, function)


def companion(place: int) -> object:
    return companions[place]


def call(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    return function(*arguments, **keywords)


def call_closure(default_count: int, /, *values: object, **keywords: object) -> object:
    """The values are what the first companion captures, then its defaults, then its arguments."""
    pattern = companions[0]
    start = len(pattern.__code__.co_freevars)
    end = start + default_count
    cells = tuple(map(types.CellType, values[:start]))
    function = types.FunctionType(pattern.__code__, pattern.__globals__, None, values[start:end] or None, cells)
    return function(*values[end:], **keywords)


def fill_class(cls: type, state: tuple[Callable[..., None], Any]) -> None:
    if cls not in initialized_classes:
        state[0](cls, state[1])
