"""A submitted call, as a future, and the chunk in which it may travel."""

import logging
import marshal
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from jobmesh.cluster.chunk import MOST_BYTES, Chunk, ChunkSizer, Outcome, WorkerStreams
from jobmesh.cluster.errors import CallKilled, failure, raised
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.future import TaskFuture
from jobmesh.frontend.futures.profiles import Profiles
from jobmesh.frontend.futures.session import JobSession
from jobmesh.protocols import calls
from jobmesh.protocols.calls import Piece, records
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import CANCELLED, Result

T = TypeVar("T")
OPEN_SECONDS = 0.002  # at most: a chunk goes as soon as it is full or waited for, or the backlog has gone
YIELD_SECONDS = 5.0  # well past the time in which a running chunk ends, or gives up all but its running call


@dataclass(eq=False)
class CallSpec:
    """What the calls of one function under one profile share."""

    profiles: Profiles
    profile: int
    header: bytes | int
    blobs: Sequence[Blob]  # The mesh keeps these for as long as they are held here, and the workers the `versions`.
    versions: object
    slots_for_chunks: float = float("inf")  # On a mesh with fewer, each call is a task.
    sizer: ChunkSizer = field(default_factory=ChunkSizer)
    unfinished_chunks: int = 0

    def blob_numbers(self) -> list[int]:
        return [blob.number for blob in self.blobs]


class Call(WorkerStreams, TaskFuture[T]):
    spec: CallSpec | None = None  # until it is done
    chunk: "SubmitChunk | None" = None
    payload = b""  # in a chunk, only its pickled arguments

    def cancel(self) -> bool:
        if (chunk := self.chunk) is not None and not self._session.inherited and not (self.running() or self.done()):
            chunk.withdraw(self)
        return super().cancel()

    def _send_stop(self, grace: float) -> None:
        if (chunk := self.chunk) is not None:
            chunk.stop_call()
        else:
            super()._send_stop(grace)

    def _wait(self, timeout: float | None) -> None:
        if self.chunk is not None and self.chunk is self._session.open_task and not self._session.inherited:
            self._session.send_open_task()
        super()._wait(timeout)

    def _release(self) -> None:
        self.spec = self.chunk = None
        self.payload = b""

    def started(self, node: str) -> None:
        self.node = node
        super().started(node)

    def restarted(self, reason: str) -> None:
        if self._relay is not None:
            logging.getLogger("jobmesh").warning("a call starts again, and so does its output: %s", reason)
        self.close_streams()

    def ended(self, result: Result) -> None:
        record = self.close_streams() or result.value
        if result.succeeded:
            if self.spec is not None:
                self.spec.sizer.note(result.seconds)
            self.take_record(record, result.node)
        elif not (records.is_unloadable(record) and self._move_from(result.node)):
            self.node = result.node
            if self.spec is not None and result.outcome != CANCELLED:
                self._session.keep_for_retry(self.spec.blob_numbers())
            self.set_exception(failure(result, record))

    def take_record(self, record: Piece, node: str) -> None:
        self.node = node
        try:
            if record[0] != records.PLAIN and records.is_raised(record):
                if not (records.is_unloadable(record) and self._move_from(node)):
                    self.set_exception(raised(record, node))
                return
            value = records.load(record)
        except BaseException as error:  # The result will not unpickle.
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(value)

    def _move_from(self, node: str) -> bool:
        """Sends it to another node, if there is one, since that one lacks a module."""
        spec = self.spec
        if spec is None or self.stop_grace is not None:
            return False
        if (profile := spec.profiles.avoiding(spec.profile, node)) is None:
            return False
        self._session.recount(spec.profile, self.number, total=-1, failed=-1)
        self.send_again(replace(spec, profile=profile))
        return True

    def send_again(self, spec: CallSpec) -> None:
        """As a task of its own."""
        if self.chunk is not None:
            self.payload = marshal.dumps((calls.SINGLE, spec.header, self.payload))
        self.spec = spec
        try:
            self._session.add(self, spec.profile, self.payload, spec.blob_numbers(), accepted=True)
        except RuntimeError:  # The cluster has been stopped.
            self.set_exception(CallKilled("the call was killed"))
        self.chunk = None
        if self.stop_grace is not None:  # It was told to stop just now, by its old number.
            self._stop(self.stop_grace)


class SubmitChunk(Chunk[Call[Any]]):
    """The calls that it gives back go again singly. So to get one call out, all that have not started are recalled."""

    def __init__(self, session: JobSession, spec: CallSpec, owner: object) -> None:
        super().__init__(owner, [], spec.sizer)
        self._session, self.spec = session, spec
        self.due = time.monotonic() + OPEN_SECONDS
        self._room = MOST_BYTES
        self._being_cancelled: set[Call[Any]] = set()
        self._recalled = self._halted = False
        self._narrowed = threading.Event()  # to one running call, or none
        spec.unfinished_chunks += 1

    # Under the session's lock.

    def add(self, call: Call[Any], arguments: bytes) -> None:
        call.spec, call.chunk, call.payload = self.spec, self, arguments
        self.items.append(call)
        self._room -= len(arguments)
        if self._room <= 0 or len(self.items) >= self._sizer.size:
            self._session.send_open_task()

    def send(self) -> None:
        spec, arguments = self.spec, [call.payload for call in self.items]
        payload = marshal.dumps((calls.NUMBERED_CHUNK, spec.header, arguments))
        self._session.halt_hooks[self._halt] = self.owner
        self._session.add(self, spec.profile, payload, spec.blob_numbers(), accepted=True, numbers=len(arguments) or 1)

    # In any thread.

    def withdraw(self, call: Call[Any]) -> None:
        """Blocks until the call is cancelled, or is known to have started."""
        self._being_cancelled.add(call)
        self._recalled = True
        try:
            self._session.send_open_task()
            # If the chunk is withdrawn, it ends as cancelled, and gives its calls back then.
            withdrawn = not self.has_started and self._session.job.withdraw([self.number])
            self._narrowed.wait(None if withdrawn else YIELD_SECONDS)
        except JobmeshError:  # The cluster has ended, and fails the call.
            pass
        finally:
            self._being_cancelled.discard(call)

    def stop_call(self) -> None:
        """A running chunk is left alone until it is known which of its calls would be hit."""
        self._session.send_open_task()
        with self._session.lock:
            if self._narrowed.is_set():
                self._stop_running_call()
            elif not (self.has_started or self._recalled):
                self._recalled = True
                self._session.withdraw_later([self.number])

    def _stop_running_call(self) -> None:
        for call in list(self.items):
            if call.stop_grace is not None:
                self._session.job.cancel([self.number], call.stop_grace)

    def _halt(self) -> None:
        self._halted = True

    # From the session.

    def started(self, node: str) -> None:
        super().started(node)
        if self.items:
            self.items[0].started(node)

    def restarted(self, reason: str) -> None:
        """The second attempt might wait long for a node, and meanwhile no call could be killed."""
        super().restarted(reason)
        self._session.job.cancel([self.number], 0)

    def ended(self, result: Result) -> None:
        super().ended(result)
        self._close()

    def withdrawn(self) -> None:
        self._keep_only(0)
        self._close()

    def set_exception(self, exception: BaseException) -> None:
        self._settle([exception] * len(self.items))
        self._close()

    def _close(self) -> None:
        self._narrowed.set()
        with self._session.lock:
            self.spec.unfinished_chunks -= 1
            self._session.halt_hooks.pop(self._halt, None)

    def _yielded(self) -> None:
        super()._yielded()
        self.started(self.node)
        with self._session.lock:
            self._narrowed.set()
            self._stop_running_call()

    def _blame(self, result: Result) -> None:
        """A cancellation kills all its calls, unless it was only so that they could go singly."""
        was_recalled = self._was_restarted or (self._recalled and not self.has_started)
        if result.outcome != CANCELLED:
            super()._blame(result)
        elif self._halted or not was_recalled:
            self._settle([failure(result) for _ in self.items])

    def _deliver(self, items: list[Call[Any]], outcomes: Sequence[Outcome]) -> None:
        for call, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                call.set_exception(outcome)
            else:
                call.take_record(outcome, self.node)

    def _give_back(self, items: list[Call[Any]]) -> None:
        spec = self.spec
        if self.node:  # They had reached a node, and so must not go to the back of the queue.
            spec = replace(spec, profile=spec.profiles.ahead_of(spec.profile))
        for call in items:
            if self._was_restarted:  # It may have run on the node that was lost, and so cannot be cancelled.
                call.started(self.node)
            if call.stop_grace is not None:
                call.set_exception(CallKilled("the call was killed"))
            elif (self._halted or call in self._being_cancelled) and not call.running():
                call.withdrawn()
            else:
                call.send_again(spec)
