"""Guards a command's declared output, so that no attempt meets an old or half-written file there.

The fields are those of `tasks.DeclaredOutput`. Paths are relative to the task's directory, which is the keeper's too.
"""

import errno
import os

from jobmesh.agent.keeper.launch import LaunchError
from jobmesh.protocols.files import signatures
from jobmesh.protocols.files.presence import Presence, read_presence
from jobmesh.protocols.files.signatures import exists, refresh, remove

LOOK_AGAIN_SECONDS = 0.05
_STARTING, _SUCCEEDED = signatures.STARTING.encode(), signatures.SUCCEEDED.encode()


class OutputGuard:
    def __init__(
        self, path: bytes, backup: bytes, aside: bytes, marker: bytes, permit: bytes, wait: float, reads: list[bytes]
    ) -> None:
        self._path, self._backup, self._aside, self._marker = path, backup, aside, marker
        self._permit, self._wait, self._reads = permit, wait, reads
        self._presence: Presence | None = None
        self._deadline: float | None = None
        self._absent = self._suspended = False

    def begin(self) -> None:
        try:
            presence = self._take_permit()
            for folder in self._reads:
                refresh(folder)
            self._move_old_output()
            # Only now, so that what a marker stands beside is never the file from before.
            presence.move(self._marker)
        except OSError as error:
            name = os.fsdecode(error.filename or self._marker)
            raise LaunchError(f"cannot prepare for it: {name}: {error.strerror}") from None

    def _take_permit(self) -> Presence:
        """The attempt shows its presence first: whoever withdraws the permit looks for attempts afterwards."""
        try:
            try:
                self._presence = Presence(self._marker + _STARTING)
            except FileExistsError:  # An earlier attempt was killed just here.
                os.unlink(self._marker + _STARTING)
                self._presence = Presence(self._marker + _STARTING)
            os.close(os.open(self._permit, os.O_RDONLY))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            raise LaunchError(
                f"this node does not see {os.fsdecode(self._permit)}: "
                "it does not share the directory, or the command that submitted the task has ended"
            ) from None
        return self._presence

    def _move_old_output(self) -> None:
        folder = os.path.dirname(self._path)
        if not refresh(folder):
            os.makedirs(folder, exist_ok=True)
        elif self._backup and exists(self._path):
            markers = [marker for marker in (self._marker, self._marker + _SUCCEEDED) if exists(marker)]
            if not markers and not exists(self._backup):
                os.rename(self._path, self._backup)
            elif markers and self._is_as_noted(markers[0]):
                remove(self._path)
            else:
                number = 1
                while exists(kept := b"%s%d" % (self._aside, number)):
                    number += 1
                os.rename(self._path, kept)

    def _is_as_noted(self, marker: bytes) -> bool:
        noted = signatures.last_noted(read_presence(marker)[1])
        return noted is not None and signatures.are_alike(noted, signatures.signature(os.fsdecode(self._path)))

    def suspended(self) -> None:
        """The attempt may never wake, and from now on the path may be a successor's."""
        self._note()
        self._suspended = True

    def resumed(self) -> None:
        self._suspended = False

    def _note(self) -> None:
        """Notes the signature of what the attempt has left. Only that can later prove the file to be its own."""
        try:
            if self._presence is not None and self._backup and not self._suspended:
                self._presence.add(signatures.note_on(os.fsdecode(self._path)))
        except OSError:
            pass  # Then nobody deletes it.

    def is_awaited(self, now: float) -> bool:
        """After the command has succeeded: whether its file is missing, and may yet appear."""
        self._absent = bool(self._wait) and not os.access(self._path, os.F_OK)
        if not self._absent:
            return False
        if self._deadline is None:
            self._deadline = now + self._wait
        refresh(os.path.dirname(self._path))
        return now < self._deadline

    def end(self, succeeded: bool) -> str:
        """Returns why the attempt has failed after all, if it has."""
        presence = self._presence
        if presence is None:
            return ""
        if presence.path != self._marker:
            presence.remove()
            return ""
        self._note()
        try:
            if succeeded and self._absent:
                return f"the command succeeded, but {os.fsdecode(self._path)} was not there {self._wait:g} s later"
            if succeeded:
                presence.move(self._marker + _SUCCEEDED)
        except FileNotFoundError:
            pass
        except OSError as error:
            return f"cannot rename {os.fsdecode(self._marker)}: {error.strerror}"
        finally:
            presence.leave()
        return ""
