"""Threads for whatever may block, so that a reactor goes on with its heartbeats however long a disk stalls.

They are daemon threads, which a pool's are not: an embedded controller still works while its program is exiting.
"""

import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from jobmesh.protocols.errors import JobmeshError

_T = TypeVar("_T")
Work = Callable[[], object]
Failed = Callable[[JobmeshError], object]


class WorkThread:
    """Does its work in the order given. It starts with the first, and stays until it is closed.

    Given `idle_seconds` it needs no closing: it ends after so long without work, and starts again with the next.
    """

    def __init__(self, name: str, call_on_reactor: Callable[[Work], object], idle_seconds: float | None = None) -> None:
        self.has_had_work = False
        self._call_on_reactor, self._idle_seconds = call_on_reactor, idle_seconds
        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._name = f"jobmesh-{name}"
        self._is_served = threading.Lock()  # held while it has a thread, and for good once that has been closed
        self._thread: threading.Thread | None = None  # only until it is joined: leak checks count the objects

    def do(self, work: Work) -> None:
        self.has_had_work = True
        self._work.put(work)
        self._start_unless_served()

    def run(self, work: Callable[[], _T], then: Callable[[_T], object], failed: Failed | None = None) -> None:
        """Calls `then` or `failed` on the reactor. Any other exception is raised there, as a fault of ours."""

        def run_and_report() -> None:
            try:
                report = partial(then, work())
            except (JobmeshError, OSError) as error:
                report = partial(failed or _raise, error if isinstance(error, JobmeshError) else JobmeshError(error))
            self._call_on_reactor(report)

        self.do(run_and_report)

    def close(self) -> None:
        """It ends when it has done the work that it has been given."""
        self._work.put(None)

    def join(self, seconds: float | None) -> bool:
        """After `close`: waits so long for its end, and says whether that has come."""
        if thread := self._thread:
            thread.join(seconds)
            if not thread.is_alive():
                self._thread = None
        return self._thread is None

    def _start_unless_served(self) -> None:
        if self._is_served.acquire(blocking=False):
            self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        try:
            while work := self._work.get(timeout=self._idle_seconds):
                try:
                    work()
                except Exception as error:
                    self._call_on_reactor(partial(_raise, error))
        except queue.Empty:
            self._is_served.release()
            if not self._work.empty():  # It came while this thread still seemed to be serving.
                self._start_unless_served()


NewThread = Callable[[str], WorkThread]  # given its name


def _raise(error: Exception) -> None:
    raise error
