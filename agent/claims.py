"""Which staged files are ours to delete, and whether any task still uses them.

Hosts may share a disk, so this is kept on that disk. A hidden file beside each staged path lists what we
made there. Every task that uses the path holds a shared lock on it, and the last to let go deletes what is
listed. A killed agent's locks go with it, and its list stays for the task's next attempt.
"""

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from functools import lru_cache

import msgpack

from jobmesh.protocols.parcels import CLAIM_PREFIX, names_in

FORMAT_VERSION = 1
Stamp = tuple[int, int, int] | None  # None for a folder, which is deleted only when it is empty


def _stamp(path: bytes) -> Stamp:
    status = os.lstat(path)
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def listing(*tops: bytes) -> dict[bytes, Stamp]:
    """All that is at or under the paths now. No link is followed."""
    found, pending = {}, list(tops)
    while pending:
        path = pending.pop()
        try:
            found[path] = _stamp(path)
            if found[path] is None:
                pending += [path + b"/" + name for name in names_in(path)]
        except OSError:
            pass
    return found


@lru_cache(256)
def _ledger_path(path: bytes) -> bytes:
    folder, name = os.path.split(path)
    return os.path.join(folder, CLAIM_PREFIX + hashlib.blake2b(name, digest_size=8).hexdigest().encode())


def _open_ledger(path: bytes, flags: int = 0) -> int | None:
    try:
        ledger = os.open(_ledger_path(path), os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | flags, 0o600)
    except OSError:
        return None
    if os.fstat(ledger).st_uid == os.geteuid():
        return ledger
    os.close(ledger)
    return None


def _locks(ledger: int, how: int) -> bool:
    try:
        fcntl.flock(ledger, how)
    except OSError:
        return False
    return True


def _is_current(ledger: int, path: bytes) -> bool:
    try:
        return os.path.samestat(os.fstat(ledger), os.lstat(_ledger_path(path)))
    except OSError:
        return False


def _append(ledger: int, path: bytes, entries: Iterable[tuple[bytes, Stamp]]) -> None:
    """Names are relative, since hosts may mount the disk in different places."""
    folder = os.path.join(os.path.dirname(path), b"")
    rows = [(entry.removeprefix(folder), stamp) for entry, stamp in entries]
    try:
        if rows:
            os.write(ledger, msgpack.packb((FORMAT_VERSION, rows)))
    except OSError:
        pass  # What is not listed is kept.


class Claim:
    """Where the hidden file cannot be made or locked, nothing is deleted."""

    def __init__(self, path: bytes, cleanup: bool) -> None:
        """Without `cleanup` it only keeps others from deleting what they have made."""
        self._path, self._cleanup = path, cleanup
        self._made: dict[bytes, Stamp] = {}
        while (ledger := _open_ledger(path, os.O_CREAT if cleanup else 0)) is not None:
            if not _locks(ledger, fcntl.LOCK_SH):
                self._close(ledger, delete=True)
                ledger = None
                break
            if _is_current(ledger, path):
                break
            os.close(ledger)
        self._ledger = ledger

    def made(self, entries: dict[bytes, Stamp], however_changed: bool = False) -> None:
        """A file is deleted only if it is still as it was, unless `however_changed`."""
        if self._cleanup and self._ledger is not None:
            _append(self._ledger, self._path, entries.items())
            self._made.update(entries if however_changed else ())

    def release(self) -> list[bytes]:
        """Returns the folders of ours that could not go yet."""
        ledger, self._ledger = self._ledger, None
        if ledger is None:
            return []
        now = listing(*(path for path, stamp in self._made.items() if stamp))
        _append(
            ledger, self._path, [(path, stamp) for path, stamp in now.items() if self._made.get(path, stamp) != stamp]
        )
        _locks(ledger, fcntl.LOCK_UN)
        last = _locks(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB) and _is_current(ledger, self._path)
        try:
            return self._delete(set(self._read(ledger))) if last else []
        finally:
            self._close(ledger, delete=last)

    def _close(self, ledger: int, delete: bool) -> None:
        try:
            if delete:
                os.unlink(_ledger_path(self._path))
        except OSError:
            pass  # The task has removed the folder.
        os.close(ledger)

    def _read(self, ledger: int) -> Iterator[tuple[bytes, Stamp]]:
        records = msgpack.Unpacker(use_list=False, max_buffer_size=0)
        try:
            records.feed(os.pread(ledger, os.fstat(ledger).st_size, 0))
            for version, rows in records:
                if version == FORMAT_VERSION:
                    yield from ((os.path.join(os.path.dirname(self._path), name), stamp) for name, stamp in rows)
        except (OSError, ValueError, TypeError, msgpack.UnpackException):
            pass

    def _delete(self, entries: set[tuple[bytes, Stamp]]) -> list[bytes]:
        folders = sorted({path for path, stamp in entries if stamp is None})
        for folder in folders:
            if os.path.isdir(folder) and not os.access(folder, os.W_OK | os.X_OK) and not os.path.islink(folder):
                os.chmod(folder, 0o700)
        unclaimed = {self._path, b"/"}
        for path, stamp in entries:
            try:
                if stamp and stamp == _stamp(path) and not _bequeath(path, stamp, unclaimed):
                    os.unlink(path)
            except OSError:
                pass
        return remove_empty(folders)


def _bequeath(path: bytes, stamp: Stamp, unclaimed: set[bytes]) -> bool:
    """Passes a file on to a task that uses it under another claim: by itself, or as part of a folder."""
    claimed = path
    while claimed != b"/":
        has_ledger = claimed not in unclaimed and os.access(_ledger_path(claimed), os.F_OK)
        if has_ledger and (ledger := _open_ledger(claimed)) is not None:
            try:
                if not _locks(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    _append(ledger, claimed, [(path, stamp)])
                    return True
            finally:
                os.close(ledger)
        unclaimed.add(claimed)
        claimed = os.path.dirname(claimed)
    return False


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
