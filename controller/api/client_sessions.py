"""Where clients are served. A client in the controller's own process is served like any other."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from twisted.logger import Logger

from jobmesh.controller.api.submission_checks import StepCheck
from jobmesh.controller.core.model import Job
from jobmesh.controller.core.wait_reasons import certificate_warning
from jobmesh.controller.storage.feed_files import Follower
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import LEAST_PATIENCE_SECONDS, Input
from jobmesh.protocols.messages.codec import Message, from_row
from jobmesh.protocols.messages.tasks import STOP_GRACE_SECONDS, JobSpec

if TYPE_CHECKING:
    from jobmesh.controller.daemon import Controller
    from jobmesh.controller.storage.database import JobRow
    from jobmesh.protocols.net.link import Link

ORPHAN_SECONDS = 3600.0  # after which a job whose client has gone takes no more tasks
_log = Logger(namespace="jobmesh.controller")


class Intake:
    """How far a job's steps have come."""

    def __init__(self, id: int, stored: int, restored: Sequence[Message] = ()) -> None:
        self.id, self.received, self.stored = id, stored, stored
        self.check = StepCheck(stored > 0, restored)
        self.refusal = ""
        self.clients: set[ClientSession] = set()
        self.orphan_timer: Any = None


class ClientSessions:
    def __init__(self, controller: "Controller") -> None:
        self.controller = controller
        self.sessions: dict[ClientSession, None] = {}
        self.intakes: dict[str, Intake] = {}  # by token, for jobs that have not finished
        self.retries: Counter[int] = Counter()  # by job
        self.on_finish: dict[int, list[Callable[[], object]]] = {}

    def welcome(self, follower: Follower) -> "ClientSession":
        session = ClientSession(self, follower)
        self.sessions[session] = None
        return session

    def adopt(self, job: Job, steps: Sequence[Message]) -> None:
        """For a job that was rebuilt from the journal."""
        self.watch_for_orphan(self.intakes.setdefault(job.token, Intake(job.id, job.steps, steps)))

    def watch_for_orphan(self, intake: Intake, hung_up: bool = False, nearby: bool = False) -> None:
        """A job outlives its client, but must not wait for ever for tasks or input that will not come."""
        scheduler = self.controller.scheduler

        def give_up() -> None:
            if not intake.clients and (job := scheduler.jobs.get(intake.id)):
                self.controller.act()
                if job.spec.attached:
                    scheduler.cancel(job, None, STOP_GRACE_SECONDS, "its client has gone")
                else:
                    scheduler.cut_short(job, "its client went away before it had sent all its tasks")

        job = scheduler.jobs.get(intake.id)
        if intake.orphan_timer is not None and intake.orphan_timer.active():
            intake.orphan_timer.cancel()
        if job is not None and (job.spec.attached or not job.sealed) and not intake.clients:
            # A client on this machine that has hung up is dead. One elsewhere may only be cut off.
            seconds = LEAST_PATIENCE_SECONDS if hung_up and (nearby or job.spec.attached) else ORPHAN_SECONDS
            intake.orphan_timer = self.controller.reactor.callLater(seconds, give_up)

    def notify(self, job: Job | None, text: str, cause: str = "") -> None:
        _log.info("{job}{text}", job=f"job {job.id}: " if job else "", text=text)
        if not self.controller.closing:
            for session in self.sessions:
                if session.jobs and (job is None or job.id in session.jobs):
                    session.follower.send([c.Notice(text, cause)])

    def tell_of_journal(self, trouble: str) -> None:
        """Every client is told, since whatever it waits for, it now waits for the disk."""
        self.controller.scheduler.pause = trouble and f"the queue is paused, and so is any change to it: {trouble}"
        for session in self.sessions:
            session.tell_of_pause()

    def standing_notices(self, job: int) -> list[str]:
        live = self.controller.scheduler.jobs.get(job)
        if live is not None and live.notice:
            return [f"tasks are waiting: {live.notice}"]
        if live is not None and not live.sealed and not self.intakes[live.token].clients:
            return [f"the client of job {job} has gone before sending all tasks; `jobmesh cancel {job}` ends the wait"]
        sources = self.controller.registry.sources.values()
        problems = [f"cannot reach {source.spelling}: {source.problem}" for source in sources if source.problem]
        return problems + self.warnings()

    def warnings(self) -> list[str]:
        return [source.warning for source in self.controller.registry.sources.values() if source.warning]

    def finished(self, job: Job) -> None:
        self.intakes.pop(job.token, None)
        for callback in self.on_finish.pop(job.id, ()):
            callback()


class ClientSession:
    def __init__(self, clients: ClientSessions, follower: Follower) -> None:
        self.follower, self.controller, self._clients = follower, clients.controller, clients
        self.jobs: set[int] = set()  # that it is to hear notices about
        self._told: set[str] = set()
        self._knows_of_pause = False
        self._tokens: dict[str, Intake] = {}
        self._backlog: list[Message] | None = None  # while the journal is asked about a token

    def pulse(self) -> None:
        return None

    def lost(self, link: "Link") -> None:
        del self._clients.sessions[self]
        for intake in self._tokens.values():
            intake.clients.discard(self)
            self._clients.watch_for_orphan(intake, hung_up=True, nearby=link.certified_role is None)

    def received(self, messages: list[Message]) -> None:
        self.controller.act()
        for index, message in enumerate(messages):
            if self._backlog is not None:
                self._backlog += messages[index:]
                return
            if isinstance(message, c.Submit):
                self._submit(message)
            elif isinstance(message, c.Follow):
                self._follow(message)
            elif isinstance(message, Input):
                self._relay(message)
            else:
                self._ask(c.Ask(*message))

    def attend(self, job: int) -> None:
        """Tells it what it has missed of why the job waits."""
        if job not in self.jobs:
            nodes = () if self.jobs else self.controller.registry.by_name.values()
            warnings = filter(None, map(certificate_warning, nodes))
            self.jobs.add(job)
            texts = [text for text in (*self._clients.standing_notices(job), *warnings) if text not in self._told]
            self._told.update(texts)
            if texts:
                self.follower.send([c.Notice(text) for text in texts])

    def tell_of_pause(self) -> None:
        pause = self.controller.scheduler.pause
        if bool(pause) != self._knows_of_pause:
            self._knows_of_pause = bool(pause)
            self.follower.send([c.Notice(pause or "the journal can be written again, and the queue goes on")])

    def _intake(self, token: str, message: Message, is_new: bool) -> Intake | None:
        """None if the message must wait, or has been refused."""
        clients, store = self._clients, self.controller.store
        intake = self._tokens.get(token) or clients.intakes.get(token)
        if intake is not None:
            self._tokens[token] = intake
            intake.clients.add(self)
            return intake

        def looked_up(found: "tuple[JobRow, int] | None", error: str) -> None:
            if token in clients.intakes:
                pass
            elif found is not None:  # It has finished, and its client has not heard.
                self._tokens[token] = Intake(found[0].id, found[1])
            elif is_new and not error:
                clients.intakes[token] = Intake(self.controller.store.new_job_id(), 0)
            else:
                self._tokens[token] = Intake(0, 0)
                self._refuse(token, self._tokens[token], error or "the controller no longer knows this job")
            backlog, self._backlog = self._backlog or [], None
            self.received(backlog)

        self._backlog = [message]
        step = from_row(message.edit) if isinstance(message, c.Submit) and is_new else None
        awaited = JobSpec(*step.spec).awaited_jobs if isinstance(step, c.Open) else []
        if awaited:
            from jobmesh.controller.storage.restore import remember_finished

            core = self.controller.core
            store.recall(
                lambda db: db.summaries(awaited), lambda found: remember_finished(core, found or ()), lambda _: None
            )
        store.recall(
            lambda database: database.progress(token),
            lambda found: looked_up(found, ""),
            lambda error: looked_up(None, str(error)),
        )
        return None

    def _submit(self, submit: c.Submit) -> None:
        token, number = submit.token, submit.number
        intake = self._intake(token, submit, is_new=number == 0)
        if intake is None or intake.refusal:
            return
        store = self.controller.store
        if number < intake.received:
            store.in_turn(lambda: self._accept(token, intake))
            return
        step = from_row(submit.edit)
        job = self.controller.scheduler.jobs.get(intake.id)
        if intake.stored and (job is None or job.sealed) and not isinstance(step, c.Seal | c.Drop | c.Recount):
            self._refuse(token, intake, f"job {intake.id} takes no more tasks: it was cancelled, or left too long")
        elif intake.stored and job is None:
            self.follower.send([c.Accepted(token, intake.id, number + 1)])
        elif number > intake.received:
            self._refuse(token, intake, "the controller has lost part of this job")
        elif fault := intake.check.fault(step):
            self._refuse(token, intake, fault)
        else:
            intake.received += 1
            store.submit(intake.id, token, number, step, lambda error: self._stored(token, intake, step, error))

    def _stored(self, token: str, intake: Intake, step: Message, error: str) -> None:
        if error or intake.refusal:
            self._refuse(token, intake, intake.refusal or error)
            return
        scheduler = self.controller.scheduler
        intake.stored += 1
        if isinstance(step, c.Open):
            scheduler.open(intake.id, token, JobSpec(*step.spec))
            self.attend(intake.id)
        elif job := scheduler.jobs.get(intake.id):
            cancelled = job.sealed and isinstance(step, c.Add | c.AddArray)
            scheduler.apply(job, step)
            if cancelled:
                scheduler.cancel(job, None, 0.0, job.reason)
        if intake.stored == intake.received or intake.stored % 8 == 0:
            self._accept(token, intake)

    def _accept(self, token: str, intake: Intake) -> None:
        if intake.stored and not intake.refusal:
            self.follower.send([c.Accepted(token, intake.id, intake.stored)])

    def _refuse(self, token: str, intake: Intake, reason: str) -> None:
        """What was accepted of the job runs on. Nothing more is."""
        if not intake.refusal:
            intake.refusal = reason
            self.follower.send([c.Refused(token, reason)])
            if job := self.controller.scheduler.jobs.get(intake.id):
                self.controller.scheduler.cut_short(job, reason)
            else:
                self._clients.intakes.pop(token, None)

    def _follow(self, follow: c.Follow) -> None:
        intake = self._intake(follow.token, follow, is_new=False)
        if intake is not None and intake.id:
            self.attend(intake.id)
            if not intake.refusal:
                self.tell_of_pause()
            # The feed names the job by its id, which the client must have heard first.
            self.controller.store.in_turn(partial(self._accept, follow.token, intake))
            refuse = partial(self._refuse, follow.token, intake)
            self.controller.store.follow(intake.id, follow.position, self.follower, refuse)

    def _relay(self, message: Input) -> None:
        job = self.controller.scheduler.jobs.get(message.job)
        task = job.tasks.get(message.task) if job else None
        if task is not None and task.node is not None and task.node.up and task.node.peer:
            task.node.peer.send(message)

    def _ask(self, ask: c.Ask) -> None:
        from jobmesh.controller.api.live_requests import Request

        def answer(value: object, error: str) -> None:
            self.follower.send([c.Answer(ask.number, value, error)])

        self.tell_of_pause()
        arguments: dict[str, Any] = dict(ask.fields)
        if isinstance(job := arguments.get("job"), str):
            if (intake := self._intake(job, ask, is_new=False)) is None:
                return
            arguments["job"] = intake.id
        verbs = (
            Request if hasattr(Request, ask.name) else import_module("jobmesh.controller.api.report_requests").Reports
        )
        request = verbs(self.controller, answer, self.attend)
        self.controller.store.in_turn(lambda: request.serve(ask.name, arguments))
