"""What the caller's pickles call in a worker. Stored calls name these functions, so they must keep their names."""

import builtins
import contextlib
import enum
import functools
import importlib
import marshal
import types
from collections.abc import Callable, Iterator
from typing import Any

from jobmesh.protocols.calls.script_state import MAIN

_CLASS_HOOKS, _METACLASS_HOOKS = ("__init_subclass__",), ("__prepare__", "__new__", "__init__")


class _Scopes(dict[int, Any]):
    make: Callable[[int], Any]  # set by the worker, since one class may need another as its base

    def __missing__(self, number: int) -> Any:
        return self.make(number)


main = types.ModuleType("__main__")
vars(main)["__builtins__"] = builtins
scopes = _Scopes({MAIN: vars(main)})
class_numbers: dict[type, int] = {}  # by which the caller knows the classes that it sent by value
top_level: dict[str, object] = {}  # the functions that the caller has under these names too
_load_code = functools.lru_cache(maxsize=1024)(marshal.loads)


def scope(number: int) -> object:
    return scopes[number]


def variable(number: int, name: str) -> Any:
    return scopes[number][name]


def make_globals(entries: dict[str, object]) -> dict[str, object]:
    return {"__builtins__": builtins, **entries}


def make_class(number: int, make: Callable[..., type], arguments: tuple[object, ...], parents: list[type]) -> type:
    """An empty class. The script's own hooks have run in the caller, and what they did there comes with the rest."""
    with contextlib.ExitStack() as stack:
        for parent in parents:
            if parent in class_numbers:
                stack.enter_context(_without(parent, _METACLASS_HOOKS if issubclass(parent, type) else _CLASS_HOOKS))
        cls = make(*arguments)
    class_numbers[cls] = number
    return cls


def make_enum(metaclass: Any, name: str, bases: tuple[type, ...], module: str, members: dict[str, Any]) -> Any:
    """A member comes as its value, the arguments of its data type, and its attributes. No code of the class runs."""

    def new_member(cls: Any, member: str) -> object:
        value, arguments, _ = members[member]
        made = cls._member_type_.__new__(cls, *arguments)
        made._value_ = value
        return made

    namespace = metaclass.__prepare__(name, bases)
    for key, value in {"__module__": module, "__new__": new_member, "__init__": lambda *_: None}.items():
        namespace[key] = value
    for member in members:
        namespace[member] = member
    cls = enum.EnumMeta.__new__(metaclass, name, bases, namespace)
    for member, (_, _, attributes) in members.items():
        vars(cls[member]).update(attributes)
    return cls


@contextlib.contextmanager
def _without(cls: type, names: tuple[str, ...]) -> Iterator[None]:
    removed = {name: vars(cls)[name] for name in names if name in vars(cls)}
    for name in removed:
        delattr(cls, name)
    try:
        yield
    finally:
        for name, value in removed.items():
            setattr(cls, name, value)


def register_subclasses(cls: Any, subclasses: list[type]) -> object:
    """Returns the registry."""
    for subclass in subclasses:
        cls.register(subclass)
    return vars(cls)["_abc_impl"]


def make_function(code: bytes, number: int, cells: tuple[types.CellType, ...] | None) -> types.FunctionType:
    return types.FunctionType(_load_code(code), scopes[number], None, None, cells)


def fill_function(function: types.FunctionType, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


def make_cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def fill_cases(dispatcher: Any, cases: dict[type, object]) -> None:
    for cls, function in cases.items():
        dispatcher.register(cls, function)


def call(function: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    return function(*arguments, **keywords)


def module_variable(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)
