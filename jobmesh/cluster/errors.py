"""The exception that stands for each way in which a call can fail."""

import re
import sys
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool

from jobmesh.frontend.futures.session import BrokenCluster
from jobmesh.protocols.calls import Piece, records
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, RAISED, TIMED_OUT, UNFIT, Result


class CallCrashed(JobmeshError, BrokenProcessPool):
    """The call's process died, or was lost with its node. Unlike a broken pool, the cluster goes on."""


class CallKilled(JobmeshError, futures.CancelledError):
    """The call was stopped on request."""


# They are one class from Python 3.11 on.
class CallTimedOut(JobmeshError, *{TimeoutError, futures.TimeoutError}):  # type: ignore[misc]
    """The call was stopped at its time limit."""


class RemoteError(JobmeshError):
    """Stands for an exception that could not be brought back."""


class RemoteTraceback(Exception):
    """The `__cause__` of a call's exception, so that Python prints where on the node that was raised."""

    @property
    def tb(self) -> str:
        """As the standard pool's has it."""
        return str(self)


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
