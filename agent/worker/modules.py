"""Lets a worker import the caller's own modules: the node's copies where they are the same, or else the caller's."""

import importlib.machinery
import os
import sys
from collections.abc import Iterable, Sequence

Sources = dict[str, bytes]  # the files of one top-level module or package, by their paths from its root


class _Finder:
    """Decides for each top-level name when it is first imported."""

    def __init__(self, modules: dict[str, Sources], folder: str) -> None:
        self._modules, self._folder = modules, folder

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if (sources := self._modules.get(name)) is None:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, None)):
                places = spec.submodule_search_locations or [spec.origin or ""]
                if _holds([os.path.dirname(place) for place in places], sources):
                    return spec
                break
        _unpack(self._folder, sources)
        sys.path_importer_cache.pop(self._folder, None)
        return importlib.machinery.PathFinder.find_spec(name, [self._folder])


def _holds(roots: Iterable[str], sources: Sources) -> bool:
    return all(any(_read(os.path.join(root, path)) == text for root in roots) for path, text in sources.items())


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _unpack(folder: str, sources: Sources) -> None:
    """Other workers may be doing the same."""
    for path, text in sources.items():
        target = os.path.join(folder, path)
        if not os.path.exists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(f"{target}.{os.getpid()}", "wb") as file:
                file.write(text)
            os.replace(file.name, target)


def install(modules: dict[str, Sources], folder: str, path: Sequence[str]) -> None:
    """`path` holds entries of the caller's `sys.path`. `folder` is on ours for the sake of spawned children."""
    os.makedirs(folder, exist_ok=True)
    sys.path[:] = dict.fromkeys([folder, *filter(os.path.exists, path), *sys.path])
    sys.meta_path.insert(0, _Finder(modules, folder))
