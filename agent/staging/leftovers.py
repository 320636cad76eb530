"""What staging keeps from one task to the next on a node, and the threads on which it touches the disk."""

from collections import Counter
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from twisted.internet.defer import Deferred
from twisted.logger import Logger

from jobmesh.agent.runtime.blob_files import JobFiles
from jobmesh.agent.staging.claims import Claim, remove_empty
from jobmesh.agent.staging.receipts import SentOutput
from jobmesh.protocols.net.reactors import Reactor

TIDY_SECONDS = 0.25  # that the reactor waits for a job's last clean-up, so that a run seldom ends before it
_T = TypeVar("_T")
_log = Logger()
threads = futures.ThreadPoolExecutor(32, "jobmesh-staging")


def off_reactor(reactor: Reactor, work: Callable[[], _T]) -> tuple[Deferred[_T], futures.Future[_T]]:
    done: Deferred[_T] = Deferred()

    def report(future: futures.Future[_T]) -> None:
        error = future.exception()
        reactor.callFromThread(*((done.errback, error) if error else (done.callback, future.result())))

    future = threads.submit(work)
    future.add_done_callback(report)
    return done, future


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


class Leftovers:
    """What a job keeps on this node until it ends."""

    def __init__(self, reactor: Reactor, files: JobFiles) -> None:
        self._reactor, self._files = reactor, files
        self.sent: dict[bytes, list[SentOutput]] = {}  # by path, until they are settled
        self._settling: set[futures.Future[None]] = set()
        self.bases: dict[bytes, Claim] = {}
        self.claims: list[Claim] = []
        self.folders: set[bytes] = set()
        self.remembered: set[bytes] = set()
        self.cwd = b"", b""  # the last task's, as it was named and as it really is
        self.users = 1  # the job itself, and each of its stages
        files.on_remove.append(self.let_go)

    def await_receipt(self, output: SentOutput, then: Callable[[], object]) -> None:
        """`then` is called on a thread, once the output has gone."""

        def settle() -> None:
            self.folders.update(output.settle())
            then()

        def received() -> None:
            done, future = off_reactor(self._reactor, settle)
            self._settling.add(future)
            done.addErrback(lambda failure: _log.failure("Could not clean up after a task", failure))
            done.addCallback(settled, future)

        def settled(_: object, future: futures.Future[None]) -> None:
            self._settling.remove(future)
            self.sent[output.path].remove(output)
            if not self.sent[output.path]:
                del self.sent[output.path]
            wake(output.waiting)

        self.sent.setdefault(output.path, []).append(output)
        self._files.on_drop[output.receipt] = received

    def let_go(self) -> None:
        self.users -= 1
        if not self.users:
            for path in self.remembered:
                paths.placed.pop(path, None)
            sent = [output for outputs in self.sent.values() for output in outputs]
            futures.wait([threads.submit(self._tidy, list(self._settling), sent)], TIDY_SECONDS)

    def _tidy(self, settling: list[futures.Future[None]], sent: list[SentOutput]) -> None:
        futures.wait(settling)
        for output in sent:
            output.abandon()
        for claim in (*self.claims, *self.bases.values()):
            self.folders.update(claim.release())
        remove_empty(self.folders)
