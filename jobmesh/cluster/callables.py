"""Takes a callable that is made anew for each call apart: into a function that stays the same, and arguments.

The function is then pickled once, and not for each partial, bound method or lambda.
"""

import functools
import weakref
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from jobmesh.cluster.functions import REMEMBERED, is_plain
from jobmesh.protocols.calls import main_globals

Parts = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a function, its arguments, and those by keyword
_PLACEHOLDER = getattr(functools, "Placeholder", object())  # from Python 3.14 on


class Callables:
    def __init__(self) -> None:
        self._met: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._patterns: dict[int, FunctionType] = {}  # by the id of their code

    def take_apart(self, function: Any, args: tuple[Any, ...], kwargs: Any, companions: dict[object, int]) -> Parts:
        while True:
            kind = type(function)
            if kind is MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif kind is functools.partial and not any(value is _PLACEHOLDER for value in function.args):
                function, args, kwargs = function.func, function.args + args, {**function.keywords, **kwargs}
            elif kind is FunctionType and "<" in function.__qualname__ and function not in self._met:
                self._met.add(function)
                return self._open_closure(function, args, kwargs, companions)
            elif is_plain(function):
                return function, args, kwargs
            else:
                return main_globals.call, (function, *args), kwargs

    def _open_closure(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: Any, companions: dict[object, int]
    ) -> Parts:
        try:
            captured = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            return function, args, kwargs
        # With a module go those of its submodules that the code names, and only a whole function's pickle sees to it.
        if function.__kwdefaults__ or any(isinstance(value, ModuleType) for value in captured):
            return function, args, kwargs
        pattern, defaults = self._pattern(function), function.__defaults__ or ()
        if not (captured or defaults):
            return pattern, args, kwargs
        companions[pattern] = 0
        return main_globals.call_closure, (len(defaults), *captured, *defaults, *args), kwargs

    def _pattern(self, function: FunctionType) -> FunctionType:
        """The function without what it has captured."""
        code = function.__code__
        pattern = self._patterns.get(id(code))
        if pattern is None or pattern.__globals__ is not function.__globals__:
            if len(self._patterns) >= REMEMBERED:
                self._patterns.clear()
            cells = tuple(CellType(None) for _ in code.co_freevars)
            pattern = self._patterns[id(code)] = FunctionType(code, function.__globals__, closure=cells)
            pattern.__qualname__ = function.__qualname__
        return pattern
