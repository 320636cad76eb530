"""Gives the core real processes and files: fetches what an attempt needs, and finds its lane a runner."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from twisted.python.failure import Failure

from jobmesh.agent.core.model import NEVER, Attempt, AttemptEnd, ControllerSession, Family, ForcedEnd, Lane, Runner
from jobmesh.agent.core.supervisor import Supervisor
from jobmesh.agent.jobs.folders import JobFolders
from jobmesh.agent.jobs.node_job import Cleanups, NodeJob, disk_thread
from jobmesh.agent.keeper.launch import why_unstartable
from jobmesh.agent.resources.free_memory import FreeMemory
from jobmesh.agent.runtime.call_runner import WorkerKind
from jobmesh.agent.runtime.command_builder import CommandBuilder
from jobmesh.agent.runtime.command_runner import CommandRunner
from jobmesh.agent.runtime.environment import directory, task_environment
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.job_setup import SetUp
from jobmesh.agent.runtime.keeper_pool import KeeperPool, ReadDelays
from jobmesh.agent.runtime.worker_pool import WorkerPool
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.background_spool import BackgroundSpool
from jobmesh.protocols.messages.agent_messages import BlobData, NoBlob, Release
from jobmesh.protocols.messages.tasks import BROKEN, UNFIT
from jobmesh.protocols.net.reactors import Reactor

SECOND_CHANCE_SECONDS = 5.0
UNWRITTEN_BYTES = 2**22  # of one session's blobs, past which its link is paused


class _FamilyState:
    def __init__(self, job: NodeJob) -> None:
        self.job = job
        self.is_ready = False  # The profile's blobs and set-up are in place, and none of its attempts need wait.
        self.whole_blobs: Sequence[int] = ()  # of the last attempt that was found ready
        self.builder: CommandBuilder | None = None
        self.worker_kind: WorkerKind | None = None


class _BrokenRunner:
    """Stands in for a runner that could not be made, until its task has failed with the reason."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    def take_back(self) -> int:
        return len(self._lane.attempts) - 1

    def _ignore(self, *arguments: object, **named: object) -> None:
        pass

    start = stop = signal = write = lease = pause = release = _ignore


class ProcessRuntime:
    def __init__(self, reactor: Reactor, fork_server: ForkServerHandle, supervisor: Supervisor) -> None:
        self._reactor, self._fork_server, self._supervisor = reactor, fork_server, supervisor
        self._delays = ReadDelays(reactor)
        self._keepers, self._workers = KeeperPool(reactor, fork_server), WorkerPool(reactor, fork_server, self._delays)
        self._free_memory = FreeMemory(reactor, supervisor)
        self._folders = JobFolders(partial(reactor.callFromThread, fork_server.remove_at_exit))
        self._cleanups = Cleanups(reactor)
        self._spool_disk = disk_thread(reactor)
        self._jobs: dict[ControllerSession, dict[int, NodeJob]] = {}
        self._families: dict[Family, _FamilyState] = {}
        self._set_ups: dict[tuple[ControllerSession, int, bytes], SetUp] = {}
        self._unwritten: WeakKeyDictionary[ControllerSession, int] = WeakKeyDictionary()
        # Once it has freed a block this large, glibc stops handing the memory of every chunk back to the kernel.
        bytes(2**24)

    def _add_family(self, family: Family) -> _FamilyState:
        jobs = self._jobs.setdefault(family.session, {})
        if family.job not in jobs:
            jobs[family.job] = NodeJob(self._supervisor, self._reactor, family, self._folders, self._cleanups)
        state = self._families[family] = _FamilyState(jobs[family.job])
        state.job.on_release.append(lambda: self._families.pop(family))
        return state

    # Before an attempt can start.

    def prepare(self, attempt: Attempt) -> bool:
        family = attempt.family
        state = self._families.get(family) or self._add_family(family)
        if state.is_ready and (not attempt.blobs or attempt.blobs == state.whole_blobs):
            return True
        job = state.job
        # On one slot calls keep their order, as they do in a pool of one.
        if family.session.slots == 1 and state.worker_kind is not None:
            if not job.blobs.missing(attempt.blobs) and not job.calls_in_turn:
                return True
            state.is_ready = False
            job.calls_in_turn.append(attempt)
            if len(job.calls_in_turn) == 1:
                self._prepare_in_turn(job)
            return False
        if missing := job.blobs.missing((*family.profile.blobs, *attempt.blobs)):
            whole = job.blobs.when_whole(missing[0])
            whole.addCallbacks(lambda _: self._prepare_again(attempt), partial(self._fail, attempt))
            return False
        if family.profile.setup:
            set_up = self._set_up(family, job)
            if set_up.changes is None:
                set_up.waiting.append(attempt)
                if set_up.failure:
                    self._reactor.callLater(0, self._set_up_ended, set_up)
                return False
        if family.profile.free_memory:
            return self._free_memory.admits(attempt)
        state.is_ready, state.whole_blobs = True, attempt.blobs
        return True

    def _prepare_again(self, attempt: Attempt) -> None:
        if attempt.is_preparing and self.prepare(attempt):
            self._supervisor.prepared(attempt)

    def _fail(self, attempt: Attempt, failure: Failure) -> None:
        self._supervisor.prepared(attempt, ForcedEnd(BROKEN, failure.getErrorMessage()))
        failure.trap(JobmeshError)

    def _prepare_in_turn(self, job: NodeJob) -> None:
        while job.calls_in_turn:
            attempt = job.calls_in_turn[0]
            if attempt.is_preparing and (missing := job.blobs.missing(attempt.blobs)):
                settled = job.blobs.when_whole(missing[0]).addErrback(partial(self._fail, attempt))
                settled.addCallback(lambda _: self._prepare_in_turn(job))
                return
            self._supervisor.prepared(job.calls_in_turn.popleft())

    def _set_up(self, family: Family, job: NodeJob) -> SetUp:
        key = _set_up_key(family)
        set_up = self._set_ups.get(key)
        # The controller sends nothing more to a node that has failed, until the user has put it back in service.
        if set_up is None or (set_up.failure and self._reactor.seconds() > set_up.ended_at + SECOND_CHANCE_SECONDS):
            if set_up is None and family.session.standing:
                job.on_release.append(lambda: self._set_ups.pop(key).abandon())
            set_up = self._set_ups[key] = SetUp(job, family, self._fork_server, self._set_up_ended)
        return set_up

    def _set_up_ended(self, set_up: SetUp) -> None:
        waiting, set_up.waiting = set_up.waiting, []
        for attempt in waiting:
            if set_up.failure:
                self._supervisor.prepared(attempt, ForcedEnd(UNFIT, set_up.failure))
            else:
                self._prepare_again(attempt)

    # Running it.

    def runner(self, lane: Lane) -> Runner:
        if lane.family.profile.free_memory:
            self._free_memory.watch()
        try:
            state = self._families.get(lane.family) or self._add_family(lane.family)
            make = self._call_runner if lane.family.profile.kind == "call" else self._command_runner
            runner = make(lane, state)
        except Exception as error:  # A profile's fields are its submitter's, and may be anything.
            end = AttemptEnd(BROKEN, 126, reason=why_unstartable(error))
            self._reactor.callLater(0, lambda: self._supervisor.ended(lane, self._reactor.seconds(), end, spent=True))
            return _BrokenRunner(lane)
        if not lane.family.movable:
            runner.lease(NEVER)
        return runner

    def _call_runner(self, lane: Lane, state: _FamilyState) -> Runner:
        family, kind = lane.family, state.worker_kind
        if kind is None:
            env = frozenset(self._environment(family).items())
            kind = WorkerKind(state.job, family.profile.worker, directory(family), env, family.profile.umask)
        worker = self._workers.take(kind, lane)
        state.worker_kind = worker.kind  # It is equal, and makes the next comparison one of identities.
        return worker

    def _command_runner(self, lane: Lane, state: _FamilyState) -> Runner:
        family = lane.family
        self._workers.vacate_gpus(lane)
        if state.builder is None:
            state.builder = CommandBuilder(state.job, family, self._environment(family))
            if family.profile.overflow:
                self._fork_server.remove_at_exit(family.profile.overflow)  # in case the caller is killed
        return CommandRunner(lane, state.builder, self._keepers, self._delays)

    def _environment(self, family: Family) -> dict[bytes, bytes]:
        changes = self._set_ups[_set_up_key(family)].changes if family.profile.setup else None
        return task_environment(family, changes or {})

    def spool(self, attempt: Attempt) -> BackgroundSpool:
        def changed() -> None:
            self._supervisor.spool_changed(attempt, self._reactor.seconds())

        return BackgroundSpool(self._spool_disk, attempt.family.session.name, changed)

    # A session's jobs.

    def resumed(self, session: ControllerSession) -> None:
        for job in self._jobs.get(session, {}).values():
            job.blobs.fetch_again()

    def received(self, session: ControllerSession, message: BlobData | NoBlob | Release) -> None:
        job = self._jobs.get(session, {}).get(message.job)
        if job is None:
            return
        if isinstance(message, BlobData):
            self._count_unwritten(session, len(message.data))
            job.blobs.receive(message, partial(self._count_unwritten, session, -len(message.data)))
        elif isinstance(message, NoBlob):
            job.blobs.drop(message.blob, message.reason)
        elif message.blob is not None:
            job.blobs.drop(message.blob)
        else:
            self._jobs[session].pop(job.number).release()

    def _count_unwritten(self, session: ControllerSession, change: int) -> None:
        unwritten = self._unwritten[session] = self._unwritten.get(session, 0) + change
        if session.peer is not None:
            session.peer.pause(unwritten > UNWRITTEN_BYTES)

    def clean_up(self, session: ControllerSession, later: Callable[[], None]) -> bool:
        for job in self._jobs.pop(session, {}).values():
            job.release()
        for key in [key for key in self._set_ups if key[0] is session]:
            self._set_ups.pop(key).abandon()
        if not self._cleanups.pending:
            return True
        self._cleanups.wait().addCallback(lambda _: later())
        return False


def _set_up_key(family: Family) -> tuple[ControllerSession, int, bytes]:
    """All the jobs of an embedded controller come from one program, and share their set-up."""
    return family.session, family.job if family.session.standing else 0, family.profile.setup
