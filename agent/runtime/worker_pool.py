"""The agent's end of a Python worker, and the workers that stay warm between calls."""

import functools
import importlib.util
import os
import select
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from twisted.internet import protocol
from twisted.python.failure import Failure

from jobmesh.agent import bundle_copy
from jobmesh.agent.core.model import NEVER, Lane
from jobmesh.agent.keeper.launch import why_unstartable
from jobmesh.agent.runtime.environment import lane_environment
from jobmesh.agent.runtime.fallback_directory import FallbackDirectory
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.keeper_pool import Channel, KeeperFrame, KeeperHandle
from jobmesh.agent.runtime.node_job import NodeJob
from jobmesh.protocols import calls
from jobmesh.protocols.files.spool import memory_file
from jobmesh.protocols.messages.tasks import NOTES, STDERR, STDOUT, Profile
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.net.transport import DescriptorTransport

ROUND_SECONDS = 2 * calls.CHUNK_BUDGET_SECONDS
IDLE_PER_SLOT = 2
COMPLAINT_BYTES = 4096

WorkerFrame = (
    tuple[Literal["ready"], float]  # the CPU seconds of its start
    | tuple[Literal["unfit"], str]
    | tuple[Literal["value"], bytes]
    | tuple[Literal["left files"]]  # in the fallback directory
    # code, seconds, CPU seconds, peak memory, what it raised, the rest of the value, and whether the worker retires
    | tuple[Literal["ended"], int, float, float, int, str, bytes, bool]
)


class WorkerKind(NamedTuple):
    """Workers of one kind can stand in for each other."""

    job: NodeJob
    settings: bytes
    cwd: bytes
    env: frozenset[tuple[bytes, bytes]]
    umask: int


class WorkerExit(NamedTuple):
    code: int
    cpu_seconds: float = 0.0  # of its whole life
    peak_memory: int = 0
    out_of_memory: str = ""  # the reason, if it was killed for that


class WorkerUser(Protocol):
    """Whoever has a worker at present."""

    def heard(self, frames: list[WorkerFrame]) -> None: ...

    def wrote(self, stream: int, data: bytes) -> bool:
        """Returns whether the output belongs to a task."""

    def died(self, death: WorkerExit) -> None: ...

    def check_progress(self) -> None:
        """Called every `ROUND_SECONDS`."""


class _OutputPipe(protocol.Protocol):
    """A pipe that a worker writes to."""

    def __init__(self, reactor: Reactor, received: Callable[[bytes], None]) -> None:
        reading, self.far_end = os.pipe()
        self.dataReceived = received  # type: ignore[assignment]
        self.wire = DescriptorTransport(reactor, self, reading)
        self.wire.start()


class WorkerHandle:
    def __init__(
        self, kind: WorkerKind, lane: Lane, fork_server: ForkServerHandle, fallback: FallbackDirectory
    ) -> None:
        self.kind, self.gpus, self.fallback = kind, lane.gpus, fallback
        self.user: WorkerUser | None = None
        self.ready = self.gone = False
        self.refusal = ""  # why it could not get ready, if it could say
        self.complaint = ""  # what it wrote to stderr until then
        self.cpu_seconds = 0.0  # that its start and its finished calls account for
        self.peak_memory = 0  # of its last call
        self.untaken = 0  # tickets, once its channel has closed
        self._memory = lane.family.profile.memory  # its limit
        self._held: list[object] = []
        reactor = kind.job.reactor
        self.channel = Channel[WorkerFrame](reactor)
        self.channel.listener = self._heard
        self.record_buffer = memory_file("jobmesh-records")
        os.ftruncate(self.record_buffer, calls.BUFFER_HEADER_BYTES + calls.BUFFER_BYTES)
        outlets = [_OutputPipe(reactor, self._writer(stream)) for stream in (STDOUT, STDERR, NOTES)]
        far_ends = [outlet.far_end for outlet in outlets]
        self.keeper = KeeperHandle(reactor, fork_server, [*self.channel.far_ends, self.record_buffer, *far_ends])
        self.keeper.listener = self._heard_keeper
        self.channel.handed_over()
        self._outlets = {outlet.wire.fileno(): outlet.wire for outlet in outlets}
        self._poll = select.poll()
        for descriptor, far_end in zip(self._outlets, far_ends, strict=True):
            self._poll.register(descriptor, select.POLLIN)
            os.close(far_end)
        profile, env = lane.family.profile, {**dict(kind.env), **lane_environment(lane)}
        found = kind.job.disk.do(lambda: self._find_command(profile, env))
        found.addCallbacks(lambda command: self._launch(profile, env, *command), self._fail_to_launch)

    def _find_command(self, profile: Profile, env: dict[bytes, bytes]) -> tuple[list[bytes], bytes]:
        """Returns its arguments and its directory. It touches the disk."""
        folder = self.kind.job.folder
        folder.make()
        lacks_directory = not os.path.isdir(self.kind.cwd)
        flags = [b"1" if flag else b"" for flag in (profile.local_env is not None, lacks_directory)]
        # -u reaches the buffers of C code too.
        argv = [_interpreter(profile, env), b"-u", b"-c", _boot(), folder.path, profile.worker.hex().encode(), *flags]
        return argv, self.fallback.in_place_of(self.kind.cwd) if lacks_directory else self.kind.cwd

    def _launch(self, profile: Profile, env: dict[bytes, bytes], argv: list[bytes], cwd: bytes) -> None:
        env[b"PWD"] = cwd
        env[calls.WORKER_VARIABLE.encode()] = os.fsencode(f"{os.uname().nodename} {os.getpid()} {profile.cpus}")
        self.keeper.set_profile((env, profile.shell, profile.umask, self._memory, True))
        self.keeper.run_one(argv, cwd)

    def _fail_to_launch(self, failure: Failure) -> None:
        self.refusal = why_unstartable(failure.value)
        self._died(WorkerExit(126))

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
            if paused:
                wire.pauseProducing()
            else:
                wire.resumeProducing()

    def close(self) -> None:
        """Kills it, with all that it has started."""
        if self.record_buffer >= 0:
            self.gone, self.user = True, None
            self.keeper.close()
            self.channel.close()
            for wire in self._outlets.values():
                wire.abortConnection()
            os.close(self.record_buffer)
            self.record_buffer = -1

    def _writer(self, stream: int) -> Callable[[bytes], None]:
        def wrote(data: bytes) -> None:
            if self.user is None or not self.user.wrote(stream, data):
                self.kind.job.say(stream, data)

        return wrote

    def _collect_output(self) -> None:
        for descriptor, _ in self._poll.poll(0):
            self._outlets[descriptor].doRead()

    def _heard(self, frames: list[WorkerFrame] | None) -> None:
        if frames is None:
            self.untaken = self.channel.take_back()
            return
        self._collect_output()
        first = frames[0]
        if first[0] == "ready":
            self.ready, self.cpu_seconds = True, first[1]
            self.run(self._held)
            self._held.clear()
        elif first[0] == "unfit":
            self.refusal = first[1]
        if self.user is not None:
            self.user.heard(frames)

    def _heard_keeper(self, frames: list[KeeperFrame] | None) -> None:
        if frames is None:
            self._died(WorkerExit(-9))
        for frame in frames or ():
            if frame[0] == "output":  # Only an interpreter that fails to start writes here.
                self.complaint = (self.complaint + os.fsdecode(frame[3]))[-COMPLAINT_BYTES:]
            elif frame[0] == "ended":
                _, _, code, _, cpu_seconds, peak, reason, out_of_memory, _ = frame
                self.complaint += reason
                self._died(WorkerExit(code, cpu_seconds, peak, out_of_memory))

    def _died(self, death: WorkerExit) -> None:
        if self.gone:
            return
        self.gone = True
        self.channel.drain()
        self._collect_output()
        self.fallback.look_for_files().addCallback(lambda _: self._report_exit(death))

    def _report_exit(self, death: WorkerExit) -> None:
        if self.user is not None:
            self.user.died(death)
        self.close()


def _interpreter(profile: Profile, env: dict[bytes, bytes]) -> bytes:
    """The agent's own, unless the set-up has put another of the same version first, as by activating a virtualenv."""
    if profile.setup:
        name = b"python%d.%d" % sys.version_info[:2]
        before = os.fsdecode(dict(profile.local_env or os.environb).get(b"PATH", b""))
        found = shutil.which(name, path=os.fsdecode(env.get(b"PATH", b"")))
        if found and found != shutil.which(name, path=before):
            return found
    return os.fsencode(sys.executable)


@functools.cache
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
    def __init__(self, reactor: Reactor, fork_server: ForkServerHandle) -> None:
        self._reactor, self._fork_server = reactor, fork_server
        self._idle: list[WorkerHandle] = []  # longest idle first
        self._busy: dict[WorkerHandle, None] = {}
        self._fallbacks: dict[NodeJob, FallbackDirectory] = {}  # of each job that has had a worker, until its release
        self._alarm = Alarm(reactor, self._make_round)
        self._in_use = False  # since the last round

    def take(self, kind: WorkerKind, lane: Lane) -> WorkerHandle:
        for worker in reversed(self._idle):
            is_alike = not worker.gone and worker.kind == kind and worker.gpus == lane.gpus
            if is_alike and worker.accepts_limit(lane.family.profile.memory):
                self._idle.remove(worker)
                break
        else:
            self.vacate_gpus(lane)
            if kind.job not in self._fallbacks:
                self._fallbacks[kind.job] = FallbackDirectory(kind.job)
                kind.job.on_release.append(lambda: self._release(kind.job))
            worker = WorkerHandle(kind, lane, self._fork_server, self._fallbacks[kind.job])
        self._busy[worker] = None
        if not self._in_use:
            self._in_use = True
            self._alarm.at(self._reactor.seconds() + ROUND_SECONDS)
        return worker

    def give_back(self, worker: WorkerHandle, wanted: bool) -> None:
        del self._busy[worker]
        worker.user = None
        if not wanted or worker.kind.job not in self._fallbacks:
            worker.close()
            return
        self._idle.append(worker)
        session = worker.kind.job.session
        if len(self._idle) > IDLE_PER_SLOT * session.slots:
            own = [other for other in self._idle if other.kind.job.session is session and not other.gone]
            surplus = own[: -IDLE_PER_SLOT * session.slots]
            self._close(lambda other: other.gone or other in surplus)

    def vacate_gpus(self, lane: Lane) -> None:
        """An idle worker holds on to the memory of its GPUs."""
        if lane.gpus:
            self._close(lambda worker: not set(worker.gpus).isdisjoint(lane.gpus))

    def _release(self, job: NodeJob) -> None:
        self._close(lambda worker: worker.kind.job is job)
        job.disk.do(self._fallbacks.pop(job).remove_if_empty)

    def _close(self, unwanted: Callable[[WorkerHandle], bool]) -> None:
        for worker in [worker for worker in self._idle if unwanted(worker)]:
            self._idle.remove(worker)
            worker.close()

    def _make_round(self) -> None:
        for worker in list(self._busy):
            if worker.user is not None:
                worker.user.check_progress()
        for worker in self._idle:
            # Not as each call ends: that would wake the keeper twice for every one.
            worker.keeper.set_lease(NEVER)
        self._in_use = bool(self._busy)
        if self._busy:
            self._alarm.at(self._reactor.seconds() + ROUND_SECONDS)
