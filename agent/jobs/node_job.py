"""What one job has on this node, from its first task here until its controller releases it."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from twisted.internet.defer import Deferred, DeferredList, TimeoutError
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from jobmesh.agent.core.model import Attempt, Family
from jobmesh.agent.core.supervisor import Supervisor
from jobmesh.agent.jobs.blobs import JobBlobs
from jobmesh.agent.jobs.folders import BlobFolder, JobFolders
from jobmesh.protocols.messages.agent_messages import JobOutput
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.system.work_thread import Work, WorkThread

CLEANUP_SECONDS = 0.25
IDLE_SECONDS = 1.0  # after which a thread for the disk ends
_T = TypeVar("_T")


def disk_thread(reactor: Reactor) -> WorkThread:
    return WorkThread("disk", reactor.callFromThread, IDLE_SECONDS)


def defer_to(thread: Callable[[Work], object], reactor: Reactor, work: Callable[[], _T]) -> Deferred[_T]:
    """Hands the work to `thread`. The result, or the exception, comes in a later turn of the reactor."""
    done: Deferred[_T] = Deferred()

    def run() -> None:
        try:
            reactor.callFromThread(done.callback, work())
        except BaseException:
            reactor.callFromThread(done.errback, Failure())

    thread(run)
    return done


class Cleanups:
    """Removals of finished jobs' files. A session's end and later staging wait for them, but not for a stalled disk."""

    def __init__(self, reactor: Reactor) -> None:
        self.pending: set[Deferred[None]] = set()
        self._reactor = reactor

    def add(self, cleanup: Deferred[None]) -> None:
        def ended(failure: Failure | None) -> None:
            self.pending.remove(cleanup)
            if failure is not None:
                failure.trap(TimeoutError)

        self.pending.add(cleanup)
        cleanup.addTimeout(CLEANUP_SECONDS, cast(IReactorTime, self._reactor)).addBoth(ended)

    def wait(self) -> Deferred[list[tuple[bool, None]]]:
        return DeferredList(list(self.pending))


class NodeJob:
    def __init__(
        self, supervisor: Supervisor, reactor: Reactor, family: Family, folders: JobFolders, cleanups: Cleanups
    ) -> None:
        self.supervisor, self.reactor, self.cleanups = supervisor, reactor, cleanups
        self.session, self.number = family.session, family.job
        self.disk = disk_thread(reactor)
        self.folder = BlobFolder(folders, self.session.name)
        self.blobs = JobBlobs(reactor, self.number, self.folder, self.disk, partial(supervisor.tell, self.session))
        self.calls_in_turn: deque[Attempt] = deque()  # The first waits for a blob.
        self.on_release: list[Callable[[], object]] = []

    def on_disk(self, work: Callable[[], _T]) -> Deferred[_T]:
        """The work follows all that the job has asked of the disk so far."""
        return defer_to(self.disk.do, self.reactor, work)

    def say(self, stream: int, data: bytes) -> None:
        """Shows the user output that belongs to no task."""
        self.supervisor.tell(self.session, JobOutput(self.number, stream, data))

    def release(self) -> None:
        self.blobs.stop_receiving()
        while self.on_release:
            self.on_release.pop(0)()
        if self.disk.has_had_work:
            self.cleanups.add(self.on_disk(self.folder.remove))
