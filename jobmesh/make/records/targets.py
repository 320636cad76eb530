"""What is recorded about a target, and what its files tell of its task.

Before an attempt, the node moves the target to its shelf and then makes a marker, which it renames only after
a success. So the files alone tell how far a task got, even if every process was killed. When the attempt ends,
the node notes in the marker what it has left. Nothing else proves that a file is a task's own.
"""

import os
from typing import Any, NamedTuple

from jobmesh.make import files
from jobmesh.protocols.files.presence import read_presence
from jobmesh.protocols.files.signatures import NOTHING, SUCCEEDED, Signature, are_alike, last_noted, signature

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
    built: bool = False  # the signature is that of a task's own file, so a file that has it may be deleted
    finished: bool = True  # False if an attempt since then did not


Records = dict[str, Record]
Changes = dict[str, Record | None]  # None forgets the path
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

    @property
    def interrupted(self) -> str:
        """With a number after it, where a node keeps what it finds after an attempt that left no note."""
        return files.aside(self.path, f"{self.build}-attempt")

    def progress(self) -> int:
        if files.exists(self.marker):
            return UNFINISHED
        if not self.movable:
            return UNTOUCHED
        shelved = files.exists(self.shelf)
        if (shelved or not self.existed) and os.path.exists(self.path):
            return FINISHED
        return UNFINISHED if shelved else UNTOUCHED

    def record(self) -> Record:
        """After a success. An edit since then shows as any other does, by a signature that differs."""
        noted, found = last_noted(read_presence(os.fsencode(self.marker + SUCCEEDED))[1]), None
        if noted is None or not os.path.isdir(self.path):
            found = signature(self.path)
        is_proven = noted not in (None, NOTHING)
        recorded = noted if is_proven and not are_alike(noted, found) else found
        return Record(self.command, self.sources, self.versions, self.build, recorded, is_proven)

    def is_as_left(self) -> bool | None:
        """Whether the target is as an unfinished attempt left it. None if its node has not lived to tell."""
        has_ended, notes = read_presence(os.fsencode(self.marker))
        noted = last_noted(notes)
        if noted is not None and are_alike(noted, signature(self.path) or NOTHING):
            return True
        return False if has_ended and noted is not None else None


def unfinished(earlier: Record | None) -> Record:
    return (earlier or _NEVER_FINISHED)._replace(finished=False)
