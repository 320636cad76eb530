"""A global from `from module import name` is the module's own object, with the changes that the caller has made to it.

Were it a copy, the script's functions and the module's would each see only their own changes.
"""

import collections
import contextlib
import importlib
import io
import pickle
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from jobmesh.protocols.calls import ATOMS
from jobmesh.protocols.calls.pickler import LOCKS, OutOfRoom, Pickler

NOTED_BYTES = 2**16
_UNKNOWN = object()
# A copy of a generator would give every worker the same numbers.
_EACH_WORKERS_OWN = {"random.Random", "random.SystemRandom", "builtins.object"}
_WITHOUT_CONTENTS = (type, ModuleType, FunctionType, MethodType, io.IOBase)
_as_imported: dict[str, dict[str, bytes]] = {}  # of the caller's own modules, the pickles of small variables


class _ContentsPickler(Pickler):
    def reducer_override(self, value: object) -> object:
        return (LOCKS[type(value)], ()) if type(value) in LOCKS else super().reducer_override(value)


def note_variables(module: ModuleType) -> None:
    """Just after its import, to tell later what the caller has changed from what calls have."""
    noted = _as_imported[module.__name__] = {}
    pickler = _ContentsPickler()  # of its own, since pickling may import another module
    for name, value in list(vars(module).items()):
        if not (name.startswith("__") or type(value) in ATOMS or isinstance(value, _WITHOUT_CONTENTS)):
            with contextlib.suppress(Exception, OutOfRoom):
                noted[name] = b"".join(pickler.contents(value, NOTED_BYTES))


def merge(module_name: str, name: str, callers: object, is_first: bool) -> object:
    """Returns what the global is to be. The first time, what calls have done to the module's object stays."""
    try:
        module = importlib.import_module(module_name)
        own = getattr(module, name)
    except Exception:
        return callers
    if module_name not in _as_imported:  # A library's variables are left as they are.
        return own if _are_alike(own, callers, set()) else callers
    noted = _as_imported[module_name].get(name) if is_first else None
    merged = _merge(own, callers, pickle.loads(noted) if noted else _UNKNOWN, set())
    setattr(module, name, merged)
    return merged


def _merge(own: Any, callers: Any, before: object, seen: set[int]) -> object:
    if id(own) in seen or _are_alike(callers, own if before is _UNKNOWN else before, set()):
        return own
    if type(own) is not type(callers):
        return callers
    if (table := _table(own)) is not None:
        theirs, earlier = _table(callers) or {}, _table(before) if type(before) is type(own) else None
        for key in (table if earlier is None else earlier).keys() - theirs.keys():
            table.pop(key, None)
        for key, value in theirs.items():
            was = _UNKNOWN if earlier is None else earlier.get(key, _UNKNOWN)
            table[key] = _merge(table[key], value, was, seen | {id(own)}) if key in table else value
    elif isinstance(own, set):
        own.clear()
        own.update(callers)
    elif isinstance(own, list | collections.deque | bytearray):
        own.clear()
        own.extend(callers)
    else:
        return callers
    return own


def _table(value: object) -> dict[Any, Any] | None:
    """Its whole state, if that is a dictionary."""
    kind: Any = type(value)
    if isinstance(value, dict):
        return value
    if kind is SimpleNamespace:
        return vars(value)
    is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    if not is_plain or isinstance(value, (list, tuple, *_WITHOUT_CONTENTS)):
        return None
    return None if hasattr(kind, "__setstate__") or hasattr(kind, "__slots__") else getattr(value, "__dict__", None)


def _are_alike(first: Any, second: Any, seen: set[int]) -> bool:
    kind = type(first)
    if first is second or id(first) in seen:
        return True
    if kind is not type(second):
        return False
    if f"{kind.__module__}.{kind.__name__}" in _EACH_WORKERS_OWN or kind.__module__.startswith("numpy.random"):
        return True
    if kind in ATOMS or isinstance(first, set | frozenset):
        return bool(first == second)
    seen = seen | {id(first)}
    if (table := _table(first)) is not None:
        other = _table(second) or {}
        return table.keys() == other.keys() and all(_are_alike(table[key], other[key], seen) for key in table)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(_are_alike(*pair, seen) for pair in zip(first, second, strict=True))
    try:
        pickler = _ContentsPickler()
        return pickler.split(first) == pickler.split(second)
    except Exception:
        return False
