"""Requests for tasks' output, which is read from a job's feed by the database's index of it."""

import base64
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers.task_definitions import Definitions
from jobmesh.controller.api.handlers.tasks import lowest_numbers
from jobmesh.controller.core.model import Job
from jobmesh.controller.core.saved_state import JobRow
from jobmesh.controller.storage.database import Database
from jobmesh.controller.storage.feed_files import TAIL_BYTES, read_output
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.requests import LAST_TASK, ReadOutput, TailOutput
from jobmesh.protocols.messages.tasks import STDERR, STDOUT
from jobmesh.protocols.messages.views import OutputPage, OutputTail, TailPiece

PAGE_BYTES = 2**21


async def read(context: Context, request: ReadOutput) -> OutputPage:
    id, store, live = request.job_id, context.store, context.core.jobs
    path = store.feed_path(id)
    if not request.follow:
        return await context.read_job(id, partial(_page, path, request, request.last))
    while True:
        # No later task's output is read until this one has ended, which keeps it all in task order.
        frontier = _first_unfinished(live[id], request.cursor[0]) if id in live else LAST_TASK
        size_before = store.feed(id).end if id in live else 0
        page = await context.read_job(id, partial(_page, path, request, min(request.last, frontier)))
        has_ended = frontier > request.last or frontier == LAST_TASK
        if store.trouble:  # Tasks that have ended may have output that the page lacks.
            await context.commit()
        elif page["pieces"] or has_ended or request.round not in (None, page["round"]):
            return page
        elif id in live and store.feed(id).committed <= size_before:
            context.subscribe(id)
            await context.until(store.feed(id).on_growth.append)


def _first_unfinished(job: Job, start: int) -> int:
    """Of the tasks numbered `start` or higher, counting those that a client may yet add."""
    numbers = lowest_numbers(job, (number for number in job.tasks if number >= start), start, 1)
    return min(numbers, default=LAST_TASK if job.sealed else LAST_TASK - 1)


def _page(path: str, wanted: ReadOutput, last_task: int, database: Database, job: JobRow) -> OutputPage:
    cursor, rows = wanted.cursor, []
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


async def tail(context: Context, request: TailOutput) -> OutputTail:
    def query(database: Database, job: JobRow) -> OutputTail:
        Definitions(database, job).known(request.task)
        pieces, cursor = context.store.tail(database, job.id, request.task, request.after)
        return {"cursor": cursor, "pieces": list(_tail_pieces(pieces))}

    return await context.read_job(request.job_id, query, whole=False)


def _tail_pieces(pieces: Sequence[Output]) -> Iterator[TailPiece]:
    """Joins neighbours of one stream, so that no character is split, and keeps the last `TAIL_BYTES`."""
    excess = sum(len(piece.data) for piece in pieces) - TAIL_BYTES
    for (attempt, stream), group in groupby(pieces, lambda piece: (piece.attempt, piece.stream)):
        run = list(group)
        whole = b"".join(piece.data for piece in run)
        data = whole[max(0, excess) :]
        excess -= len(whole)
        if data:
            yield {
                "attempt": attempt,
                "stream": "stdout" if stream == STDOUT else "stderr",
                "offset": run[0].offset + len(whole) - len(data),
                "text": data.decode(errors="replace"),
                "base64": base64.b64encode(data).decode(),
            }
