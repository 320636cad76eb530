"""After a task has ended: deletes or restores the backup of its target, and sets a failed attempt's file aside.

It deletes only what is provably a task's own: a file that still has the signature that its node noted.
"""

import os
from itertools import count, takewhile

from jobmesh.make import files
from jobmesh.make.files import shown
from jobmesh.make.records.targets import Changes, PendingTarget, Records, TargetRecord
from jobmesh.protocols.files.signatures import SUCCEEDED, exists, remove, signature


class Cleaner:
    """Each method may be repeated after a crash."""

    def __init__(self, records: Records) -> None:
        self._records = records  # from before the tasks ran
        self._changes: Changes = {}  # A failed attempt's file has a record too.
        self._kept: list[str] = []

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        return changes

    def remark(self) -> str:
        """Tells the user of the files that were kept, as not provably a task's own. Empty if there were none."""
        if len(self._kept) > 1:
            return f"{self._kept[0]}, and {len(self._kept) - 1} more likewise"
        return "".join(self._kept)

    def after_restarts(self, target: PendingTarget) -> None:
        for path in takewhile(exists, (f"{target.interrupted}{number}" for number in count(1))):
            self._kept.append(f"what was at {shown(target.path)} when it started again is kept as {shown(path)}")

    def after_attempt(self, target: PendingTarget, has_finished: bool) -> list[str]:
        """Returns what it has done about a failure. After a success, the target's new record must be safe first."""
        if not has_finished:
            return self._restore(target)
        self._clear_failed_output(target)
        remove(target.marker + SUCCEEDED)
        if exists(target.backup):
            if self._is_as_built(target.backup, target.path) or files.are_equal_links(target.backup, target.path):
                remove(target.backup)
            else:
                self._keep_backup(target)
        return []

    def _restore(self, target: PendingTarget) -> list[str]:
        """Sets aside what a failed attempt has left, and puts the earlier target back."""
        if not target.movable:
            return []
        has_backup = exists(target.backup)
        done = []
        if (has_backup or not target.existed) and exists(target.path):
            is_as_left = target.is_as_left()
            if is_as_left is False:
                self._kept.append(f"{shown(target.path)} was changed after its command had stopped, and stays")
                if has_backup:
                    self._keep_backup(target)
                return []
            self._clear_failed_output(target)
            if is_as_left:
                self._changes[target.failed_output] = TargetRecord(signature=signature(target.path), built=True)
            else:
                self._kept.append(
                    f"the command for {shown(target.path)} did not finish: "
                    f"what was in its place is kept as {shown(target.failed_output)}"
                )
            os.rename(target.path, target.failed_output)
            done.append(f"what it wrote is in {shown(target.failed_output)}")
        if has_backup:
            os.rename(target.backup, target.path)
            done.append("the one from before is back")
        return done

    def _keep_backup(self, target: PendingTarget) -> None:
        path, backup = shown(target.path), shown(target.backup)
        self._kept.append(f"the earlier {path} may be the only copy: it is kept as {backup}")

    def _clear_failed_output(self, target: PendingTarget) -> None:
        failed_output = target.failed_output
        if failed_output in self._records:
            self._changes[failed_output] = None
        if not exists(failed_output):
            return
        if self._is_as_built(failed_output, failed_output):
            remove(failed_output)
        else:
            kept = files.aside(target.path, f"{target.build}-failed")
            os.rename(failed_output, kept)
            self._kept.append(f"{shown(failed_output)} may hold more than a command wrote: it is kept as {shown(kept)}")

    def _is_as_built(self, path: str, recorded_as: str) -> bool:
        record = self._records.get(recorded_as)
        return record is not None and record.built and signature(path) == record.signature
