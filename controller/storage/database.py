"""The journal's tables, and every statement that writes them. docs/protocols.md describes the format."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

from jobmesh.controller.core.saved_state import AttemptRow, JobRow, JobSummary, SavedJob, SavedNode
from jobmesh.controller.storage.migrations import migrate
from jobmesh.protocols.errors import JobmeshError, NotFound
from jobmesh.protocols.messages.codec import Message, from_row, pack, to_row, unpack

FORMAT_VERSION = 2
OLDEST_SQLITE = (3, 15)  # for row values
_APPLICATION_ID = 0x6A6D7368
_MOST_VARIABLES = 32766 if sqlite3.sqlite_version_info >= (3, 32) else 999
# The table `steps` holds each job's edits, and the column `verdict` an attempt's stop request.
_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;
CREATE TABLE nodes (boot TEXT PRIMARY KEY, record BLOB) WITHOUT ROWID;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, token TEXT UNIQUE, spec BLOB, submitted REAL,
    started REAL, ended REAL, sealed INTEGER DEFAULT 0, held INTEGER DEFAULT 0, round INTEGER DEFAULT 0,
    total INTEGER DEFAULT 0, succeeded INTEGER DEFAULT 0, failed INTEGER DEFAULT 0, cancelled INTEGER DEFAULT 0,
    reason BLOB, dropped BLOB, feed INTEGER DEFAULT 0
);
CREATE INDEX unfinished_jobs ON jobs (id) WHERE ended IS NULL;
CREATE TABLE steps (job INTEGER, number INTEGER, first_task INTEGER, step BLOB, PRIMARY KEY (job, number));
CREATE INDEX steps_by_task ON steps (job, first_task);
CREATE TABLE attempts (
    job INTEGER, task INTEGER, attempt INTEGER, profile INTEGER, node TEXT, boot TEXT, verdict BLOB,
    outcome TEXT, code INTEGER, started REAL, seconds REAL, cpu_seconds REAL, peak_memory INTEGER,
    reason BLOB, charge INTEGER, final INTEGER,
    PRIMARY KEY (job, task, attempt)
) WITHOUT ROWID;
CREATE INDEX unsuccessful_attempts ON attempts (job, task) WHERE outcome != 'exited' OR code != 0;
CREATE INDEX lost_attempts ON attempts (job, task) WHERE outcome = 'lost';
CREATE TABLE rules (
    job INTEGER, profile INTEGER, label BLOB, kind TEXT, step INTEGER, array_step INTEGER, dependent INTEGER DEFAULT 0,
    total INTEGER DEFAULT 0, succeeded INTEGER DEFAULT 0, failed INTEGER DEFAULT 0, cancelled INTEGER DEFAULT 0,
    runs INTEGER DEFAULT 0, seconds REAL DEFAULT 0, cpu_seconds REAL DEFAULT 0, longest REAL DEFAULT 0,
    peak_memory INTEGER DEFAULT 0, skipped INTEGER DEFAULT 0,
    PRIMARY KEY (job, profile)
) WITHOUT ROWID;
CREATE TABLE output (
    job INTEGER, task INTEGER, position INTEGER, size INTEGER, attempt INTEGER, stream INTEGER, upto INTEGER,
    PRIMARY KEY (job, task, position)
) WITHOUT ROWID;
"""


_T = TypeVar("_T")
Row = Sequence[object]
Statement = tuple[str, Sequence[Row]]  # with the rows to run it on

SAVE_SETTING = "REPLACE INTO settings VALUES (?, ?)"
SAVE_NODE = "REPLACE INTO nodes VALUES (?, ?)"
DELETE_NODE = "DELETE FROM nodes WHERE boot = ?"
ADD_JOB = "INSERT OR IGNORE INTO jobs (id, token, spec, submitted, held) VALUES (?, ?, ?, ?, ?)"
UPDATE_JOB = """UPDATE jobs SET started = ?, ended = ?, sealed = ?, held = ?, round = ?, total = ?, succeeded = ?,
    failed = ?, cancelled = ?, reason = ?, dropped = ? WHERE id = ?"""
UPDATE_FEED = "UPDATE jobs SET feed = ? WHERE id = ?"
ADD_EDIT = "INSERT OR IGNORE INTO steps VALUES (?, ?, ?, ?)"
# The sqlite3 module binds None at ten times the cost of a number, so the usual cases have statements without it.
_OPEN = "REPLACE INTO attempts (job, task, attempt, profile, node, boot, verdict, charge, final) VALUES "
SAVE_ASSIGNED = _OPEN + "(?, ?, ?, ?, ?, ?, NULL, 0, 0)"
SAVE_STOPPING = _OPEN + "(?, ?, ?, ?, ?, ?, ?, 0, 0)"
_ENDED = """REPLACE INTO attempts (job, task, attempt, profile, node, started, seconds, cpu_seconds, peak_memory,
    outcome, code, reason, charge, final) VALUES """
SAVE_SUCCEEDED = _ENDED + "(?, ?, ?, ?, ?, ?, ?, ?, ?, 'exited', 0, NULL, 0, 1)"
SAVE_ENDED = _ENDED + "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
DELETE_ATTEMPT = "DELETE FROM attempts WHERE job = ? AND task = ? AND attempt = ?"
REOPEN_TASK = (
    "DELETE FROM attempts WHERE job = ? AND task = ? AND node = ''",
    "UPDATE attempts SET final = 0, charge = 0 WHERE job = ? AND task = ?",
)
ADD_OUTPUT = "INSERT INTO output VALUES (?, ?, ?, ?, ?, ?, ?)"
VOID_OUTPUT = "DELETE FROM output WHERE job = ? AND task = ? AND position < ?"
FORGET_JOB = (
    "DELETE FROM jobs WHERE id = ?",
    *(f"DELETE FROM {table} WHERE job = ?" for table in ("steps", "attempts", "rules", "output")),
)


def pack_edit(edit: Message) -> bytes:
    """With a checksum, which SQLite lacks: a command that the disk has changed must not run."""
    data = pack(to_row(edit))
    return data + _checksum(data)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")


def damaged(path: str, cause: object) -> JobmeshError:
    return JobmeshError(
        f"the journal {path} is damaged ({cause}); nothing was changed. Restore it from a backup, "
        "or move its folder away to start with an empty queue"
    )


@contextmanager
def refusing_damage(path: str) -> Iterator[None]:
    """Around code that reads a journal for the first time. SQLite has no checksums, so any value may be wrong."""
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        raise JobmeshError(f"cannot use the journal {path}: {error}") from None
    except (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise damaged(path, error) from None


class Database:
    """One thread at a time may use it."""

    def __init__(self, path: str, durable: bool = True) -> None:
        self.path = path
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise JobmeshError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and a journal or a dashboard needs "
                f"{'.'.join(map(str, OLDEST_SQLITE))} or later: use another Python on this machine"
            )
        with refusing_damage(path):
            self.sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=0)
            try:
                self._open(durable)
            except BaseException:
                self.sql.close()
                raise

    def _pragma(self, text: str) -> str:
        row = self.sql.execute(f"PRAGMA {text}").fetchone()
        return str(row[0]) if row else ""

    def _open(self, durable: bool) -> None:
        # An exclusive lock lets WAL do without shared memory, which a home on NFS could not give it.
        self._pragma("locking_mode = EXCLUSIVE")
        if self._pragma("schema_version") == "0":
            # The schema goes into the main file at once, so that an empty file can only mean damage.
            self.sql.executescript(
                f"PRAGMA auto_vacuum = INCREMENTAL; BEGIN; {_SCHEMA} PRAGMA application_id = {_APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
        if int(self._pragma("application_id")) != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if (version := int(self._pragma("user_version"))) > FORMAT_VERSION:
            raise JobmeshError(
                f"the journal {self.path} has format {version}, which needs a newer jobmesh: upgrade this one"
            )
        self._pragma("journal_mode = WAL")
        self._pragma(f"synchronous = {'FULL' if durable else 'OFF'}")
        self._pragma(f"journal_size_limit = {2**23}")
        if (findings := self._pragma("quick_check(1)")) != "ok":
            raise sqlite3.DatabaseError(" ".join(findings.split()))
        if version < FORMAT_VERSION:
            migrate(self.sql, version, FORMAT_VERSION)

    def commit(self, statements: Iterable[Statement]) -> None:
        """All or nothing."""
        with self.sql:
            self.sql.execute("BEGIN")
            for statement, rows in statements:
                self._run(statement, rows)

    def _run(self, statement: str, rows: Sequence[Row]) -> None:
        """Inserts many rows to a statement. After each statement the thread has to win the GIL back."""
        head, inserts, marks = statement.partition(" VALUES ")
        if not inserts or len(rows) < 2:
            self.sql.executemany(statement, rows)
            return
        at, most = 0, _MOST_VARIABLES // len(rows[0])
        while at < len(rows):
            size = 2 ** (min(most, len(rows) - at).bit_length() - 1)  # Powers of two need few statements compiled.
            values = list(chain.from_iterable(rows[at : at + size]))
            self.sql.execute(f"{head} VALUES {', '.join([marks] * size)}", values)
            at += size

    def shrink(self) -> None:
        self.sql.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")

    def setting(self, name: str, default: _T) -> _T:
        row = self.sql.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()
        return unpack(row[0]) if row else default

    def nodes(self) -> list[SavedNode]:
        return [SavedNode(*unpack(record)) for (record,) in self.sql.execute("SELECT record FROM nodes")]

    def unpack_edit(self, stored: bytes) -> Message:
        data = memoryview(stored)[:-4]
        if _checksum(data) != stored[-4:]:
            raise damaged(self.path, "part of a job is not as it was submitted")
        return from_row(unpack(data))

    def job_row(self, key: int | str) -> JobRow | None:
        column = "id" if isinstance(key, int) else "token"
        row = self.sql.execute(f"SELECT * FROM jobs WHERE {column} = ?", [key]).fetchone()
        return JobRow(*row) if row else None

    def known_job(self, job: int) -> JobRow:
        row = self.job_row(job) if 0 < job < 2**63 else None
        if row is None:
            raise NotFound(f"there is no job {job}")
        return row

    def progress(self, token: str) -> tuple[JobRow, int] | None:
        """The job, and how many of its edits are stored."""
        row = self.job_row(token)
        if row is None:
            return None
        return row, self.sql.execute("SELECT count(*) FROM steps WHERE job = ?", [row.id]).fetchone()[0]

    def summaries(self, jobs: Iterable[int]) -> list[JobSummary]:
        """Those of the jobs that have finished, each with its tasks that did not succeed."""
        rows = [row for job in set(jobs) if 0 < job < 2**63 and (row := self.job_row(job)) and row.ended is not None]
        query = "SELECT task FROM attempts WHERE job = ? AND (outcome != 'exited' OR code != 0) AND final"
        return [(row, [task for (task,) in self.sql.execute(query, [row.id])]) for row in rows]

    def reruns(self, job: int) -> dict[int, bool]:
        query = """SELECT task, max(started IS NOT NULL) FROM attempts AS lost INDEXED BY lost_attempts
        WHERE job = ? AND outcome = 'lost' AND EXISTS (
            SELECT 1 FROM attempts WHERE job = lost.job AND task = lost.task AND attempt > lost.attempt AND node != ''
        ) GROUP BY task"""
        return dict(self.sql.execute(query, [job]))

    def unfinished_jobs(self) -> list[SavedJob]:
        rows = self.sql.execute("SELECT * FROM jobs WHERE ended IS NULL ORDER BY id").fetchall()
        return [self.load(JobRow(*row)) for row in rows]

    def load(self, row: JobRow) -> SavedJob:
        edits = self.sql.execute("SELECT step FROM steps WHERE job = ? ORDER BY number", [row.id]).fetchall()
        attempts = self.sql.execute("SELECT * FROM attempts WHERE job = ? ORDER BY task, attempt", [row.id])
        offsets = self.sql.execute(
            """SELECT task, attempt, stream, max(upto) FROM attempts JOIN output USING (job, task, attempt)
            WHERE job = ? AND outcome IS NULL GROUP BY task, stream""",
            [row.id],
        ).fetchall()
        decoded = [self.unpack_edit(edit) for (edit,) in edits]
        saved = SavedJob(row, decoded, list(map(AttemptRow._make, attempts)), offsets, [])
        return saved._replace(awaited=self.summaries(saved.spec.awaited_jobs))
