"""What is recorded about a target, and what becomes of its files when its task has ended.

Before an attempt, the node moves the target to its shelf and then makes a marker, which it removes only after
a success. So the files alone tell how far a task got, even if every process was killed.
"""

import os
from typing import Any, NamedTuple

from jobmesh.make import files
from jobmesh.make.files import Signature

FOLDER = ".jobmesh"
BUILDS = f"{FOLDER}/builds"

# Stands for a file's content, and is only ever compared: the build that made it, or its size, time and checksum.
Version = Any

UNTOUCHED, UNFINISHED, FINISHED = range(3)


class Record(NamedTuple):
    command: bytes  # a digest
    sources: tuple[str, ...]
    versions: tuple[Version, ...]  # of the sources
    version: Version  # of the target, as long as it has this signature or is missing
    signature: Signature | None = None
    built: bool = False  # by a build that saw it finish; not adopted
    finished: bool = True  # False if an attempt since then did not


Records = dict[str, Record]
_NEVER_FINISHED = Record(b"", (), (), None, finished=False)


class Claim(NamedTuple):
    """A target that a build is going to make."""

    build: str
    number: int
    path: str
    movable: bool  # False for one that is made in place, with nothing set aside
    existed: bool
    command: bytes
    sources: tuple[str, ...]
    versions: tuple[Version, ...]

    @property
    def marker(self) -> str:
        return f"{BUILDS}/{self.build}/{self.number}"

    @property
    def shelf(self) -> str:
        return files.aside(self.path, self.build)

    @property
    def scrap(self) -> str:
        return files.aside(self.path, "failed")

    def progress(self) -> int:
        if files.exists(self.marker):
            return UNFINISHED
        if not self.movable:
            return UNTOUCHED
        shelved = files.exists(self.shelf)
        if (shelved or not self.existed) and os.path.exists(self.path):
            return FINISHED
        return UNFINISHED if shelved else UNTOUCHED

    def record(self, built: bool) -> Record:
        return Record(self.command, self.sources, self.versions, self.build, files.signature(self.path), built)

    def tidy(self, earlier: Record | None) -> bool:
        """After a success. The file from before is deleted only if a build made it, and nobody has changed it since.

        A link that has been made again as it was goes too. Returns whether the file is kept.
        """
        files.remove(self.scrap)
        shelf = self.shelf
        if not files.exists(shelf):
            return False
        is_as_built = earlier is not None and earlier.built and files.signature(shelf) == earlier.signature
        if is_as_built or files.are_like_links(shelf, self.path):
            files.remove(shelf)
            return False
        return True

    def put_back(self) -> bool:
        """After a failure; it may be repeated. Returns whether the attempt had written something."""
        if not self.movable:
            return False
        shelved = files.exists(self.shelf)
        written = (shelved or not self.existed) and files.exists(self.path)
        if written:
            files.remove(self.scrap)
            os.rename(self.path, self.scrap)
        if shelved:
            os.rename(self.shelf, self.path)
        return written


def unfinished(earlier: Record | None) -> Record:
    return (earlier or _NEVER_FINISHED)._replace(finished=False)
