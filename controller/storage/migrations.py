"""Brings a journal of an earlier format up to the present one.

A migration reads and writes plain rows, and not the classes of today, so that it stays right when those change.
"""

import sqlite3
from collections.abc import Callable

from jobmesh.protocols.messages.codec import pack, unpack


def _to_format_2(sql: sqlite3.Connection) -> None:
    _extend_nodes(sql)
    _cancel_jobs_with_unknown_conditions(sql)
    _mend_stop_requests(sql)


def _extend_nodes(sql: sqlite3.Connection) -> None:
    """A node's record gains the end of its extended lease, why it is gone, and whether it left in order."""
    for boot, record in sql.execute("SELECT boot, record FROM nodes").fetchall():
        sql.execute("UPDATE nodes SET record = ? WHERE boot = ?", [pack((*unpack(record), None, "", False)), boot])


def _cancel_jobs_with_unknown_conditions(sql: sqlite3.Connection) -> None:
    """Format 1 took them, and no controller could start with one. A job that has a reason is cancelled on loading."""
    known = {"succeeded", "failed", "ended", "started", "each", "namesakes", "time"}
    for job, spec in sql.execute("SELECT id, spec FROM jobs WHERE ended IS NULL AND started IS NULL").fetchall():
        conditions = next(iter(unpack(spec)[6:]), ())
        if unknown := {condition[0] for condition in conditions} - known:
            reason = f"there is no kind of condition {min(unknown)!r}"
            sql.execute("UPDATE jobs SET sealed = 1, reason = ? WHERE id = ?", [reason.encode(), job])


def _mend_stop_requests(sql: sqlite3.Connection) -> None:
    """Format 1 took anything for the grace of a task that is being stopped, and its node then refused every link."""
    unfinished = "job IN (SELECT id FROM jobs WHERE ended IS NULL)"
    query = f"SELECT job, task, attempt, verdict FROM attempts WHERE {unfinished} AND verdict IS NOT NULL"
    for *key, stop_request in sql.execute(query).fetchall():
        outcome, reason, grace = unpack(stop_request)
        if not (type(reason) is str and type(grace) in (int, float) and grace >= 0):
            mended = pack((outcome, str(reason), 0.0))
            sql.execute("UPDATE attempts SET verdict = ? WHERE job = ? AND task = ? AND attempt = ?", [mended, *key])


_MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {2: _to_format_2}


def migrate(sql: sqlite3.Connection, present: int, wanted: int) -> None:
    """All or nothing. Migrations use `execute`: `executescript` would commit halfway."""
    with sql:
        sql.execute("BEGIN")
        for version in range(present + 1, wanted + 1):
            _MIGRATIONS[version](sql)
        sql.execute(f"PRAGMA user_version = {wanted}")
