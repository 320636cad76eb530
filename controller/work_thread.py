"""Threads for whatever may block, so that the controller's reactor never waits for a disk or a program.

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
    """Does its work in the order given. It starts with the first."""

    def __init__(self, name: str, call_on_reactor: Callable[[Work], object]) -> None:
        self._call_on_reactor = call_on_reactor
        self._work: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._name = f"jobmesh-{name}"
        self._has_started = False
        self._thread: threading.Thread | None = None  # only until it is joined: leak checks count the objects

    def do(self, work: Work) -> None:
        if not self._has_started:
            self._has_started = True
            self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            self._thread.start()
        self._work.put(work)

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

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
            except Exception as error:
                self._call_on_reactor(partial(_raise, error))


NewThread = Callable[[str], WorkThread]  # given its name


def _raise(error: Exception) -> None:
    raise error
