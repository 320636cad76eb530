"""The durable store: rows in SQLite, and output and blobs in files, committed in groups on a thread.

Nothing leaves the controller before the rows that it follows from are on disk. A client's edit is
applied only once it is stored, so a full disk refuses it cleanly. The core's own rows cannot be refused:
if they do not fit, they are tried again until they do, and whatever depends on them waits. Output reaches
the core only once it is known whether it fits, since its task can be failed for that only until it has a result.
"""

import contextlib
import errno
import os
import resource
import sqlite3
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from twisted.logger import Logger

from jobmesh.controller.core.model import Job
from jobmesh.controller.core.saved_state import JobRow, SavedJob
from jobmesh.controller.storage import database as db
from jobmesh.controller.storage import disk_room
from jobmesh.controller.storage.blob_files import BlobFiles, fingerprinted
from jobmesh.controller.storage.database_store import DatabaseStore, edit_statements
from jobmesh.controller.storage.feed_files import TAIL_BYTES, FeedFile, Follower, opened, read_output
from jobmesh.controller.storage.store import BlobPieces, Query, T
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES, write_at
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.codec import Message, pack, packer, to_row
from jobmesh.protocols.messages.tasks import STDERR, Result
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.system.work_thread import Failed, NewThread

AHEAD_BYTES = 2**20  # Room is found for this much more output than waits, so that short tasks seldom do.
FLOOD_AHEAD_BYTES = 2**24  # the same, while much is waiting
RETRY_SECONDS = 0.5
START_NEWS_SECONDS = 0.005
_log = Logger()
_FIELDS_BEFORE_CAUSE = Result._fields.index("cause")


@dataclass
class _Submission:
    """An edit on its way to the disk."""

    job: int
    edit: Message
    statements: list[db.Statement]
    size: int
    refusal: str = ""


class _Group:
    """What one commit stores, and what waits for it."""

    def __init__(self) -> None:
        self.statements: list[db.Statement] = []
        self.callbacks: list[Callable[[], object]] = []
        self.feeds: dict[FeedFile, bytes] = {}  # with what the commit appends to each, once it has begun
        self.urgent = False  # it has events other than the starts of tasks
        self.submissions: list[_Submission] = []
        self.turns: list[Callable[[str], object]] = []  # called with the reason if the commit has failed
        self.waiting_output = 0  # bytes that the commit is to find room for


class Journal(DatabaseStore):
    def __init__(self, folder: str) -> None:
        """Raises JobmeshError if the journal cannot be used. Call `start` in the process that will use it."""
        self.folder = folder
        self._jobs_folder = os.path.join(folder, "jobs")
        path = os.path.join(folder, "journal.db")
        if os.path.isdir(self._jobs_folder) and not (os.path.exists(path) and os.path.getsize(path)):
            raise db.damaged(path, "it is missing or empty, though its jobs' folder is there")
        super().__init__(db.Database(path))
        with db.refusing_damage(path):
            self._commits = int(self.database.setting("commits", 0))
            self._last_job = int(self.database.setting("last job", 0))
            self._count_file = os.open(os.path.join(folder, "journal.tally"), os.O_RDWR | os.O_CREAT, 0o600)
            count = os.pread(self._count_file, 20, 0).strip(b"\0 ")
            os.makedirs(self._jobs_folder, exist_ok=True)
        # SQLite takes a damaged end of its log for a commit that never happened, and says nothing.
        if count.isdigit() and int(count) > self._commits:
            raise JobmeshError(
                f"the journal {path} is damaged: its last {int(count) - self._commits} commits are gone. Restore it "
                "from a backup; or delete journal.tally beside it to go on without them, which may run tasks again"
            )
        self._feeds: dict[int, FeedFile] = {}
        self._blobs = BlobFiles(self._path)
        self._room = 0  # that has been found for output, and not yet taken
        self._why_no_more_room = ""
        self._unsynced = ""  # why no commit can succeed any more
        self._group = _Group()
        self._failed: _Group | None = None
        self._busy = False
        self._pack = packer()

    def start(
        self, reactor: Reactor, new_thread: NewThread, wake: Callable[[], object], on_trouble: Callable[[str], object]
    ) -> None:
        super().start(reactor, new_thread, wake, on_trouble)
        self._alarm = Alarm(reactor, self._commit_soon)

    def close(self) -> None:
        self._alarm.cancel()
        super().close()
        self._database_thread.join(None)
        self.close_files()

    def close_files(self) -> None:
        """Enough for a journal that was never started."""
        self.database.sql.close()
        os.close(self._count_file)

    def _path(self, job: int, part: int | str) -> str:
        return os.path.join(self._jobs_folder, f"{job}.{part}")

    def _no_room(self, what: str, cause: object) -> str:
        return (
            f"the controller on {os.uname().nodename} cannot store {what} in {self.folder}: {cause}; "
            "free some room there (`jobmesh forget`), or move it with JOBMESH_HOME"
        )

    # For the core.

    def after_commit(self, callback: Callable[[], object]) -> None:
        self._group.callbacks.append(callback)

    def publish(self, job: Job, event: Message) -> None:
        if isinstance(event, c.Ended) and not job.spec.wants_causes:
            # A feed is passed on as it is stored, and a client of 0.1.0 that is following it cannot read more.
            event = c.Ended(job.id, cast(list[Result], [result[:_FIELDS_BEFORE_CAUSE] for result in event.results]))
        feed, data = self.feed(job.id), self._pack(to_row(event))
        # The table `output` says where in the feed the output of each task's latest attempt is.
        if isinstance(event, Output):
            self._take_room(feed, len(event.data))
            row = job.id, event.task, feed.end, len(data), event.attempt, event.stream, event.offset + len(event.data)
            self.statements.append((db.ADD_OUTPUT, [row]))
        elif isinstance(event, c.Restarted):
            self.statements.append((db.VOID_OUTPUT, [(job.id, event.task, feed.end)]))
        feed.uncommitted += data
        self._group.feeds[feed] = b""
        self._group.urgent |= not isinstance(event, c.Started)

    def _take_room(self, feed: FeedFile, size: int) -> None:
        largest_file, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if largest_file != resource.RLIM_INFINITY and feed.end + size > largest_file:
            raise JobmeshError(self._no_room("output", os.strerror(errno.EFBIG)))
        # No piece takes more than half of the last room, so that a flood leaves some for the tasks beside it.
        if self._why_no_more_room and size > self._room / 2:
            raise JobmeshError(self._no_room("output", self._why_no_more_room))
        self._room -= size

    # For clients and nodes.

    def must_wait_for_room(self, messages: list[Message]) -> bool:
        size = sum(len(message.data) for message in messages if type(message) is Output)
        if not size or (size <= self._room and not self._why_no_more_room):
            return False
        self._group.waiting_output += size
        return True

    def submit(self, job: int, token: str, number: int, edit: Message, stored: Callable[[str], None]) -> None:
        if trouble := self.trouble:
            self.in_turn(lambda: stored(trouble))
            return
        noted = fingerprinted(edit) if isinstance(edit, c.Put) else edit
        self._blobs.note(job, noted)
        packed = db.pack_edit(noted)
        statements = edit_statements(job, token, number, noted, packed)
        submission = _Submission(job, edit, statements, len(edit.data if isinstance(edit, c.Put) else packed))
        self._group.submissions.append(submission)
        self._group.turns.append(lambda failure: stored(submission.refusal or failure))

    def in_turn(self, callback: Callable[[], object]) -> None:
        self._group.turns.append(lambda _: callback())

    def read(self, query: Query[T], then: Callable[[T], object], failed: Failed, whole: bool = True) -> None:
        if whole:
            self.in_turn(lambda: self.read(query, then, failed, whole=False))
        else:
            super().read(query, then, failed)

    def recall(self, query: Query[T], then: Callable[[T | None], object], failed: Failed) -> None:
        self.read(query, then, failed)

    def tail(self, database: db.Database, job: int, task: int, after: int) -> tuple[list[Output], int]:
        rows = database.sql.execute(
            """SELECT position, size FROM output WHERE job = ? AND task = ? AND position > ? AND stream <= ?
            ORDER BY position DESC LIMIT 4096""",
            [job, task, after, STDERR],
        ).fetchall()
        pieces, total = [], 0
        for position, size in rows:
            pieces.append(read_output(self.feed_path(job), task, position, size))
            total += len(pieces[-1].data)
            if total >= TAIL_BYTES:
                break
        return pieces[::-1], rows[0][0] if rows else after

    def save_setting(self, name: str, value: object) -> None:
        self.statements.append((db.SAVE_SETTING, [(name, pack(value))]))

    def feed_path(self, job: int) -> str:
        return self._path(job, "feed")

    def feed(self, job: int, length: int = 0) -> FeedFile:
        if job not in self._feeds:
            self._feeds[job] = FeedFile(job, self.feed_path(job), length, self._file_thread)
        return self._feeds[job]

    def follow(self, job: int, position: int, follower: Follower, refuse: Callable[[str], object]) -> None:
        def found(row: JobRow) -> None:
            if row.ended and job not in self._feeds:
                FeedFile(job, self.feed_path(job), row.feed, self._file_thread).follow(follower, position)
            else:
                self.feed(job, row.feed).follow(follower, position)

        self.read(lambda database: database.known_job(job), found, lambda error: refuse(str(error)))

    def blob(self, job: int, blob: int, offset: int) -> BlobPieces:
        return self._blobs.pieces(job, blob, offset)

    def take_up(self, saved: SavedJob) -> None:
        self.feed(saved.row.id, saved.row.feed)
        for edit in saved.edits:
            self._blobs.note(saved.row.id, edit)

    def finished(self, job: Job) -> None:
        def let_go() -> None:
            feed = self._feeds.get(job.id)
            if feed is not None and job.sealed and not job.unfinished and not feed.uncommitted:
                del self._feeds[job.id]

        self._blobs.let_go(job.id)
        self.after_commit(let_go)

    def forget(self, jobs: Collection[int]) -> None:
        def remove_files() -> None:
            prefixes = set(map(str, jobs))
            for name in os.listdir(self._jobs_folder):
                if name.partition(".")[0] in prefixes:
                    Path(self._jobs_folder, name).unlink(missing_ok=True)

        def remove_later() -> None:
            self._database_thread.run(remove_files, lambda _: None, lambda error: _log.error("{error}", error=error))

        for job in jobs:
            self._blobs.let_go(job)
            if feed := self._feeds.pop(job, None):
                self._group.feeds.pop(feed, None)
        self.statements += [(statement, [(job,) for job in jobs]) for statement in db.FORGET_JOB]
        if self.trouble:
            remove_later()  # which may be what makes room for the commit
        self.after_commit(remove_later)

    # Committing. One group at a time is on the thread.

    def commit(self) -> None:
        group = self._group
        if self._busy:
            return
        if not (self.pending or group.callbacks or group.turns or group.urgent):
            if group.feeds:  # A commit for a short task's start would only hold up that for its end.
                self._alarm.after(START_NEWS_SECONDS)
            return
        self._alarm.cancel()
        self._group = _Group()
        group.statements = self.take()
        if failed := self._failed:
            self._failed = None
            group.statements = failed.statements + group.statements
            group.callbacks = failed.callbacks + group.callbacks
            group.feeds.update(failed.feeds)
        group.feeds = {feed: bytes(feed.uncommitted) for feed in group.feeds}
        self._busy = True
        if group.statements or group.submissions or group.feeds:
            self._database_thread.run(partial(self._write, group), partial(self._written, group))
        else:
            self._written(group, "")

    def _commit_soon(self) -> None:
        self._group.urgent = True
        self._wake()

    def _written(self, group: _Group, failure: str) -> None:
        def room_found(found: tuple[int, str]) -> None:
            room, self._why_no_more_room = found
            self._room = room - sum(len(feed.uncommitted) for feed in self._group.feeds)
            self._committed(group, failure)

        if group.waiting_output:
            ahead = FLOOD_AHEAD_BYTES if group.waiting_output >= CHUNK_BYTES else AHEAD_BYTES
            search = partial(disk_room.try_writing, self._jobs_folder, group.waiting_output + ahead)
            self._database_thread.run(search, room_found)
        else:
            self._committed(group, failure)

    def _committed(self, group: _Group, failure: str) -> None:
        self._busy = False
        has_changed = bool(failure) != bool(self.trouble)
        self.trouble = failure
        if has_changed:
            if failure:
                _log.error("{failure}", failure=failure)
            self._on_trouble(failure)
        if failure:
            self._failed = group
            self._alarm.after(RETRY_SECONDS)
        else:
            for feed, data in group.feeds.items():
                feed.grew(data)
            for callback in group.callbacks:
                callback()
        for turn in group.turns:
            turn(failure)
        waiting = self._group
        if group.turns or waiting.turns or (not failure and (self.pending or waiting.callbacks or waiting.feeds)):
            self._wake()

    # On the thread.

    def _write(self, group: _Group) -> str:
        """Returns why the commit has failed, if it has."""
        if self._unsynced:
            return self._unsynced
        try:
            self._write_files(group)
            kept = [submission for submission in group.submissions if not submission.refusal]
            edits = [statement for submission in kept for statement in submission.statements]
            lengths = db.UPDATE_FEED, [(feed.committed + len(data), feed.job) for feed, data in group.feeds.items()]
            count = db.SAVE_SETTING, [("commits", pack(self._commits + 1))]
            self.database.commit([*edits, *group.statements, lengths, count])
        except (OSError, sqlite3.Error) as error:
            return self._unsynced or self._no_room("its journal", getattr(error, "strerror", None) or error)
        except Exception as error:  # The rows stay whole, and every client is told that the queue is paused.
            _log.failure("A commit failed")
            return f"the controller cannot write its journal: {error!r}"
        self._commits += 1
        with contextlib.suppress(OSError):  # A count that is behind, or a blob that stays, does no harm.
            os.pwrite(self._count_file, b"%20d" % self._commits, 0)
            for submission in kept:
                if isinstance(submission.edit, c.Drop):
                    Path(self._path(submission.job, submission.edit.blob)).unlink(missing_ok=True)
        return ""

    def _write_files(self, group: _Group) -> None:
        unsynced = set()
        room = disk_room.free_bytes(self.folder) if group.submissions else 0
        for submission in group.submissions:
            room -= submission.size
            try:
                if room < 0:
                    raise OSError(errno.ENOSPC, disk_room.FULL)
                if isinstance(submission.edit, c.Put):
                    unsynced |= {self._blobs.write(submission.job, submission.edit), self._jobs_folder}
            except OSError as error:
                submission.refusal = self._no_room("the job", error.strerror)
        for feed, data in group.feeds.items():
            with opened(feed.path, os.O_WRONLY | os.O_CREAT) as descriptor:
                write_at(descriptor, data, feed.committed)
                self._sync(descriptor)
            if not feed.committed:
                unsynced.add(self._jobs_folder)
        for path in unsynced:
            with opened(path, os.O_RDONLY) as descriptor:
                self._sync(descriptor)

    def _sync(self, descriptor: int) -> None:
        """The system drops data that it could not sync, and a second try succeeds without it. So there is none.

        A restart goes back to the last commit, and the nodes send the rest again.
        """
        try:
            os.fsync(descriptor)
        except OSError as error:
            self._unsynced = f"{self._no_room('its files', error.strerror)}; then run `jobmesh down; jobmesh up`"
            raise
