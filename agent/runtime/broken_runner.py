"""Stands in for a runner that could not be made, so that its task fails with the reason and nothing waits."""

from typing import TYPE_CHECKING, Any

from jobmesh.agent.core.model import Lane
from jobmesh.protocols.messages.tasks import BROKEN

if TYPE_CHECKING:
    from jobmesh.agent.runtime.runtime import ProcessRuntime


class BrokenRunner:
    def __init__(self, runtime: "ProcessRuntime", lane: Lane, reason: str) -> None:
        self._runtime, self._lane, self._reason = runtime, lane, reason
        runtime.reactor.callLater(0, self._fail)

    def _fail(self) -> None:
        self._runtime.core.ended(self._lane, self._runtime.act(), BROKEN, 126, 0.0, reason=self._reason, spent=True)

    def take_back(self) -> int:
        return len(self._lane.attempts) - 1

    def _ignore(self, *arguments: Any, **named: Any) -> None:
        pass

    start = stop = signal = write = lease = pause = release = _ignore
