"""Reads tasks' output from a job's feed, by the database's index of it."""

import base64
from collections.abc import Sequence
from itertools import groupby

from jobmesh.controller.storage.database import Database
from jobmesh.controller.storage.feed_files import TAIL_BYTES, read_output
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.requests import ReadOutput
from jobmesh.protocols.messages.tasks import STDERR, STDOUT
from jobmesh.protocols.messages.views import OutputPage, TailPiece

PAGE_BYTES = 2**21


def page(path: str, wanted: ReadOutput, last_task: int, database: Database) -> OutputPage:
    job, cursor, rows = database.known_job(wanted.job_id), wanted.cursor, []
    if wanted.round in (None, job.round):
        rows = database.sql.execute(
            """SELECT task, position, size FROM output WHERE job = ? AND (task, position) > (?, ?) AND task <= ?
            AND stream <= ? AND position >= ? ORDER BY task, position LIMIT 4096""",
            [job.id, *cursor, last_task, STDERR, wanted.since],
        ).fetchall()
    pieces, total = [], 0
    for task, position, size in rows:
        piece = read_output(path, task, position, size)
        pieces.append((task, piece.attempt, piece.stream, piece.data))
        cursor = task, position
        total += size
        if total >= PAGE_BYTES:
            break
    return {"pieces": pieces, "cursor": cursor, "round": job.round, "feed_size": job.feed}


def tail_pieces(pieces: Sequence[Output]) -> list[TailPiece]:
    """Joins neighbours of one stream, so that no character is split, and keeps the last `TAIL_BYTES`."""
    excess = sum(len(piece.data) for piece in pieces) - TAIL_BYTES
    joined: list[TailPiece] = []
    for (attempt, stream), group in groupby(pieces, lambda piece: (piece.attempt, piece.stream)):
        run = list(group)
        whole = b"".join(piece.data for piece in run)
        data = whole[max(0, excess) :]
        excess -= len(whole)
        if data:
            joined.append(
                {
                    "attempt": attempt,
                    "stream": "stdout" if stream == STDOUT else "stderr",
                    "offset": run[0].offset + len(whole) - len(data),
                    "text": data.decode(errors="replace"),
                    "base64": base64.b64encode(data).decode(),
                }
            )
    return joined
