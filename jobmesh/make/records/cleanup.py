"""Puts a target's files right when its task has ended.

It deletes only what is provably a task's own: a file that still has the signature that its node noted.
"""

import os
from itertools import count, takewhile

from jobmesh.make import files
from jobmesh.make.planning.graph import shown
from jobmesh.make.records.targets import Changes, Claim, Record, Records
from jobmesh.protocols.files.signatures import SUCCEEDED, signature


class Tidier:
    """Each of its steps may be repeated after a crash."""

    def __init__(self, records: Records) -> None:
        self._records = records  # from before the tasks ran
        self._changes: Changes = {}  # A failed attempt's file has a record too.
        self._kept: list[str] = []

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        return changes

    def remark(self) -> str:
        """On the files that were not provably a task's own. Empty if there were none."""
        others = f", and {len(self._kept) - 1} more likewise" if len(self._kept) > 1 else ""
        return self._kept[0] + others if self._kept else ""

    def after_success(self, claim: Claim) -> None:
        """Only once the target's new record is safe."""
        self._clear_scrap(claim)
        files.remove(claim.marker + SUCCEEDED)
        if not files.exists(claim.shelf):
            return
        if self._is_as_built(claim.shelf, claim.path) or files.are_like_links(claim.shelf, claim.path):
            files.remove(claim.shelf)
        else:
            self._keep_shelf(claim)

    def after_failure(self, claim: Claim) -> list[str]:
        """Puts the earlier target back, and returns what it has done."""
        if not claim.movable:
            return []
        shelved, done = files.exists(claim.shelf), []
        if (shelved or not claim.existed) and files.exists(claim.path):
            is_as_left = claim.is_as_left()
            if is_as_left is False:
                self._kept.append(f"{shown(claim.path)} was changed after its command had stopped, and stays")
                if shelved:
                    self._keep_shelf(claim)
                return []
            self._clear_scrap(claim)
            if is_as_left:
                self._changes[claim.scrap] = Record(b"", (), (), None, signature(claim.path), built=True)
            else:
                self._kept.append(
                    f"the command for {shown(claim.path)} did not finish: "
                    f"what was in its place is kept as {shown(claim.scrap)}"
                )
            os.rename(claim.path, claim.scrap)
            done.append(f"what it wrote is in {shown(claim.scrap)}")
        if shelved:
            os.rename(claim.shelf, claim.path)
            done.append("the one from before is back")
        return done

    def after_restarts(self, claim: Claim) -> None:
        for path in takewhile(files.exists, (f"{claim.interrupted}{number}" for number in count(1))):
            self._kept.append(f"what was at {shown(claim.path)} when it started again is kept as {shown(path)}")

    def _keep_shelf(self, claim: Claim) -> None:
        self._kept.append(f"the earlier {shown(claim.path)} may be the only copy: it is kept as {shown(claim.shelf)}")

    def _clear_scrap(self, claim: Claim) -> None:
        scrap = claim.scrap
        if scrap in self._records:
            self._changes[scrap] = None
        if not files.exists(scrap):
            return
        if self._is_as_built(scrap, scrap):
            files.remove(scrap)
        else:
            kept = files.aside(claim.path, f"{claim.build}-failed")
            os.rename(scrap, kept)
            self._kept.append(f"{shown(scrap)} may hold more than a command wrote: it is kept as {shown(kept)}")

    def _is_as_built(self, path: str, recorded_as: str) -> bool:
        record = self._records.get(recorded_as)
        return record is not None and record.built and signature(path) == record.signature
