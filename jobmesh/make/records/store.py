"""The folder `.jobmesh`, in which the builds of one directory keep their records and stay out of each other's way.

    lock, lock-*         held while a build plans, and while it hands in its records
    records              of all targets; replaced as a whole
    builds/ID/journal    the targets that a running build is to make, and then each new record
    builds/ID/owner      held by the build itself
    builds/ID/NUMBER     the marker of a target, held by its running task

Each is held as a `Presence`, since `flock` may not reach other hosts. Whoever finds none of a build's files held
withdraws its journal, so that no more of its tasks start, and cleans up. Each file has one writer, as NFS requires.
"""

import fcntl
import os
import random
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any, NamedTuple

import msgpack

from jobmesh.frontend.notices import say
from jobmesh.make.records.cleanup import Cleaner
from jobmesh.make.records.targets import BUILDS, FOLDER, Changes, PendingTarget, Records, TargetRecord
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.durable_writes import write_atomically
from jobmesh.protocols.files.presence import SILENCE_SECONDS, Presence, PresenceWatch, take_alone
from jobmesh.protocols.files.signatures import STARTING, exists, refresh, remove

FORMAT = 2
_READABLE_FORMATS = (1, FORMAT)  # The first has no notes in its markers, and no owner.
RECORDS = f"{FOLDER}/records"
_MAGIC = b"jobmesh make "
_HEADING = b"%s%d\n" % (_MAGIC, FORMAT)
_LOOK_AGAIN_SECONDS = 0.05
_QUIET_SECONDS = 2.0
_WITHDRAWN = "withdrawn"  # a journal's name, once its build has been taken for dead
_TAKEN_FOR_DEAD = "this build was silent for so long that one on another host has cleared up after it: run it again"
_watch = PresenceWatch(
    lambda: say(f"a build on another host has gone silent: it has {SILENCE_SECONDS:g} s to show itself")
)


class JournaledBuild(NamedTuple):
    """A build, running or dead, as its journal describes it."""

    id: str
    owner: str
    uses: Sequence[str]  # every file of its graph
    pending: list[PendingTarget]  # the targets for which it has recorded no end
    changes: Changes

    def wait(self) -> None:
        while _is_running(self.id):
            time.sleep(_LOOK_AGAIN_SECONDS)


def new_build_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


@contextmanager
def locked() -> Iterator[Presence]:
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
        while (presence := take_alone(os.fsencode(f"{lock.name}-"), _watch)) is None:
            time.sleep(random.uniform(0, 4 * _LOOK_AGAIN_SECONDS))
        try:
            yield presence
        finally:
            presence.remove()


def check_still_locked(lock: Presence) -> None:
    """For after long work under the lock, during which this process may have been suspended."""
    if not os.path.exists(lock.path):
        raise JobmeshError(_TAKEN_FOR_DEAD)


def load() -> tuple[Records, list[JournaledBuild]]:
    """Under the lock. Cleans up after builds that have died, and returns those that are running."""
    records, running = _read_records(), []
    for id in sorted(os.listdir(BUILDS)):
        build = _read_journal(id)  # It raises for a damaged journal, before `_has_ended` renames that.
        if _has_ended(id):
            _clean_up(_read_journal(id), records)
        else:
            running.append(build)
    for build in running:
        _apply(build.changes, records)
    return records, running


def peek() -> Records:
    """What `load` would find, with nothing touched."""
    records = _read_records()
    for id in sorted(os.listdir(BUILDS)) if os.path.isdir(BUILDS) else ():
        build = _read_journal(id)
        _apply(build.changes, records)
        _apply(_changes_from_markers(build, records), records)
    return records


def save(records: Records) -> None:
    """Under the lock."""
    write_atomically(RECORDS, _HEADING + _encode(records), draft_suffix=".new")


class BuildJournal:
    def __init__(self, id: str, targets: Sequence[PendingTarget], uses: Iterable[str]) -> None:
        """Under the lock."""
        self.id, self.path = id, _journal_path(id)
        self._changes: Changes = {}
        os.mkdir(f"{BUILDS}/{id}")
        self._presence = Presence(os.fsencode(f"{BUILDS}/{id}/owner"))
        self._file = open(self.path, "w+b")  # noqa: SIM115
        rows = [target[2:] for target in targets]  # The build's id and the numbers are implied.
        owner = f"process {os.getpid()} on {os.uname().nodename}"
        self._file.write(_HEADING + msgpack.packb(_encode((owner, list(uses), rows))))
        self._file.flush()
        os.fsync(self._file.fileno())

    def check_still_ours(self) -> None:
        """Raises if the targets are no longer this build's to touch."""
        if self._is_withdrawn():
            raise JobmeshError(_TAKEN_FOR_DEAD)

    def _is_withdrawn(self) -> bool:
        """False if the journal was deleted with the whole folder, as by a rule that cleans."""
        return not exists(self.path) and any(map(exists, (RECORDS, f"{BUILDS}/{self.id}")))

    def append(self, changes: Changes) -> None:
        if not changes:
            return
        self._changes.update(changes)
        self._file.write(msgpack.packb(_encode(changes)))
        self._file.flush()

    def close(self, attempted: Iterable[PendingTarget] = ()) -> None:
        """Only once no task of the build can be running. Otherwise the next build cleans up."""
        pending = [target for target in attempted if target.path not in self._changes]
        with locked():
            self._file.close()
            self._presence.remove()
            if not self._is_withdrawn():
                _clean_up(JournaledBuild(self.id, "", (), pending, self._changes), _read_records())


def _journal_path(id: str) -> str:
    withdrawn = f"{BUILDS}/{id}/{_WITHDRAWN}"
    return withdrawn if exists(withdrawn) else f"{BUILDS}/{id}/journal"


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise JobmeshError(f"builds need file locks, which fail in {FOLDER}: {error.strerror}") from None
    return True


def _names_in(id: str) -> set[str]:
    try:
        return set(os.listdir(f"{BUILDS}/{id}"))
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _is_running(id: str) -> bool:
    """Whether the build or any of its tasks is running."""
    try:
        with open(_journal_path(id), "r+b") as journal:
            if not _try_lock(journal.fileno()):  # A build of format 1 holds this lock while it runs.
                return True
    except (FileNotFoundError, NotADirectoryError):
        return False
    names = _names_in(id)
    starting = [name for name in names if name.endswith(STARTING)]
    started = [*filter(str.isdigit, names), *(name.removesuffix(STARTING) for name in starting)]
    paths = [os.fsencode(f"{BUILDS}/{id}/{name}") for name in ("owner", *starting, *started)]
    return _watch.is_any_held(paths) or not _names_in(id) <= names


def _has_ended(id: str) -> bool:
    """A task makes its marker before it looks for the journal. So it finds the journal gone, or we find the marker."""
    if _is_running(id):
        return False
    if exists(journal := _journal_path(id)):
        os.rename(journal, f"{BUILDS}/{id}/{_WITHDRAWN}")
    return not _is_running(id)


def _changes_from_markers(build: JournaledBuild, records: Records) -> Changes:
    found = {target.path: target.record_from_files(records.get(target.path)) for target in build.pending}
    return {path: record for path, record in found.items() if record is not None}


def _clean_up(build: JournaledBuild, records: Records) -> None:
    _apply(build.changes, records)
    refresh(f"{BUILDS}/{build.id}")
    changes = _changes_from_markers(build, records)
    cleaner = Cleaner(records)
    for target in build.pending:
        if (record := changes.get(target.path)) is not None:
            cleaner.after_restarts(target)
            cleaner.after_attempt(target, record.finished)
    _apply({**changes, **cleaner.take_changes()}, records)
    save(records)
    _discard(build.id)
    if remark := cleaner.remark():
        say(remark)


def _discard(id: str) -> None:
    """The journal goes first: without it no task starts, and the markers mean nothing."""
    try:
        remove(_journal_path(id))
        remove(f"{BUILDS}/{id}")
    except OSError:
        if exists(_journal_path(id)):
            raise  # Anything else is what NFS keeps of an open file, and goes with a later build.


def _apply(changes: Changes, records: Records) -> None:
    for path, record in changes.items():
        if record is None:
            records.pop(path, None)
        else:
            records[path] = record


def _encode(value: object) -> bytes:
    body: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
    return zlib.crc32(body).to_bytes(4, "big") + body


def _decode(data: object) -> Any:
    """None if it is damaged. Otherwise the checksum vouches for its being what `_encode` was given."""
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
            found = re.fullmatch(rb"%s([0-9]+)\n" % _MAGIC, heading)
            if found and int(found[1]) not in _READABLE_FORMATS:
                raise JobmeshError(
                    f"{path} has format {int(found[1])}, and this version of jobmesh reads format {FORMAT}: "
                    "use the version that wrote it"
                )
            return file.read() if found else b""
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read_records() -> Records:
    data = _read(RECORDS)
    rows = {} if data is None else _decode(data)
    if rows is None:
        raise JobmeshError(
            f"{RECORDS} is damaged. If you delete it, the targets that exist are adopted unless a source is newer"
        )
    return {path: TargetRecord._make(row) for path, row in rows.items()}


def _entries(data: bytes) -> Iterator[Any]:
    """As far as they are whole."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    unpacker.feed(data)
    with suppress(ValueError, msgpack.UnpackException):
        yield from takewhile(lambda entry: entry is not None, map(_decode, unpacker))


def _read_journal(id: str) -> JournaledBuild:
    """A tail that a crash has torn is left out: the markers tell what it would have."""
    data = _read(_journal_path(id))
    entries = _entries(data or b"")
    owner, uses, rows = next(entries, ("", (), ()))
    # No task is submitted until the first entry is on the disk, so no crash explains markers without it.
    if data is not None and not owner and any(map(str.isdigit, _names_in(id))):
        raise JobmeshError(
            f"{_journal_path(id)} is damaged, and its build was stopped midway. "
            f"Delete the targets that it left half-written, which are among the newest, and then {BUILDS}/{id}"
        )
    changes = {path: row and TargetRecord._make(row) for entry in entries for path, row in entry.items()}
    pending = [PendingTarget(id, number, *row) for number, row in enumerate(rows) if row[0] not in changes]
    return JournaledBuild(id, owner, uses, pending, changes)
