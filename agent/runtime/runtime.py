"""Gives the core real processes and files: fetches what an attempt needs, and finds its lane a runner."""

from collections import deque
from collections.abc import Callable, Sequence

from jobmesh.agent.core.core import AgentCore
from jobmesh.agent.core.model import Attempt, Family, Lane, Runner, Session
from jobmesh.agent.keeper.launch import why_unstartable
from jobmesh.agent.resources import gpu_limits
from jobmesh.agent.resources.free_memory import FreeMemory
from jobmesh.agent.runtime.blob_files import JobFiles
from jobmesh.agent.runtime.broken_runner import BrokenRunner
from jobmesh.agent.runtime.call_runner import CallRunner
from jobmesh.agent.runtime.command_runner import CommandRunner
from jobmesh.agent.runtime.environment import base_environment, limit_threads, search_paths
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.job_folders import JobFolders
from jobmesh.agent.runtime.job_setup import SetUp
from jobmesh.agent.runtime.keeper_pool import KeeperPool, Naps
from jobmesh.agent.runtime.worker_pool import WorkerPool
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import spool_failure
from jobmesh.protocols.messages.agent_messages import BlobData, NoBlob, Release
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BROKEN, UNFIT
from jobmesh.protocols.net.reactors import Reactor

SECOND_CHANCE_SECONDS = 5.0


class Holdings:
    """What one job has on this node."""

    def __init__(self, files: JobFiles) -> None:
        self.files = files
        self.awaiting: dict[int, list[Attempt]] = {}  # by blob
        self.last_whole: Sequence[int] = ()
        self.in_turn: deque[Attempt] = deque()  # calls that wait for blobs, or behind one that does
        self.on_release: list[Callable[[], object]] = []

    def release(self) -> None:
        for callback in self.on_release:
            callback()
        self.files.remove()


class ProcessRuntime:
    core: AgentCore

    def __init__(self, reactor: Reactor, fork_server: ForkServerHandle, act: Callable[[], float]) -> None:
        """Whoever calls the core calls `act` first, which gives the time and has the core flushed."""
        self.reactor, self.fork_server, self.act = reactor, fork_server, act
        self.keepers = KeeperPool(reactor, fork_server)
        self.naps = Naps(reactor)
        self._holdings: dict[Session, dict[int, Holdings]] = {}
        self.workers = WorkerPool(self)
        self._free_memory = FreeMemory(self)
        self._set_ups: dict[tuple[Session, int, bytes], SetUp] = {}
        self._folders = JobFolders(fork_server.remove_at_exit)
        # Once it has freed a block this large, glibc stops handing the memory of every chunk back to the kernel.
        bytes(2**24)

    def holdings(self, family: Family) -> Holdings:
        session, by_job = family.session, self._holdings.setdefault(family.session, {})
        if family.job not in by_job:
            files = JobFiles(family.job, self._folders, lambda fetch: self.core.tell(session, fetch))
            by_job[family.job] = Holdings(files)
        return by_job[family.job]

    def blob_folder(self, family: Family) -> bytes:
        return self.holdings(family).files.folder

    def blob_path(self, family: Family, blob: int) -> bytes:
        return self.holdings(family).files.path(blob)

    def environment(self, family: Family) -> dict[bytes, bytes]:
        env = base_environment(family)
        if family.profile.setup:
            self._set_ups[_set_up_key(family)].apply(env)
        for name, blob in family.profile.programs:
            self.holdings(family).files.add_program(name, blob)
        gpu_limits.confine(env, whole=True)
        limit_threads(env, family.profile.cpus)
        search_paths[family] = env.get(b"PATH", b"")
        return env

    def prepare(self, attempt: Attempt) -> bool:
        family = attempt.family
        holdings = self.holdings(family)
        if family.ready and attempt.blobs == holdings.last_whole:  # the same function, call after call
            return True
        # On one slot calls keep their order, as they do in a pool of one.
        if family.session.slots == 1 and family.profile.kind == "call" and family.shared is not None:
            if not holdings.files.missing(attempt.blobs) and not holdings.in_turn:
                return True
            holdings.in_turn.append(attempt)
            family.ready = False
            return False
        if missing := holdings.files.missing((*family.profile.blobs, *attempt.blobs)):
            holdings.awaiting.setdefault(missing[0], []).append(attempt)
            return False
        if family.profile.setup:
            set_up = self._set_up(family)
            if not set_up.done or set_up.failure:
                set_up.waiting.append(attempt)
                if set_up.done:
                    self.reactor.callLater(0, self._set_up_ended, set_up)
                return False
        if family.profile.free_memory:
            return self._free_memory.admits(attempt)
        family.ready, holdings.last_whole = True, attempt.blobs
        return True

    def _set_up(self, family: Family) -> SetUp:
        key = _set_up_key(family)
        set_up = self._set_ups.get(key)
        # The controller sends nothing more to a node that has failed, until the user has put it back in service.
        if set_up is None or (set_up.failure and self.reactor.seconds() > set_up.ended_at + SECOND_CHANCE_SECONDS):
            if set_up is None and key[1]:
                self.holdings(family).on_release.append(lambda: self._set_ups.pop(key).abandon())
            set_up = self._set_ups[key] = SetUp(self, family, self._set_up_ended)
        return set_up

    def _set_up_ended(self, set_up: SetUp) -> None:
        self.act()
        waiting, set_up.waiting = set_up.waiting, []
        for attempt in waiting:
            if attempt in attempt.family.session.preparing and (set_up.failure or self.prepare(attempt)):
                self.core.prepared(attempt, (UNFIT, set_up.failure) if set_up.failure else None)

    def runner(self, lane: Lane) -> Runner:
        if lane.family.profile.free_memory:
            self._free_memory.watch()
        try:
            if lane.family.profile.kind == "call":
                return CallRunner(self, lane)
            self.workers.vacate_gpus(lane)
            return CommandRunner(self, lane)
        except Exception as error:
            return BrokenRunner(self, lane, why_unstartable(error))

    def resumed(self, session: Session) -> None:
        for holdings in self._holdings.get(session, {}).values():
            holdings.files.fetch_again()

    def received(self, session: Session, message: Message) -> None:
        by_job = self._holdings.get(session, {})
        holdings = by_job.get(message[0])
        if holdings is None:
            return
        if isinstance(message, BlobData):
            self._receive_blob(session, holdings, message)
        elif isinstance(message, NoBlob):
            holdings.files.fail(message.blob, JobmeshError(message.reason))
            self._blob_settled(session, holdings, message.blob, (BROKEN, message.reason))
        elif isinstance(message, Release) and message.blob is not None:
            holdings.files.drop(message.blob)
        else:
            by_job.pop(message[0]).release()

    def _receive_blob(self, session: Session, holdings: Holdings, piece: BlobData) -> None:
        failure = None
        try:
            if not holdings.files.receive(piece):
                return
        except OSError as error:
            failure = BROKEN, spool_failure(error, session.name)
        self._blob_settled(session, holdings, piece.blob, failure)

    def _blob_settled(self, session: Session, holdings: Holdings, blob: int, failure: tuple[str, str] | None) -> None:
        for attempt in holdings.awaiting.pop(blob, ()):
            if attempt in session.preparing and (failure or self.prepare(attempt)):
                self.core.prepared(attempt, failure)
        while holdings.in_turn:
            attempt = holdings.in_turn[0]
            failed = failure if blob in attempt.blobs else None
            if attempt in session.preparing and not failed and holdings.files.missing(attempt.blobs):
                break
            self.core.prepared(holdings.in_turn.popleft(), failed)

    def closed(self, session: Session) -> None:
        for holdings in self._holdings.pop(session, {}).values():
            holdings.release()
        for key in [key for key in self._set_ups if key[0] is session]:
            self._set_ups.pop(key).abandon()


def _set_up_key(family: Family) -> tuple[Session, int, bytes]:
    """All the jobs of an embedded controller come from one program, and share their set-up."""
    return family.session, family.job if family.session.standing else 0, family.profile.setup
