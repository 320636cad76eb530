"""Which staged files are ours to delete, and whether any task still uses them.

Hosts may share a disk, so this is kept on that disk, in a hidden folder beside each staged path. Every task that
uses the path holds a `Presence` there, which lists what it has made. It renames that before it looks for the others,
and the last to leave deletes what is listed. A killed agent's lists stay for the task's next attempt.

    using-TASK-ATTEMPT-RANDOM    a task that uses the path
    leaving-RANDOM               while it is held, one that may be deleting; after that, only a list
    retired-RANDOM               the list of an attempt that a later one has replaced
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

import msgpack

from jobmesh.protocols.files.archives import CLAIM_PREFIX, names_in
from jobmesh.protocols.files.presence import Presence, PresenceWatch, probe, read_presence

FORMAT_VERSION = 2
_USING, _LEAVING, _RETIRED = b"using-", b"leaving-", b"retired-"
_ABANDONED_SECONDS = 48 * 3600  # No frozen agent comes back to its tasks after this, and no clock is so far off.
_MOST_TRIES = 300
Stamp = tuple[int, int, int] | None  # None for a folder, which is deleted only when it is empty


def _stamp(path: bytes) -> Stamp:
    status = os.lstat(path)
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def listing(*tops: bytes) -> dict[bytes, Stamp]:
    """All that is at or under the paths now. No link is followed."""
    found, pending = {}, list(tops)
    while pending:
        path = pending.pop()
        with suppress(OSError):
            found[path] = _stamp(path)
            if found[path] is None:
                pending += [path + b"/" + name for name in names_in(path)]
    return found


@lru_cache(256)
def _folder_of_claims(path: bytes) -> bytes:
    folder, name = os.path.split(path)
    return os.path.join(folder, CLAIM_PREFIX + hashlib.blake2b(name, digest_size=9).hexdigest().encode())


def _claims_on(path: bytes, kind: bytes = b"") -> list[bytes]:
    folder = _folder_of_claims(path)
    return [folder + b"/" + name for name in os.listdir(folder) if name.startswith(kind)]


def _random_name() -> bytes:
    return os.urandom(8).hex().encode()


def _is_in_use(claim: bytes) -> bool:
    """True if that cannot be known. Another host's silence proves nothing, since its task may only be suspended."""
    held, touched = probe(claim)
    return time.time() - touched / 1e9 < _ABANDONED_SECONDS if held is None else held


class PathClaim:
    """One task's use of a staged path. Where the hidden folder cannot be made, nothing is deleted."""

    def __init__(self, path: bytes, cleanup: bool, task: str = "", attempt: int = 0, wait: bool = True) -> None:
        """Without `cleanup` it only keeps others from deleting what they have made.

        It stands in for the claims of the `task`'s earlier attempts, none of which will run again.
        """
        self._path, self._cleanup, self._attempt = path, cleanup, attempt
        self._task = _USING + hashlib.blake2b(task.encode(), digest_size=8).hexdigest().encode() + b"-"
        self._made: dict[bytes, Stamp] = {}
        self._has_list = False
        self._presence: Presence | None = None
        with suppress(OSError):
            self._presence = self._make_presence()
            watch = PresenceWatch()
            while wait and self._presence is not None and watch.is_any_held(_claims_on(path, _LEAVING)):
                time.sleep(0.002)

    def _make_presence(self) -> Presence | None:
        folder = _folder_of_claims(self._path)
        for tries in range(_MOST_TRIES):
            if self._cleanup:
                with suppress(FileExistsError):
                    os.mkdir(folder, 0o700)
            try:
                status = os.lstat(folder)
                if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                    return None
                return Presence(b"%s/%s%d-%s" % (folder, self._task, self._attempt, _random_name()), 0o600)
            except FileNotFoundError:  # The last user has just removed it, which a cache may be slow to show.
                if not self._cleanup:
                    return None
                time.sleep(0.01 if tries else 0)
        return None

    def made(self, entries: dict[bytes, Stamp], however_changed: bool = False) -> None:
        """A file is deleted only if it is still as it was, unless `however_changed`."""
        if self._cleanup:
            self._list(entries)
            self._made.update(entries if however_changed else ())

    def _list(self, entries: dict[bytes, Stamp]) -> None:
        """Names are relative, since hosts may mount the disk in different places."""
        folder = os.path.join(os.path.dirname(self._path), b"")
        rows = [(entry.removeprefix(folder), stamp) for entry, stamp in entries.items()]
        with suppress(OSError):  # What is not listed is kept.
            if rows and self._presence is not None:
                self._presence.add(msgpack.packb((FORMAT_VERSION, rows)))
                self._has_list = True

    def release(self) -> list[bytes]:
        """Returns the folders of ours that could not go yet."""
        if self._presence is None:
            return []
        now = listing(*(path for path, stamp in self._made.items() if stamp))
        self._list({path: stamp for path, stamp in now.items() if self._made.get(path, stamp) != stamp})
        presence, self._presence = self._presence, None
        folder = _folder_of_claims(self._path)
        try:
            presence.move(folder + b"/" + _LEAVING + _random_name())
            claims = [self._retire_if_earlier(claim) for claim in _claims_on(self._path)]
            if any(_is_in_use(claim) for claim in claims if claim.startswith(folder + b"/" + _USING)):
                return []
            left = self._delete({entry for claim in claims for entry in self._read(claim)})
            self._has_list = False
            for claim in claims:
                if claim != presence.path:
                    with suppress(FileNotFoundError):
                        os.unlink(claim)
            return left
        except OSError:
            return []  # The task has removed the folder, or a later attempt has stood in for this one.
        finally:
            if self._has_list:
                presence.leave()
            else:
                presence.remove()
            remove_empty([folder])

    def _retire_if_earlier(self, claim: bytes) -> bytes:
        """Returns its path."""
        folder, name = os.path.split(claim)
        if not name.startswith(self._task) or int(name.split(b"-")[2]) >= self._attempt:
            return claim
        os.rename(claim, retired := folder + b"/" + _RETIRED + _random_name())
        return retired

    def _read(self, claim: bytes) -> Iterator[tuple[bytes, Stamp]]:
        records = msgpack.Unpacker(use_list=False, max_buffer_size=0)
        with suppress(ValueError, TypeError, msgpack.UnpackException):
            records.feed(read_presence(claim)[1])
            for version, rows in records:
                if version == FORMAT_VERSION:
                    yield from ((os.path.join(os.path.dirname(self._path), name), stamp) for name, stamp in rows)

    def _delete(self, entries: set[tuple[bytes, Stamp]]) -> list[bytes]:
        folders = sorted({path for path, stamp in entries if stamp is None})
        for folder in folders:
            if os.path.isdir(folder) and not os.access(folder, os.W_OK | os.X_OK) and not os.path.islink(folder):
                os.chmod(folder, 0o700)
        heirs: dict[bytes, PathClaim | None] = {self._path: None}
        for path, stamp in entries:
            with suppress(OSError):
                if stamp and stamp == _stamp(path):
                    if heir := _heir(path, heirs):
                        heir._list({path: stamp})
                    else:
                        os.unlink(path)
        for heir in filter(None, heirs.values()):
            folders += heir.release()
        return remove_empty(folders)


def _heir(path: bytes, known: dict[bytes, PathClaim | None]) -> PathClaim | None:
    """Where a file is listed, and not deleted, since a task uses it under another claim: alone, or in a folder."""
    while path != b"/":
        if path not in known:
            is_used = os.access(_folder_of_claims(path), os.R_OK) and any(map(_is_in_use, _claims_on(path, _USING)))
            known[path] = PathClaim(path, cleanup=False, wait=False) if is_used else None
        if known[path]:
            return known[path]
        path = os.path.dirname(path)
    return None


def remove_empty(folders: Iterable[bytes]) -> list[bytes]:
    """Returns those that are left."""
    left = []
    for folder in sorted(folders, reverse=True):
        try:
            os.rmdir(folder)
        except FileNotFoundError:
            pass
        except OSError:
            left.append(folder)
    return left
