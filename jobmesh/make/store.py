"""The folder `.jobmesh`, in which the builds of one directory keep their records and stay out of each other's way.

    lock                 held while a build plans, and while it hands in its records
    records              of all targets; replaced as a whole
    builds/ID/journal    a running build's claims, and then each new record
    builds/ID/NUMBER     the marker of a claim

A build and its running tasks hold shared locks on its journal. Whoever can lock it alone knows that they are all
gone, and clears up after them. Each file has one writer, as NFS requires.
"""

import fcntl
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import msgpack

from jobmesh.cli import say
from jobmesh.make import files
from jobmesh.make.claims import BUILDS, FINISHED, FOLDER, UNFINISHED, Claim, Record, Records, unfinished
from jobmesh.protocols.errors import JobmeshError

FORMAT = 1
RECORDS = f"{FOLDER}/records"
_MAGIC = b"jobmesh make "
_HEADING = b"%s%d\n" % (_MAGIC, FORMAT)
_LOOK_AGAIN_SECONDS = 0.05
_QUIET_SECONDS = 2.0

Changes = dict[str, Record | None]  # None forgets the target


class Other(NamedTuple):
    """Another build, as its journal tells."""

    id: str
    owner: str
    uses: Sequence[str]  # every file of its graph
    claims: list[Claim]  # of which it has recorded no end
    changes: Changes

    def wait(self) -> None:
        """A blocking lock would not do: a suspended task of a build that has ended may hold it for long."""
        while True:
            with _alone(self.id) as alone:
                if alone:
                    return
            time.sleep(_LOOK_AGAIN_SECONDS)


def new_build_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


@contextmanager
def locked() -> Iterator[None]:
    if not os.path.isdir(BUILDS):
        os.makedirs(BUILDS, exist_ok=True)
        with open(f"{FOLDER}/.gitignore", "w") as ignore:
            ignore.write("*\n")
    with open(f"{FOLDER}/lock", "a") as lock:
        if not _try_lock(lock.fileno()):
            notice = threading.Timer(_QUIET_SECONDS, say, [f"waiting for another build to let go of {lock.name}"])
            notice.start()
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            finally:
                notice.cancel()
        yield


def load() -> tuple[Records, list[Other]]:
    """Under the lock. Clears up after builds that have died, and returns those that are running."""
    records, running = _read_records(), []
    for id in sorted(os.listdir(BUILDS)):
        with _alone(id) as alone:
            other = _read_journal(id)
            if alone:
                _clear_up(other, records)
            else:
                running.append(other)
    for other in running:
        _apply(other.changes, records)
    return records, running


def peek() -> Records:
    """What `load` would find, with nothing touched."""
    records = _read_records()
    for id in sorted(os.listdir(BUILDS)) if os.path.isdir(BUILDS) else ():
        other = _read_journal(id)
        _apply(other.changes, records)
        _apply(_unrecorded(other, records), records)
    return records


def save(records: Records) -> None:
    """Under the lock."""
    with open(f"{RECORDS}.new", "wb") as file:
        file.writelines([_HEADING, _sealed(records)])
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, RECORDS)


class Journal:
    def __init__(self, id: str, claims: Sequence[Claim], uses: Iterable[str]) -> None:
        """Under the lock."""
        self.id, self.path = id, _journal_path(id)
        self._changes: Changes = {}
        os.mkdir(f"{BUILDS}/{id}")
        self._file = open(self.path, "w+b")  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_SH)
        owner = f"process {os.getpid()} on {os.uname().nodename}"
        self._file.write(_HEADING + msgpack.packb(_sealed((owner, list(uses), [claim[2:] for claim in claims]))))
        self._file.flush()
        os.fsync(self._file.fileno())

    def note(self, changes: Changes) -> None:
        if not changes:
            return
        self._changes.update(changes)
        self._file.write(msgpack.packb(_sealed(changes)))
        self._file.flush()

    def close(self, attempted: Iterable[Claim] = ()) -> None:
        """Only once no task of the build can be running. Otherwise the next build clears up."""
        open_claims = [claim for claim in attempted if claim.path not in self._changes]
        with locked():
            self._file.close()
            _clear_up(Other(self.id, "", (), open_claims, self._changes), _read_records())


def _journal_path(id: str) -> str:
    return f"{BUILDS}/{id}/journal"


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise JobmeshError(f"builds need file locks, which fail in {FOLDER}: {error.strerror}") from None
    return True


@contextmanager
def _alone(id: str) -> Iterator[bool]:
    """Whether the build and its tasks are gone. If so, none of them can start meanwhile."""
    try:
        journal = open(_journal_path(id), "r+b")  # noqa: SIM115
    except (FileNotFoundError, NotADirectoryError):
        yield True
    else:
        with journal:
            yield _try_lock(journal.fileno())


def _unrecorded(other: Other, records: Records) -> Changes:
    changes: Changes = {}
    for claim in other.claims:
        progress = claim.progress()
        if progress == FINISHED:
            # Only a shelf proves that it was the task that put the file there.
            changes[claim.path] = claim.record(built=files.exists(claim.shelf))
        elif progress == UNFINISHED:
            changes[claim.path] = unfinished(records.get(claim.path))
    return changes


def _clear_up(other: Other, records: Records) -> None:
    _apply(other.changes, records)
    files.refresh(f"{BUILDS}/{other.id}")
    changes = _unrecorded(other, records)
    for claim in other.claims:
        if (record := changes.get(claim.path)) is not None:
            claim.tidy(records.get(claim.path)) if record.finished else claim.put_back()
    _apply(changes, records)
    save(records)
    _discard(other.id)


def _discard(id: str) -> None:
    """The journal goes first: without it no task starts, and the markers mean nothing."""
    try:
        files.remove(_journal_path(id))
        files.remove(f"{BUILDS}/{id}")
    except OSError:
        if files.exists(_journal_path(id)):
            raise  # Anything else is what NFS keeps of an open file, and goes with a later build.


def _apply(changes: Changes, records: Records) -> None:
    for path, record in changes.items():
        if record is None:
            records.pop(path, None)
        else:
            records[path] = record


def _sealed(value: Any) -> bytes:
    body: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return zlib.crc32(body).to_bytes(4, "big") + body


def _unsealed(data: object) -> Any:
    """None if it is damaged."""
    if not isinstance(data, bytes) or len(data) <= 4:
        return None
    body = memoryview(data)[4:]
    if data[:4] != zlib.crc32(body).to_bytes(4, "big"):
        return None
    return msgpack.unpackb(body, use_list=False, unicode_errors="surrogatepass")


def _read(path: str) -> bytes | None:
    """All after the heading. Empty if that is damaged, and None if there is no such file."""
    try:
        with open(path, "rb") as file:
            heading = file.readline(100)
            if (found := re.fullmatch(rb"%s([0-9]+)\n" % _MAGIC, heading)) and heading != _HEADING:
                raise JobmeshError(
                    f"{path} has format {int(found[1])}, and this version of jobmesh reads format {FORMAT}: "
                    "use the version that wrote it"
                )
            return file.read() if heading == _HEADING else b""
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read_records() -> Records:
    data = _read(RECORDS)
    rows = {} if data is None else _unsealed(data)
    if rows is None:
        raise JobmeshError(
            f"{RECORDS} is damaged. If you delete it, the targets that exist are adopted unless a source is newer"
        )
    return {path: Record._make(row) for path, row in rows.items()}


def _entries(data: bytes) -> Iterator[Any]:
    """As far as they are whole."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    unpacker.feed(data)
    try:
        yield from takewhile(lambda entry: entry is not None, map(_unsealed, unpacker))
    except (ValueError, msgpack.UnpackException):
        return


def _read_journal(id: str) -> Other:
    """A tail that a crash has torn is left out: the markers tell what it would have."""
    data = _read(_journal_path(id))
    entries = _entries(data or b"")
    owner, uses, rows = next(entries, ("", (), ()))
    # No task is submitted until the first entry is on the disk, so no crash explains markers without it.
    if data is not None and not owner and any(map(str.isdigit, os.listdir(f"{BUILDS}/{id}"))):
        raise JobmeshError(
            f"{_journal_path(id)} is damaged, and its build was stopped midway. "
            f"Delete the targets that it left half-written, which are among the newest, and then {BUILDS}/{id}"
        )
    changes = {path: row and Record._make(row) for entry in entries for path, row in entry.items()}
    claims = [Claim(id, number, *row) for number, row in enumerate(rows) if row[0] not in changes]
    return Other(id, owner, uses, claims, changes)
