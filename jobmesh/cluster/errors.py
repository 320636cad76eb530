"""How a call can fail, other than by raising."""

from concurrent import futures
from concurrent.futures.process import BrokenProcessPool

from jobmesh.protocols.errors import JobmeshError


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
