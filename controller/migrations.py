"""Brings a journal of an earlier format up to the present one.

A step reads and writes plain rows, and not the classes of today, so that it stays right when those change.
"""

import sqlite3
from collections.abc import Callable

from jobmesh.protocols.codec import pack, unpack


def _to_format_2(sql: sqlite3.Connection) -> None:
    _extend_nodes(sql)


def _extend_nodes(sql: sqlite3.Connection) -> None:
    """A node's record gains the end of its lifted lease, why it is gone, and whether it left in order."""
    for boot, record in sql.execute("SELECT boot, record FROM nodes").fetchall():
        sql.execute("UPDATE nodes SET record = ? WHERE boot = ?", [pack((*unpack(record), None, "", False)), boot])


_STEPS: dict[int, Callable[[sqlite3.Connection], None]] = {2: _to_format_2}


def migrate(sql: sqlite3.Connection, present: int, wanted: int) -> None:
    """All or nothing. Steps use `execute`: `executescript` would commit halfway."""
    try:
        sql.execute("BEGIN")
        for version in range(present + 1, wanted + 1):
            _STEPS[version](sql)
        sql.execute(f"PRAGMA user_version = {wanted}")
        sql.execute("COMMIT")
    finally:
        if sql.in_transaction:
            sql.execute("ROLLBACK")
