"""Takes a callable apart into a function, which a worker keeps, and arguments, of which each call has a copy."""

import functools
from types import FunctionType, MethodType
from typing import Any

from jobmesh.cluster.script.constants import is_constant
from jobmesh.cluster.script.pickler import CACHED, exporter_of_method
from jobmesh.protocols.calls import rebuild

Parts = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a function, its arguments, and those by keyword
_PLACEHOLDER = getattr(functools, "Placeholder", object())  # from Python 3.14 on


def take_apart(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts:
    while True:
        kind = type(function)
        if kind is MethodType and not exporter_of_method(function):
            function, args = function.__func__, (function.__self__, *args)
        elif kind is functools.partial and not any(value is _PLACEHOLDER for value in function.args):
            function, args, kwargs = function.func, function.args + args, {**function.keywords, **kwargs}
        elif kind is FunctionType or kind is CACHED or is_constant(function):
            return function, args, kwargs
        else:
            return rebuild.call, (function, *args), kwargs
