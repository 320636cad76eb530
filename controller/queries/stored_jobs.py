"""Views of what the journal holds. These run on the journal's thread."""

from collections.abc import Container, Sequence
from itertools import islice
from typing import Any

from jobmesh.controller.core.task_numbers import Numbers
from jobmesh.controller.queries.task_definitions import Definitions, spell
from jobmesh.controller.storage.database import AttemptRow, Database, JobRow, text
from jobmesh.controller.storage.feed_files import read_output
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.codec import unpack
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, LOST, STDERR, UNFIT, Command, JobSpec, TaskRow

View = dict[str, Any]
OUTPUT_PAGE_BYTES = 2**21
LONGEST_LINE = 2**16
MOST_NEIGHBOURS = 50
UNSUCCESSFUL = "(outcome != 'exited' OR code != 0)"


def known_job(database: Database, job: int) -> JobRow:
    row = database.job_row(job) if 0 < job < 2**63 else None
    if row is None:
        raise JobmeshError(f"there is no job {job}")
    return row


def job(row: JobRow) -> View:
    spec = JobSpec(*unpack(row.spec))
    outcome = "failed" if row.failed else "cancelled" if row.cancelled or row.reason else "succeeded"
    return {
        "id": row.id,
        "name": spec.name,
        "origin": spec.origin,
        "state": "running" if row.ended is None else outcome,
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
        "sealed": True,
        "seconds_left": None,
    }


def paced_job(database: Database, row: JobRow) -> View:
    """With the mean run time of an unfinished job's tasks, from which `views` reckons the time left."""
    query, mean = "SELECT sum(seconds) / sum(runs) FROM rules WHERE job = ?", None
    if row.ended is None and (row.succeeded or row.failed):
        (mean,) = database.sql.execute(query, [row.id]).fetchone()
    return {**job(row), "pace": mean}


def verdict(database: Database, id: int) -> View:
    """The job, with the highest exit status of its tasks. One that a signal ended counts as 128 plus that."""
    query = f"""SELECT max(CASE WHEN code < 0 THEN 128 - code ELSE code END) FROM attempts
        WHERE job = ? AND {UNSUCCESSFUL} AND final AND (node != '' OR outcome != 'cancelled' OR NOT ?)"""
    view = {**job(known_job(database, id)), **reruns(database, id)}
    # Tasks that were called off before they ran, as after a map's exception, must not hide the failure's status.
    (code,) = database.sql.execute(query, [id, view["failed"]]).fetchone()
    # A call that one node could not load has failed there, and gone on as another task.
    return {**view, "code": 0 if view["state"] == "succeeded" else code or 0}


def reruns(database: Database, job: int) -> View:
    """The tasks that had another attempt after one that was lost, by whether that one is known to have started."""
    return rerun_view(database.reruns(job))


def rerun_view(had_started: dict[int, bool]) -> View:
    return {
        "started_again": sorted(task for task in had_started if had_started[task]),
        "perhaps_started_again": sorted(task for task in had_started if not had_started[task]),
    }


def jobs(database: Database, finished: int) -> list[View]:
    """All that have not finished, and the latest that have. A negative count takes all."""
    rows = database.sql.execute(
        """SELECT * FROM jobs WHERE ended IS NULL UNION ALL
        SELECT * FROM (SELECT * FROM jobs WHERE ended IS NOT NULL ORDER BY id DESC LIMIT ?) ORDER BY id""",
        [finished],
    ).fetchall()
    return [{**paced_job(database, row), **reruns(database, row.id)} for row in map(JobRow._make, rows)]


def some_jobs(database: Database, unfinished: Sequence[int], finished: int, before: int) -> list[View]:
    """The jobs that are named, and then the latest that have finished, with ids below `before`."""
    query = "SELECT * FROM jobs WHERE ended IS NOT NULL AND id < ? ORDER BY id DESC LIMIT ?"
    latest = [JobRow(*row) for row in database.sql.execute(query, [before, finished]) if row[0] not in unfinished]
    return [summary(database, row) for row in (*map(database.job_row, unfinished), *latest) if row]


def summary(database: Database, row: JobRow) -> View:
    """The job, with how many of its failed tasks were only skipped, and an early one that was not."""
    view = {**paced_job(database, row), "skipped": 0, "failure": None}
    if row.failed:
        (view["skipped"],) = database.sql.execute("SELECT sum(skipped) FROM rules WHERE job = ?", [row.id]).fetchone()
        query = f"""SELECT * FROM (
            SELECT * FROM attempts INDEXED BY unsuccessful_attempts WHERE job = ? AND {UNSUCCESSFUL} LIMIT 1000
        ) WHERE final AND outcome NOT IN ('cancelled', 'skipped') LIMIT 1"""
        for attempt in map(AttemptRow._make, database.sql.execute(query, [row.id])):
            view["failure"] = {"task": attempt.task, **_attempt(attempt)}
    return view


def tasks(database: Database, job: int, first: int, limit: int, unsuccessful: bool = False) -> list[View]:
    """From the task numbered `first`. Those that have not ended lack what only the core knows."""
    definitions = Definitions(database, job)
    if unsuccessful:
        query = (
            f"SELECT task FROM attempts WHERE job = ? AND task >= ? AND {UNSUCCESSFUL} AND final ORDER BY task LIMIT ?"
        )
        numbers = [number for (number,) in database.sql.execute(query, [job, first, limit]).fetchall()]
        rows = list(filter(None, map(definitions.get, numbers)))
    else:
        rows = list(islice(definitions.upward_of(first), limit if limit >= 0 else None))
    return task_views(database, known_job(database, job), definitions, rows, None)


def task_views(
    database: Database,
    job: JobRow,
    definitions: Definitions,
    rows: Sequence[TaskRow],
    most_after: int | None = MOST_NEIGHBOURS,
) -> list[View]:
    numbers = ", ".join(str(int(row[0])) for row in rows)
    found = database.sql.execute(
        f"SELECT * FROM attempts WHERE job = ? AND task IN ({numbers}) ORDER BY task, attempt", [job.id]
    )
    by_task: dict[int, list[AttemptRow]] = {}
    for attempt in map(AttemptRow._make, found):
        by_task.setdefault(attempt.task, []).append(attempt)
    unexpanded = Numbers(job.dropped_ranges)
    views = []
    for row in rows:
        number, profile, _, _, after = row
        attempts = by_task.get(number, [])
        last = attempts[-1] if attempts and attempts[-1].final else None
        views.append(
            {
                "task": number,
                "label": definitions.rule(profile).label,
                "command": definitions.describe(row),
                "after": list(after[:most_after]),
                "after_count": len(after),
                "state": state_of(last.outcome, last.code)
                if last
                else CANCELLED
                if number in unexpanded
                else "waiting",
                "why": text(last.reason) if last else "",
                "code": _status(last) if last else None,
                "attempts": [_attempt(attempt) for attempt in attempts if attempt.node],
            }
        )
    return views


def state_of(outcome: str | None, code: int | None) -> str:
    if outcome is None:
        return "running"
    return outcome if outcome != EXITED else "failed" if code else "succeeded"


def _status(attempt: AttemptRow) -> int | None:
    """None where the code is the controller's own, and not how a process ended."""
    return attempt.code if attempt.node and attempt.outcome not in (LOST, BROKEN, UNFIT) else None


def _attempt(attempt: AttemptRow) -> View:
    measures = ("started", "seconds", "cpu_seconds", "peak_memory")
    return {
        "attempt": attempt.attempt,
        "node": attempt.node,
        "code": _status(attempt),
        **{name: getattr(attempt, name) if attempt.started else None for name in measures},
        "state": state_of(attempt.outcome, attempt.code),
        "why": text(attempt.reason),
    }


def known_task(definitions: Definitions, job: int, number: int) -> TaskRow:
    if (row := definitions.get(number)) is None:
        raise JobmeshError(f"job {job} has no task {number}")
    return row


def task(database: Database, job: JobRow, number: int, unfinished: Container[int]) -> View:
    """One task in full, with some of the tasks that it comes after: first those that it still waits for."""
    definitions = Definitions(database, job.id)
    row = known_task(definitions, job.id, number)
    awaited = list(islice(filter(unfinished.__contains__, row[4]), MOST_NEIGHBOURS * (number in unfinished)))
    shown = list(dict.fromkeys([*awaited, *row[4][:MOST_NEIGHBOURS]]))[:MOST_NEIGHBOURS]
    view, *needs = task_views(database, job, definitions, [row, *filter(None, map(definitions.get, shown))])
    profile = definitions.profile(row[1])
    command = Command.unpack(row[2]) if profile.kind == "command" else Command(b"")
    node = view["attempts"][-1]["node"] if view["attempts"] else ""
    known: View = {"JOB_ID": job.id, "TASK_ID": number, "NODE": node}
    return {
        **view,
        "job": job.id,
        "line": spell(command.line, LONGEST_LINE, **known),
        "directory": spell(command.cwd or (profile.cwd if not profile.login_cwd else b""), **known),
        "files": {str(descriptor): spell(path, **known) for descriptor, path, _ in command.redirects},
        **{name: getattr(profile, name) for name in ("cpus", "memory", "timeout", "retries")},
        "resources": {name: amount for name, amount, *_ in (*profile.resources, *profile.counters)},
        "needs": needs,
    }


def rules(database: Database, job: int) -> list[View]:
    """A job's tasks, counted by their label."""
    rows = database.sql.execute(
        """SELECT label, sum(total), sum(succeeded), sum(failed), sum(skipped), sum(cancelled), max(dependent)
        FROM rules WHERE job = ? AND total GROUP BY label ORDER BY min(profile)""",
        [job],
    )
    fields = ("total", "succeeded", "failed", "skipped", "cancelled", "dependent")
    return [{"rule": text(label), **dict(zip(fields, counts, strict=True))} for label, *counts in rows]


def labels(database: Database, job: int) -> dict[int, str]:
    """By profile."""
    rows = database.sql.execute("SELECT profile, label FROM rules WHERE job = ?", [job])
    return {profile: text(label) for profile, label in rows}


def usage(database: Database, name: str, latest: int) -> list[View]:
    """Run time and memory by job name and rule, over the `latest` jobs. A negative count takes all."""
    rows = database.sql.execute(
        """SELECT spec, label, id, submitted, sum(rules.succeeded), sum(rules.failed - skipped), sum(runs),
        sum(seconds), sum(cpu_seconds), max(longest), max(peak_memory)
        FROM (SELECT id, spec, submitted FROM jobs ORDER BY id DESC LIMIT ?) JOIN rules ON job = id
        WHERE total GROUP BY id, label ORDER BY id DESC""",
        [latest],
    )
    groups: dict[tuple[str, bytes], list[list[Any]]] = {}
    for spec, label, *figures in rows:
        groups.setdefault((JobSpec(*unpack(spec)).name, label), []).append(figures)
    return [_usage(key[0], text(key[1]), jobs) for key, jobs in groups.items() if name.lower() in key[0].lower()]


def _usage(name: str, rule: str, jobs: list[list[Any]]) -> View:
    ids, submitted, succeeded, failed, runs, seconds, cpu_seconds, longest, memory = zip(*jobs, strict=True)
    return {
        "name": name,
        "rule": rule,
        "jobs": len(ids),
        "succeeded": sum(succeeded),
        "failed": sum(failed),
        "runs": sum(runs),
        "mean_seconds": sum(seconds) / sum(runs) if any(runs) else None,
        "longest_seconds": max(longest) if any(runs) else None,
        "total_seconds": sum(seconds),
        "cpu_seconds": sum(cpu_seconds),
        "peak_memory": max(memory) or None,
        "last_job": ids[0],
        "last_submitted": submitted[0],
    }


def output(
    database: Database, path: str, job: int, cursor: tuple[int, int], last_task: int, since: int
) -> tuple[list[tuple[int, int, int, bytes]], tuple[int, int]]:
    """Task, attempt, stream and data of the output after `cursor`, in task order; and the next cursor.

    What lies in the feed before the position `since` is left out.
    """
    rows = database.sql.execute(
        """SELECT task, position, size FROM output WHERE job = ? AND (task, position) > (?, ?) AND task <= ?
        AND stream <= ? AND position >= ? ORDER BY task, position LIMIT 4096""",
        [job, *cursor, last_task, STDERR, since],
    ).fetchall()
    pieces, total = [], 0
    for task, position, size in rows:
        piece = read_output(path, task, position, size)
        pieces.append((task, piece.attempt, piece.stream, piece.data))
        cursor, total = (task, position), total + size
        if total >= OUTPUT_PAGE_BYTES:
            break
    return pieces, cursor
