"""What the controller keeps of each job's submission, apart from any one client's link."""

from collections import Counter
from collections.abc import Callable, Sequence

from twisted.internet.interfaces import IDelayedCall

from jobmesh.controller.api.edit_checks import EditCheck
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Job
from jobmesh.protocols.heartbeats import LEAST_PATIENCE_SECONDS
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

ORPHAN_SECONDS = 3600.0  # after which a job whose client has gone takes no more tasks


class Submission:
    """How far a job's edits have come."""

    def __init__(self, token: str, job: int, stored: int = 0, restored: Sequence[Message] = ()) -> None:
        self.token, self.job = token, job
        self.received = self.stored = stored
        self.check = EditCheck(stored > 0, restored)
        self.refused = False
        self.clients: set[object] = set()  # the sessions that have named its token
        self.orphan_timer: IDelayedCall | None = None


class Submissions:
    def __init__(self, reactor: Reactor, core: ControllerCore) -> None:
        self._reactor, self._core = reactor, core
        self.by_token: dict[str, Submission] = {}  # of jobs that have not finished
        self.retries: Counter[int] = Counter()  # by job
        self.on_finish: dict[int, list[Callable[[], object]]] = {}

    def adopt(self, job: Job, edits: Sequence[Message]) -> None:
        """For a job that was rebuilt from the journal."""
        self.watch_for_orphan(self.by_token.setdefault(job.token, Submission(job.token, job.id, job.edits, edits)))

    def watch_for_orphan(self, submission: Submission, hung_up: bool = False, nearby: bool = False) -> None:
        """A job outlives its client, but must not wait for ever for tasks or input that will not come."""
        if submission.orphan_timer is not None and submission.orphan_timer.active():
            submission.orphan_timer.cancel()
        job = self._core.jobs.get(submission.job)
        if job is not None and (job.spec.attached or not job.sealed) and not submission.clients:
            # A client on this machine that has hung up is dead. One elsewhere may only be cut off.
            seconds = LEAST_PATIENCE_SECONDS if hung_up and (nearby or job.spec.attached) else ORPHAN_SECONDS
            submission.orphan_timer = self._reactor.callLater(seconds, self._give_up, submission)

    def _give_up(self, submission: Submission) -> None:
        if not submission.clients and (job := self._core.jobs.get(submission.job)):
            if job.spec.attached:
                self._core.cancel(job, None, STOP_GRACE_SECONDS, "its client has gone")
            else:
                self._core.cut_short(job, "its client went away before it had sent all its tasks")

    def notices(self, id: int) -> list[str]:
        """What a client that begins to follow the job has missed."""
        job = self._core.jobs.get(id)
        if job is not None and job.notice:
            return [f"tasks are waiting: {job.notice}"]
        if job is not None and not job.sealed and not self.by_token[job.token].clients:
            return [f"the client of job {id} has gone before sending all tasks; `jobmesh cancel {id}` ends the wait"]
        sources = self._core.sources.values()
        problems = [f"cannot reach {source.spelling}: {source.problem}" for source in sources if source.problem]
        return problems + self.warnings()

    def warnings(self) -> list[str]:
        return [source.warning for source in self._core.sources.values() if source.warning]

    def finished(self, job: Job) -> None:
        self.by_token.pop(job.token, None)
        for callback in self.on_finish.pop(job.id, ()):
            callback()
