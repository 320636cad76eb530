"""Finds the caller's own modules: those that are not installed, and so may be missing on a node."""

import importlib.util
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec

from jobmesh.cluster.modules.module_files import ModuleFile, Stamp, has_changed, spec_of, stamp
from jobmesh.protocols.calls.sources import Sources

MAX_SOURCE_BYTES = 64 * 2**20
# The disk is looked at before each call, unless that follows the last within ten times what the look would take.
PAUSE_SECONDS_PER_FILE, BURST_SECONDS = 20e-6, 0.05
_IMPORT = re.compile(r"\bfrom[ \t]+(\w+)(?:\.[\w.]*)?[ \t]+import\b|\bimport[ \t]+([\w., \t]+)")
_CONTINUATION = re.compile(r"\\(?:\r\n?|\n)")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages([/\\]|$)")
_TOO_LARGE = "%s is past the limit of 64 MiB of source, and is not shipped: each node must have it"
_STANDARD = os.path.dirname(os.__file__) + os.sep


class OwnModules:
    def __init__(self) -> None:
        self.roots: dict[str, None] = {}
        self._files: dict[str, ModuleFile] = {}  # by their paths from a root
        self._expected: set[str] = set()  # top-level names that code may import when it runs
        self._others = {"jobmesh", "__main__", "__mp_main__"}  # top-level names that are not the caller's own
        self._folders: dict[str, Stamp] = {}  # in which a file may appear
        self._specs: list[tuple[str, object]] = []
        self._module_count = 0
        self._asked_at = self._looked_at = self._pause = 0.0

    def sources(self) -> Sources:
        return {path: file.text for path, file in self._files.items()}

    def expect(self, imports: Iterable[str]) -> bool:
        """Returns whether any of the names is new."""
        new = set(imports) - self._expected - self._others
        self._expected |= new
        return bool(new)

    def are_current(self) -> bool:
        if len(sys.modules) != self._module_count:
            return False
        for name, spec in self._specs:
            if spec_of(name) is not spec:
                return False
        now = time.monotonic()
        if now - self._asked_at > self._pause or now - self._looked_at > BURST_SECONDS:
            if not all(file.is_current() for file in self._files.values()):
                return False
            if any(has_changed(folder, known) for folder, known in self._folders.items()):
                return False
            now = self._looked_at = time.monotonic()
        self._asked_at = now
        return True

    def refresh(self) -> tuple[Sources, bool]:
        """Returns the files that are new, and whether any of the others has changed."""
        before = self.sources()
        self._module_count = len(sys.modules)
        files: dict[str, ModuleFile] = {}
        self._folders = {}
        wanted = {*self._expected, *(name for name in list(sys.modules) if "." not in name), *map(_top_level, before)}
        seen = set(self._others)
        while wanted := wanted - seen:
            seen |= wanted
            found = {path: file for name in wanted for path, file in self._read(name).items()}
            files.update(found)
            new = [file.text for path, file in found.items() if file is not self._files.get(path) and file.text]
            self._expected.update(imported_by(new))
            wanted = set(self._expected)
        # The caller goes on running a module whose file is gone.
        self._files = {**{path: file for path, file in self._files.items() if spec_of(file.module)}, **files}
        self._specs = [(file.module, file.spec) for file in self._files.values() if file.spec is not None]
        self._pause = PAUSE_SECONDS_PER_FILE * (1 + len(self._files) + len(self._folders))
        after = self.sources()
        added = {path: text for path, text in after.items() if path not in before}
        return added, any(after.get(path, b"") != text for path, text in before.items())

    def _read(self, name: str) -> dict[str, ModuleFile]:
        spec = _find(name)
        if spec is None and name not in sys.modules:
            folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            self._folders.update({folder: stamp(folder) for folder in folders if _is_own(folder)})
            return {}
        paths = self._list(name, spec) if spec else {}
        if not paths and not any(_top_level(path) == name for path in self._files):
            self._others.add(name)
        return {path: self._file(path, place) for path, place in paths.items()}

    def _file(self, path: str, place: str) -> ModuleFile:
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        known = self._files.get(path)
        if known is not None and known.path == place and known.spec is spec_of(module) and known.is_current():
            return known
        return ModuleFile(module, place, known)

    def _list(self, name: str, spec: ModuleSpec) -> dict[str, str]:
        """The files of a top-level module or package, by their paths from its root."""
        paths = {}
        room = MAX_SOURCE_BYTES
        for place in filter(_is_own, _places(spec)):
            place = os.path.abspath(place)
            for path in self._walk(place, name):
                if path.endswith(tuple(EXTENSION_SUFFIXES)):
                    self.roots[os.path.dirname(place)] = None
                    return {}  # It is built for this machine, so the node must have its own.
                if path.endswith(".py") and os.access(path, os.R_OK):
                    room -= os.path.getsize(path)
                    if room < 0:
                        logging.getLogger("jobmesh").warning(_TOO_LARGE, place)
                        return {}
                    paths[name + (path[len(place) :] or ".py")] = path
                    self.roots[os.path.dirname(place)] = None
        return paths

    def _walk(self, path: str, module: str) -> Iterator[str]:
        """A folder that has no `__init__.py` may be full of data, and is entered only if it has been imported."""
        if not os.path.isdir(path):
            yield path
            return
        self._folders[path] = stamp(path)
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name) if os.access(path, os.R_OK) else ():
            inner = f"{module}.{entry.name}"
            if entry.is_file():
                yield entry.path
            elif inner in sys.modules or (entry.name.isidentifier() and os.path.exists(f"{entry.path}/__init__.py")):
                yield from self._walk(entry.path, inner)


def _places(spec: ModuleSpec) -> list[str]:
    if spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin or ""] if spec.has_location else []


def _is_own(place: str) -> bool:
    return not f"{place}/".startswith(_STANDARD) and not _INSTALLED.search(place) and os.path.exists(place)


def _top_level(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def _find(name: str) -> ModuleSpec | None:
    """Does not import it."""
    if name in sys.builtin_module_names or not name.isidentifier():
        return None
    try:
        return importlib.util.find_spec(name)
    except (AttributeError, ImportError, ValueError):
        return None


def imported_by(texts: Iterable[bytes]) -> Iterator[str]:
    """Also those that are imported only inside a function, and so not yet."""
    for text in texts:
        for origin, listed in _IMPORT.findall(_CONTINUATION.sub(" ", text.decode(errors="replace"))):
            for item in [origin] if origin else listed.split(","):
                if words := item.split():
                    yield words[0].partition(".")[0]
