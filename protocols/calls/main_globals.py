"""What the pickles of call format 1 name. Version 0.1.0 may have left such calls in a journal.

Each function of the caller's script arrives with the values of the globals that it names.
"""

import types
from collections.abc import Callable
from typing import Any

from jobmesh.protocols.calls import ATOMS, rebuild

_MISSING = object()

initialized_names: set[str] = set()
initialized_classes: set[type] = set()
companions: list[Any] = []  # classes and functions that a call's arguments name by their place
_given: dict[str, object] = {}

call, fill_cases, make_cached = rebuild.call, rebuild.fill_cases, rebuild.make_cached


def namespace() -> dict[str, Any]:
    return vars(rebuild.main)


def fill_function(function: types.FunctionType, state: tuple[Callable[..., None], Any, dict[str, object]]) -> None:
    fill, rest, values = state
    present = namespace()
    for name, value in values.items():
        before = _given.get(name, _MISSING)
        untouched = present.get(name, _MISSING) is before
        if name not in initialized_names and (untouched or _has_changed(before, value)):
            present[name] = _given[name] = value
    fill(function, rest)


def _has_changed(before: object, value: object) -> bool:
    """Whether the caller has plainly assigned it anew."""
    return before is not _MISSING and (type(value) is not type(before) or (type(value) in ATOMS and value != before))


def make_class(token: int, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    cls = make(*arguments)
    rebuild.class_numbers[cls] = token
    return cls


def companion(place: int) -> object:
    return companions[place]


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
