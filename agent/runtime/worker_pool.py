"""The agent's end of a Python worker, and the workers that stay warm between calls."""

import importlib.util
import os
import select
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from twisted.python.failure import Failure

from jobmesh.agent import bundle_copy
from jobmesh.agent.core.model import NEVER, Family, Lane, Session
from jobmesh.agent.runtime.environment import directory, lane_environment
from jobmesh.agent.runtime.fallback_directory import StandInFolder
from jobmesh.agent.runtime.keeper_pool import Channel, KeeperHandle
from jobmesh.protocols import calls
from jobmesh.protocols.files.spool import memory_file
from jobmesh.protocols.messages.agent_messages import JobOutput
from jobmesh.protocols.messages.tasks import NOTES, STDERR, STDOUT
from jobmesh.protocols.net.reactors import Alarm
from jobmesh.protocols.net.transport import Wire

if TYPE_CHECKING:
    from jobmesh.agent.runtime.runtime import ProcessRuntime

ROUND_SECONDS = 2 * calls.CHUNK_BUDGET_SECONDS
IDLE_PER_SLOT = 2
COMPLAINT_BYTES = 4096


class Kind(NamedTuple):
    """Workers of one kind can stand in for each other."""

    session: Session
    job: int
    settings: bytes
    cwd: bytes
    env: frozenset[tuple[bytes, bytes]]
    umask: int


class Death(NamedTuple):
    code: int
    cpu_seconds: float = 0.0  # of its whole life
    peak_memory: int = 0
    out_of_memory: bool = False


class User(Protocol):
    """Whoever has a worker at present."""

    def heard(self, frames: list[tuple[Any, ...]]) -> None: ...

    def wrote(self, stream: int, data: bytes) -> bool:
        """Returns whether the output belongs to a task."""

    def died(self, death: Death) -> None: ...

    def look_in(self) -> None:
        """Called every `ROUND_SECONDS`."""


class _Outlet:
    """A pipe that a worker writes to."""

    def __init__(self, runtime: "ProcessRuntime", received: Callable[[bytes], None]) -> None:
        reading, self.far_end = os.pipe()
        self.dataReceived = received
        self.wire = Wire(runtime.reactor, self, reading)
        self.wire.start()

    def makeConnection(self, transport: object) -> None:
        pass

    def connectionLost(self, reason: Failure) -> None:
        pass


class WorkerHandle:
    def __init__(self, runtime: "ProcessRuntime", kind: Kind, gpus: list[str]) -> None:
        self.kind, self.gpus = kind, gpus
        self.user: User | None = None
        self.ready = self.gone = False
        self.refusal = ""  # why it could not get ready, if it could say
        self.complaint = ""  # what it wrote to stderr until then
        self.cpu_seconds = 0.0  # that its start and its finished calls account for
        self.peak_memory = 0  # of its last call
        self.untaken = 0  # tickets, once its channel has closed
        self._runtime = runtime
        self._memory = 0  # its limit
        self._held: list[object] = []
        self._stand_in: StandInFolder | None = None
        self.channel = Channel(runtime.reactor)
        self.channel.listener = self._heard
        self.tray = memory_file("jobmesh-tray")
        os.ftruncate(self.tray, calls.TRAY_HEAD_BYTES + calls.TRAY_BYTES)
        outlets = [_Outlet(runtime, self._writer(stream)) for stream in (STDOUT, STDERR, NOTES)]
        far_ends = [outlet.far_end for outlet in outlets]
        self.keeper = KeeperHandle(runtime.reactor, runtime.fork_server, [*self.channel.far_ends, self.tray, *far_ends])
        self.keeper.listener = self._heard_keeper
        self.channel.handed_over()
        self._outlets = {outlet.wire.fileno(): outlet.wire for outlet in outlets}
        self._poll = select.poll()
        for descriptor, far_end in zip(self._outlets, far_ends, strict=True):
            self._poll.register(descriptor, select.POLLIN)
            os.close(far_end)

    def launch(self, family: Family, env: dict[bytes, bytes]) -> None:
        profile, runtime, cwd = family.profile, self._runtime, self.kind.cwd
        folder = runtime.blob_folder(family)
        if lacks_directory := not os.path.isdir(cwd):
            self._stand_in = runtime.workers.stand_in_folder(family, cwd)
            cwd = self._stand_in.path
        env = {**env, b"PWD": cwd}
        env[calls.WORKER_VARIABLE.encode()] = b"%s %d %d" % (
            os.fsencode(os.uname().nodename),
            os.getpid(),
            profile.cpus,
        )
        flags = [b"1" * (profile.local_env is not None), b"1" * lacks_directory]
        python = _interpreter(family, env)
        self._memory = profile.memory
        self.keeper.set_profile((env, profile.shell, profile.umask, profile.memory, True))
        # -u reaches the buffers of C code too.
        self.keeper.run_one([python, b"-u", b"-c", _boot(), folder, profile.worker.hex().encode(), *flags], cwd)

    def accepts_limit(self, memory: int) -> bool:
        """What earlier calls have left in it must not use up a limit that they did not have."""
        if memory != self._memory and (not memory or self.peak_memory <= memory // 4):
            self._memory = memory
            self.keeper.send("memory", memory)
        return memory == self._memory

    def run(self, tasks: Sequence[object]) -> None:
        """They wait here until it is known to be ready. Till then, what it prints is the initializer's."""
        if self.ready:
            self.channel.send("run", tasks)
        else:
            self._held += tasks

    def pause(self, paused: bool) -> None:
        self.channel.pause(paused)
        for wire in self._outlets.values():
            wire.pauseProducing() if paused else wire.resumeProducing()

    def close(self) -> None:
        """Kills it, with all that it has started."""
        if self.tray >= 0:
            self.gone, self.user = True, None
            self.keeper.close()
            self.channel.close()
            for wire in self._outlets.values():
                wire.abortConnection()
            os.close(self.tray)
            self.tray = -1

    def _writer(self, stream: int) -> Callable[[bytes], None]:
        def wrote(data: bytes) -> None:
            if self.user is None or not self.user.wrote(stream, data):
                self._runtime.act()
                self._runtime.core.tell(self.kind.session, JobOutput(self.kind.job, stream, data))

        return wrote

    def _collect_output(self) -> None:
        for descriptor, _ in self._poll.poll(0):
            self._outlets[descriptor].doRead()
        if self._stand_in is not None:
            self._stand_in.tell_of_files()

    def _heard(self, frames: list[tuple[Any, ...]] | None) -> None:
        if frames is None:
            self.untaken = self.channel.take_back()
            return
        self._collect_output()
        if not self.ready:
            self.ready = frames[0][0] == "ready"
            self.cpu_seconds, self.refusal = (frames[0][1], "") if self.ready else (0.0, frames[0][1])
            held, self._held = self._held, []
            self.run(held)
        if self.user is not None:
            self.user.heard(frames)

    def _heard_keeper(self, frames: list[tuple[Any, ...]] | None) -> None:
        if frames is None:
            self._died(Death(-9))
        for frame in frames or ():
            if frame[0] == "output":  # Only an interpreter that fails to start writes here.
                self.complaint = (self.complaint + os.fsdecode(frame[3]))[-COMPLAINT_BYTES:]
            elif frame[0] == "ended":
                _, _, code, _, cpu_seconds, peak, reason, out_of_memory, _ = frame
                self.complaint += reason
                self._died(Death(code, cpu_seconds, peak, out_of_memory))

    def _died(self, death: Death) -> None:
        self.gone = True
        self.channel.drain()
        self._collect_output()
        if self.user is not None:
            self.user.died(death)
        self.close()


def _interpreter(family: Family, env: dict[bytes, bytes]) -> bytes:
    """The agent's own, unless the set-up has put another of the same version first, as by activating a virtualenv."""
    if family.profile.setup:
        name = b"python%d.%d" % sys.version_info[:2]
        before = os.fsdecode(dict(family.profile.local_env or os.environb).get(b"PATH", b""))
        found = shutil.which(name, path=os.fsdecode(env.get(b"PATH", b"")))
        if found and found != shutil.which(name, path=before):
            return found
    return os.fsencode(sys.executable)


def _boot() -> bytes:
    """Finds this very jobmesh and cloudpickle, and then lets the interpreter's own packages come first."""
    origins = [getattr(importlib.util.find_spec(name), "origin", "") for name in ("jobmesh", "cloudpickle")]
    roots = [os.path.dirname(os.path.dirname(origin)) for origin in origins]
    return (
        f"{bundle_copy.preamble()}import sys; own = [p for p in sys.path if p]; roots = {roots!a}; "
        "sys.path[:] = roots; import jobmesh; sys.path[:] = own + [p for p in roots if p not in own]; "
        "from jobmesh.agent.worker.serving import main; main()"
    ).encode()


class WorkerPool:
    def __init__(self, runtime: "ProcessRuntime") -> None:
        self._runtime = runtime
        self._idle: list[WorkerHandle] = []  # longest idle first
        self._busy: dict[WorkerHandle, None] = {}
        self._jobs: set[tuple[Session, int]] = set()
        self._stand_ins: dict[tuple[Session, int], StandInFolder] = {}  # by job
        self._alarm = Alarm(runtime.reactor, self._make_round)
        self._in_use = False  # since the last round

    def take(self, lane: Lane, user: User) -> WorkerHandle:
        family, runtime = lane.family, self._runtime
        if family.shared is None:
            profile, env = family.profile, runtime.environment(family)
            fields = profile.worker, directory(family), frozenset(env.items()), profile.umask
            family.shared = Kind(family.session, family.job, *fields)
        kind: Kind = family.shared
        for worker in reversed(self._idle):
            is_alike = not worker.gone and worker.kind == kind and worker.gpus == lane.gpus
            if is_alike and worker.accepts_limit(family.profile.memory):
                family.shared = worker.kind  # The next comparison is one of identities.
                self._idle.remove(worker)
                break
        else:
            self.vacate_gpus(lane)
            worker = WorkerHandle(runtime, kind, lane.gpus)
            worker.launch(family, {**dict(kind.env), **lane_environment(lane)})
            self._watch_job(family)
        worker.user, self._busy[worker] = user, None
        if not self._in_use:
            self._in_use = True
            self._alarm.at(runtime.reactor.seconds() + ROUND_SECONDS)
        return worker

    def give_back(self, worker: WorkerHandle, wanted: bool) -> None:
        del self._busy[worker]
        worker.user = None
        if not wanted or worker.kind[:2] not in self._jobs:
            worker.close()
            return
        self._idle.append(worker)
        if len(self._idle) > IDLE_PER_SLOT * worker.kind.session.slots:
            own = [other for other in self._idle if other.kind.session is worker.kind.session and not other.gone]
            surplus = own[: -IDLE_PER_SLOT * worker.kind.session.slots]
            self._close(lambda other: other.gone or other in surplus)

    def vacate_gpus(self, lane: Lane) -> None:
        """An idle worker holds on to the memory of its GPUs."""
        if lane.gpus:
            self._close(lambda worker: not set(worker.gpus).isdisjoint(lane.gpus))

    def stand_in_folder(self, family: Family, lacking: bytes) -> StandInFolder:
        job = family.session, family.job

        def tell(text: bytes) -> None:
            self._runtime.act()
            self._runtime.core.tell(family.session, JobOutput(family.job, STDERR, text))

        if job not in self._stand_ins or not os.path.isdir(self._stand_ins[job].path):
            self._stand_ins[job] = StandInFolder(lacking, tell)
        return self._stand_ins[job]

    def _watch_job(self, family: Family) -> None:
        job = family.session, family.job

        def released() -> None:
            self._jobs.discard(job)
            self._close(lambda worker: worker.kind[:2] == job)
            if job in self._stand_ins:
                self._stand_ins.pop(job).remove_if_empty()

        if job not in self._jobs:
            self._jobs.add(job)
            self._runtime.holdings(family).on_release.append(released)

    def _close(self, unwanted: Callable[[WorkerHandle], bool]) -> None:
        for worker in [worker for worker in self._idle if unwanted(worker)]:
            self._idle.remove(worker)
            worker.close()

    def _make_round(self) -> None:
        for worker in list(self._busy):
            if worker.user is not None:
                worker.user.look_in()
        for worker in self._idle:
            # Not as each call ends: that would wake the keeper twice for every one.
            worker.keeper.set_lease(NEVER)
        self._in_use = bool(self._busy)
        if self._busy:
            self._alarm.at(self._runtime.reactor.seconds() + ROUND_SECONDS)
