"""What the caller's pickles call in a worker. Stored calls name these functions, so they must keep their names."""

import builtins
import contextlib
import functools
import importlib
import io
import marshal
import pickle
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
_load_code = functools.lru_cache(maxsize=1024)(marshal.loads)


def scope(number: int) -> Any:
    return scopes[number]


def variable(number: int, name: str) -> Any:
    return scopes[number][name]


def make_globals(entries: dict[str, object]) -> dict[str, object]:
    return {"__builtins__": builtins, **entries}


def make_class(number: int, make: Callable[..., type], arguments: tuple[Any, ...], parents: list[type]) -> type:
    """An empty class. The script's own hooks have run in the caller, and what they did there comes with the rest."""
    with contextlib.ExitStack() as stack:
        for parent in parents:
            if parent in class_numbers:
                stack.enter_context(_without(parent, _METACLASS_HOOKS if issubclass(parent, type) else _CLASS_HOOKS))
        cls = make(*arguments)
    class_numbers[cls] = number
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


def imported(module: str, name: str, copy: object) -> object:
    """A global from `from module import name` is the module's own object, unless the caller has changed it."""
    try:
        own = module_variable(module, name)
        return own if type(own) is type(copy) and _contents(own) == _contents(copy) else copy
    except Exception:
        return copy


def _contents(value: object) -> bytes:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 5)
    pickler.fast = True  # Or else the bytes would tell which equal strings are one object.
    pickler.dump(value)
    return stream.getvalue()
