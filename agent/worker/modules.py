"""Lets a worker import the caller's own modules: the node's copies where they are the same, or else the caller's."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from jobmesh.agent.worker import imported
from jobmesh.protocols.calls.sources import Sources, read_source
from jobmesh.protocols.errors import JobmeshError


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        imported.note_variables(module)

    def get_data(self, path: str) -> bytes:
        """Python takes cached bytecode for current after an edit that keeps the file's size and its second."""
        if path != self.path and path.endswith(".pyc") and os.stat(path).st_mtime_ns <= os.stat(self.path).st_mtime_ns:
            raise FileNotFoundError(path)
        return super().get_data(path)


class ModuleFinder:
    """Decides for each module when it is imported, since the node's copy may be edited at any time."""

    def __init__(self, folder: str, callers_machine: bool) -> None:
        self._folder, self._callers_machine = folder, callers_machine
        self._sources: dict[str, Sources] = {}  # by top-level name
        self._own_path = list(sys.path)
        os.makedirs(folder, exist_ok=True)
        sys.meta_path.insert(0, self)

    def add(self, sources: Sources, path: Sequence[str], roots: Sequence[str]) -> None:
        """`path` is the caller's `sys.path`, and `roots` are the folders of its own modules."""
        for file, text in sources.items():
            self._sources.setdefault(file.partition("/")[0].removesuffix(".py"), {})[file] = text
        # Our folder is there for the sake of spawned children.
        wanted = [self._folder, *filter(os.path.exists, path if self._callers_machine else roots)]
        added_here = [entry for entry in sys.path if entry not in wanted and entry not in self._own_path]
        sys.path[:] = dict.fromkeys([*added_here, *wanted, *self._own_path])
        PathFinder.invalidate_caches()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = self._choose(name, path)
        if spec is not None and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec

    def _choose(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if (sources := self._sources.get(package)) is None:
            return None
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in sources), None)
        if file and sources[file] is None:
            raise JobmeshError(
                f"{file} has been edited since the caller imported it, so a worker cannot run the same code: "
                f"call importlib.reload({name}), or start the program again"
            )
        if inner and not any(known == file or known.startswith(f"{stem}/") for known in sources):
            return None
        nodes_own = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, nodes_own), None)
        if spec is not None and inner and (file is None or read_source(spec.origin or "") == sources[file]):
            return spec
        if spec is not None and not inner and _has_sources(spec, sources):
            return spec
        _unpack(self._folder, sources)
        folder = os.path.join(self._folder, os.path.dirname(stem)).rstrip("/")
        sys.path_importer_cache.pop(folder, None)
        return PathFinder.find_spec(name, [folder])


def _has_sources(spec: ModuleSpec, sources: Sources) -> bool:
    roots: Iterable[str] = [os.path.dirname(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    return all(
        text is None or any(read_source(os.path.join(root, path)) == text for root in roots)
        for path, text in sources.items()
    )


def _unpack(folder: str, sources: Sources) -> None:
    """Other workers may be doing the same."""
    for path, text in sources.items():
        target = os.path.join(folder, path)
        if text is not None and not os.path.exists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(f"{target}.{os.getpid()}", "wb") as file:
                file.write(text)
            os.replace(file.name, target)
