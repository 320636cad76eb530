"""What a worker sends back for a task, and the exception that stands for each way to fail."""

import re
import sys

from jobmesh.cluster.errors import CallCrashed, CallKilled, CallTimedOut, RemoteError, RemoteTraceback
from jobmesh.frontend.futures.relay import Relay
from jobmesh.frontend.futures.session import BrokenCluster
from jobmesh.protocols.calls import Piece, records
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, RAISED, TIMED_OUT, UNFIT, VALUE, Result


class WorkerStreams:
    """Gathers a task's value, and shows its other streams. Most tasks send neither before they end."""

    node = ""
    _value: bytearray | None = None
    _relay: Relay | None = None

    def received(self, stream: int, data: bytes) -> None:
        if stream == VALUE:
            self._value = self._value or bytearray()
            self._value += data
        else:
            self._relay = self._relay or Relay()
            self._relay.feed(self.node, stream, data)

    def close_streams(self) -> bytearray:
        """Returns what is left of the value."""
        if self._relay is not None:
            self._relay.flush(self.node)
        value = self._value or bytearray()
        self._value = self._relay = None
        return value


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
    cause = RemoteTraceback(f'{where}\n"""\n{found.traceback}"""')
    BaseException.__setattr__(error, "__cause__", cause)  # Its own class may be frozen.
    return error


def _explain_missing_global(error: NameError) -> None:
    """The script has it, so the user will wonder why the worker has not."""
    found = re.search(r"'(\w+)'", text := str(error))
    if found and found[1] in vars(sys.modules["__main__"]):
        advice = f"a call has only the globals that its code names, so pass {found[1]} to it, or name it there"
        error.args = (f"{text} in the worker: {advice}",)
