"""The agent's end of a Python worker, which runs the calls of one lane after another."""

import os
import select
import signal
import struct
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from twisted.internet.protocol import Protocol
from twisted.python.failure import Failure

from jobmesh.agent.core.model import WORKER_STARTING, Attempt, AttemptEnd, ForcedEnd, Lane
from jobmesh.agent.jobs.node_job import NodeJob
from jobmesh.agent.keeper.launch import why_unstartable
from jobmesh.agent.runtime.environment import lane_environment
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.keeper_pool import Channel, KeeperFrame, KeeperHandle, ReadDelays
from jobmesh.agent.runtime.worker_launcher import WorkerLauncher
from jobmesh.protocols import calls
from jobmesh.protocols.files.spool import memory_file
from jobmesh.protocols.messages import tasks
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.transport import DescriptorTransport

COMPLAINT_BYTES = 4096

WorkerFrame = (
    tuple[Literal["ready"], float]  # the CPU seconds of its start
    | tuple[Literal["unfit"], str, bool]  # why, and whether that is the initializer's fault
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


class _OutputPipe(Protocol):
    """A pipe that a worker writes to."""

    def __init__(self, reactor: Reactor, received: Callable[[bytes], None]) -> None:
        reading, self.far_end = os.pipe()
        self.dataReceived = received  # type: ignore[assignment]
        self.wire = DescriptorTransport(reactor, self, reading)
        self.wire.start()


class CallRunner:
    """It has a lane from `serve` until `release`, and stays warm between lanes."""

    def __init__(
        self,
        kind: WorkerKind,
        lane: Lane,
        fork_server: ForkServerHandle,
        launcher: WorkerLauncher,
        delays: ReadDelays,
        on_release: Callable[["CallRunner"], None],
    ) -> None:
        self.kind, self.gpus = kind, lane.gpus
        self.lane: Lane | None = lane
        self._launcher, self._delays, self._on_release = launcher, delays, on_release
        reactor = kind.job.reactor
        self._supervisor, self._now = kind.job.supervisor, reactor.seconds
        self._ready = self._spent = self._stopping = self._gone = False
        self._refusal: ForcedEnd | None = None  # why it could not get ready, if that is known
        self._complaint = ""  # what it wrote to stderr until then
        self._cpu_seconds = 0.0  # that its start and its finished calls account for
        self._peak_memory = 0  # of its last call
        self._memory = lane.family.profile.memory  # its limit
        self._held: list[object] = []  # calls, until it is ready: till then, what it prints is the initializer's
        self._untaken = 0  # attempts that came after it was told to stop, or whose tickets outlasted its channel
        # Of the first attempt's value: the bytes that the worker has sent, and those that have been passed on.
        self._heard_bytes = self._passed_bytes = 0
        self._last_seen: tuple[int, int] | None = None  # the chunk in the record buffer and its progress, a round ago
        self._has_yielded = False
        self._connect(reactor, fork_server)
        self._launch(lane)

    def _connect(self, reactor: Reactor, fork_server: ForkServerHandle) -> None:
        self._channel = Channel[WorkerFrame](reactor)
        self._channel.listener = self._heard
        self._record_buffer = memory_file("jobmesh-records")
        os.ftruncate(self._record_buffer, calls.BUFFER_HEADER_BYTES + calls.BUFFER_BYTES)
        streams = tasks.STDOUT, tasks.STDERR, tasks.NOTES
        pipes = [_OutputPipe(reactor, partial(self._wrote, stream)) for stream in streams]
        passed = [*self._channel.far_ends, self._record_buffer, *(pipe.far_end for pipe in pipes)]
        self._keeper = KeeperHandle(reactor, fork_server, passed)
        self._keeper.listener = self._heard_keeper
        self._channel.handed_over()
        self._outputs = {pipe.wire.fileno(): pipe.wire for pipe in pipes}
        self._poll = select.poll()
        for pipe in pipes:
            self._poll.register(pipe.wire.fileno(), select.POLLIN)
            os.close(pipe.far_end)

    def _launch(self, lane: Lane) -> None:
        profile, env = lane.family.profile, {**dict(self.kind.env), **lane_environment(lane)}
        env[calls.WORKER_VARIABLE.encode()] = os.fsencode(f"{os.uname().nodename} {os.getpid()} {profile.cpus}")

        def found(command: tuple[list[bytes], bytes]) -> None:
            argv, cwd = command
            self._keeper.run_one(argv, env, cwd, profile.umask, self._memory, sweep=True)

        def failed(failure: Failure) -> None:
            self._refusal = ForcedEnd(tasks.BROKEN, why_unstartable(failure.value))
            self._died(AttemptEnd(tasks.BROKEN, 126))

        find = partial(self._launcher.find_command, profile, env, self.kind.cwd)
        self.kind.job.on_disk(find).addCallbacks(found, failed)

    # For the pool.

    @property
    def is_usable(self) -> bool:
        return not (self._gone or self._spent or self._stopping)

    def serve(self, lane: Lane) -> bool:
        """Returns whether it can. What earlier calls have left in it must not use up a limit that they did not have."""
        memory = lane.family.profile.memory
        if memory != self._memory:
            if memory and self._peak_memory > memory // 4:
                return False
            self._memory = memory
            self._keeper.send("memory", memory)
        self.lane = lane
        return True

    def check_progress(self) -> None:
        """One slow item must hold up neither the results before it in its chunk, nor the items after it.

        A chunk that has made no progress for a round is past its budget, and so starts no further item.
        """
        if self._has_yielded or self.lane is None or not self.lane.attempts:
            return
        task, elastic, _, end = self._buffer_header()
        stalled = self._last_seen == (task, end)
        self._last_seen = task, end
        if stalled and task == self.lane.attempts[0].task:
            now = self._now()
            if self._drain_buffer(self.lane, now) and elastic:
                self._has_yielded = True
                self._supervisor.output(self.lane, tasks.VALUE, calls.YIELDED, now)

    def close(self) -> None:
        """Kills it, with all that it has started."""
        if self._record_buffer >= 0:
            self._gone, self.lane = True, None
            self._keeper.close()
            self._channel.close()
            for wire in self._outputs.values():
                wire.abortConnection()
            os.close(self._record_buffer)
            self._record_buffer = -1

    # For the core.

    def start(self, attempts: list[Attempt]) -> None:
        if self._stopping:
            self._untaken += len(attempts)
            return
        numbered = enumerate(attempts, self._channel.issue(len(attempts)))
        rows = [(ticket, attempt.task, attempt.number, attempt.payload) for ticket, attempt in numbered]
        if self._ready:
            self._channel.send("run", rows)
        elif self.lane is not None:
            self._held += rows
            # A time limit is for the call, and not for the initializer.
            self._supervisor.held(self.lane, WORKER_STARTING, True, self.lane.counted_from)

    def take_back(self) -> int:
        untaken, self._untaken = self._untaken, 0
        return untaken + self._channel.take_back()

    def stop(self, grace: float) -> None:
        self._stopping = True
        self._keeper.send("stop", 0, grace)

    def signal(self, number: int, below: str) -> None:
        self._keeper.send("signal", 0, number, below)

    def write(self, data: bytes) -> None:
        """Calls have no stdin."""

    def lease(self, until: float) -> None:
        self._keeper.set_lease(until)

    def pause(self, paused: bool) -> None:
        self._channel.pause(paused)
        for wire in self._outputs.values():
            if paused:
                wire.pauseProducing()
            else:
                wire.resumeProducing()

    def release(self) -> None:
        self.lane = self._last_seen = None
        self._on_release(self)

    # From the worker and its keeper.

    def _wrote(self, stream: int, data: bytes) -> None:
        if self.lane is not None and self.lane.attempts and self._ready:
            self._supervisor.output(self.lane, stream, data, self._now())
        else:
            self.kind.job.say(stream, data)

    def _collect_output(self) -> None:
        for descriptor, _ in self._poll.poll(0):
            self._outputs[descriptor].doRead()

    def _heard(self, frames: list[WorkerFrame] | None) -> None:
        if frames is None:
            self._untaken += self._channel.take_back()
            return
        self._collect_output()
        lane, now = self.lane, self._now()
        for frame in frames:
            if frame[0] == "ready":
                _, self._cpu_seconds = frame
                self._become_ready(now)
            elif frame[0] == "unfit":
                _, reason, is_initializers = frame
                self._refusal = ForcedEnd(tasks.INITIALIZER_FAILED if is_initializers else tasks.UNFIT, reason)
            elif lane is None:
                return
            elif frame[0] == "ended":
                if self._stopping and len(lane.attempts) == self._untaken + 1:
                    return  # It ends when all its processes have.
                _, code, seconds, cpu_seconds, self._peak_memory, reason, value, self._spent = frame
                self._cpu_seconds += cpu_seconds
                outcome = tasks.RAISED if code else tasks.EXITED
                end = AttemptEnd(outcome, code, seconds, cpu_seconds, self._peak_memory, reason)
                self._supervisor.ended(lane, now, end, self._rest_of_value(value), self._spent)
            elif frame[0] == "value":
                self._pass_on(lane, self._heard_bytes, frame[1], now)
                self._heard_bytes += len(frame[1])
            else:
                self._launcher.tell_of_files()
        if lane is not None and not self._spent:
            self._delays.consider(self._channel, lane)

    def _become_ready(self, now: float) -> None:
        self._ready = True
        self._channel.send("run", self._held)
        self._held.clear()
        if self.lane is not None:
            self._supervisor.held(self.lane, WORKER_STARTING, False, now)

    def _pass_on(self, lane: Lane, offset: int, data: bytes, now: float) -> None:
        """Part of it may have been fetched from the record buffer already."""
        if new := data[self._passed_bytes - offset :]:
            self._passed_bytes += len(new)
            self._supervisor.output(lane, tasks.VALUE, new, now)

    def _rest_of_value(self, last_piece: bytes) -> bytes:
        rest = last_piece[self._passed_bytes - self._heard_bytes :]
        self._heard_bytes = self._passed_bytes = 0
        self._has_yielded = False
        return rest

    def _buffer_header(self) -> tuple[int, ...]:
        return struct.unpack("4q", os.pread(self._record_buffer, calls.BUFFER_HEADER_BYTES, 0))

    def _drain_buffer(self, lane: Lane, now: float) -> bool:
        """Passes on the records of the first attempt that lie there. Returns False if the worker has moved on."""
        header = task, _, base, end = self._buffer_header()
        records = os.pread(self._record_buffer, max(0, min(end - base, calls.BUFFER_BYTES)), calls.BUFFER_HEADER_BYTES)
        attempt = lane.attempts[0]
        if (task, 1) != (attempt.task, attempt.number) or base > self._passed_bytes or header != self._buffer_header():
            return False
        self._pass_on(lane, base, records, now)
        return self._passed_bytes == end

    def _heard_keeper(self, frames: list[KeeperFrame] | None) -> None:
        if frames is None:
            self._died(AttemptEnd(tasks.EXITED, -9))
        for frame in frames or ():
            if frame[0] == "output":  # Only an interpreter that fails to start writes here.
                self._complaint = (self._complaint + os.fsdecode(frame[2]))[-COMPLAINT_BYTES:]
            elif frame[0] == "ended":
                self._died(AttemptEnd(*frame[1]))

    def _died(self, death: AttemptEnd) -> None:
        """`death` is the end of the whole process, as its keeper saw it."""
        if not self._gone:
            self._gone = True
            self._channel.drain()
            self._collect_output()
            self._launcher.look_for_files().addCallback(lambda _: self._report_death(death))

    def _report_death(self, death: AttemptEnd) -> None:
        if (lane := self.lane) is None:
            self.close()
            return
        started = len(lane.attempts) > self.take_back() or self._stopping
        if not lane.attempts or (self._ready and not started):
            self._supervisor.runner_lost(lane)
            return
        now = self._now()
        self._drain_buffer(lane, now)
        outcome, reason = self._explain(death)
        code = death.code or 1  # `os._exit(0)` is no success, and must be retried like any crash.
        seconds = now - (lane.attempts[0].started or now)
        cpu_seconds = max(0.0, death.cpu_seconds - self._cpu_seconds)
        end = AttemptEnd(outcome, code, seconds, cpu_seconds, death.peak_memory, reason)
        self._supervisor.ended(lane, now, end, spent=True)

    def _explain(self, death: AttemptEnd) -> ForcedEnd:
        if death.outcome == tasks.OUT_OF_MEMORY:
            return ForcedEnd(death.outcome, death.reason)
        if self._ready:
            return ForcedEnd(tasks.EXITED, _how(death.code))
        if self._refusal is not None:
            return self._refusal
        if complaint := (self._complaint + death.reason).strip():
            return ForcedEnd(tasks.UNFIT, f"its Python worker could not start: {complaint}")
        return ForcedEnd(tasks.INITIALIZER_FAILED, f"the initializer failed: {_how(death.code)}")


def _how(code: int) -> str:
    if code >= 0:
        return f"its worker exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"its worker was killed by {name}"
