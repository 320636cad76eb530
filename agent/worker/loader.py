"""Turns a header back into a function, with the caller's script as that function must see it."""

import contextlib
import functools
import importlib
import marshal
from collections.abc import Callable
from typing import Any

from jobmesh.agent.worker import logs
from jobmesh.agent.worker.modules import ModuleFinder
from jobmesh.agent.worker.script import WorkerScript
from jobmesh.agent.worker.unpacking import Unpacker
from jobmesh.protocols.calls import rebuild
from jobmesh.protocols.calls.script_state import Key, Pickled, ScriptState

Function = Callable[..., object]


class FunctionLoader:
    def __init__(self, unpacker: Unpacker, finder: ModuleFinder) -> None:
        self._unpacker, self._finder, self._script = unpacker, finder, WorkerScript(unpacker)
        self._module_blobs: set[int] = set()
        self._header: bytes | int | None = None
        self._function: Callable[[], Function]  # asked for each call, since a call may assign its own function's name

    def function(self, header: bytes | int) -> Function:
        if header != self._header:
            self._header = None
            self._adopt(header)
            self._header = header
        return self._function()

    def initialize(self, config: dict[str, Any]) -> None:
        self._adopt(config["initializer"])
        self._function()()
        self._script.keep_assignments()

    def _adopt(self, header: bytes | int) -> None:
        target, bound, state, submodules, module_blobs, levels = marshal.loads(self._unpacker.read(header))
        for blob in module_blobs:
            if blob not in self._module_blobs:
                self._finder.add(*marshal.loads(self._unpacker.read(blob)))
                self._module_blobs.add(blob)
        logs.adopt_levels(levels)
        self._script.adopt(ScriptState(*state))
        for name in submodules:
            with contextlib.suppress(ImportError):  # The code may only seem to name it.
                importlib.import_module(name)
        find = self._finding(target)
        self._function = find if bound is None else self._binding(find, *bound)

    def _finding(self, target: Key | list[Pickled]) -> Callable[[], Function]:
        if isinstance(target, tuple):
            return functools.partial(rebuild.variable, *target)
        function, _ = self._unpacker.load(target[0])
        return lambda: function

    def _binding(self, find: Callable[[], Function], pickled: Pickled, is_constant: bool) -> Callable[[], Function]:
        shared = self._unpacker.load(pickled) if is_constant else None

        def bind() -> Function:
            *arguments, keywords = shared or self._unpacker.load(pickled)
            return functools.partial(find(), *arguments, **keywords or {})

        return bind
