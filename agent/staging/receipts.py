"""Outputs that have been sent, and are deleted here only once the caller says that it has them on its disk.

Each is sent with a receipt: a number that no blob has, and that the caller drops as if it were one.
A mount may hide that the caller's folder is this very folder. So an empty file, named after the receipt,
lies beside the output. A caller that can see it takes it away, and without it nothing is deleted.
"""

import os
import threading
from contextlib import suppress

from twisted.internet.defer import Deferred

from jobmesh.agent.staging.claims import PathClaim, Stamp, listing
from jobmesh.protocols.files.archives import marker_name


class SentOutput:
    """Making, settling and abandoning one touch the disk."""

    def __init__(self, path: bytes, before: dict[bytes, Stamp]) -> None:
        self.path = path
        self.receipt = -1 - int.from_bytes(os.urandom(7), "big")
        self.waiting: list[Deferred[None]] = []  # later tasks that make the same path
        self.settling = threading.Lock()  # held from when its receipt comes until it is settled
        self.overdue = False  # one of them has waited in vain
        self._made = {entry: stamp for entry, stamp in listing(path).items() if entry not in before}
        folders = {os.path.dirname(entry) for entry in self._made} - self._made.keys()
        self._markers = [os.path.join(folder, marker_name(self.receipt)) for folder in folders]
        for marker in self._markers:
            with suppress(OSError):  # Then the output stays.
                os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def abandon(self) -> bool:
        """Leaves the output for good. Returns whether all its markers were still there."""
        markers, self._markers = self._markers, []
        removed = 0
        for marker in markers:
            with suppress(OSError):
                os.unlink(marker)  # An NFS cache may answer a `stat`, but never this.
                removed += 1
        return removed == len(markers) > 0

    def settle(self) -> list[bytes]:
        """For when the receipt has come. Returns the folders of ours that could not go yet."""
        if not self.abandon():
            return []
        claim = PathClaim(self.path, cleanup=True)
        claim.made(self._made)
        return claim.release()
