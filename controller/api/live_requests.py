"""What clients ask of a controller. Each public method of `Request` is a verb; `lookups` and `reports` add more.

A client's arguments are checked against a verb's annotations, so those must say all that the verb relies on.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import jobmesh
from jobmesh.controller.core.model import RUNNING, Job
from jobmesh.controller.queries import live_views
from jobmesh.controller.settings import parse_nodes
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Signal, TimeLimit
from jobmesh.protocols.messages.codec import Misfit, Name, Seconds, pack, unpack
from jobmesh.protocols.messages.tasks import STOP_GRACE_SECONDS
from jobmesh.protocols.messages.validation import check_arguments
from jobmesh.protocols.system.signals import linux_number

if TYPE_CHECKING:
    from jobmesh.controller.daemon import Controller
    from jobmesh.controller.storage.database import Database

Count = Annotated[int, range(2**63)]


class Request:
    """One question. It is answered once, now or later."""

    def __init__(
        self,
        controller: "Controller",
        answer: Callable[[Any, str], object],
        attend: Callable[[int], object] = lambda job: None,
    ) -> None:
        self._controller, self._answer, self._attend = controller, answer, attend
        self._scheduler, self._registry = controller.scheduler, controller.registry

    def serve(self, verb: str, arguments: dict[str, Any]) -> None:
        if verb.startswith("_") or verb == "serve" or not hasattr(self, verb):
            self._answer(None, f"the controller (jobmesh {jobmesh.__version__}) does not know how to {verb!r}")
        else:
            self._guard(lambda: self._call(verb, arguments))

    def _call(self, verb: str, arguments: dict[str, Any]) -> None:
        method = getattr(self, verb)
        # As they come off a link, also from a client in this process.
        arguments = unpack(pack({name: list(v) if type(v) is range else v for name, v in arguments.items()}))
        try:
            check_arguments(method, arguments)
        except Misfit as fault:
            raise JobmeshError(f"cannot {verb}: {fault}") from None
        method(**arguments)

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

    def _read(self, query: Callable[["Database"], Any], then: Callable[[Any], object], whole: bool = True) -> None:
        self._controller.store.read(query, lambda value: self._guard(lambda: then(value)), self._refuse, whole)

    def _refuse(self, error: JobmeshError) -> None:
        self._answer(None, str(error))

    def _with_live_job(self, job: int, act: Callable[[Job], object], otherwise: object = False) -> None:
        if (live := self._scheduler.jobs.get(job)) is not None:
            act(live)
            return

        def query(database: "Database") -> object:
            from jobmesh.controller.queries.stored_jobs import known_job

            return known_job(database, job)

        self._controller.store.recall(query, lambda _: self._reply(otherwise), self._refuse)

    # The mesh.

    def info(self) -> None:
        controller = self._controller
        expires = controller.nodes.certified_until()
        process = {"version": jobmesh.__version__, "host": os.uname().nodename, "pid": os.getpid()}
        process["standing"] = controller.home is not None
        self._reply({**process, "time": time.time(), "expires": expires, "warnings": controller.clients.warnings()})

    def nodes(self, settled: Seconds = 0.0) -> None:
        """Waits up to `settled` seconds until each listed node has been reached or has failed once."""
        found = live_views.nodes(self._controller.core, self._controller.reactor.seconds())
        if settled > 0 and any(view["state"] == "connecting" for view in found):
            pause = 0.01 + len(found) / 5000
            self._controller.reactor.callLater(pause, self.serve, "nodes", {"settled": max(0.0, settled - pause)})
        else:
            self._reply(found)

    def diagnose(self) -> None:
        """What the nodes said of themselves when they were last reached."""
        self._reply(
            {
                name: {"version": node.facts.version, "clock": node.clock_offset, "expires": node.certified_until}
                for name, node in self._registry.by_name.items()
            }
        )

    def drain(self, nodes: Sequence[str], draining: bool = True) -> None:
        self._controller.nodes.drain_nodes(nodes, draining)
        self._confirm()

    def add_nodes(self, nodes: Sequence[str]) -> None:
        self._controller.nodes.add_nodes(parse_nodes(nodes), lambda: self._guard(self._confirm), self._refuse)

    def remove_nodes(self, nodes: Sequence[str]) -> None:
        self._controller.nodes.remove_nodes(nodes)
        self._confirm()

    def slots(self, rule: str) -> None:
        self._controller.nodes.set_slots(rule)
        self._reply()

    def stop(self, kill: bool = False) -> None:
        if self._controller.on_stop_request is None:
            raise JobmeshError("this controller belongs to a running program")
        nodes = () if kill else self._scheduler.nodes
        held = sum(len(node.running) for node in nodes if node.up)
        away = [node.name for node in nodes if node.running and not (node.up or node.lifted)]
        self._reply({"pid": os.getpid(), "held": held, "away": away})
        self._controller.on_stop_request(kill)

    # Jobs that have not finished.

    def notices(self, job: int) -> None:
        """What a client that followed the job would have been told by now."""
        self._controller.after_flush.append(lambda: self._reply(self._controller.clients.standing_notices(job)))

    def cancel(
        self,
        job: int,
        tasks: Sequence[int] | None = None,
        grace: Seconds = STOP_GRACE_SECONDS,
        reason: Name = "",
    ) -> None:
        """Answers whether there was anything left to cancel."""

        def act(live: Job) -> None:
            found = tasks is None or any(self._scheduler.find(live, number) for number in tasks)
            self._scheduler.cancel(live, tasks, grace, reason or ("" if tasks else "the job was cancelled"))
            self._confirm(found)

        self._with_live_job(job, act)

    def drop_waiting(self, job: int, first: int, last: int) -> None:
        """Cancels the tasks from `first` to `last` that do not run, however many they are."""
        if first > last:
            raise JobmeshError(f"no task lies from {first} to {last}")

        def act(live: Job) -> None:
            self._scheduler.drop_unexpanded(live, first, last)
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

    def signal(self, job: int, name: Name, tasks: Sequence[int] | None = None, below: Name = "") -> None:
        if not linux_number(name):
            raise JobmeshError(f"there is no signal {name}")

        def act(live: Job) -> None:
            for node in live.nodes:
                for task in node.tasks.values():
                    chosen = task.family.job is live and (tasks is None or task.number in tasks)
                    if chosen and task.state is RUNNING and node.up and node.peer:
                        node.peer.send(Signal(job, task.number, name, below))
            self._confirm(True)

        self._with_live_job(job, act)

    def interrupt(self, job: int, tasks: Sequence[int], after: Seconds = 0.0) -> None:
        """Has the tasks' running attempts time out once they have run so long, by their nodes' count."""

        def act(live: Job) -> None:
            for task in filter(None, map(live.tasks.get, tasks)):
                if task.state is RUNNING and task.node and task.node.up and task.node.peer:
                    task.node.peer.send(TimeLimit([(job, task.number)], after))
            self._confirm(True)

        self._with_live_job(job, act)

    def limit(self, job: int, at_once: Count, per_node: Count) -> None:
        """Changes the limits that a job was opened with, until the controller restarts."""

        def act(live: Job) -> None:
            self._scheduler.set_limits(live, at_once, per_node)
            self._confirm(True)

        self._with_live_job(job, act)

    def hold(self, job: int, held: bool = True) -> None:
        def act(live: Job) -> None:
            self._scheduler.hold(live, held)
            self._confirm(True)

        self._with_live_job(job, act)
