"""The verbs that the dashboard, `jobmesh history` and `jobmesh jobs --watch` add to the others."""

import base64
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, groupby, islice
from typing import Annotated, Any

from jobmesh.controller.api.stored_job_requests import LAST_TASK, Lookups
from jobmesh.controller.core import wait_reasons
from jobmesh.controller.queries import graph_and_timeline, live_views, stored_jobs
from jobmesh.controller.queries.live_views import View
from jobmesh.controller.queries.task_definitions import Definitions
from jobmesh.controller.queries.task_search import STORED_STATES, Filter, Search
from jobmesh.controller.storage.database import Database
from jobmesh.controller.storage.feed_files import TAIL_BYTES
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import STDOUT

STATES = ("running", "waiting", *STORED_STATES)
MOST_PAGE_TASKS = 1000
MOST_LISTED_JOBS = 50
_MOST_CANDIDATES = 5000


class Reports(Lookups):
    def _glance(self, query: Callable[[Database], Any], then: Callable[[Any], object]) -> None:
        """A picture may be one commit old, which on a busy mesh halves the wait for it."""
        self._read(query, then, whole=False)

    def _read_job(self, job: int, query: Callable[[Database, Any], Any], then: Callable[[Any], object]) -> None:
        self._glance(lambda database: query(database, stored_jobs.known_job(database, job)), then)

    def dashboard(self, port: Annotated[int, range(2**16)] = 0) -> None:
        """Its address. A standing controller that serves none begins to."""
        controller = self._controller
        if controller.dashboard is None:
            if controller.home is None:
                raise JobmeshError("this controller was started without a dashboard")
            from jobmesh.controller.dashboard import Dashboard, listen

            controller.dashboard = Dashboard(controller, listen(port))
        if port not in (0, controller.dashboard.port):
            raise JobmeshError(f"the controller serves its dashboard on port {controller.dashboard.port} already")
        self._reply(controller.dashboard.url)

    def overview(self, finished: int = 20, before: int = LAST_TASK) -> None:
        """The nodes, the first unfinished jobs with those that run ahead, and the latest finished ones."""
        core = self._controller.core
        running = sorted(live_views.running_tasks(core))
        ids = list(dict.fromkeys(chain(running, islice(self._scheduler.jobs, MOST_LISTED_JOBS))))[:MOST_LISTED_JOBS]

        def then(jobs: list[View]) -> None:
            dashboard = self._controller.dashboard
            self._reply(
                {
                    **live_views.counts(core),
                    "nodes": live_views.nodes(core, self._controller.reactor.seconds()),
                    "jobs": self._complete(jobs),
                    "throughput": list(dashboard.throughput) if dashboard else [],
                }
            )

        self._glance(lambda database: stored_jobs.some_jobs(database, ids, min(finished, 1000), before), then)

    def next_overview(self, finished: int) -> None:
        """The same, a second from now: the controller sets the pace for those who watch it."""
        self._controller.reactor.callLater(1.0, self.serve, "overview", {"finished": finished})

    def summary(self, job: int) -> None:
        self._read_job(job, stored_jobs.summary, lambda view: self._reply(self._complete([view])[0]))

    def tasks(
        self,
        job: int,
        first: int = 0,
        limit: int = 50,
        state: str = "",
        rule: str | None = None,
        node: str = "",
        text: str = "",
    ) -> None:
        if state and state not in STATES:
            raise JobmeshError(f"there is no state {state!r}: choose from {', '.join(STATES)}")
        if not 0 < limit <= MOST_PAGE_TASKS:
            raise JobmeshError(f"a page holds from 1 to {MOST_PAGE_TASKS} tasks")
        wanted, among, more = Filter(state, rule, node, text), None, None
        if state in ("running", "waiting"):
            most = _MOST_CANDIDATES if text or rule is not None else limit + 1
            among = self._unfinished_numbers(job, wanted, first, most + 1)
            more = among.pop() if len(among) > most else None

        def then(page: View) -> None:
            live_views.bring_up_to_date(self._controller.core, job, page["tasks"])
            self._reply(page)

        self._read_job(job, lambda database, row: Search(database, row, wanted).page(first, limit, among, more), then)

    def choices(self, job: int) -> None:
        """The rules and nodes that its tasks can be filtered by."""

        def then(labels: dict[int, str]) -> None:
            rules = list(dict.fromkeys(labels.values()))[:MOST_PAGE_TASKS]
            self._reply({"rules": rules, "nodes": sorted(self._registry.by_name)})

        self._read_job(job, lambda database, _: stored_jobs.labels(database, job), then)

    def _unfinished_numbers(self, job: int, wanted: Filter, first: int, most: int) -> list[int]:
        if (live := self._scheduler.jobs.get(job)) is None:
            return []
        if wanted.state == "waiting" and not wanted.node:
            return live_views.waiting_numbers(live, first, most)
        nodes = [node for node in live.nodes if wanted.node in ("", node.name)]
        numbers = [
            number
            for node in nodes
            for (id, number), task in node.tasks.items()
            if id == job and number >= first and (task in node.running) == (wanted.state == "running")
        ]
        return sorted(numbers)[:most]

    def task(self, job: int, task: int) -> None:
        live = self._scheduler.jobs.get(job)
        unfinished = live.tasks if live else {}

        def then(view: View) -> None:
            live_views.bring_up_to_date(self._controller.core, job, [view, *view["needs"]])
            found = unfinished.get(task)
            dependants = (found.dependants if found else None) or []
            self._reply({**view, "awaited_by": [later.number for later in dependants[: stored_jobs.MOST_NEIGHBOURS]]})

        self._read_job(job, lambda database, row: stored_jobs.task(database, row, task, unfinished), then)

    def tail(self, job: int, task: int, after: int = -1) -> None:
        """The end of the output of a task's latest attempt, or what has been added since the cursor `after`."""

        def query(database: Database, row: Any) -> tuple[list[Output], int]:
            stored_jobs.known_task(Definitions(database, job), job, task)
            return self._controller.store.tail(database, job, task, after)

        def then(found: tuple[list[Output], int]) -> None:
            pieces, cursor = found
            self._reply({"cursor": cursor, "pieces": _last_pieces(pieces)})

        self._read_job(job, query, then)

    def graph(self, job: int, fold: bool = False) -> None:
        def then(view: View) -> None:
            core = self._controller.core
            running = Counter(task.family.profile.label for task in live_views.running_tasks(core).get(job, ()))
            graph_and_timeline.count_unfinished(view["rules"], running, job in self._scheduler.jobs)
            live_views.bring_up_to_date(core, job, view["tasks"])
            self._reply(view)

        self._read_job(job, lambda database, row: graph_and_timeline.graph(database, row, fold), then)

    def timeline(self, job: int, first: int = 0, last: int = LAST_TASK) -> None:
        def then(view: View) -> None:
            core, now, wall = self._controller.core, self._controller.reactor.seconds(), time.time()
            for task in live_views.running_tasks(core).get(job, [])[: graph_and_timeline.MOST_ATTEMPTS]:
                if task.node and first <= task.number <= last:
                    age, state = now - task.since, wait_reasons.task_state(task)
                    entry = graph_and_timeline.timeline_entry(
                        task.number, task.attempt, task.node.name, state, wall - age, age
                    )
                    view["attempts"].append(entry)
            lanes = {attempt["node"] for attempt in view["attempts"]}
            self._reply({**view, "nodes": [node for node in live_views.nodes(core, now) if node["name"] in lanes]})

        self._read_job(job, lambda database, _: graph_and_timeline.timeline(database, job, first, last), then)

    def history(self, name: str = "", latest: int = -1) -> None:
        self._glance(lambda database: stored_jobs.usage(database, name, latest), self._reply)


def _last_pieces(pieces: Sequence[Output]) -> list[View]:
    """Joins neighbours of one stream, so that no character is split, and keeps the last `TAIL_BYTES`."""
    excess = sum(len(piece.data) for piece in pieces) - TAIL_BYTES
    joined = []
    for (attempt, stream), group in groupby(pieces, lambda piece: (piece.attempt, piece.stream)):
        run = list(group)
        whole = b"".join(piece.data for piece in run)
        data, excess = whole[max(0, excess) :], excess - len(whole)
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
