"""Finds the caller's own modules: those that are not installed, and so may be missing on a node."""

import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec

MAX_SOURCE_BYTES = 64 * 2**20
Sources = dict[str, bytes]
_IMPORT = re.compile(r"\bfrom[ \t]+(\w+)(?:\.[\w.]*)?[ \t]+import\b|\bimport[ \t]+([\w., \t]+)")
_CONTINUATION = re.compile(r"\\(?:\r\n?|\n)")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages([/\\]|$)")
_TOO_LARGE = "%s is past the limit of 64 MiB of source, and is not shipped: each node must have it"
_STANDARD = os.path.dirname(os.__file__) + os.sep


class OwnModules:
    def __init__(self) -> None:
        self.sources: dict[str, Sources] = {}  # by top-level name; the files by their paths from its root
        self.roots: dict[str, None] = {}
        self._considered = {"jobmesh", "__main__", "__mp_main__"}
        self._absent: set[str] = set()  # looked for in vain since the last import
        self._loaded: dict[str, object] = {}  # each own module's spec, which a reload replaces
        self._module_count = 0

    def refresh(self, imports: Iterable[str] = ()) -> bool:
        """`imports` are names that a function may import when it runs. Returns whether anything has changed."""
        before, wanted = dict(self.sources), set(imports)
        for name, spec in self._loaded.items():
            if getattr(sys.modules.get(name), "__spec__", spec) is not spec:
                self._considered.discard(name.partition(".")[0])
                self._module_count = 0
        scanned = self._module_count != len(sys.modules)
        if scanned:
            self._module_count = len(sys.modules)
            self._absent.clear()
            wanted.update(name for name in list(sys.modules) if "." not in name)
        while wanted:
            name = wanted.pop()
            if name in self._considered or name in self._absent:
                continue
            if sources := self._read(name):
                self.sources[name] = sources
                wanted.update(imported_by(sources.values()))
            (self._considered if sources or name in sys.modules else self._absent).add(name)
        if scanned:
            modules = [item for item in list(sys.modules.items()) if item[0].partition(".")[0] in self.sources]
            self._loaded = {name: getattr(module, "__spec__", None) for name, module in modules}
        return self.sources != before

    def _read(self, name: str) -> Sources:
        spec = _find(name)
        if spec is None:
            return {}
        places = list(spec.submodule_search_locations or [spec.origin or ""] * spec.has_location)
        sources: Sources = {}
        room = MAX_SOURCE_BYTES
        for place in places:
            if place.startswith(_STANDARD) or _INSTALLED.search(place) or not os.path.exists(place):
                continue
            root, entry = os.path.split(os.path.abspath(place))
            for path in _files(os.path.join(root, entry), name):
                if path.endswith(tuple(EXTENSION_SUFFIXES)):
                    self.roots[root] = None
                    return {}  # It is built for this machine, so the node must have its own.
                if path.endswith(".py") and os.access(path, os.R_OK):
                    if (room := room - os.path.getsize(path)) < 0:
                        logging.getLogger("jobmesh").warning(_TOO_LARGE, place)
                        return {}
                    with open(path, "rb") as file:
                        rest = path[len(os.path.join(root, entry)) :] or ".py"
                        sources[name + rest] = file.read()
                    self.roots[root] = None
        return sources


def _find(name: str) -> ModuleSpec | None:
    """Imports nothing."""
    if name in sys.builtin_module_names or not name.isidentifier():
        return None
    try:
        return importlib.util.find_spec(name)
    except (AttributeError, ImportError, ValueError):
        return None


def _files(path: str, module: str) -> Iterator[str]:
    """A folder that has no `__init__.py` may be full of data, and is entered only if it has been imported."""
    if not os.path.isdir(path):
        yield path
        return
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name) if os.access(path, os.R_OK) else ():
        inner = f"{module}.{entry.name}"
        if entry.is_file():
            yield entry.path
        elif inner in sys.modules or (entry.name.isidentifier() and os.path.exists(f"{entry.path}/__init__.py")):
            yield from _files(entry.path, inner)


def imported_by(texts: Iterable[bytes]) -> Iterator[str]:
    """Also those that are imported only inside a function, and so not yet."""
    for text in texts:
        for origin, listed in _IMPORT.findall(_CONTINUATION.sub(" ", text.decode(errors="replace"))):
            for item in [origin] if origin else listed.split(","):
                if words := item.split():
                    yield words[0].partition(".")[0]
