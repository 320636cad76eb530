"""The durable store: rows in SQLite, and output and blobs in files, committed in groups on a thread.

Nothing leaves the controller before the rows that it follows from are on disk. A client's step is
applied only once it is stored, so a full disk refuses it cleanly. The core's own rows cannot be refused:
if they do not fit, they are tried again until they do, and whatever depends on them waits.
"""

import glob
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from twisted.logger import Logger

from jobmesh.controller import database as db
from jobmesh.controller.feeds import FeedFile, read_exactly
from jobmesh.controller.model import Job
from jobmesh.controller.records import Records, step_statements
from jobmesh.controller.store import Follower, blob_pieces
from jobmesh.protocols import orders as o
from jobmesh.protocols.codec import Encoder, Message, pack
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import Output
from jobmesh.protocols.reactors import Reactor
from jobmesh.protocols.spool import CHUNK_BYTES, write_at

RESERVE_BYTES = 64 * 2**20  # of the disk that output and submissions leave for the journal, or a quarter of it
RETRY_SECONDS = 0.5
_log = Logger()


class _Group:
    """What one commit stores, and what waits for it."""

    def __init__(self) -> None:
        self.statements: list[db.Statement] = []
        self.callbacks: list[Callable[[], object]] = []
        self.feeds: dict[FeedFile, int] = {}
        self.steps: list[db.Statement] = []
        self.blobs: set[str] = set()
        self.turns: list[Callable[[str], object]] = []  # called with the reason if the steps were not stored


class Journal(Records):
    def __init__(self, folder: str, durable: bool = True) -> None:
        """Raises JobmeshError if the journal cannot be used. Call `start` in the process that will use it."""
        super().__init__()
        self.folder, self._durable = folder, durable
        self._jobs_folder = os.path.join(folder, "jobs")
        path = os.path.join(folder, "journal.db")
        if os.path.isdir(self._jobs_folder) and not (os.path.exists(path) and os.path.getsize(path)):
            raise db.unusable(path, "it is missing or empty, though its jobs' folder is there")
        self.database = db.Database(path, durable)
        self._tally = os.open(os.path.join(folder, "journal.tally"), os.O_RDWR | os.O_CREAT, 0o600)
        self._commits: int = self.database.setting("commits", 0)
        # SQLite takes a damaged end of its log for a commit that never happened, and says nothing.
        if (tallied := int(os.pread(self._tally, 20, 0).strip(b"\0") or 0)) > self._commits:
            raise JobmeshError(
                f"the journal {path} is damaged: its last {tallied - self._commits} commits are gone. Restore it "
                "from a backup; or delete journal.tally beside it to go on without them, which may run tasks again"
            )
        os.makedirs(self._jobs_folder, exist_ok=True)
        self._last_job: int = self.database.setting("last job", 0)
        self.feeds: dict[int, FeedFile] = {}
        self.trouble = ""  # why the last commit failed
        self._group = _Group()
        self._failed: _Group | None = None
        self._busy = False
        self._unchecked_bytes = CHUNK_BYTES
        self._encode = Encoder().encode
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jobmesh-journal", daemon=True)

    def start(self, reactor: Reactor, act: Callable[[], object], notify: Callable[[str], object]) -> None:
        self._reactor, self._act, self._notify = reactor, act, notify
        self._thread.start()

    def close(self) -> None:
        self._work.put(None)
        if self._thread.is_alive():
            self._thread.join()
        self.database.sql.close()
        os.close(self._tally)
        for feed in self.feeds.values():
            feed.close()

    def _serve(self) -> None:
        while work := self._work.get():
            work()

    # For the core.

    def wall_time(self) -> float:
        return time.time()

    def after_commit(self, callback: Callable[[], object]) -> None:
        self._group.callbacks.append(callback)

    def feed(self, job: int, length: int = 0) -> FeedFile:
        if job not in self.feeds:
            self.feeds[job] = FeedFile(job, self.path(job, "feed"), length)
        return self.feeds[job]

    def publish(self, job: Job, event: Message) -> None:
        feed, data = self.feed(job.id), self._encode(event)
        self._group.feeds[feed] = 0
        if isinstance(event, Output):
            self.index(job, event, self._keep("output", len(data), lambda: feed.append_now(data)), len(data))
        else:
            self.index(job, event, feed.end, len(data))
            feed.append(data)

    def _keep(self, what: str, size: int, write: Callable[[], Any]) -> Any:
        try:
            self._unchecked_bytes += size
            if self._unchecked_bytes >= CHUNK_BYTES:
                disk = os.statvfs(self.folder)
                if disk.f_bavail * disk.f_frsize - size < min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 4):
                    raise OSError(0, "the disk is full")
                self._unchecked_bytes = 0
            return write()
        except OSError as error:
            raise JobmeshError(self._no_room(what, error.strerror)) from None

    def _no_room(self, what: str, cause: object) -> str:
        return (
            f"the controller on {os.uname().nodename} cannot store {what} in {self.folder}: {cause}; "
            "free some room there (`jobmesh forget`), or move it with JOBMESH_HOME"
        )

    # For the desk.

    def path(self, job: int, part: int | str) -> str:
        return os.path.join(self._jobs_folder, f"{job}.{part}")

    def new_job_id(self) -> int:
        self._last_job += 1
        return self._last_job

    def submit(self, job: int, token: str, number: int, step: Message, stored: Callable[[str], None]) -> None:
        try:
            if self.trouble:
                raise JobmeshError(self.trouble)
            statements = step_statements(job, token, number, step, time.time())
            size = len(step.data if isinstance(step, o.Put) else statements[-1][1][0][-1])
            self._keep("the job", size, lambda: self._apply_to_files(job, step))
        except JobmeshError as error:
            reason = str(error)
            self._group.turns.append(lambda _: stored(reason))
        else:
            self._group.steps += statements
            self._group.turns.append(stored)

    def _apply_to_files(self, job: int, step: Message) -> None:
        if isinstance(step, o.Put):
            path = self.path(job, step.blob)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                write_at(file.fileno(), step.data, step.offset)
            self._group.blobs.add(path)
        elif isinstance(step, o.Drop):
            self.after_commit(lambda: _remove(self.path(job, step.blob)))

    def in_turn(self, callback: Callable[[], object]) -> None:
        self._group.turns.append(lambda _: callback())

    def read(self, query: Callable[[db.Database], Any], done: Callable[[Any, str], object], whole: bool = True) -> None:
        """Runs `query` on the journal's thread. `done` gets its error too.

        It sees all that has been recorded so far; or if that need not be `whole`, all that has been acknowledged.
        """

        def run() -> None:
            try:
                value, error = query(self.database), ""
            except (JobmeshError, OSError, sqlite3.Error) as failure:
                value, error = None, str(failure)
            except Exception as failure:
                _log.failure("A query failed")
                value, error = None, f"the query failed: {failure!r}"
            self._reactor.callFromThread(done, value, error)

        self.in_turn(lambda: self._work.put(run)) if whole else self._work.put(run)

    def save_setting(self, name: str, value: object) -> None:
        self.statements.append((db.SAVE_SETTING, [(name, pack(value))]))

    def follow(self, job: int, position: int, follower: Follower, refuse: Callable[[str], object]) -> None:
        def found(row: db.JobRow | None, error: str) -> None:
            if row is None:
                refuse(error or f"there is no job {job}")
            else:
                feed = self.feeds.get(job) or FeedFile(job, self.path(job, "feed"), row.feed)
                (feed if row.ended else self.feeds.setdefault(job, feed)).follow(follower, position)

        self.read(lambda database: database.job_row(job), found)

    def blob(self, job: int, blob: int, offset: int) -> Iterator[Message] | None:
        def pieces() -> Iterator[Message]:
            try:
                size = os.path.getsize(path)
                yield from blob_pieces(
                    job, blob, offset, size, lambda at: read_exactly(path, at, min(CHUNK_BYTES, size - at))
                )
            except FileNotFoundError:
                return  # It has been dropped meanwhile, with the tasks that wanted it.

        path = self.path(job, blob)
        return pieces() if os.path.exists(path) else None

    def finished(self, job: Job) -> None:
        def let_go() -> None:
            feed = self.feeds.get(job.id)
            if feed is not None and job.sealed and not job.unfinished and feed.committed == feed.end:
                self.feeds.pop(job.id).close()

        self.after_commit(let_go)

    def forget(self, job: int) -> None:
        def remove_files() -> None:
            for path in glob.glob(os.path.join(glob.escape(self._jobs_folder), f"{job}.*")):
                _remove(path)

        if feed := self.feeds.pop(job, None):
            self._group.feeds.pop(feed, None)
            self.after_commit(feed.close)
        self.statements += [(statement, [(job,)]) for statement in db.FORGET_JOB]
        if self.trouble:
            remove_files()  # which may be what makes room for the commit
        self.after_commit(remove_files)

    # Committing.

    def commit(self) -> None:
        group = self._group
        if self._busy or not (self.pending or group.callbacks or group.turns or group.feeds):
            return
        self._group = _Group()
        group.statements = self.take(time.time())
        if failed := self._failed:
            self._failed = None
            group.statements[:0], group.callbacks[:0] = failed.statements, failed.callbacks
            group.feeds.update(failed.feeds)
        if not (group.statements or group.steps or group.feeds):
            self._committed(group, "")
            return
        self._busy = True
        try:
            descriptors = [feed.write() for feed in group.feeds]
        except OSError as error:
            self._committed(group, self._no_room("its journal", error.strerror))
            return
        group.feeds = {feed: feed.length for feed in group.feeds}
        self._work.put(lambda: self._write(group, descriptors))

    def _write(self, group: _Group, descriptors: list[int]) -> None:
        failure = ""
        try:
            if self._durable:
                for descriptor in descriptors:
                    os.fsync(descriptor)
                if group.blobs or any(not feed.committed for feed in group.feeds):
                    for path in (*group.blobs, self._jobs_folder):
                        _sync(path)
            lengths = [(length, feed.job) for feed, length in group.feeds.items()]
            tally = db.SAVE_SETTING, [("commits", pack(self._commits + 1))]
            self.database.commit([*group.steps, *group.statements, (db.UPDATE_FEED, lengths), tally])
            self._commits += 1
        except (OSError, sqlite3.Error) as error:
            failure = self._no_room("its journal", getattr(error, "strerror", None) or error)
        except Exception as error:
            _log.failure("A commit failed")
            failure = f"the controller cannot write its journal: {error!r}"
        else:
            try:
                os.pwrite(self._tally, b"%20d" % self._commits, 0)
            except OSError:
                pass  # A tally that is behind does no harm.
        self._reactor.callFromThread(self._committed, group, failure)

    def _committed(self, group: _Group, failure: str) -> None:
        self._busy = False
        if failure:
            if not self.trouble:
                _log.error("{failure}", failure=failure)
                self._notify(failure)
                self._reactor.callLater(RETRY_SECONDS, self._try_again)
            self._failed, self.trouble = group, failure
        else:
            self.trouble = ""
            for feed, length in group.feeds.items():
                feed.grew(length)
            for callback in group.callbacks:
                callback()
        for turn in group.turns:
            turn(failure)
        waiting = self._group
        if group.turns or (not failure and (self.pending or waiting.callbacks or waiting.feeds)) or waiting.turns:
            self._act()

    def _try_again(self) -> None:
        if self.trouble:
            self._reactor.callLater(RETRY_SECONDS, self._try_again)
            self.after_commit(lambda: None)
            self._act()


def _sync(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:  # a blob that was dropped as soon as it came
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
