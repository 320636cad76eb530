"""The threads that serve one client: one turns events into the states of futures, and one runs their callbacks.

Neither is the reactor's, so a slow program cannot stall the mesh. They are two because a callback may wait for the
mesh, as in `cancel()`, and the answer may lie behind events that someone must go on reading.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import INITIALIZER_FAILED

_log = logging.getLogger("jobmesh")


class CallbackThread:
    """Calls functions in the order given. Most programs have none, and so get no thread."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._closed = False

    def start(self) -> None:
        """Not left to `put`: at exit, Python 3.12 starts no more threads."""
        with self._lock:
            if self.thread is None and not self._closed:
                thread = threading.Thread(target=self._run, name="jobmesh-callbacks", daemon=True)
                thread.start()
                self.thread = thread

    def put(self, function: Callable[[], object]) -> None:
        with self._lock:
            if self.thread is not None and not self._closed:
                self._queue.put(function)
                return
        function()

    def wait(self) -> None:
        """Until all that have been given so far have returned."""
        reached = threading.Event()
        self.put(reached.set)
        reached.wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.put(None)
        if self.thread is not None:
            self.thread.join()

    def _run(self) -> None:
        for function in iter(self._queue.get, None):
            try:
                function()
            except BaseException:
                _log.exception("a future's callback has failed")
            del function  # It holds a future, and that its result.


class OpenTask(Protocol):
    """A task that is still being filled. It is sent when it is due, or before any later one."""

    due: float

    def send(self) -> None: ...


class ServedSession(Protocol):
    opened: JobHandle | None  # its job, if it has one yet
    open_task: OpenTask | None

    def handle(self, event: Message) -> None: ...

    def send_open_task(self) -> None: ...

    def finish(self, reason: str) -> None: ...


class EventThread(threading.Thread):
    """Serves the sessions of one client, and closes the client when the last has finished."""

    def __init__(self, client: Client, has_other_hosts: bool) -> None:
        super().__init__(name="jobmesh-cluster", daemon=True)
        self.client, self.has_other_hosts = client, has_other_hosts
        self.lock = threading.RLock()
        self.sessions: set[ServedSession] = set()
        self._dismissed: list[ServedSession] = []
        self.ended = False
        self.callbacks = CallbackThread()
        self._by_job: dict[object, ServedSession] = {}  # by its id and by its token

    def is_current(self) -> bool:
        """Whether this is one of its threads, which must not wait for its end."""
        return threading.current_thread() in (self, self.callbacks.thread)

    def call_back(self, function: Callable[[], object]) -> None:
        """A program's own thread runs the callbacks that it sets off, as with the standard futures."""
        if threading.current_thread() is self:
            self.callbacks.put(function)
        else:
            function()

    def dismiss(self, session: ServedSession) -> None:
        """Finishes a session that has no job, and so will hear of no end."""
        self._dismissed.append(session)
        self.client.wake()

    def run(self) -> None:
        reason = "the cluster was shut down"
        try:
            while not self.ended:
                for event in self.client.next_events(self._send_due_tasks()):
                    self._route(event)
                while self._dismissed:
                    self._finish(self._dismissed.pop(), reason)
        except BaseException as error:  # Every unfinished future fails with it.
            reason = str(error) if isinstance(error, JobmeshError) else f"the cluster's thread has failed: {error!r}"
        finally:
            for session in list(self.sessions):
                self._finish(session, reason)
            self.client.close()
            self.callbacks.close()

    def _send_due_tasks(self) -> float | None:
        """Returns the seconds until the next is due."""
        waits = []
        for session in list(self.sessions):
            if (task := session.open_task) is not None:
                if (seconds := task.due - time.monotonic()) > 0:
                    waits.append(seconds)
                else:
                    session.send_open_task()
        return min(waits, default=None)

    def _route(self, event: Message) -> None:
        if isinstance(event, c.Notice):
            if event.cause == INITIALIZER_FAILED:  # Logged where the standard executors log it.
                logging.getLogger("concurrent.futures").critical("%s", event.text)
            else:
                _log.warning("%s", event.text)
            return
        job = event[0]  # Every other event begins with its job's id or token.
        if job not in self._by_job:
            with self.lock:
                self._by_job = {key: s for s in self.sessions if s.opened for key in (s.opened.id, s.opened.token)}
        if (session := self._by_job.get(job)) is None:
            return
        if isinstance(event, c.Finished):
            self._finish(session, f"the cluster's job has ended: {event.reason or 'its client was away too long'}")
        elif isinstance(event, c.Refused):
            assert session.opened is not None
            session.opened.cancel()
            self._finish(session, event.reason)
        else:
            session.handle(event)

    def _finish(self, session: ServedSession, reason: str) -> None:
        with self.lock:
            self.sessions.remove(session)
            self.ended = not self.sessions
            self._by_job = {}
        session.finish(reason)
