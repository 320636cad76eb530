"""Reactors of our own. Nothing in jobmesh imports Twisted's global one, which belongs to the host program."""

import sys
import time
from collections.abc import Callable
from typing import Protocol, cast

from twisted.internet.interfaces import IDelayedCall, IListeningPort, IReadDescriptor, IWriteDescriptor
from twisted.internet.posixbase import PosixReactorBase

if sys.platform == "linux":
    from twisted.internet.epollreactor import EPollReactor as _PlatformReactor
else:
    from twisted.internet.selectreactor import SelectReactor as _PlatformReactor


class Reactor(Protocol):
    """What we use of a reactor. Twisted spreads it over a dozen interfaces."""

    def seconds(self) -> float: ...
    def callLater(self, delay: float, function: Callable[..., object], *arguments: object) -> IDelayedCall: ...
    def callFromThread(self, function: Callable[..., object], *arguments: object) -> None: ...
    def callWhenRunning(self, function: Callable[..., object], *arguments: object, **keywords: object) -> object: ...
    def addReader(self, reader: IReadDescriptor) -> None: ...
    def removeReader(self, reader: IReadDescriptor) -> None: ...
    def addWriter(self, writer: IWriteDescriptor) -> None: ...
    def removeWriter(self, writer: IWriteDescriptor) -> None: ...
    def adoptStreamPort(self, descriptor: int, family: int, factory: object) -> IListeningPort: ...
    def run(self, installSignalHandlers: bool = True) -> None: ...
    def stop(self) -> None: ...


def private_reactor() -> Reactor:
    return use_monotonic_time(_PlatformReactor())


def use_monotonic_time(reactor: object) -> Reactor:
    """Keeps steps of the wall clock from moving timers. Call it before any timer is set."""
    assert isinstance(reactor, PosixReactorBase)
    reactor.seconds = time.monotonic
    return cast(Reactor, reactor)


class Alarm:
    """Calls a function at the earliest time asked for since it last did."""

    def __init__(self, reactor: Reactor, function: Callable[[], object]) -> None:
        self._reactor, self._function = reactor, function
        self._call: IDelayedCall | None = None
        self._due = float("inf")

    def at(self, when: float) -> None:
        if when < self._due:
            self._set(when, max(0.0, when - self._reactor.seconds()))

    def after(self, seconds: float) -> None:
        self.at(self._reactor.seconds() + seconds)

    def soon(self) -> None:
        """At the end of this turn of the reactor, so that all that the turn gathers is one batch."""
        if self._due:
            self._set(0.0, 0.0)

    def cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()
        self._call, self._due = None, float("inf")

    def _set(self, due: float, delay: float) -> None:
        self.cancel()
        self._due, self._call = due, self._reactor.callLater(delay, self._fire)

    def _fire(self) -> None:
        self._call, self._due = None, float("inf")
        self._function()
