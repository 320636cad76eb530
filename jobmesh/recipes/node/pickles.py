"""Pickles that still load where the modules that define their classes are missing."""

import contextlib
import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

MAX_BYTES = 2**31 - 2**16  # less some room for what wraps it
Pickle = tuple[bytes, tuple[int, int] | None]  # with the Python that it needs, if it holds code
_PROTOCOL = 5


class _Bounded(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise ValueError("that is more than the limit of 2 GiB: pass a file's name instead")
        return super().write(data)


def _dump(value: object, base: type[pickle.Pickler]) -> tuple[bytes, set[str]]:
    """Also returns the modules that it draws on."""
    modules: set[str] = set()

    class Pickler(base):  # type: ignore[misc, valid-type]
        def reducer_override(self, item: object) -> object:
            if isinstance(item, type | FunctionType | ModuleType):
                modules.add(item.__name__ if isinstance(item, ModuleType) else item.__module__)
            return NotImplemented if base is pickle.Pickler else super().reducer_override(item)

    file = _Bounded()
    Pickler(file, _PROTOCOL).dump(value)
    return file.getvalue(), modules


def _dump_with_code(value: object, modules: list[ModuleType]) -> tuple[bytes, set[str]]:
    import cloudpickle  # type: ignore[import-untyped]

    with contextlib.ExitStack() as registered:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return _dump(value, cloudpickle.Pickler)


def _is_users(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    installed = "-packages/" in path or name.partition(".")[0] in (*sys.stdlib_module_names, "jobmesh", "cloudpickle")
    return path.endswith(".py") and not installed and name != "__main__"


def dump(value: object) -> list[Pickle]:
    """A pickle that names the user's modules, and if there are any, a second that holds what it needs of them.

    The first is preferred, since only there is a class the same as the one that the reader imports.
    """
    python = None
    try:
        data, modules = _dump(value, pickle.Pickler)
    except (pickle.PicklingError, AttributeError):
        modules = {"__main__"}
    if "__main__" in modules:
        data, modules = _dump_with_code(value, [])
        python = sys.version_info[:2]
    pickles = [(data, python)]
    own: set[str] = set()
    with contextlib.suppress(Exception):  # Without the second, the reader needs the modules, and says so.
        while more := set(filter(_is_users, modules)) - own:
            own |= more
            whole, modules = _dump_with_code(value, [sys.modules[name] for name in own])
        if own and len(data) + len(whole) <= MAX_BYTES:
            pickles.append((whole, sys.version_info[:2]))
    return pickles


def load(first: Pickle, second: Pickle | None = None) -> object:
    data, python = first
    if python not in (None, sys.version_info[:2]):
        versions = "Python {}.{}, which Python {}.{} cannot run".format(*python or (), *sys.version_info)
        raise ValueError(f"it holds a class or function from {versions}: define that in a module that both have")
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError):
        if second is None:
            raise
    return load(second)
