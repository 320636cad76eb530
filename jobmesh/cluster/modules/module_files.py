"""One file of the caller's own modules, with the text that the caller would run, whatever the disk has by now."""

import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

from jobmesh.cluster.script.bytecode import nested_code
from jobmesh.cluster.script.functions import CACHED
from jobmesh.protocols.calls.sources import read_source

Stamp = tuple[int, ...] | None  # empty for a file that is missing, and None for one that may yet change unseen
_TICK_NANOSECONDS = 20_000_000  # Two writes so close together may leave one time of change.


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    is_too_new = 0 <= time.time_ns() - status.st_ctime_ns < _TICK_NANOSECONDS
    return None if is_too_new else (status.st_ctime_ns, status.st_ino)


def has_changed(path: str, known: Stamp) -> bool:
    return known is None or stamp(path) != known


class ModuleFile:
    def __init__(self, module: str, path: str, before: "ModuleFile | None") -> None:
        self.module, self.path, self._stamp = module, path, stamp(path)
        self.spec = spec_of(module)
        self.text: bytes | None = None  # None if it was edited after the import, and the old text is not to be had
        self._code = self._loaded_code()
        on_disk = read_source(path)
        if self.spec is None:
            self.text = on_disk
        elif before is not None and before.spec is self.spec and before._has_code(self._code):
            self.text = before.text if before.text is not None or not self._is_loaded_from(on_disk) else on_disk
        else:
            self.text = next(filter(self._is_loaded_from, [on_disk, before.text if before else None]), None)
        self._is_edited = self.text != on_disk  # since the import

    def is_current(self) -> bool:
        """IPython's autoreload may put new code into the old functions, without a reload."""
        return not has_changed(self.path, self._stamp) and (not self._is_edited or self._has_code(self._loaded_code()))

    def _has_code(self, code: Mapping[str, CodeType]) -> bool:
        return code.keys() == self._code.keys() and all(code[name] is self._code[name] for name in code)

    def _loaded_code(self) -> dict[str, CodeType]:
        table = getattr(sys.modules.get(self.module), "__dict__", {})
        return {function.__qualname__: function.__code__ for function in _functions(table, table, "")}

    def _is_loaded_from(self, text: bytes | None) -> bool:
        """Whether the functions that the module has now are those of this text."""
        if text is None:
            return False
        if type(self.spec.loader) is not SourceFileLoader or (self._stamp and self._stamp[0] < _STARTED):
            return True  # Another loader may rewrite the code, as pytest's does.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compiled = list(nested_code(compile(text, self.path, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return False
        known, names = set(map(_without_lines, compiled)), {code.co_name for code in compiled}
        # A function that the text lacks may be left over from before a reload.
        loaded = [code for code in self._code.values() if code.co_filename == self.spec.origin]
        return all(_without_lines(code) in known for code in loaded if code.co_name in names)


def spec_of(module: str) -> Any:
    """A reload replaces it."""
    return getattr(sys.modules.get(module), "__spec__", None)


def _functions(table: Mapping[str, Any], module: Mapping[str, Any], prefix: str) -> Iterator[FunctionType]:
    """Those that are where their `def` has put them, methods too."""
    for name, value in list(table.items()):
        if isinstance(value, type):
            if (value.__module__, value.__qualname__) == (module.get("__name__"), prefix + name):
                yield from _functions(vars(value), module, f"{prefix}{name}.")
            continue
        if type(value) in (property, classmethod, staticmethod):
            value = getattr(value, "fget", None) or getattr(value, "__func__", None)
        for _ in range(8):  # decorators
            if type(value) in (FunctionType, CACHED):
                value = vars(value).get("__wrapped__", value)
        if type(value) is FunctionType and value.__globals__ is module and value.__qualname__ == prefix + name:
            yield value


def _without_lines(code: CodeType) -> tuple[object, ...]:
    constants = [_without_lines(value) if type(value) is CodeType else _comparable(value) for value in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_varnames, *constants


def _comparable(constant: object) -> object:
    return constant if type(constant) in (frozenset, int) else repr(constant)


def _start_of_process() -> int:
    """In nanoseconds of the wall clock, and a little early. A file that is older has not changed since its import."""
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except OSError:
        return 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return int((time.time() - age - 2) * 1e9)


_STARTED = _start_of_process()
