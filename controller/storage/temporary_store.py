"""The store of an embedded controller that serves a dashboard.

It delivers as `TransientStore` does, and on the side keeps a journal's tables in a nameless temporary file.
The work never waits for that file, and never fails for it. Of the output it keeps only the ends, in memory.
"""

import sqlite3
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import count

from jobmesh.controller.core.model import Job
from jobmesh.controller.storage import database as db
from jobmesh.controller.storage.database_store import DatabaseStore, edit_statements
from jobmesh.controller.storage.feed_files import TAIL_BYTES
from jobmesh.controller.storage.store import Query, T, TransientStore
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import STDERR, TaskRow
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.system.work_thread import Failed

WRITE_SECONDS = 0.25
KEPT_OUTPUT_BYTES = 32 * 2**20
_PIECE_OVERHEAD_BYTES = 200
_TAIL_OVERHEAD_BYTES = 800


class _Tail:
    def __init__(self) -> None:
        self.pieces: deque[tuple[int, Output]] = deque()  # each with its cursor
        self.size = _TAIL_OVERHEAD_BYTES

    def add(self, cursor: int, piece: Output) -> None:
        if (excess := len(piece.data) - TAIL_BYTES) > 0:
            piece = piece._replace(offset=piece.offset + excess, data=piece.data[excess:])
        self.pieces.append((cursor, piece))
        self.size += len(piece.data) + _PIECE_OVERHEAD_BYTES
        while self.size > 3 * TAIL_BYTES:
            self.size -= len(self.pieces.popleft()[1].data) + _PIECE_OVERHEAD_BYTES


class TemporaryStore(DatabaseStore, TransientStore):
    def __init__(self, reactor: Reactor) -> None:
        super().__init__(db.Database("", durable=False))
        self._alarm = Alarm(reactor, self._write)
        self._why_behind = ""
        self._calls: set[tuple[int, int]] = set()  # jobs and profiles
        # Oldest first. Those of tasks that failed are let go only when no others are left.
        self._tails: OrderedDict[tuple[int, int], _Tail] = OrderedDict()
        self._failed_tails: OrderedDict[tuple[int, int], _Tail] = OrderedDict()
        self._kept_bytes = 0
        self._cursors = count()

    def submit(self, job: int, token: str, number: int, edit: Message, stored: Callable[[str], None]) -> None:
        noted = edit
        if isinstance(edit, c.Define) and edit.profile.kind != "command":
            self._calls.add((job, edit.number))
        elif isinstance(edit, c.Add) and self._calls:
            noted = c.Add([self._without_arguments(job, row) for row in edit.tasks])
        if isinstance(edit, c.Open | c.Define | c.Add | c.AddArray | c.Recount):
            self.statements += edit_statements(job, token, number, noted, db.pack_edit(noted))
        super().submit(job, token, number, edit, stored)

    def _without_arguments(self, job: int, row: TaskRow) -> TaskRow:
        """Nothing shows a call's arguments."""
        number, profile, _, _, after = row
        return (number, profile, b"", (), after) if (job, profile) in self._calls else row

    def publish(self, job: Job, event: Message) -> None:
        super().publish(job, event)
        if isinstance(event, Output) and event.stream <= STDERR:
            self._keep(event)
        elif isinstance(event, c.Restarted) and (tail := self._tails.pop((job.id, event.task), None)):
            self._kept_bytes -= tail.size
        elif isinstance(event, c.Ended) and job.failed:
            for result in event.results:
                if result.task in job.unsuccessful and (tail := self._tails.pop((job.id, result.task), None)):
                    self._failed_tails[job.id, result.task] = tail

    def _keep(self, piece: Output) -> None:
        key = piece.job, piece.task
        if tail := self._tails.get(key):
            self._kept_bytes -= tail.size
        tail = tail or _Tail()
        tail.add(next(self._cursors), piece)
        self._tails[key] = tail
        self._tails.move_to_end(key)
        self._kept_bytes += tail.size
        while self._kept_bytes > KEPT_OUTPUT_BYTES:
            oldest = self._tails if len(self._tails) > 100 or not self._failed_tails else self._failed_tails
            self._kept_bytes -= oldest.popitem(last=False)[1].size

    def tail(self, database: db.Database, job: int, task: int, after: int) -> tuple[list[Output], int]:
        tail = self._tails.get((job, task)) or self._failed_tails.get((job, task))
        if tail is None:
            return [], after
        pieces = tail.pieces.copy()  # The reactor goes on adding to them.
        return [piece for cursor, piece in pieces if cursor > after], pieces[-1][0]

    def commit(self) -> None:
        super().commit()
        if self.pending:
            self._alarm.after(WRITE_SECONDS)

    def _write(self) -> None:
        if self.pending:
            statements = self.take()
            self._database_thread.do(lambda: self._store(statements))

    def _store(self, statements: list[db.Statement]) -> None:
        try:
            if not self._why_behind:
                self.database.commit(statements)
        except sqlite3.Error as error:
            self._why_behind = f"the dashboard has stopped following the work, which goes on: {error} (see TMPDIR)"

    def read(self, query: Query[T], then: Callable[[T], object], failed: Failed, whole: bool = True) -> None:
        def unless_behind(database: db.Database) -> T:
            if self._why_behind:
                raise JobmeshError(self._why_behind)
            return query(database)

        self._write()
        super().read(unless_behind, then, failed)

    def close(self) -> None:
        self._alarm.cancel()
        self._why_behind = "the controller has stopped"
        self._database_thread.do(self.database.sql.close)
        super().close()
