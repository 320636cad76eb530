"""What a command says about its files, and how a node tells whether it sees the caller's own."""

import os
from typing import NamedTuple

# Whose file a path on the node names.
NODES, CALLERS, PERHAPS_CALLERS = range(3)


class Anchor(NamedTuple):
    """Pins a path to a disk: the nearest folder above it that exists, and the way down from there."""

    tail: bytes
    device: int
    inode: int

    @classmethod
    def of(cls, real_path: bytes) -> "Anchor":
        folder = os.path.dirname(real_path)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        status = os.stat(folder)
        return cls(real_path[len(folder.rstrip(b"/")) :], status.st_dev, status.st_ino)

    def owner(self, real_path: bytes, same_kernel: bool) -> int:
        """Network disks show one inode number on every host. So do cloned machines, which share nothing."""
        try:
            status = os.stat(real_path.removesuffix(self.tail) or b"/")
        except OSError:
            return NODES
        if not real_path.endswith(self.tail) or status.st_ino != self.inode:
            return NODES
        return CALLERS if same_kernel and status.st_dev == self.device else PERHAPS_CALLERS


class Transfer(NamedTuple):
    """A file or folder. All but the first two fields are for inputs."""

    path: bytes  # on the node, from the task's directory
    anchor: Anchor  # of the caller's path
    blob: int = 0  # an archive
    version: bytes = b""  # its `archives.survey` when the task was submitted
    large: bool = False  # fetched only by a node that turns out to need it
    base: bool = False  # kept for the whole job


class Staging(NamedTuple):
    inputs: tuple[Transfer, ...]
    outputs: tuple[Transfer, ...]
    kernel: bytes
    origin: bytes  # the caller's directory
    cleanup: bool = False
    make_cwd: bool = False
    scratch: bool = False  # no other task uses the directory
    fault: bytes = b""  # why the task cannot run


def resolve(real_folder: bytes, path: bytes) -> bytes:
    """`os.path.realpath` of a path from a folder, without looking at each of that folder's own components again."""
    resolved = real_folder.rstrip(b"/")
    for component in path.split(b"/"):
        resolved += b"/" + component
        if component in (b"", b".", b"..") or os.path.islink(resolved):
            return os.path.realpath(os.path.join(real_folder, path))
    return resolved
