"""Stands in for a runner that could not be made, so that its task fails with the reason and nothing waits."""

from jobmesh.agent.core.core import AgentCore
from jobmesh.agent.core.model import Lane
from jobmesh.protocols.messages.tasks import BROKEN
from jobmesh.protocols.net.reactors import Reactor


class BrokenRunner:
    def __init__(self, reactor: Reactor, core: AgentCore, lane: Lane, reason: str) -> None:
        self._lane = lane
        reactor.callLater(0, lambda: core.ended(lane, reactor.seconds(), BROKEN, 126, 0.0, reason=reason, spent=True))

    def take_back(self) -> int:
        return len(self._lane.attempts) - 1

    def _ignore(self, *arguments: object, **named: object) -> None:
        pass

    start = stop = signal = write = lease = pause = release = _ignore
