"""Turns a head back into a function, with the caller's script as that function must see it."""

import contextlib
import functools
import importlib
import marshal
from collections.abc import Callable
from typing import Any

from jobmesh.agent.worker import logs
from jobmesh.agent.worker.modules import Finder
from jobmesh.agent.worker.script import Script
from jobmesh.agent.worker.unpacking import Parcels
from jobmesh.protocols.calls import rebuild
from jobmesh.protocols.calls.script_state import ScriptState


class Loader:
    def __init__(self, parcels: Parcels, finder: Finder) -> None:
        self._parcels, self._finder, self._script = parcels, finder, Script(parcels)
        self._module_blobs: set[int] = set()
        self._head: bytes | int | None = None
        self._function: Callable[[], Callable[..., Any]]

    def function(self, head: bytes | int) -> Callable[..., Any]:
        if head != self._head:
            self._head = None
            self._adopt(head)
            self._head = head
        return self._function()

    def initialize(self, plan: dict[str, Any]) -> None:
        self._adopt(plan["initializer"])
        self._function()()
        self._script.keep_assignments()

    def _adopt(self, head: bytes | int) -> None:
        target, bound, state, submodules, module_blobs, levels = marshal.loads(self._parcels.read(head))
        for blob in module_blobs:
            if blob not in self._module_blobs:
                self._finder.add(*marshal.loads(self._parcels.read(blob)))
                self._module_blobs.add(blob)
        logs.adopt_levels(levels)
        self._script.adopt(ScriptState(*state))
        for name in submodules:
            with contextlib.suppress(ImportError):  # The code may only seem to name it.
                importlib.import_module(name)
        self._function = self._finding(target) if bound is None else self._binding(self._finding(target), *bound)

    def _finding(self, target: Any) -> Callable[[], Callable[..., Any]]:
        if isinstance(target, tuple):
            return functools.partial(rebuild.variable, *target)
        function, _ = self._parcels.load(target[0])
        return lambda: function

    def _binding(self, find: Callable[[], Any], parcel: Any, is_constant: bool) -> Callable[[], Callable[..., Any]]:
        shared = self._parcels.load(parcel) if is_constant else None

        def bind() -> Callable[..., Any]:
            *arguments, keywords = shared or self._parcels.load(parcel)
            return functools.partial(find(), *arguments, **keywords or {})

        return bind
