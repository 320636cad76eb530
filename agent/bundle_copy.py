"""An agent on an ssh host runs from a cache, which anyone may clear at any time. So it keeps its bundle in memory.

Imports still try the cache first, since that has the compiled code.
"""

import sys

from jobmesh.protocols.files.spool import held_path, memory_file, write_at

# It is text because a process must run it before it can import anything of ours.
_FINDER = """\
import sys
from importlib.machinery import PathFinder
class SpareCode:
    @staticmethod
    def find_spec(name, path=None, target=None):
        path = list(sys.path if path is None else path)
        spare = [archive + entry[len(folder):] for entry in path if str(entry).startswith(folder)]
        return PathFinder.find_spec(name, path + spare, target) if spare else None
sys.meta_path.insert(sys.meta_path.index(PathFinder), SpareCode)
"""
_places: dict[str, str] = {}


def keep(folder: str, bundle: bytes) -> None:
    """`bundle` is the zip archive that was unpacked into `folder`."""
    descriptor = memory_file("jobmesh-bundle")
    write_at(descriptor, bundle, 0)
    _places.update(folder=folder, archive=held_path(descriptor))
    exec(_FINDER, dict(_places))


def preamble() -> str:
    """Goes before the `-c` text of a Python process that imports our code."""
    return f"exec({_FINDER!a}, {_places!a}); " if _places else ""


def import_path() -> list[str]:
    """The agent's own, for a process that runs no preamble."""
    if not _places:
        return sys.path
    folder, archive = _places["folder"], _places["archive"]
    return sys.path + [archive + entry.removeprefix(folder) for entry in sys.path if entry.startswith(folder)]
