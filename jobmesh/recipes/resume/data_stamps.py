"""Tells whether a data file or folder has changed, without reading much of it. It is also a node script."""

import hashlib
import os
import stat
import sys
from collections.abc import Iterator

from jobmesh.recipes.node import NodeTask

_MOST_READ_BYTES = 2**16


def stamp(path: str) -> str:
    """Empty if there is nothing to watch. A small file counts by its contents, and all else by size and time."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return hashlib.sha256(ascii(sorted(listing(path))).encode()).hexdigest()
        if not stat.S_ISREG(status.st_mode):
            return ""
        if status.st_size > _MOST_READ_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except (OSError, ValueError):
        return ""


def listing(folder: str, left_out: str = "") -> Iterator[tuple[str, int, int]]:
    """Each file's path, size and time, but for those in the folder whose real path is `left_out`."""
    for parent, folders, names in os.walk(folder):
        if left_out:
            folders[:] = [name for name in folders if os.path.realpath(os.path.join(parent, name)) != left_out]
        for path in (os.path.join(parent, name) for name in names):
            status = os.stat(path, follow_symlinks=os.path.exists(path))
            yield path, status.st_size, status.st_mtime_ns


class Stamps(NodeTask):
    def run(self, *paths: str) -> None:
        self.outputs["stamps"] = [stamp(os.path.expanduser(path)) for path in paths]


if __name__ == "__main__":
    sys.exit(Stamps(*sys.argv[1:4]).run_with_stored_arguments())
