"""A function call on the mesh, as a future."""

from typing import Any, Protocol, TypeVar

from jobmesh.cluster.call_spec import CallSpec
from jobmesh.cluster.errors import CallKilled
from jobmesh.cluster.results import WorkerStreams, failure, is_unloadable, raised
from jobmesh.frontend.futures.future import TaskFuture
from jobmesh.frontend.futures.session import OpenTask
from jobmesh.protocols.calls import Piece, records
from jobmesh.protocols.messages.tasks import CANCELLED, Result

T = TypeVar("T")


class CallsChunk(OpenTask, Protocol):
    """What a call asks of the chunk that it travels in."""

    def withdraw(self, call: "Call[Any]") -> None: ...

    def stop_call(self) -> None: ...


class Call(WorkerStreams, TaskFuture[T]):
    spec: CallSpec | None = None  # until it is done
    chunk: CallsChunk | None = None
    payload = b""  # in a chunk, only its pickled arguments

    def cancel(self) -> bool:
        if (chunk := self.chunk) is not None and not self._session.inherited and self.is_waiting():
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
            self._session.notice(f"a call starts again, and so does its output: {reason}")
        self.close_streams()

    def ended(self, result: Result) -> None:
        record = self.close_streams() or result.value
        if result.succeeded:
            if self.spec is not None:
                self.spec.sizer.note(result.seconds)
            self.take_record(record, result.node)
        elif not (is_unloadable(record) and self._move_from(result.node)):
            self.node = result.node
            if self.spec is not None and result.outcome != CANCELLED:
                self._session.keep_for_retry(self.spec.blob_numbers)
            self.failed(failure(result, record))

    def take_record(self, record: Piece, node: str) -> None:
        self.node = node
        try:
            if record[0] != records.PLAIN and records.is_raised(record):
                if not (is_unloadable(record) and self._move_from(node)):
                    self.failed(raised(record, node))
                return
            value = records.load(record)
        except BaseException as error:  # The result will not unpickle.
            self.failed(error.with_traceback(None))
        else:
            self.set_result(value)

    def _move_from(self, node: str) -> bool:
        """Sends it to another node, if there is one, since that one lacks a module."""
        spec = self.spec
        if spec is None or self.stop_grace is not None or (elsewhere := spec.avoiding(node)) is None:
            return False
        self._session.recount(spec.profile, self.number, total=-1, failed=-1)
        self.send_again(elsewhere)
        return True

    def send_again(self, spec: CallSpec) -> None:
        """As a task of its own."""
        if self.chunk is not None:
            self.payload = spec.payload(self.payload)
        self.spec = spec
        try:
            self._session.add(self, spec.profile, self.payload, spec.blob_numbers, accepted=True)
        except RuntimeError:  # The cluster has been stopped.
            self.failed(CallKilled("the call was killed"))
        self.chunk = None
        if self.stop_grace is not None:  # It was told to stop just now, by its old number.
            self._stop(self.stop_grace)
