"""What is recorded about a target, and how its files show how far its task got.

Before an attempt, the node moves the target to its backup name and then makes a marker, which it renames only after
a success. So the files alone tell how far a task got, even if every process was killed. When the attempt ends, the
node notes in the marker the signature of the file that it has left. Nothing else proves that a file is a task's own.
"""

import os
from typing import NamedTuple

from jobmesh.make import files
from jobmesh.protocols.files.presence import read_presence
from jobmesh.protocols.files.signatures import NOTHING, SUCCEEDED, Signature, are_alike, exists, last_noted, signature

FOLDER = ".jobmesh"
BUILDS = f"{FOLDER}/builds"

# Stands for a file's content, and is only ever compared: the build that made it, or its size, time and checksum.
# A group has a digest of its members', and a folder whose contents do not count has 0.
Version = str | tuple[int, int, int] | bytes | int | None


class TargetRecord(NamedTuple):
    command: bytes = b""  # a digest
    sources: tuple[str, ...] = ()
    versions: tuple[Version, ...] = ()  # of the sources
    version: Version = None  # of the target, as long as it has this signature or is missing
    signature: Signature | None = None
    built: bool = False  # the signature is that of a task's own file, so a file that has it may be deleted
    finished: bool = True  # False if an attempt since then did not


Records = dict[str, TargetRecord]
Changes = dict[str, TargetRecord | None]  # None forgets the path


class PendingTarget(NamedTuple):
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
    def backup(self) -> str:
        return files.aside(self.path, self.build)

    @property
    def failed_output(self) -> str:
        return files.aside(self.path, "failed")

    @property
    def interrupted(self) -> str:
        """With a number after it, the name for a file that a new attempt finds, if the last one left no note."""
        return files.aside(self.path, f"{self.build}-attempt")

    def record(self) -> TargetRecord:
        """After a success. An edit since then shows as any other does, by a signature that differs."""
        _, notes = read_presence(os.fsencode(self.marker + SUCCEEDED))
        noted, found = last_noted(notes), None
        if noted is None or not os.path.isdir(self.path):
            found = signature(self.path)
        is_proven = noted not in (None, NOTHING)
        recorded = noted if is_proven and not are_alike(noted, found) else found
        return TargetRecord(self.command, self.sources, self.versions, self.build, recorded, is_proven)

    def record_from_files(self, earlier: TargetRecord | None) -> TargetRecord | None:
        """For a task that is not known to have succeeded. None if it has not begun."""
        unfinished = (earlier or TargetRecord())._replace(finished=False)
        if exists(self.marker):
            return unfinished
        if not self.movable:
            return None
        has_backup = exists(self.backup)
        if (has_backup or not self.existed) and os.path.exists(self.path):
            return self.record()
        return unfinished if has_backup else None

    def is_as_left(self) -> bool | None:
        """Whether the target is as an unfinished attempt left it. None if its node died before it noted that."""
        has_ended, notes = read_presence(os.fsencode(self.marker))
        noted = last_noted(notes)
        if noted is not None and are_alike(noted, signature(self.path) or NOTHING):
            return True
        return False if has_ended and noted is not None else None
