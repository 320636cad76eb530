"""The durable store: rows in SQLite, and output and blobs in files, committed in groups on a thread.

Nothing leaves the controller before the rows that it follows from are on disk. A client's step is
applied only once it is stored, so a full disk refuses it cleanly. The core's own rows cannot be refused:
if they do not fit, they are tried again until they do, and whatever depends on them waits.
"""

import errno
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from twisted.logger import Logger

from jobmesh.controller.core.model import Job
from jobmesh.controller.storage import database as db
from jobmesh.controller.storage.blob_files import BlobFiles, fingerprinted
from jobmesh.controller.storage.database_thread import DatabaseThread, Done, Query
from jobmesh.controller.storage.feed_files import FeedFile
from jobmesh.controller.storage.row_buffer import Records, step_statements
from jobmesh.controller.storage.store import Follower
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.codec import Encoder, Message, pack
from jobmesh.protocols.net.reactors import Alarm, Reactor

RESERVE_BYTES = 64 * 2**20  # of the disk that output and submissions leave for the journal, or a quarter of it
RETRY_SECONDS = 0.5
START_NEWS_SECONDS = 0.005
MOST_OPEN_FEEDS = 64  # Thousands of jobs can end in one commit, which is more than there are descriptors.
_log = Logger()


class _Group:
    """What one commit stores, and what waits for it."""

    def __init__(self) -> None:
        self.statements: list[db.Statement] = []
        self.callbacks: list[Callable[[], object]] = []
        self.feeds: dict[FeedFile, int] = {}
        self.urgent = False  # it has events other than the starts of tasks
        self.steps: list[db.Statement] = []
        self.files: set[str] = set()  # to be synced, though they are not open
        self.turns: list[Callable[[str], object]] = []  # called with the reason if the steps were not stored


class Journal(Records):
    def __init__(self, folder: str) -> None:
        """Raises JobmeshError if the journal cannot be used. Call `start` in the process that will use it."""
        super().__init__()
        self.folder = folder
        self._jobs_folder = os.path.join(folder, "jobs")
        path = os.path.join(folder, "journal.db")
        if os.path.isdir(self._jobs_folder) and not (os.path.exists(path) and os.path.getsize(path)):
            raise db.damaged(path, "it is missing or empty, though its jobs' folder is there")
        self.database = db.Database(path)
        with db.refusing_damage(path):
            self._commits = int(self.database.setting("commits", 0))
            self._last_job = int(self.database.setting("last job", 0))
            self._tally = os.open(os.path.join(folder, "journal.tally"), os.O_RDWR | os.O_CREAT, 0o600)
            tally = os.pread(self._tally, 20, 0).strip(b"\0 ")
            os.makedirs(self._jobs_folder, exist_ok=True)
        # SQLite takes a damaged end of its log for a commit that never happened, and says nothing.
        if (tallied := int(tally) if tally.isdigit() else 0) > self._commits:
            raise JobmeshError(
                f"the journal {path} is damaged: its last {tallied - self._commits} commits are gone. Restore it "
                "from a backup; or delete journal.tally beside it to go on without them, which may run tasks again"
            )
        self.feeds: dict[int, FeedFile] = {}
        self._open_feeds: set[FeedFile] = set()
        self._blobs = BlobFiles(self.path)
        self.trouble = ""  # why the last commit failed
        self._unsynced = ""  # why no commit can succeed any more
        self._group = _Group()
        self._failed: _Group | None = None
        self._busy = False
        self._unchecked_bytes = CHUNK_BYTES
        self._encode = Encoder().encode
        self._database_thread = DatabaseThread(None, self.database)

    def start(self, reactor: Reactor, act: Callable[[], object], notify: Callable[[str], object]) -> None:
        """`notify` is told why commits have begun to fail, and is given no reason when they succeed again."""
        self._reactor, self._act, self._notify = reactor, act, notify
        self._database_thread = DatabaseThread(reactor, self.database)
        self._news_alarm = Alarm(reactor, self._tell_of_starts)

    def close(self) -> None:
        self._database_thread.close(wait=True)
        os.close(self._tally)
        for feed in self.feeds.values():
            feed.close()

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
        self._group.urgent |= not isinstance(event, c.Started)
        if isinstance(event, Output):
            self.index(job, event, self._keep("output", len(data), lambda: self._append_now(feed, data)), len(data))
        else:
            self.index(job, event, feed.end, len(data))
            feed.append(data)

    def _append_now(self, feed: FeedFile, data: bytes) -> int:
        try:
            return feed.append_now(data)
        finally:
            self._stays_open(feed)

    def _stays_open(self, feed: FeedFile) -> bool:
        """Called after each write. Past the first few, a feed is opened anew for each."""
        if len(self._open_feeds) < MOST_OPEN_FEEDS:
            self._open_feeds.add(feed)
        elif feed not in self._open_feeds:
            feed.close()
        return feed in self._open_feeds

    def _close_feed(self, feed: FeedFile) -> None:
        self._open_feeds.discard(feed)
        feed.close()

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
            noted = fingerprinted(step) if isinstance(step, c.Put) else step
            statements = step_statements(job, token, number, noted, time.time())
            size = len(step.data if isinstance(step, c.Put) else statements[-1][1][0][-1])
            self._keep("the job", size, lambda: self._apply_to_files(job, step))
        except JobmeshError as error:
            reason = str(error)
            self._group.turns.append(lambda _: stored(reason))
        else:
            self._blobs.note(job, noted)
            self._group.steps += statements
            self._group.turns.append(stored)

    def _apply_to_files(self, job: int, step: Message) -> None:
        if isinstance(step, c.Put):
            self._group.files.add(self._blobs.write(job, step))
        elif isinstance(step, c.Drop):
            self.after_commit(lambda: _remove(self.path(job, step.blob)))

    def in_turn(self, callback: Callable[[], object]) -> None:
        self._group.turns.append(lambda _: callback())

    def read(self, query: Query, done: Done, whole: bool = True) -> None:
        """`query` sees all that has been recorded so far; or if that need not be `whole`, all that was acknowledged."""
        self.in_turn(lambda: self._database_thread.read(query, done)) if whole else self._database_thread.read(
            query, done
        )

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

    def blob(self, job: int, blob: int, offset: int) -> Iterator[Message]:
        return self._blobs.pieces(job, blob, offset)

    def take_up(self, saved: db.SavedJob) -> None:
        """For a job that is about to run again: after a restart, or for a retry."""
        self.feed(saved.row.id, saved.row.feed)
        for step in saved.steps:
            self._blobs.note(saved.row.id, step)

    def finished(self, job: Job) -> None:
        def let_go() -> None:
            feed = self.feeds.get(job.id)
            if feed is not None and job.sealed and not job.unfinished and feed.committed == feed.end:
                self._close_feed(self.feeds.pop(job.id))

        self._blobs.let_go(job.id)
        self.after_commit(let_go)

    def forget(self, jobs: Collection[int]) -> None:
        def remove_files() -> None:
            prefixes = set(map(str, jobs))
            for name in os.listdir(self._jobs_folder):
                if name.partition(".")[0] in prefixes:
                    _remove(os.path.join(self._jobs_folder, name))

        for job in jobs:
            self._blobs.let_go(job)
            if feed := self.feeds.pop(job, None):
                self._group.feeds.pop(feed, None)
                self.after_commit(partial(self._close_feed, feed))
        self.statements += [(statement, [(job,) for job in jobs]) for statement in db.FORGET_JOB]
        if self.trouble:
            remove_files()  # which may be what makes room for the commit
        self.after_commit(lambda: self._database_thread.read(lambda _: remove_files(), _log_error))

    # Committing.

    def commit(self) -> None:
        group = self._group
        if self._busy:
            return
        if not (self.pending or group.callbacks or group.turns or group.urgent):
            if group.feeds:  # A commit for a short task's start would only hold up that for its end.
                self._news_alarm.at(self._reactor.seconds() + START_NEWS_SECONDS)
            return
        self._news_alarm.cancel()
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
        descriptors = []
        try:
            for feed in group.feeds:
                descriptor = feed.write()
                descriptors.append(descriptor) if self._stays_open(feed) else group.files.add(feed.path)
        except OSError as error:
            self._committed(group, self._no_room("its journal", error.strerror))
            return
        group.feeds = {feed: feed.length for feed in group.feeds}
        self._database_thread.do(lambda: self._write(group, descriptors))

    def _tell_of_starts(self) -> None:
        self._group.urgent = True
        self._act()

    def _write(self, group: _Group, descriptors: list[int]) -> None:
        failure = ""
        try:
            self._sync_files(group, descriptors)
            lengths = [(length, feed.job) for feed, length in group.feeds.items()]
            tally = db.SAVE_SETTING, [("commits", pack(self._commits + 1))]
            self.database.commit([*group.steps, *group.statements, (db.UPDATE_FEED, lengths), tally])
            self._commits += 1
        except JobmeshError as error:
            failure = str(error)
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

    def _sync_files(self, group: _Group, descriptors: list[int]) -> None:
        """The system drops data that it could not sync, and a second try succeeds without it. So there is none.

        A restart goes back to the last commit, and the nodes send the rest again.
        """
        try:
            if not self._unsynced:
                for descriptor in descriptors:
                    os.fsync(descriptor)
                if group.files or any(not feed.committed for feed in group.feeds):
                    for path in (*group.files, self._jobs_folder):
                        _sync(path)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            self._unsynced = f"{self._no_room('its files', error.strerror)}; then run `jobmesh down; jobmesh up`"
        if self._unsynced:
            raise JobmeshError(self._unsynced)

    def _committed(self, group: _Group, failure: str) -> None:
        self._busy = False
        if failure:
            if not self.trouble:
                _log.error("{failure}", failure=failure)
                self._notify(failure)
                self._reactor.callLater(RETRY_SECONDS, self._try_again)
            self._failed, self.trouble = group, failure
        else:
            if self.trouble:
                self._notify("")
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


def _log_error(_: object, error: str) -> None:
    if error:
        _log.error("{error}", error=error)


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
