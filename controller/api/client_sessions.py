"""Where clients are served. A client in the controller's own process is served like any other."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.submissions import Submission
from jobmesh.controller.core.model import Job
from jobmesh.controller.core.saved_state import JobRow
from jobmesh.controller.nodes.certificates import certificate_warning
from jobmesh.controller.storage.feed_files import Follower
from jobmesh.protocols.errors import JobmeshError, NotFound
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Input
from jobmesh.protocols.messages.codec import Message, from_row
from jobmesh.protocols.messages.requests import JobRequest

if TYPE_CHECKING:
    from jobmesh.protocols.net.link import Link

_EDITS_PER_ACCEPTANCE = 8  # while more are on their way to the disk


class ClientSessions:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sessions: dict[ClientSession, None] = {}
        # By client. A session that has lost its link is still here while it has messages to serve.
        self._newest: WeakValueDictionary[str, ClientSession] = WeakValueDictionary()

    def welcome(self, follower: Follower, greeting: c.ClientGreeting | None = None) -> "ClientSession":
        session = ClientSession(self._context, follower, self._sessions.pop)
        self._sessions[session] = None
        if greeting is not None:
            session.dial_count = greeting.dial_count
            other = self._newest.setdefault(greeting.id, session)
            if other.dial_count < session.dial_count:
                # The client sends again all that is unanswered. A late copy could undo what it has asked for since.
                other.superseded = True
                self._newest[greeting.id] = session
        return session

    def notify(self, job: Job | None, notice: c.Notice) -> None:
        for session in self._sessions:
            if session.jobs and (job is None or job.id in session.jobs):
                session.follower.send([notice])

    def tell_of_journal(self, trouble: str) -> None:
        """Every client is told, since whatever it waits for, it now waits for the disk."""
        self._context.core.set_pause(trouble and f"the queue is paused, and so is any change to it: {trouble}")
        for session in self._sessions:
            session.tell_of_pause()


class ClientSession:
    def __init__(self, context: Context, follower: Follower, on_lost: Callable[["ClientSession"], object]) -> None:
        self._context = context._replace(subscribe=self._subscribe)
        self._core, self._store, self._submissions = context.core, context.store, context.submissions
        self.follower, self._on_lost = follower, on_lost
        self.jobs: set[int] = set()  # that it is to hear notices about
        self.dial_count = 0
        self.superseded = False  # by a newer link of the same client
        self._told: set[str] = set()
        self._knows_of_pause = False
        self._by_token: dict[str, Submission] = {}
        self._backlog: list[Message] | None = None  # while the journal is asked about a token

    def heartbeat(self) -> None:
        return None

    def lost(self, link: "Link") -> None:
        self._on_lost(self)
        for submission in self._by_token.values():
            submission.clients.discard(self)
            self._submissions.watch_for_orphan(submission, hung_up=True, nearby=link.certified_role is None)

    def received(self, messages: list[Message]) -> None:
        if self.superseded:
            return
        self._context.daemon.request_flush()
        for index, message in enumerate(messages):
            if self._backlog is not None:
                self._backlog += messages[index:]
                return
            if isinstance(message, c.Submit):
                self._submit(message)
            elif isinstance(message, c.Follow):
                self._follow(message)
            elif isinstance(message, c.Ask):
                self._ask(message)
            elif isinstance(message, Input) and (job := self._core.jobs.get(message.job)):
                self._core.relay_input(job, message)

    # Notices.

    def _subscribe(self, job: int) -> None:
        """Tells the client what it has missed of why the job waits."""
        if job not in self.jobs:
            nodes = () if self.jobs else self._core.nodes_by_name.values()
            warnings = filter(None, map(certificate_warning, nodes))
            self.jobs.add(job)
            texts = [text for text in (*self._submissions.notices(job), *warnings) if text not in self._told]
            self._told.update(texts)
            if texts:
                self.follower.send([c.Notice(text) for text in texts])

    def tell_of_pause(self) -> None:
        pause = self._core.pause
        if bool(pause) != self._knows_of_pause:
            self._knows_of_pause = bool(pause)
            self.follower.send([c.Notice(pause or "the journal can be written again, and the queue goes on")])

    # Tokens.

    def _submission(self, token: str, message: Message) -> Submission | None:
        """None if the token must be looked up. The message is then received again."""
        if submission := self._by_token.get(token) or self._submissions.by_token.get(token):
            self._by_token[token] = submission
            submission.clients.add(self)
            return submission
        self._backlog = [message]
        is_new = isinstance(message, c.Submit) and message.number == 0
        if isinstance(message, c.Submit) and is_new and isinstance(edit := from_row(message.edit), c.Open):
            self._recall_awaited(edit.spec.awaited_jobs)
        looked_up = partial(self._looked_up, token, is_new)
        self._store.recall(lambda database: database.progress(token), looked_up, looked_up)
        return None

    def _recall_awaited(self, jobs: list[int]) -> None:
        """The core must know how they ended before it opens a job that waits for them."""
        if jobs:
            self._store.recall(
                lambda database: database.summaries(jobs),
                lambda found: self._core.remember_finished(found or ()),
                lambda error: None,
            )

    def _looked_up(self, token: str, is_new: bool, found: "tuple[JobRow, int] | JobmeshError | None") -> None:
        if token in self._submissions.by_token:
            pass  # Another session has brought it meanwhile.
        elif isinstance(found, tuple):  # It has finished, and its client has not heard.
            row, edits = found
            self._by_token[token] = Submission(token, row.id, edits)
        elif found is None and is_new:
            self._submissions.by_token[token] = Submission(token, self._store.new_job_id())
        else:
            self._by_token[token] = Submission(token, 0)
            self._refuse(self._by_token[token], found or NotFound("the controller no longer knows this job"))
        backlog, self._backlog = self._backlog or [], None
        self.received(backlog)

    # Edits.

    def _submit(self, submit: c.Submit) -> None:
        token, number = submit.token, submit.number
        submission = self._submission(token, submit)
        if submission is None or submission.refused:
            return
        if number < submission.received:
            self._store.in_turn(partial(self._accept, submission))
            return
        edit, job = from_row(submit.edit), self._core.jobs.get(submission.job)
        if submission.stored and (job is None or job.sealed) and not isinstance(edit, c.Seal | c.Drop | c.Recount):
            self._refuse(submission, f"job {submission.job} takes no more tasks: it was cancelled, or left too long")
        elif submission.stored and job is None:
            self.follower.send([c.Accepted(token, submission.job, number + 1)])
        elif number > submission.received:
            self._refuse(submission, "the controller has lost part of this job")
        elif fault := submission.check.fault(edit):
            self._refuse(submission, fault)
        else:
            submission.received += 1
            self._store.submit(submission.job, token, number, edit, partial(self._stored, submission, edit))

    def _stored(self, submission: Submission, edit: Message, error: str) -> None:
        if error or submission.refused:
            self._refuse(submission, error)
            return
        submission.stored += 1
        if isinstance(edit, c.Open):
            self._core.open_job(submission.job, submission.token, edit.spec)
            self._subscribe(submission.job)
        elif job := self._core.jobs.get(submission.job):
            self._core.edit_job(job, edit)
        if submission.stored == submission.received or submission.stored % _EDITS_PER_ACCEPTANCE == 0:
            self._accept(submission)

    def _accept(self, submission: Submission) -> None:
        if submission.stored and not submission.refused:
            self.follower.send([c.Accepted(submission.token, submission.job, submission.stored)])

    def _refuse(self, submission: Submission, cause: JobmeshError | str) -> None:
        """What was accepted of the job runs on. Nothing more is."""
        if not submission.refused:
            submission.refused = True
            code = cause.code if isinstance(cause, JobmeshError) else JobmeshError.code
            self.follower.send([c.Refused(submission.token, str(cause), code)])
            if job := self._core.jobs.get(submission.job):
                self._core.cut_short(job, str(cause))
            else:
                self._submissions.by_token.pop(submission.token, None)

    # Events and requests.

    def _follow(self, follow: c.Follow) -> None:
        submission = self._submission(follow.token, follow)
        if submission is not None and submission.job:
            self._subscribe(submission.job)
            if not submission.refused:
                self.tell_of_pause()
            # The feed names the job by its id, which the client must have heard first.
            self._store.in_turn(partial(self._accept, submission))
            self._store.follow(submission.job, follow.position, self.follower, partial(self._refuse, submission))

    def _ask(self, ask: c.Ask) -> None:
        from jobmesh.controller.api import dispatch  # which many embedded controllers never need

        def respond(outcome: object) -> None:
            if isinstance(outcome, JobmeshError):
                self.follower.send([c.Answer(ask.number, None, str(outcome), outcome.code)])
            else:
                self.follower.send([c.Answer(ask.number, outcome)])

        self.tell_of_pause()
        try:
            request = dispatch.read_request(ask.name, ask.fields)
        except JobmeshError as error:
            respond(error)
            return
        if isinstance(request, JobRequest) and isinstance(request.job, str):
            if (submission := self._submission(request.job, ask)) is None:
                return
            request.job = submission.job
        self._store.in_turn(lambda: dispatch.serve(self._context, request, respond))
