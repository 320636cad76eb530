"""What a new worker is told about the caller, and the modules that it learns of later."""

import logging
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Sequence

from jobmesh.cluster.modules.own_modules import OwnModules
from jobmesh.frontend.futures.blobs import Blob, BlobCache
from jobmesh.frontend.futures.options import TaskOptions
from jobmesh.protocols.calls import FORMAT
from jobmesh.protocols.calls.sources import Sources
from jobmesh.protocols.messages.tasks import Profile
from jobmesh.protocols.system.startup import python_tag


class WorkerConfig:
    """Calls under one share their workers. A new one is made when code that a worker may have imported changes."""

    def __init__(self, blobs: Sequence[Blob]) -> None:
        self.blobs = blobs  # its own, then those that it names
        self.later_modules: list[Blob] = []

    def adapt(self, profile: Profile, options: TaskOptions) -> Profile:
        numbers = tuple(blob.number for blob in self.blobs)
        settings = marshal.dumps((FORMAT, numbers[0], os.fsdecode(options.cwd or b"")), 2)
        return profile._replace(kind="call", python=python_tag(), blobs=numbers, worker=settings)


class WorkerConfigs:
    """For one thread at a time."""

    def __init__(self, blobs: BlobCache, calls_per_worker: int | None, on_change: Callable[[], object]) -> None:
        self._blobs, self._calls_per_worker, self._on_change = blobs, calls_per_worker, on_change
        self._modules = OwnModules()
        self._configs: list[WorkerConfig] = []  # kept for good, since profiles name their blobs
        self._initializer: tuple[bytes | None, Sequence[Blob]] = None, ()
        self._path: list[str] = []

    def set_initializer(self, header: bytes, blobs: Sequence[Blob], imports: Iterable[str]) -> None:
        self._initializer = header, blobs
        self._modules.expect(imports)

    def close(self) -> None:
        self._configs, self._initializer = [], (None, ())

    def is_current(self) -> bool:
        return sys.path == self._path and self._modules.are_current()

    def review(self, imports: Iterable[str]) -> WorkerConfig:
        """`imports` are the modules that a call may import when it runs."""
        if self._modules.expect(imports) or not (self._configs and self.is_current()):
            self._on_change()
            is_new_path = sys.path != self._path
            self._path = list(sys.path)
            added, has_changed = self._modules.refresh()
            if has_changed or not self._configs:
                self._configs.append(self._new_config())
            elif added or is_new_path:
                self._configs[-1].later_modules.append(self._blobs.put([marshal.dumps(self._describe(added))]))
        return self._configs[-1]

    def _describe(self, sources: Sources) -> tuple[Sources, list[str], list[str]]:
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        return sources, path, list(self._modules.roots)

    def _new_config(self) -> WorkerConfig:
        header, blobs = self._initializer
        config = {
            "number": len(self._configs),  # Code that is changed back must not find the workers of that time.
            "argv": [str(argument) for argument in sys.argv],
            "writes_bytecode": not sys.dont_write_bytecode,
            "modules": self._describe(self._modules.sources()),
            "logs_configured": bool(logging.root.handlers),
            "calls_per_worker": self._calls_per_worker,
            "initializer": header,
        }
        return WorkerConfig((self._blobs.put([marshal.dumps(config)]), *blobs))
