"""When and where a job's attempts ran. It costs no more for a larger job."""

import time

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers.mesh import node_views
from jobmesh.controller.api.handlers.tasks import UNSUCCESSFUL, running_tasks, state_of
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.messages.requests import GetTimeline
from jobmesh.protocols.messages.views import Timeline, TimelineBar

MOST_ATTEMPTS = 1000
MOST_LOSSES = 200


async def timeline(context: Context, request: GetTimeline) -> Timeline:
    bars, stride = await context.read_job(request.job_id, lambda database, _: ended(database, request), whole=False)
    now, wall_time = context.reactor.seconds(), time.time()
    for task in running_tasks(context.core).get(request.job_id, [])[:MOST_ATTEMPTS]:
        if task.node and request.first <= task.number <= request.last:
            age = now - task.since
            bars.append(_bar(task.number, task.attempt, task.node.name, task.shown_state, wall_time - age, age))
    used = {bar["node"] for bar in bars}
    return {"attempts": bars, "stride": stride, "nodes": [node for node in node_views(context) if node["name"] in used]}


def ended(database: Database, wanted: GetTimeline) -> tuple[list[TimelineBar], int]:
    """The ended attempts of the wanted tasks, or of an even sample of them, and its stride. Losses are not sampled."""
    span = {"job": wanted.job, "first": wanted.first, "last": wanted.last, "most": MOST_ATTEMPTS}
    within = "FROM attempts WHERE job = :job AND task BETWEEN :first AND :last"
    low, high, count = database.sql.execute(
        f"""SELECT (SELECT min(task) {within}), (SELECT max(task) {within}),
        (SELECT count(*) FROM (SELECT 1 {within} LIMIT :most + 1))""",
        span,
    ).fetchone()
    stride = max(1, (high - low + MOST_ATTEMPTS - 1) // MOST_ATTEMPTS) if count > MOST_ATTEMPTS else 1
    # The rows come back as one text: fetched singly, each would have to win the GIL back from a busy thread.
    # Names are printable, so none holds a tab or a line end.
    (rows,) = database.sql.execute(
        f"""WITH RECURSIVE sample (task) AS (
            SELECT :low UNION ALL
            SELECT (SELECT min(task) FROM attempts WHERE job = :job AND task >= sample.task + :stride)
            FROM sample WHERE task < :last
        ), losses AS (
            SELECT task FROM attempts INDEXED BY lost_attempts
            WHERE job = :job AND task BETWEEN :first AND :last AND outcome = 'lost' LIMIT :losses
        ), failures AS (
            SELECT task FROM attempts INDEXED BY unsuccessful_attempts
            WHERE job = :job AND task BETWEEN :first AND :last AND {UNSUCCESSFUL} LIMIT :losses
        )
        SELECT group_concat(task || :tab || attempt || :tab || node || :tab || outcome || :tab || code || :tab
            || started || :tab || seconds, :line_end) FROM (
            SELECT * FROM attempts WHERE job = :job AND +task <= :last AND node != '' AND started IS NOT NULL
            AND task IN (SELECT * FROM sample UNION ALL SELECT * FROM losses UNION ALL SELECT * FROM failures)
            LIMIT 4 * :most
        )""",
        {**span, "losses": MOST_LOSSES, "low": low, "stride": stride, "tab": "\t", "line_end": "\n"},
    ).fetchone()
    fields = (line.split("\t") for line in (rows or "").splitlines())
    bars = [
        _bar(int(task), int(attempt), node, state_of(outcome, int(code)), float(start), float(seconds))
        for task, attempt, node, outcome, code, start, seconds in fields
    ]
    return bars, stride


def _bar(task: int, attempt: int, node: str, state: str, started: float, seconds: float) -> TimelineBar:
    return {"task": task, "attempt": attempt, "node": node, "state": state, "started": started, "seconds": seconds}
