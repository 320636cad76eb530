"""Runs a lane of Python calls on a warm worker."""

import os
import signal
import struct

from jobmesh.agent.core.model import WORKER_STARTING, Attempt, Lane
from jobmesh.agent.runtime.keeper_pool import ReadDelays
from jobmesh.agent.runtime.worker_pool import WorkerExit, WorkerFrame, WorkerHandle, WorkerPool
from jobmesh.protocols.calls import BUFFER_BYTES, BUFFER_HEADER_BYTES, YIELDED
from jobmesh.protocols.messages.tasks import EXITED, OUT_OF_MEMORY, RAISED, UNFIT, VALUE


class CallRunner:
    def __init__(self, lane: Lane, worker: WorkerHandle, pool: WorkerPool, delays: ReadDelays) -> None:
        self._lane, self._worker, self._pool, self._delays = lane, worker, pool, delays
        self._core, self._now = worker.kind.job.core, worker.kind.job.reactor.seconds
        self._spent = self._stopping = False
        # Of the first attempt's value: the bytes that the worker has sent, and those that have been passed on.
        self._heard_bytes = self._passed_bytes = 0
        self._last_seen: tuple[int, int] | None = None  # the chunk in the record buffer and its progress, a round ago
        self._has_yielded = False
        self._withheld = 0  # attempts that came after the worker was told to stop
        worker.user = self

    def start(self, attempts: list[Attempt]) -> None:
        if self._stopping:
            self._withheld += len(attempts)
            return
        channel = self._worker.channel
        numbered = enumerate(attempts, channel.issue(len(attempts)))
        self._worker.run([(ticket, attempt.task, attempt.number, attempt.payload) for ticket, attempt in numbered])
        if not self._worker.ready:
            # A time limit is for the call, and not for the initializer.
            self._core.held(self._lane, WORKER_STARTING, True, self._lane.counted_from)

    def take_back(self) -> int:
        untaken = self._worker.untaken + self._withheld
        self._worker.untaken = self._withheld = 0
        return untaken + self._worker.channel.take_back()

    def stop(self, grace: float) -> None:
        self._stopping = True
        self._worker.keeper.send("stop", 0, grace)

    def signal(self, number: int, below: str) -> None:
        self._worker.keeper.send("signal", 0, number, below)

    def write(self, data: bytes) -> None:
        """Calls have no stdin."""

    def lease(self, until: float) -> None:
        self._worker.keeper.set_lease(until)

    def pause(self, paused: bool) -> None:
        self._worker.pause(paused)

    def release(self) -> None:
        self._pool.give_back(self._worker, wanted=not (self._spent or self._stopping))

    # From the worker.

    def wrote(self, stream: int, data: bytes) -> bool:
        if not (self._lane.attempts and self._worker.ready):
            return False
        self._core.output(self._lane, stream, data, self._now())
        return True

    def heard(self, frames: list[WorkerFrame]) -> None:
        core, lane, now = self._core, self._lane, self._now()
        for frame in frames:
            if frame[0] == "ended":
                if self._stopping and len(lane.attempts) == self._withheld + 1:
                    return  # It ends when all its processes have.
                _, code, seconds, cpu_seconds, peak, reason, value, self._spent = frame
                self._worker.cpu_seconds += cpu_seconds
                self._worker.peak_memory = peak
                if self._passed_bytes or self._has_yielded:
                    value = value[self._passed_bytes - self._heard_bytes :]
                    self._heard_bytes = self._passed_bytes = 0
                    self._has_yielded = False
                outcome = RAISED if code else EXITED
                core.ended(lane, now, outcome, code, seconds, cpu_seconds, peak, reason, value, spent=self._spent)
            elif frame[0] == "value":
                self._pass_on(self._heard_bytes, frame[1], now)
                self._heard_bytes += len(frame[1])
            elif frame[0] == "ready":
                core.held(lane, WORKER_STARTING, False, now)
            elif frame[0] == "left files":
                self._worker.fallback.tell_of_files()
        if not self._spent:
            self._delays.consider(self._worker.channel, lane)

    def _pass_on(self, offset: int, data: bytes, now: float) -> None:
        """Part of it may have been fetched from the record buffer already."""
        if new := data[self._passed_bytes - offset :]:
            self._passed_bytes += len(new)
            self._core.output(self._lane, VALUE, new, now)

    def _buffer_header(self) -> tuple[int, ...]:
        return struct.unpack("4q", os.pread(self._worker.record_buffer, BUFFER_HEADER_BYTES, 0))

    def _drain_buffer(self, now: float) -> bool:
        """Passes on the records of the first attempt that lie there. Returns False if the worker has moved on."""
        header = task, _, base, end = self._buffer_header()
        records = os.pread(self._worker.record_buffer, max(0, min(end - base, BUFFER_BYTES)), BUFFER_HEADER_BYTES)
        attempt = self._lane.attempts[0]
        if (task, 1) != (attempt.task, attempt.number) or base > self._passed_bytes or header != self._buffer_header():
            return False
        self._pass_on(base, records, now)
        return self._passed_bytes == end

    def check_progress(self) -> None:
        """One slow item must hold up neither the results before it in its chunk, nor the items after it.

        A chunk that has made no progress for a round is past its budget, and so starts no further item.
        """
        if self._has_yielded or not self._lane.attempts:
            return
        task, elastic, _, end = self._buffer_header()
        stalled = self._last_seen == (task, end)
        self._last_seen = task, end
        if stalled and task == self._lane.attempts[0].task:
            now = self._now()
            if self._drain_buffer(now) and elastic:
                self._has_yielded = True
                self._core.output(self._lane, VALUE, YIELDED, now)

    def died(self, death: WorkerExit) -> None:
        core, lane, worker, now = self._core, self._lane, self._worker, self._now()
        self._spent = True
        started = len(lane.attempts) > self.take_back() or self._stopping
        if not lane.attempts or (worker.ready and not started):
            core.runner_lost(lane)
            return
        outcome, reason = EXITED, ""
        if death.out_of_memory:
            outcome, reason = OUT_OF_MEMORY, death.out_of_memory
        elif not worker.ready:
            outcome, reason = UNFIT, worker.refusal or _why_unfit(worker.complaint.strip(), death.code)
        self._drain_buffer(now)
        seconds = now - (lane.attempts[0].started or now)
        usage = max(0.0, death.cpu_seconds - worker.cpu_seconds), death.peak_memory
        # `os._exit(0)` is no success, and must be retried like any crash.
        core.ended(lane, now, outcome, death.code or 1, seconds, *usage, reason or _how(death.code), spent=True)


def _how(code: int) -> str:
    if code >= 0:
        return f"its worker exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"its worker was killed by {name}"


def _why_unfit(complaint: str, code: int) -> str:
    if complaint:
        return f"its Python worker could not start: {complaint}"
    return f"the initializer failed: {_how(code)}"
