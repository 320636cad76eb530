"""Values of which no call could tell a copy that is kept from a new copy each time."""

from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from jobmesh.cluster.script import bytecode
from jobmesh.protocols.calls import ATOMS


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | type | None)
    if kind is FunctionType:  # A top-level one is looked up by name.
        return value.__globals__.get(value.__qualname__) is value
    return kind in ATOMS or kind is ModuleType or isinstance(value, type)


def is_stateless(function: Any) -> bool:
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
