"""What one job has on this node, from its first task here until its controller releases it."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

from twisted.internet.defer import Deferred, DeferredList, TimeoutError
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from jobmesh.agent.core.core import AgentCore
from jobmesh.agent.core.model import Attempt, Family
from jobmesh.agent.runtime.blob_files import BlobFolder
from jobmesh.agent.runtime.job_blobs import JobBlobs
from jobmesh.agent.runtime.job_folders import JobFolders
from jobmesh.protocols.files.disk_queue import DiskQueue
from jobmesh.protocols.messages.agent_messages import JobOutput
from jobmesh.protocols.net.reactors import Reactor

CLEANUP_SECONDS = 0.25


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
        self, core: AgentCore, reactor: Reactor, family: Family, folders: JobFolders, cleanups: Cleanups
    ) -> None:
        self.core, self.reactor, self.cleanups = core, reactor, cleanups
        self.session, self.number = family.session, family.job
        self.disk = DiskQueue(reactor)
        self.folder = BlobFolder(folders, self.session.name)
        self.blobs = JobBlobs(self.number, self.folder, self.disk, partial(core.tell, self.session))
        self.calls_in_turn: deque[Attempt] = deque()  # The first waits for a blob.
        self.on_release: list[Callable[[], object]] = []

    def say(self, stream: int, data: bytes) -> None:
        """Shows the user output that belongs to no task."""
        self.core.tell(self.session, JobOutput(self.number, stream, data))

    def release(self) -> None:
        while self.on_release:
            self.on_release.pop(0)()
        if self.disk.is_busy or self.folder.path:
            self.cleanups.add(self.disk.do(self.folder.remove))
