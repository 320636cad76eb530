"""Tells the kinds of callables apart, and what of them a worker may keep from call to call."""

import functools
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from jobmesh.cluster.script import bytecode
from jobmesh.protocols.calls import ATOMS, rebuild

CallParts = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a function, its arguments, and those by keyword
CACHED: Any = type(functools.cache(abs))
DISPATCHING = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_PLACEHOLDER = getattr(functools, "Placeholder", object())  # from Python 3.14 on


def take_apart(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallParts:
    """Into a function, which a worker keeps, and arguments, of which each call has a copy."""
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


def is_exported(value: Any) -> bool:
    """Whether its module has it under its name."""
    found: Any = sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def exporter_of_method(method: Any) -> str:
    """The module that offers this method of an object of its own as a function, as `random` does."""
    module, name = type(method.__self__).__module__, getattr(method, "__name__", "")
    table = getattr(sys.modules.get(module), "__dict__", {})
    return module if module not in ("__main__", "builtins") and table.get(name) is method else ""


def is_constant(value: Any) -> bool:
    """Whether no call could tell a copy that is kept from a new copy each time."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | type | None)
    if kind is FunctionType:  # A top-level one is looked up by name.
        return value.__globals__.get(value.__qualname__) is value
    return kind in ATOMS or kind is ModuleType or isinstance(value, type)


def is_stateless(function: object) -> bool:
    """Whether it captures nothing that a call could change."""
    if type(function) is not FunctionType:
        return False
    try:
        captured = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:  # A variable has no value yet.
        return False
    if function.__kwdefaults__ or vars(function) or bytecode.read(function.__code__).assigns_captured:
        return False
    return is_constant((captured, function.__defaults__))
