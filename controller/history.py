"""Views of what the journal holds. These run on the journal's thread."""

import heapq
import os
import re
import shlex
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jobmesh.controller.database import AttemptRow, Database, JobRow, text
from jobmesh.controller.feeds import read_exactly
from jobmesh.controller.numbers import Numbers
from jobmesh.protocols import orders as o
from jobmesh.protocols.codec import from_row, unpack
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.tasks import CANCELLED, EXITED, STDERR, Command, JobSpec, Profile

View = dict[str, Any]
OUTPUT_PAGE_BYTES = 2**21
_UNSUCCESSFUL = "(outcome != 'exited' OR code != 0)"


def known_job(database: Database, job: int) -> JobRow:
    row = database.job_row(job) if 0 < job < 2**63 else None
    if row is None:
        raise JobmeshError(f"there is no job {job}")
    return row


def job(row: JobRow) -> View:
    spec = JobSpec(*unpack(row.spec))
    return {
        "id": row.id,
        "name": spec.name,
        "origin": spec.origin,
        "state": "failed" if row.failed else "cancelled" if row.cancelled or row.reason else "succeeded",
        "why": text(row.reason),
        "total": row.total,
        "running": 0,
        "waiting": 0,
        "succeeded": row.succeeded,
        "failed": row.failed,
        "cancelled": row.cancelled,
        "submitted": row.submitted,
        "started": row.started,
        "ended": row.ended,
    }


def verdict(database: Database, id: int) -> View:
    """The job, with the highest exit status of its tasks. One that a signal ended counts as 128 plus that."""
    query = f"""SELECT max(CASE WHEN code < 0 THEN 128 - code ELSE code END) FROM attempts
        WHERE job = ? AND {_UNSUCCESSFUL} AND final"""
    return {**job(known_job(database, id)), "code": database.sql.execute(query, [id]).fetchone()[0] or 0}


def jobs(database: Database, finished: int) -> list[View]:
    """All that have not finished, and the latest that have. A negative count takes all."""
    rows = database.sql.execute(
        """SELECT * FROM jobs WHERE ended IS NULL UNION ALL
        SELECT * FROM (SELECT * FROM jobs WHERE ended IS NOT NULL ORDER BY id DESC LIMIT ?) ORDER BY id""",
        [finished],
    )
    return [job(JobRow(*row)) for row in rows]


def _steps(database: Database, job: int, where: str, *values: int) -> Iterator[Any]:
    rows = database.sql.execute(f"SELECT step FROM steps WHERE job = ? AND {where}", [job, *values]).fetchall()
    return (from_row(unpack(step)) for (step,) in rows)


def _listed_tasks(database: Database, job: int, first: int) -> Iterator[tuple[int, int, bytes, Any]]:
    (start,) = database.sql.execute(
        "SELECT coalesce(max(first_task), -1) FROM steps WHERE job = ? AND first_task <= ?", [job, first]
    ).fetchone()
    while step := next(_steps(database, job, "first_task >= ? ORDER BY first_task LIMIT 1", start), None):
        yield from ((n, profile, payload, after) for n, profile, payload, _, after in step.tasks if n >= first)
        start = step.tasks[0][0] + 1


def _array_tasks(step: o.AddArray, first: int) -> Iterator[tuple[int, int, bytes, Any]]:
    ranges = Numbers(step.ranges).upward_of(first)
    return ((number, step.profile, step.payload, ()) for number in heapq.merge(*ranges))


def tasks(database: Database, job: int, first: int, limit: int, unsuccessful: bool = False) -> list[View]:
    """From the task numbered `first`. Those that have not ended lack what only the core knows."""
    others = list(_steps(database, job, "first_task IS NULL"))
    profiles = {step.number: Profile(*step.profile) for step in others if isinstance(step, o.Define)}

    def definitions(first: int) -> Iterator[tuple[int, int, bytes, Any]]:
        arrays = [_array_tasks(step, first) for step in others if isinstance(step, o.AddArray)]
        return heapq.merge(_listed_tasks(database, job, first), *arrays)

    if unsuccessful:
        query = (
            f"SELECT task FROM attempts WHERE job = ? AND task >= ? AND {_UNSUCCESSFUL} AND final ORDER BY task LIMIT ?"
        )
        rows = [next(definitions(number)) for (number,) in database.sql.execute(query, [job, first, limit]).fetchall()]
    else:
        rows = list(islice(definitions(first), limit if limit >= 0 else None))
    views = []
    for number, profile, payload, after in rows:
        query = "SELECT * FROM attempts WHERE job = ? AND task = ? ORDER BY attempt"
        attempts = list(map(AttemptRow._make, database.sql.execute(query, [job, number])))
        last = attempts[-1] if attempts and attempts[-1].final else None
        views.append(
            {
                "task": number,
                "label": profiles[profile].label,
                "command": _describe(profiles[profile], payload),
                "after": list(after),
                "state": _state(last) if last else CANCELLED,
                "why": text(last.reason) if last else "",
                "code": last.code if last and last.node else None,
                "attempts": [_attempt(attempt) for attempt in attempts if attempt.node],
            }
        )
    return views


def _state(attempt: AttemptRow) -> str:
    if attempt.outcome is None:
        return "running"
    return attempt.outcome if attempt.outcome != EXITED else "failed" if attempt.code else "succeeded"


def _attempt(attempt: AttemptRow) -> View:
    fields = ("attempt", "node", "code", "started", "seconds", "cpu_seconds", "peak_memory")
    return {
        **{name: getattr(attempt, name) for name in fields},
        "state": _state(attempt),
        "why": text(attempt.reason),
    }


def _describe(profile: Profile, payload: bytes) -> str:
    if profile.kind != "command":
        return profile.label or "a Python call"
    command = Command.unpack(payload)
    line = command.line
    shown = command.title or (os.fsdecode(line) if isinstance(line, bytes) else shlex.join(map(os.fsdecode, line)))
    return re.sub(r"\0(\w+):\d+\0", r"${\1}", shown[:4096])


def output(
    database: Database, path: str, job: int, cursor: tuple[int, int], last_task: int
) -> tuple[list[tuple[int, int, int, bytes]], tuple[int, int]]:
    """Task, attempt, stream and data of the output after `cursor`, in task order; and the next cursor."""
    rows = database.sql.execute(
        """SELECT task, position, size FROM output WHERE job = ? AND (task, position) > (?, ?) AND task <= ?
        AND stream <= ? ORDER BY task, position LIMIT 4096""",
        [job, *cursor, last_task, STDERR],
    ).fetchall()
    pieces, total = [], 0
    for task, position, size in rows:
        try:
            _, _, attempt, stream, _, data = from_row(unpack(read_exactly(path, position, size)))
        except (ValueError, TypeError, KeyError):
            raise JobmeshError(f"the output of task {task} in {path} is damaged") from None
        pieces.append((task, attempt, stream, data))
        cursor, total = (task, position), total + size
        if total >= OUTPUT_PAGE_BYTES:
            break
    return pieces, cursor
