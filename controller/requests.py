"""What clients may ask of a controller. Each public method of `Request` is a verb."""

import os
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import jobmesh
from jobmesh.controller import departures, views
from jobmesh.controller.model import RUNNING, Job
from jobmesh.controller.settings import parse_nodes
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import Signal
from jobmesh.protocols.tasks import STOP_GRACE_SECONDS, Profile

if TYPE_CHECKING:
    from jobmesh.controller.database import Database
    from jobmesh.controller.journal import Journal
    from jobmesh.controller.service import Controller

LAST_TASK = 2**62


class Request:
    """One question. It is answered once, now or later."""

    def __init__(
        self,
        controller: "Controller",
        answer: Callable[[Any, str], object],
        attend: Callable[[int], object] = lambda job: None,
    ) -> None:
        self._controller, self._answer, self._attend = controller, answer, attend
        self._scheduler, self._roster = controller.scheduler, controller.roster

    def serve(self, verb: str, arguments: dict[str, Any]) -> None:
        if verb.startswith("_") or verb == "serve" or not hasattr(self, verb):
            self._answer(None, f"the controller (jobmesh {jobmesh.__version__}) does not know how to {verb!r}")
        else:
            self._guard(lambda: getattr(self, verb)(**arguments))

    def _guard(self, step: Callable[[], object]) -> None:
        self._controller.act()
        try:
            step()
        except JobmeshError as error:
            self._answer(None, str(error))
        except Exception as error:
            self._answer(None, f"the controller could not do that: {error!r}")

    def _reply(self, value: object = None) -> None:
        self._answer(value, "")

    def _confirm(self, value: object = None) -> None:
        """Replies once what was done is stored."""
        self._controller.store.after_commit(lambda: self._reply(value))

    @property
    def _journal(self) -> "Journal":
        if self._controller.journal is None:
            raise JobmeshError("only a standing controller keeps a history")
        return self._controller.journal

    def _read(self, query: Callable[[Any, "Database"], Any], then: Callable[[Any], object]) -> None:
        """`query` gets the `history` module, which a controller with no journal never loads."""
        journal, history = self._journal, import_module("jobmesh.controller.history")

        def done(value: object, error: str) -> None:
            self._answer(None, error) if error else self._guard(lambda: then(value))

        journal.read(lambda database: query(history, database), done)

    def _with_live_job(self, job: int, act: Callable[[Job], object], otherwise: object = False) -> None:
        if (live := self._scheduler.jobs.get(job)) is not None:
            act(live)
        elif self._controller.journal is None:
            self._reply(otherwise)
        else:
            self._read(lambda history, database: history.known_job(database, job), lambda _: self._reply(otherwise))

    # The mesh.

    def info(self) -> None:
        self._reply({"version": jobmesh.__version__, "host": os.uname().nodename, "pid": os.getpid()})

    def nodes(self, settled: float = 0.0) -> None:
        """Waits up to `settled` seconds until each listed node has been reached or has failed once."""
        found = views.nodes(self._controller.core, self._controller.reactor.seconds())
        if settled > 0 and any(view["state"] == "connecting" for view in found):
            self._controller.reactor.callLater(0.01, self.serve, "nodes", {"settled": settled - 0.01})
        else:
            self._reply(found)

    def diagnose(self) -> None:
        """What the nodes said of themselves when they were last reached."""
        self._reply(
            {
                name: {"version": node.facts.version, "clock": node.clock_offset, "expires": node.certified_until}
                for name, node in self._roster.by_name.items()
            }
        )

    def _node_name(self, node: str) -> str:
        names = [n.name for n in self._roster.by_name.values() if node in n.labels and not node.startswith("@")]
        if not names and node not in self._roster.drained:
            raise JobmeshError(f"there is no node {node}; `jobmesh nodes` lists them")
        return names[0] if names else node

    def drain(self, nodes: Sequence[str], draining: bool = True) -> None:
        for name in [self._node_name(node) for node in nodes]:
            self._roster.drain(name, draining)
        self._save_nodes()

    def add_nodes(self, nodes: Sequence[str]) -> None:
        for spec in parse_nodes(nodes):
            self._controller.start_node(spec)
            self._controller.added_nodes.add(spec.spelling)
        self._save_nodes()

    def remove_nodes(self, nodes: Sequence[str]) -> None:
        """Their tasks move at once."""
        connectors = self._controller.connectors
        for name in [node if node in connectors else self._node_name(node) for node in nodes]:
            node = self._roster.by_name.get(name)
            spelling = node.source.spelling if node and node.source else name
            if spelling in connectors:
                self._controller.remove_node(spelling)
            elif node is not None and node.peer is not None:
                self._roster.dismiss(node, departures.REASON)
            elif node is not None and node.source is None:
                raise JobmeshError(f"{name} joined by itself, and cannot be told while its link is down: drain it")
            self._roster.drained.discard(name)
        self._save_nodes()

    def _save_nodes(self) -> None:
        if self._controller.home is not None:
            self._controller.save_nodes()
        self._confirm()

    def stop(self, kill: bool = False) -> None:
        if self._controller.on_stop_request is None:
            raise JobmeshError("this controller belongs to a running program")
        held = 0 if kill else sum(len(node.running) for node in self._scheduler.nodes)
        self._reply({"pid": os.getpid(), "held": held})
        self._controller.on_stop_request(kill)

    # Looking at jobs.

    def _complete(self, found: list[views.View]) -> list[views.View]:
        live = views.live_jobs(self._controller.core, [view["id"] for view in found])
        return [{**view, **live.get(view["id"], {})} for view in found]

    def jobs(self, finished: int = -1) -> None:
        self._read(
            lambda history, database: history.jobs(database, finished),
            lambda v: self._reply(self._complete(v)),
        )

    def show(self, job: int, first: int = 0, limit: int = 1000, unsuccessful: bool = False) -> None:
        def query(history: Any, database: "Database") -> tuple[views.View, list[views.View]]:
            row = history.known_job(database, job)
            return history.job(row), history.tasks(database, job, first, limit, unsuccessful)

        def then(found: tuple[views.View, list[views.View]]) -> None:
            view, tasks = self._complete([found[0]])[0], found[1]
            views.bring_up_to_date(self._controller.core, job, tasks)
            self._reply({**view, "tasks": tasks})

        self._read(query, then)

    def records(self, jobs: Sequence[int] | None = None, since: float | None = None) -> None:
        from jobmesh.controller import accounts

        offset = time.time() - self._controller.reactor.seconds()
        live = accounts.unfinished(self._controller.core, None if jobs is None else set(jobs), offset)
        self._read(lambda _, database: accounts.records(database, jobs, since, live), self._reply)

    def results(self, job: int, first: int = 0, last: int = LAST_TASK) -> None:
        from jobmesh.controller import accounts

        self._read(lambda _, database: accounts.results(database, job, first, last), self._reply)

    def refusal(self, profile: Sequence[Any]) -> None:
        from jobmesh.controller import accounts

        self._reply(accounts.refusal(self._controller.core, Profile(*profile)))

    def notices(self, job: int) -> None:
        """What a client that followed the job would have been told by now."""
        self._controller.after_flush.append(lambda: self._reply(self._controller.desk.standing_notices(job)))

    def wait(self, job: int) -> None:
        if job in self._scheduler.jobs:
            self._attend(job)
            waiters = self._controller.desk.on_finish.setdefault(job, [])
            waiters.append(lambda: self._controller.store.after_commit(lambda: self.serve("wait", {"job": job})))
        else:
            self._read(lambda history, database: history.verdict(database, job), self._reply)

    def output(self, job: int, cursor: Sequence[int], last: int = LAST_TASK, follow: bool = False) -> None:
        """Answers with pieces and the next cursor. No pieces means the end, which `follow` waits for."""
        live, journal = self._scheduler.jobs.get(job), self._journal
        frontier = _first_unfinished(live, cursor[0]) if live is not None and follow else LAST_TASK
        seen = journal.feed(job).end if live is not None else 0

        def query(history: Any, database: "Database") -> object:
            history.known_job(database, job)
            return history.output(database, journal.path(job, "feed"), job, tuple(cursor), min(last, frontier))

        def again() -> None:
            self.serve("output", {"job": job, "cursor": cursor, "last": last, "follow": follow})

        def then(page: tuple[list[object], object]) -> None:
            if page[0] or frontier > last or frontier == LAST_TASK:
                self._reply(page)
            elif job in self._scheduler.jobs and journal.feed(job).committed <= seen:
                self._attend(job)
                journal.feed(job).on_growth.append(again)
            else:
                again()

        self._read(query, then)

    # Changing jobs.

    def cancel(
        self,
        job: int,
        tasks: Sequence[int] | None = None,
        grace: float = STOP_GRACE_SECONDS,
        reason: str = "",
    ) -> None:
        """Answers whether there was anything left to cancel."""

        def act(live: Job) -> None:
            found = tasks is None or any(self._scheduler.find(live, number) for number in tasks)
            self._scheduler.cancel(live, tasks, grace, reason or ("" if tasks else f"job {job} was cancelled"))
            self._confirm(found)

        self._with_live_job(job, act)

    def drop_waiting(self, job: int, first: int, last: int) -> None:
        """Cancels the tasks from `first` to `last` that do not run, however many they are."""

        def act(live: Job) -> None:
            self._scheduler.drop_unborn(live, first, last)
            tasks = [n for n, task in live.tasks.items() if first <= n <= last and task.state is not RUNNING]
            self._scheduler.cancel(live, tasks, STOP_GRACE_SECONDS, "")
            self._confirm(True)

        self._with_live_job(job, act)

    def withdraw(self, job: int, tasks: Sequence[int]) -> None:
        """Cancels those of the tasks that have never started, and answers with their numbers."""
        answers: dict[int, bool] = {}
        wanted = dict.fromkeys(tasks)

        def answered(number: int, withdrawn: bool) -> None:
            answers[number] = withdrawn
            if len(answers) == len(wanted):
                self._confirm([number for number in wanted if answers[number]])

        def act(live: Job) -> None:
            self._scheduler.withdraw(live, wanted, answered) if wanted else self._reply([])

        self._with_live_job(job, act, otherwise=[])

    def signal(self, job: int, number: int, tasks: Sequence[int] | None = None, below: str = "") -> None:
        def act(live: Job) -> None:
            for node in live.nodes:
                for task in node.tasks.values():
                    chosen = task.family.job is live and (tasks is None or task.number in tasks)
                    if chosen and task.state is RUNNING and node.up and node.peer:
                        node.peer.send(Signal(job, task.number, number, below))
            self._confirm(True)

        self._with_live_job(job, act)

    def hold(self, job: int, held: bool = True) -> None:
        def act(live: Job) -> None:
            self._scheduler.hold(live, held)
            self._confirm(True)

        self._with_live_job(job, act)

    def retry(self, job: int) -> None:
        from jobmesh.controller.restore import retry

        def then(saved: Any) -> None:
            self._journal.feed(job, saved.row.feed)
            live_before = job in self._scheduler.jobs
            if saved.row.ended is None and not live_before:  # It has finished since the journal was read.
                self.retry(job)
                return
            count = retry(self._controller.core, saved, self._controller.act())
            if job in self._scheduler.jobs:
                self._controller.desk.adopt(self._scheduler.jobs[job])
            self._confirm(count)

        self._read(lambda history, database: database.load(history.known_job(database, job)), then)

    def forget(self, jobs: Sequence[int] | None = None) -> None:
        """With no jobs named, all that have finished."""

        def query(history: Any, database: "Database") -> list[int]:
            if jobs is None:
                return [view["id"] for view in history.jobs(database, -1) if view["ended"] is not None]
            return [history.known_job(database, job).id for job in jobs]

        def then(found: list[int]) -> None:
            if live := [job for job in found if job in self._scheduler.jobs]:
                raise JobmeshError(f"job {live[0]} has not finished: cancel it first")
            awaited = {job: other.id for other in self._scheduler.jobs.values() for job in other.spec.awaited_jobs}
            if needed := [job for job in jobs or () if job in awaited]:
                raise JobmeshError(f"job {awaited[needed[0]]} depends on job {needed[0]}, and has not finished")
            found = [job for job in found if job not in awaited]
            for job in found:
                self._journal.forget(job)
                self._controller.core.conditions.finished.pop(job, None)
            self._read(lambda history, database: database.shrink(), lambda _: self._confirm(found))

        self._read(query, then)


def _first_unfinished(job: Job, start: int) -> int:
    """Of the tasks numbered `start` or higher, counting those that a client may yet add."""
    numbers = [number for number in job.tasks if number >= start]
    for family in job.families.values():
        numbers += [rest[0] for rest in family.unborn.upward_of(start)]
    return min(numbers, default=LAST_TASK if job.sealed else LAST_TASK - 1)
