"""The one private reactor that all of a process's clients share, on a thread that starts when first needed."""

import os
import threading

from twisted.internet.posixbase import PosixReactorBase
from twisted.logger import Logger

from jobmesh.protocols.net.reactors import Reactor, private_reactor

_lock = threading.Lock()
_reactor: Reactor | None = None


def shared_reactor() -> Reactor:
    global _reactor
    with _lock:
        if _reactor is None:
            _reactor = private_reactor()
            threading.Thread(target=_run, args=[_reactor], name="jobmesh-reactor", daemon=True).start()
        return _reactor


def _run(reactor: PosixReactorBase) -> None:
    """In place of `reactor.run`, which would take the title of Twisted's I/O thread from the host program's."""
    reactor.fireSystemEvent("startup")
    while True:
        try:
            reactor.runUntilCurrent()
            reactor.doIteration(reactor.timeout())
        except Exception:
            Logger().failure("Unexpected error in the reactor's loop")


def _after_fork() -> None:
    """The child has no such thread, and its copies of the links would keep peers from seeing them close."""
    global _lock, _reactor
    _lock, reactor, _reactor = threading.Lock(), _reactor, None
    if isinstance(reactor, PosixReactorBase):
        # Its pipe leads to the parent, which may have gone.
        reactor.wakeUp = lambda: None
        null = os.open(os.devnull, os.O_RDWR)
        # They stay registered: the epoll set is shared with the parent.
        descriptors = {selectable.fileno() for selectable in (*reactor.getReaders(), *reactor.getWriters())}
        for descriptor in descriptors - {-1}:
            os.dup2(null, descriptor, inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_after_fork)
