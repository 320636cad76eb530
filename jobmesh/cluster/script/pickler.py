"""Pickles by value what a worker cannot import. Globals and classes are only named: they travel as variables."""

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from jobmesh.cluster.script import bytecode
from jobmesh.cluster.script.functions import CACHED, DISPATCHING, exporter_of_method, is_exported
from jobmesh.cluster.script.variables import ScopedName, Scopes, Uses, Version
from jobmesh.protocols.calls import Piece, memmaps, rebuild
from jobmesh.protocols.calls.pickler import LOCKS, Pickler
from jobmesh.protocols.calls.script_state import SCOPE

FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__")
# A copy of one of these would give every worker the same numbers.
_GENERATORS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}

Versions = Mapping[ScopedName, Version]


class ScriptPickler(Pickler):
    def __init__(self, scopes: Scopes, has_other_hosts: Callable[[], bool], for_call: bool = False) -> None:
        """In a call's own pickles, as with a pool, a top-level function is whatever has its name in the worker."""
        super().__init__()
        self.uses: Uses = {}
        self.versions: Versions = {}  # that the call will see, where the script may have moved on
        self.has_instances = False  # of the script's classes, whose code may run as they are loaded
        self._scopes, self._has_other_hosts, self._for_call = scopes, has_other_hosts, for_call

    def reducer_override(self, value: Any) -> object:
        kind = type(value)
        if kind is types.FunctionType or kind is CACHED:
            return self._reduce_function(value) if self.goes_by_value(value) else NotImplemented
        if isinstance(value, type):
            return self._reduce_class(value)
        if kind in self._scopes.classes:
            self.has_instances = True
        elif kind is types.CellType:
            return _reduce_cell(value)
        elif kind in LOCKS and not self._for_call:
            return LOCKS[kind], ()
        elif kind is types.ModuleType:
            self.uses[value.__name__] = None
        elif kind is types.MethodType or kind is types.BuiltinMethodType:
            module = exporter_of_method(value)
            return (rebuild.module_variable, (module, value.__name__)) if module else NotImplemented
        elif kind is types.CodeType:
            return super().reducer_override(value)
        elif kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
            return memmaps.reduce(value, numpy, self._has_other_hosts())
        elif (home := _GENERATORS.get(kind.__name__)) and getattr(sys.modules.get(home[0]), home[1], None) is value:
            return rebuild.module_variable, home
        managers = sys.modules.get("multiprocessing.managers")
        return _proxy_with_key(value) if managers and isinstance(value, managers.BaseProxy) else NotImplemented

    def goes_by_value(self, function: Any) -> bool:
        if function.__module__ == rebuild.__name__:
            return False
        if function.__module__ == "__main__" or "<" in getattr(function, "__qualname__", ""):
            return True
        if type(function) is CACHED:
            return not is_exported(function)
        return super().reducer_override(function) is not NotImplemented

    def contents(self, value: object, room: int) -> list[Piece]:
        try:
            return super().contents(value, room)
        finally:
            self.uses.clear()

    def class_parts(self, cls: type) -> Any:
        """What cloudpickle makes of it, which has six parts if it goes by value."""
        return super().reducer_override(cls)

    def _reduce_class(self, cls: type) -> object:
        if cls not in self._scopes.classes:
            reduced = self.class_parts(cls)
            if reduced is NotImplemented or len(reduced) != 6:
                return reduced
        scope = self._scopes.of_class(cls)
        self.uses[scope, SCOPE] = None
        outermost = cls.__qualname__.partition(".")[0]
        if cls.__module__ == "__main__" and isinstance(self._scopes.main.table.get(outermost), type):
            self.uses[self._scopes.main, outermost] = None  # so that the call can pickle an instance by itself
        return rebuild.scope, (scope.number,)

    def _reduce_function(self, function: Any) -> object:
        name = self._scopes.global_name(function) if self._for_call else None
        if name and (name not in self.versions or self.versions[name].function() is function):
            scope, word = name
            self.uses[scope, SCOPE] = self.uses[name] = None
            return rebuild.variable, (scope.number, word)
        if type(function) is CACHED:
            return rebuild.make_cached, (function.__wrapped__, function.cache_parameters())
        if function.__code__ is DISPATCHING:  # Its cache holds weak references.
            cases = dict(function.registry)
            return functools.singledispatch, (cases[object],), cases, None, None, rebuild.fill_cases
        code, scope = bytecode.read(function.__code__), self._scopes.of_globals(function.__globals__)
        self.uses[code] = self.uses[scope, SCOPE] = None
        for word in code.globals:
            self.uses[scope, word] = None
        attributes = {word: getattr(function, word) for word in FUNCTION_ATTRIBUTES}
        attributes.update(vars(function))
        if annotations := function.__annotations__:
            attributes["__annotations__"] = annotations
        arguments = code.marshalled, scope.number, function.__closure__
        return rebuild.make_function, arguments, attributes, None, None, rebuild.fill_function


def _reduce_cell(cell: types.CellType) -> tuple[object, ...]:
    try:
        return rebuild.make_cell, (), (cell.cell_contents,), None, None, rebuild.fill_cell
    except ValueError:  # The variable has no value yet.
        return rebuild.make_cell, ()


def _proxy_with_key(proxy: Any) -> tuple[object, ...]:
    """A pool's children inherit the key to a `multiprocessing.Manager`. Workers must be told it."""
    make, (*arguments, keywords) = proxy.__reduce__()
    return make, (*arguments, {**keywords, "authkey": bytes(proxy._authkey)})
