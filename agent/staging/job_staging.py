"""What staging keeps from one task to the next on a node."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from twisted.internet.defer import Deferred
from twisted.logger import Logger

from jobmesh.agent.jobs.node_job import NodeJob, defer_to
from jobmesh.agent.staging.claims import PathClaim, remove_empty
from jobmesh.agent.staging.receipts import SentOutput

# One for each stage that is at work, so that none waits for another's disk. The agent's exit waits for them.
threads = ThreadPoolExecutor(128, "jobmesh-staging")
_log = Logger()


class _Paths:
    """The input paths that this agent's tasks are using, so that none is replaced under a task."""

    def __init__(self) -> None:
        self.placed: dict[bytes, tuple[bytes, bytes]] = {}  # the caller's version, and that of our copy
        self.filling: set[bytes] = set()
        self.versions: dict[bytes, bytes] = {}
        self.users: Counter[bytes] = Counter()
        self.waiting: list[Deferred[None]] = []

    def wake(self) -> None:
        waiting, self.waiting = self.waiting, []
        wake(waiting)


def wake(waiting: list[Deferred[None]]) -> None:
    for waiter in waiting:
        if not waiter.called:
            waiter.callback(None)


paths = _Paths()
_by_job: dict[NodeJob, "JobStaging"] = {}


class JobStaging:
    """What a job keeps on this node until it has been released, and its last stage has ended."""

    def __init__(self, job: NodeJob) -> None:
        self._job = job
        self.sent: dict[bytes, list[SentOutput]] = {}  # by path, until they are settled
        self.bases: dict[bytes, PathClaim] = {}
        self.claims: list[PathClaim] = []
        self.folders: set[bytes] = set()
        self.remembered: set[bytes] = set()
        self.cwd = b"", b""  # the last task's, as it was named and as it really is
        self._users = 1  # the job itself, and each of its stages
        job.on_release.append(self.let_go)

    @staticmethod
    def take(job: NodeJob) -> "JobStaging":
        """Call `let_go` afterwards."""
        staging = _by_job.get(job) or _by_job.setdefault(job, JobStaging(job))
        staging._users += 1
        return staging

    def await_receipt(self, output: SentOutput, then: Callable[[], object]) -> None:
        """`then` is called on a thread, once the output has gone."""

        def settle() -> None:
            try:
                self.folders.update(output.settle())
                then()
            finally:
                output.settling.release()

        def received() -> None:
            output.settling.acquire()
            done = defer_to(threads.submit, self._job.reactor, settle)
            done.addErrback(lambda failure: _log.failure("Could not clean up after a task", failure))
            done.addCallback(settled)

        def settled(_: object) -> None:
            self.sent[output.path].remove(output)
            if not self.sent[output.path]:
                del self.sent[output.path]
            wake(output.waiting)

        self.sent.setdefault(output.path, []).append(output)
        self._job.blobs.on_drop[output.receipt] = received

    def let_go(self) -> None:
        self._users -= 1
        if not self._users:
            del _by_job[self._job]
            for path in self.remembered:
                paths.placed.pop(path, None)
            sent = [output for outputs in self.sent.values() for output in outputs]
            self._job.cleanups.add(defer_to(threads.submit, self._job.reactor, partial(self._tidy, sent)))

    def _tidy(self, sent: list[SentOutput]) -> None:
        for output in sent:
            with output.settling:
                output.abandon()
        for claim in (*self.claims, *self.bases.values()):
            self.folders.update(claim.release())
        remove_empty(self.folders)
