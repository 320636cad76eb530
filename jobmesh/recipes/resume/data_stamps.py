"""Tells whether a data file or folder has changed, without reading much of it. It is also a node script."""

import hashlib
import os
import stat
import sys
from collections.abc import Callable, Iterator

from jobmesh.recipes.node import NodeTask


def _digest(entries: object) -> str:
    return hashlib.sha256(ascii(entries).encode()).hexdigest()


def stamp(
    path: str, most_read: int = 2**16, digest: Callable[[object], str] = _digest, special: str = "", left_out: str = ""
) -> str:
    """Empty if nothing is there. A file of up to `most_read` bytes counts by its contents, all else by size and time.

    `special` is the stamp of a device or a pipe, and `left_out` the real path of a folder that does not count.
    """
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return digest(sorted(_listing(path, left_out)))
        if not stat.S_ISREG(status.st_mode):
            return special
        if status.st_size > most_read:
            return f"{status.st_size} {status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except (OSError, ValueError):
        return ""


def _listing(folder: str, left_out: str) -> Iterator[tuple[str, int, int]]:
    """Each file's path, size and time."""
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
