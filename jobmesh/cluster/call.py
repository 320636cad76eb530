"""A function call on the mesh, as a future."""

import pickle
import re
import sys
from concurrent.futures._base import FINISHED, PENDING
from concurrent.futures.process import _RemoteTraceback
from typing import TYPE_CHECKING, TypeVar

from jobmesh.cluster.errors import BrokenCluster, CallCrashed, CallKilled, CallTimedOut, RemoteError
from jobmesh.frontend.futures.future import MeshFuture
from jobmesh.frontend.futures.relay import relay
from jobmesh.protocols.calls import records
from jobmesh.protocols.calls.pickler import Piece
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, RAISED, TIMED_OUT, UNFIT, VALUE, Result

if TYPE_CHECKING:
    from jobmesh.cluster.submit_chunk import Batch, Route

T = TypeVar("T")


class Streams:
    """What a worker sends back while a task runs."""

    node = ""
    _held: dict[int, bytearray] | None = None

    def received(self, stream: int, data: bytes) -> None:
        if self._held is None:
            self._held = {}
        held = self._held.setdefault(stream, bytearray())
        if stream == VALUE:
            held += data
        else:
            relay(self.node, stream, held, data)

    def close_streams(self) -> bytearray:
        """Returns what is left of the value."""
        streams, self._held = self._held or {}, None
        value = streams.pop(VALUE, bytearray())
        for stream, held in streams.items():
            relay(self.node, stream, held, final=True)
        return value


class Call(Streams, MeshFuture[T]):
    """Its `order` is its `Route`. Its `payload` is only a parcel for as long as it is in a `batch`."""

    batch: "Batch | None" = None
    payload = b""
    unwanted = False  # `cancel` waits for it to leave its batch

    def cancel(self) -> bool:
        if (batch := self.batch) is not None and self._state is PENDING and not self._session.inherited:
            batch.withdraw(self)
        return super().cancel()

    def _send_stop(self, grace: float) -> None:
        batch = self.batch
        super()._send_stop(grace) if batch is None else batch.stop(self)

    def _wait(self, timeout: float | None) -> None:
        if self.batch is not None and self.batch is self._session.batch and not self._session.inherited:
            self._session.send_batch()
        super()._wait(timeout)

    def started(self, node: str) -> None:
        self.node = node
        super().started(node)

    def restarted(self, reason: str) -> None:
        if self._held is not None:
            if self._held.keys() - {VALUE}:
                self._session.notice(f"a call starts again, and so does its output: {reason}")
            self.close_streams()

    def ended(self, result: Result) -> None:
        record: Piece = result.value
        if self._held is not None:
            record = self.close_streams() or record
        if result.code == 0 and result.outcome == EXITED:
            if (route := self.order) is not None:
                route.note_pace(result.seconds)
            self.recorded(record, result.node)
        elif not (is_unloadable(record) and self._move_from(result.node)):
            self.node = result.node
            if self.order is not None and result.outcome != CANCELLED:
                self._session.keep_for_retry(self.order.numbers)
            self.failed(failure(result, record))

    def recorded(self, record: Piece, node: str) -> None:
        self.node = node
        try:
            if record[0] == records.PLAIN:
                value = pickle.loads(record)
            elif not records.is_raised(record):
                value = records.load(record)
            else:
                if not (is_unloadable(record) and self._move_from(node)):
                    self.failed(raised(record, node))
                return
        except BaseException as error:
            self.failed(error.with_traceback(None))
        else:
            self.batch, self.payload = None, b""
            self._settle(FINISHED, value, None)

    def failed(self, error: BaseException) -> None:
        self.batch, self.payload = None, b""
        self.set_exception(error)

    def _move_from(self, node: str) -> bool:
        route = self.order
        if route is None or self.grace is not None or (elsewhere := route.avoiding(node)) is None:
            return False
        self._session.recount(route.profile, self.number, total=-1, failed=-1)
        self.send_again(elsewhere)
        return True

    def send_again(self, route: "Route") -> None:
        if self.batch is not None:
            self.payload = route.payload(self.payload)
        self.order = route
        try:
            self._session.add(self, route.profile, self.payload, route.numbers, accepted=True)
        except RuntimeError:
            self.failed(CallKilled("the call was killed"))
        self.batch = None
        if self.grace is not None:  # just now, by its old number
            self._stop(self.grace)


def is_unloadable(record: Piece) -> bool:
    return record[:1] == records.UNLOADABLE


def failure(result: Result, record: Piece = b"") -> BaseException:
    """Why a task has not succeeded."""
    if result.cause == RAISED:
        return raised(record, result.node, f"attempt {result.attempts}, a rerun" if result.attempts > 1 else "")
    call = f"the call on {result.node}" if result.node else "the call"
    if result.outcome == CANCELLED:
        return CallKilled(f"{call} was killed" + (f": {result.reason}" if result.reason else ""))
    if result.outcome == TIMED_OUT:
        return CallTimedOut(f"{call} was stopped: {result.reason}")
    if result.outcome == BROKEN:
        return (BrokenCluster if result.cause == UNFIT else JobmeshError)(result.reason)
    return CallCrashed(f"{call} did not finish: {result.reason}")


def raised(record: Piece, node: str, remark: str = "") -> BaseException:
    found = records.Raised.unpack(record)
    error: BaseException = RemoteError(found.summary)
    try:
        if found.pickled:
            error = records.load(bytearray(found.pickled))
    except BaseException:  # Its class is not to be had here.
        pass
    if isinstance(error, NameError):
        _explain_missing_global(error)
    where = f"on {node} ({remark})" if remark else f"on {node}"
    cause = _RemoteTraceback(f'{where}\n"""\n{found.traceback}"""')  # type: ignore[arg-type]
    BaseException.__setattr__(error, "__cause__", cause)  # Its own class may be frozen.
    return error


def _explain_missing_global(error: NameError) -> None:
    """The script has it, so the user will wonder why the worker has not."""
    found = re.search(r"'(\w+)'", text := str(error))
    if found and found[1] in vars(sys.modules["__main__"]):
        advice = f"a call has only the globals that its code names, so pass {found[1]} to it, or name it there"
        error.args = (f"{text} in the worker: {advice}",)
