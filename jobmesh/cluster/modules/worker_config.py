"""What a new worker is told about the caller, and the modules that it learns of later."""

import logging
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jobmesh.cluster.modules.own_modules import OwnModules
from jobmesh.frontend.futures.blobs import Blob, Blobs


class Plan:
    """Calls under one plan share their workers. A new one is made when code that a worker may have imported changes."""

    def __init__(self, blobs: Sequence[Blob]) -> None:
        self.blobs = blobs  # the plan itself, then what it names
        self.later_modules: list[Blob] = []


class Plans:
    """For one thread at a time."""

    def __init__(self, blobs: Blobs, calls_per_worker: int | None, on_change: Callable[[], object]) -> None:
        self._blobs, self._calls_per_worker, self._on_change = blobs, calls_per_worker, on_change
        self._modules = OwnModules()
        self._plans: list[Plan] = []  # kept for good, since profiles name their blobs
        self._initializer: tuple[bytes | None, Sequence[Blob]] = None, ()
        self._path: list[str] = []

    def set_initializer(self, head: bytes, blobs: Sequence[Blob], imports: Iterable[str]) -> None:
        self._initializer = head, blobs
        self._modules.expect(imports)

    def close(self) -> None:
        self._plans, self._initializer = [], (None, ())

    def is_current(self) -> bool:
        return sys.path == self._path and self._modules.are_current()

    def review(self, imports: Iterable[str]) -> Plan:
        """`imports` are the modules that a call may import when it runs."""
        if self._modules.expect(imports) or not (self._plans and self.is_current()):
            self._on_change()
            is_new_path, self._path = sys.path != self._path, list(sys.path)
            added, has_changed = self._modules.refresh()
            if has_changed or not self._plans:
                self._plans.append(self._new_plan())
            elif added or is_new_path:
                self._plans[-1].later_modules.append(self._blobs.put([marshal.dumps(self._describe(added))]))
        return self._plans[-1]

    def _describe(self, sources: dict[str, bytes | None]) -> tuple[Any, ...]:
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        return sources, path, list(self._modules.roots)

    def _new_plan(self) -> Plan:
        head, blobs = self._initializer
        plan = {
            "number": len(self._plans),  # Code that is changed back must not find the workers of that time.
            "argv": [str(argument) for argument in sys.argv],
            "writes_bytecode": not sys.dont_write_bytecode,
            "modules": self._describe(self._modules.sources()),
            "logs_configured": bool(logging.root.handlers),
            "calls_per_worker": self._calls_per_worker,
            "initializer": head,
        }
        return Plan((self._blobs.put([marshal.dumps(plan)]), *blobs))
