"""Pickles by value what a worker cannot import, so that it behaves as it would in a pool's process."""

import functools
import opcode
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

from jobmesh.protocols.calls import main_globals
from jobmesh.protocols.calls.pickler import Pickler, sent_classes

MOST_COMPANIONS = 32
CACHED: Any = type(functools.cache(abs))
# As globals and class attributes, a pool's processes each have their own. The values make new ones.
PER_PROCESS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}
_DISPATCHING = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_IMPORT_NAME = opcode.opmap["IMPORT_NAME"]


class _Made:
    """Unpickles as the result of a call."""

    def __init__(self, make: object) -> None:
        self._make = make

    def __reduce__(self) -> tuple[Any, ...]:
        return self._make, ()


class CallerPickler(Pickler):
    """Gives the functions of `__main__` their one namespace, and takes note of what it pickles by value."""

    def __init__(self, classes: set[type], imports: set[str]) -> None:
        super().__init__()
        self.functions: list[tuple[types.FunctionType, dict[str, object]]] = []  # each with the globals that it names
        self.tables: list[Mapping[Any, object]] = []  # the attributes of classes, and the like
        self.companions: dict[object, int] | None = None  # if given, what can be is put here and named by its place
        self._classes, self._imports = classes, imports

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is main_globals.companion:
            return NotImplemented
        if kind is types.FunctionType or kind is CACHED:
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if kind is types.CodeType:
            for code in nested_code(value):
                if _IMPORT_NAME in code.co_code[::2]:
                    self._imports.update(name.partition(".")[0] for name in code.co_names)
            return super().reducer_override(value)
        if kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        managers = sys.modules.get("multiprocessing.managers")
        return _proxy_with_key(value) if managers and isinstance(value, managers.BaseProxy) else NotImplemented

    def _as_companion(self, value: object) -> tuple[Any, ...] | None:
        companions = self.companions
        if companions is None or (len(companions) >= MOST_COMPANIONS and value not in companions):
            return None
        return main_globals.companion, (companions.setdefault(value, len(companions)),)

    def _reduce_class(self, cls: type) -> Any:
        if cls in self._classes and (named := self._as_companion(cls)):
            return named
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) != 6:
            return reduced
        self._classes.add(cls)
        if named := self._as_companion(cls):
            return named
        make, arguments, (attributes, slots), _, _, fill = reduced
        self.tables.append(vars(cls))
        sent_classes[id(cls)] = cls
        state = fill, (_renewed(attributes), slots)
        return main_globals.make_class, (id(cls), make, arguments), state, None, None, main_globals.fill_class

    def _reduce_function(self, function: Any) -> Any:
        main = getattr(sys.modules.get("__main__"), "__dict__", {})
        name = getattr(function, "__qualname__", "")
        is_global = function.__module__ == "__main__" and main.get(name) is function
        if is_global and (named := self._as_companion(function)):
            return named
        if type(function) is CACHED:
            if function.__module__ != "__main__" and "<" not in name:
                return NotImplemented
            return main_globals.make_cached, (function.__wrapped__, function.cache_parameters())
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            return reduced
        if function.__code__ is _DISPATCHING:  # Its cache holds weak references.
            self.tables.append(cases := function.registry)
            return functools.singledispatch, (cases[object],), dict(cases), None, None, main_globals.fill_cases
        make, (code, _, *arguments), (attributes, slots), _, _, fill = reduced
        self.functions.append((function, slots["__globals__"]))
        if function.__globals__ is not main:
            return reduced
        state = fill, (attributes, {**slots, "__globals__": {}}), _renewed(slots["__globals__"])
        return make, (code, _Made(main_globals.namespace), *arguments), state, None, None, main_globals.fill_function

    def explain(self, error: Exception) -> Exception:
        """A pool would not have pickled a function's globals, so an error that comes from one must name it."""
        for function, named in reversed(self.functions):
            for name, value in _renewed(named).items():
                try:
                    CallerPickler(set(), set()).split(value)
                except Exception as found:
                    if (type(found), str(found)) == (type(error), str(error)):
                        return TypeError(
                            f"{function.__qualname__} uses the global {name}, which cannot be sent to a worker "
                            f"({error}): make it in an initializer, or in a module that the function imports"
                        )
        return error


def _renewed(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _Made(PER_PROCESS[type(value)]) if type(value) in PER_PROCESS else value for name, value in values.items()
    }


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)


def _proxy_with_key(proxy: Any) -> tuple[Any, ...]:
    """A pool's children inherit the key to a `multiprocessing.Manager`. Workers must be told it."""
    rebuild, (*arguments, keywords) = proxy.__reduce__()
    return rebuild, (*arguments, {**keywords, "authkey": bytes(proxy._authkey)})
