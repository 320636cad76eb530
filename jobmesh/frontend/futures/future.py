"""What the futures of calls and commands have in common."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from typing import TYPE_CHECKING, Any, TypeVar

from jobmesh.frontend.futures.session import JobSession
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

T = TypeVar("T")
_DONE = (FINISHED, CANCELLED_AND_NOTIFIED)


class _Waiter:
    """A waiter in the sense of `concurrent.futures.wait`, whose own would slow a single call down."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def add_result(self, future: object) -> None:
        self.lock.release()

    add_exception = add_cancelled = add_result


class TaskFuture(futures.Future[T]):
    """Sets the standard future's fields itself, with a bare lock for its condition variable.

    `Future.__init__` makes so much work for the garbage collector that with it a short call costs twice as much.
    `wait`, `as_completed` and the inherited methods ask for no more than the lock.
    """

    _state = PENDING
    _result: T
    _exception: BaseException | None = None
    _done_callbacks: Sequence[object] = ()
    _waiting: list[_Waiter] | None = None
    stop_grace: float | None = None  # once it has been told to stop
    number = 0

    def __init__(self, session: JobSession, owner: object) -> None:
        self._condition = threading.RLock()  # type: ignore[assignment]
        self._session, self.owner = session, owner

    if not TYPE_CHECKING:  # To type checkers it stays the plain attribute that `as_completed` asks for.

        @property
        def _waiters(self):
            """Under the lock. Most futures never have one, and each object adds to the garbage collector's rounds."""
            if self._waiting is None:
                self._waiting = []
            return self._waiting

    def result(self, timeout: float | None = None) -> T:
        if self._state is not FINISHED:
            self._wait(timeout)
        if self._exception is None:
            return self._result
        try:
            raise self._exception
        finally:
            del self  # The traceback would hold the future, and the future the traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return self._exception

    def _wait(self, timeout: float | None) -> None:
        waiter: Any = _Waiter()
        with self._condition:
            if waits := self._state not in _DONE:
                self._session.check_process()
                self._waiters.append(waiter)
        if waits:
            try:
                waiter.lock.acquire(True, -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
            finally:
                with self._condition:
                    self._waiters.remove(waiter)
        if self._state is not FINISHED:
            raise futures.CancelledError if self._state is CANCELLED_AND_NOTIFIED else futures.TimeoutError

    def add_done_callback(self, fn: Callable[[futures.Future[T]], object]) -> None:
        if self._state not in _DONE and not self._session.inherited:
            self._session.events.callbacks.start()
        with self._condition:
            self._done_callbacks = self._done_callbacks or []
        super().add_done_callback(fn)

    def cancel(self) -> bool:
        """Succeeds only if the task has never started, which its node may have to confirm."""
        if self._state is PENDING:
            self._session.withdraw([self.number])
        return self.cancelled()

    def kill(self) -> None:
        """Kills it with all that it has started, or keeps it from starting. Does not wait."""
        self._stop(0)

    def terminate(self) -> None:
        """Like `kill`, but sends TERM two seconds before."""
        self._stop(STOP_GRACE_SECONDS)

    def _stop(self, grace: float) -> None:
        if not self.done() and not self._session.inherited:
            self.stop_grace = grace if self.stop_grace is None else min(grace, self.stop_grace)
            self._send_stop(self.stop_grace)

    def _send_stop(self, grace: float) -> None:
        self._session.job.cancel([self.number], grace)

    def set_result(self, result: T) -> None:
        self._settle(FINISHED, result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._settle(FINISHED, None, exception)

    def _settle(self, state: str, result: Any, exception: BaseException | None) -> None:
        with self._condition:
            if self._state in _DONE:
                return
            self._release()
            self._result, self._exception = result, exception
            self._state = state
            for waiter in self._waiting or ():
                if state is not FINISHED:
                    waiter.add_cancelled(self)
                elif exception is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
        if self._done_callbacks:
            self._session.events.call_back(self._invoke_callbacks)  # type: ignore[attr-defined]

    def _release(self) -> None:
        """Lets go of the task's data, which the mesh keeps for as long as it is referred to here."""

    # From the session.

    def started(self, node: str) -> None:
        with self._condition:
            if self._state is PENDING:
                self._state = RUNNING

    def withdrawn(self) -> None:
        self._settle(CANCELLED_AND_NOTIFIED, None, None)
