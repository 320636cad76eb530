"""File operations off the reactor, which must go on with its heartbeats however long a disk stalls."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from jobmesh.protocols.net.reactors import Reactor

_T = TypeVar("_T")
threads = ThreadPoolExecutor(128, "jobmesh-disk")  # They start as they are needed.


class DiskQueue:
    """Does its work in order, and has a thread only while there is some. Queues do not wait for each other."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._work: deque[Callable[[], None]] = deque()  # the first is being done
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    def do(self, work: Callable[[], _T]) -> Deferred[_T]:
        """The result, or the exception, comes in a later turn of the reactor."""
        done: Deferred[_T] = Deferred()

        def run() -> None:
            try:
                self._reactor.callFromThread(done.callback, work())
            except BaseException:
                self._reactor.callFromThread(done.errback, Failure())

        self.start(run)
        return done

    def start(self, work: Callable[[], None]) -> None:
        """For work that raises nothing, and that nobody waits for. It spares the reactor a turn."""
        with self._lock:
            self._work.append(work)
            if len(self._work) == 1:
                threads.submit(self._drain)

    def _drain(self) -> None:
        while True:
            self._work[0]()
            with self._lock:
                self._work.popleft()
                if not self._work:
                    return
