"""A cluster's job, with its unfinished tasks."""

import logging
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from jobmesh.cluster.errors import BrokenCluster
from jobmesh.frontend.futures.item_counts import Recounts
from jobmesh.frontend.futures.relay import relay
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import JobOutput, Output
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import CANCELLED, FILES, STOP_GRACE_SECONDS, UNFIT, JobSpec, Result

if TYPE_CHECKING:
    from jobmesh.cluster.submit_chunk import Batch
    from jobmesh.controller.client.client import JobHandle
    from jobmesh.frontend.futures.event_thread import Pump
    from jobmesh.frontend.staging import Stager

NODES_SECONDS = 2.0
START_UP_SECONDS = 5.0
KILL_SECONDS = STOP_GRACE_SECONDS + 1
_log = logging.getLogger("jobmesh")


class Work(Protocol):
    """What stands for one task in the caller."""

    number: int
    owner: object  # the executor that took it

    def running(self) -> bool: ...

    def started(self, node: str) -> None: ...

    def received(self, stream: int, data: bytes) -> None: ...

    def restarted(self, reason: str) -> None: ...

    def ended(self, result: Result) -> None: ...

    def withdrawn(self) -> None: ...

    def failed(self, error: BaseException) -> None: ...


class Session:
    def __init__(self, pump: "Pump", spec: JobSpec) -> None:
        self.pump, self.client = pump, pump.client
        self.is_standing = not self.client.connection.in_process
        # Calls are then named by their function. That takes a profile each, which gives up their order.
        self.is_watched = self.is_standing
        self.inherited = False  # from the parent, across fork()
        self.closed = False
        self.failure = ""
        self.feeders: dict[Callable[[], object], object] = {}  # how to halt what may send more, and its owner
        self.batch: Batch | None = None  # that is being filled
        self.on_finish: list[Callable[[], object]] = []
        self.lock = threading.RLock()
        self.pending: dict[int, Work] = {}
        self._progress = threading.Condition(self.lock)
        self._withdrawing: dict[int, Result | None] = {}  # with the result, if it came before the answer
        self._job_output: dict[tuple[str, int], bytearray] = {}
        self._stager: Stager | None = None
        self._nodes: tuple[float, Sequence[dict[str, Any]]] = 0.0, ()  # and until when they count as recent
        self._count = 0
        self._recounts = Recounts()
        self._sealed = False
        self._begun, self._finished = threading.Event(), threading.Event()
        self._opened_at = time.monotonic()
        with pump.lock:
            if pump.ended:
                raise RuntimeError("cannot schedule new futures after shutdown")
            pump.sessions.add(self)
            # A standing controller would list an empty job for a cluster that is used only through its groups.
            # An embedded one tells only clients that have a job about its nodes.
            self._spec, self.opened = spec, None if self.is_standing else self.client.open(spec)
        _sessions.add(self)

    @property
    def job(self) -> "JobHandle":
        if self.opened is None:
            with self.lock:
                if self.opened is None:
                    if self._sealed:
                        self.check_open()
                    self.opened = self.client.open(self._spec)
        return self.opened

    def check_process(self) -> None:
        if self.inherited:
            raise RuntimeError("this work was submitted before fork(), and only the parent can wait for it")

    def check_open(self) -> None:
        if self.failure:
            raise BrokenCluster(self.failure)
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(
        self, work: Work, profile: int, payload: bytes, blobs: Sequence[int], accepted: bool = False, numbers: int = 1
    ) -> None:
        """Work that was `accepted` before a shutdown may still be added. It may use up several `numbers`."""
        with self.lock:
            if self._sealed or (not accepted and (self.closed or self.failure)):
                self.check_open()
            if self.batch is not None:
                self.send_batch()
            work.number, self._count = self._count + 1, self._count + numbers
            self.pending[work.number] = work
            self.job.add(work.number, profile, payload, blobs)

    def keep_for_retry(self, blobs: Sequence[int]) -> None:
        if self.is_standing:
            self.job.kept_blobs.update(blobs)

    def recount(self, profile: int, not_retried: int | None = None, **changes: int) -> None:
        if self.is_watched:
            with self.lock:
                self._recounts.add(profile, changes, not_retried)

    def send_recounts(self) -> None:
        with self.lock:
            for step in self._recounts.take():
                self.job.recount(step)

    def send_batch(self) -> None:
        with self.lock:
            batch, self.batch = self.batch, None
            if batch is not None:
                batch.send()

    def send_due_batch(self) -> float:
        """Returns the seconds until it is due."""
        with self.lock:
            seconds = 0.0 if self.batch is None else max(0.0, self.batch.due - time.monotonic())
            if not seconds:
                self.send_batch()
            return seconds

    def stager(self) -> "Stager":
        from jobmesh.frontend.staging import Stager

        with self.lock:
            if self._stager is None:
                self._stager = Stager(self.job, cleanup=True, for_retries=self.is_standing)
                self.on_finish.append(self._stager.close)
            return self._stager

    def recent_nodes(self) -> Sequence[dict[str, Any]]:
        """For the pump's thread, which must not wait long: the answer may be behind events that it has yet to read."""
        if time.monotonic() > self._nodes[0]:
            answers: queue.SimpleQueue[c.Answer] = queue.SimpleQueue()
            self.client.ask_later("nodes", {"settled": NODES_SECONDS / 2}, answers.put)
            try:
                found = answers.get(timeout=NODES_SECONDS).value or ()
            except queue.Empty:
                found = self._nodes[1]
            self._nodes = time.monotonic() + NODES_SECONDS, found
        return self._nodes[1]

    def notice(self, text: str) -> None:
        _log.warning("%s", text)

    def unfinished(self, owner: object = None) -> list[Work]:
        self.send_batch()
        return [work for work in list(self.pending.values()) if owner is None or work.owner is owner]

    def cancel_unstarted(self, owner: object = None) -> None:
        self._halt_feeders(owner)
        self.withdraw([work for work in self.unfinished(owner) if not work.running()])

    def stop(self, owner: object, grace: float) -> None:
        self._halt_feeders(owner)
        if numbers := [work.number for work in self.unfinished(owner)]:
            self.job.cancel(numbers, grace)

    def _halt_feeders(self, owner: object = None) -> None:
        self.send_batch()
        for halt, its_owner in list(self.feeders.items()):
            if owner is None or its_owner is owner:
                halt()

    def withdraw(self, works: Sequence[Any]) -> None:
        if self.inherited:
            return
        with self.lock:
            asked = {w.number: w for w in works if w.number in self.pending and w.number not in self._withdrawing}
            self._withdrawing.update(dict.fromkeys(asked))
        numbers: set[int] = set()
        try:
            numbers.update(self.job.withdraw(list(asked)) if asked else ())
        except JobmeshError:
            pass
        finally:
            for number, work in asked.items():
                self._settle_withdrawal(work, number, number in numbers)
            self._take_stock()

    def withdraw_later(self, numbers: Sequence[int]) -> None:
        """Never blocks. Those that have not started end as cancelled."""
        self.client.ask_later("withdraw", {"job": self.job.token, "tasks": numbers})

    def _settle_withdrawal(self, work: Work, number: int, succeeded: bool) -> None:
        with self.lock:
            result = self._withdrawing.pop(number)
            still_ours = (succeeded or result) and self.pending.pop(number, None)
        if still_ours and succeeded:
            work.withdrawn()
        elif still_ours and result:
            work.ended(result)

    def wait_for(self, owner: object) -> None:
        if self.pump.is_current():
            return
        with self._progress:
            while works := self.unfinished(owner):
                for work in works:
                    while work.number in self.pending:
                        self._progress.wait()
        self.pump.callbacks.wait()

    def shutdown(self, wait: bool, cancel_futures: bool = False, grace: float | None = None) -> None:
        """Given a `grace`, it stops the tasks."""
        if self.inherited:
            return
        self.closed = True
        self.send_batch()
        if grace is not None and self.opened:
            self._halt_feeders()
            self._sealed = True
            self.job.cancel(grace=grace)
        elif cancel_futures:
            if wait and self.pending:
                # A pool's first calls are running by the time it can be shut down, and programs count on that.
                self._begun.wait(self._opened_at + START_UP_SECONDS - time.monotonic())
            self.cancel_unstarted()
        self._take_stock()
        if wait and not self.pump.is_current():
            if grace is not None and not self._finished.wait(KILL_SECONDS):
                self.client.close()  # A node is silent. Its agent kills the tasks once it finds us gone.
            self._finished.wait()
            self.pump.join_if_ended()

    def _take_stock(self) -> None:
        with self.lock:
            if not self.pending:
                self.send_batch()
            if self.is_watched:
                self.send_recounts()
            # Not before: a chunk that ends early leaves items to be sent again.
            if self.closed and not (self.pending or self._sealed):
                self._sealed = True
                self.opened.seal() if self.opened else self.pump.dismiss(self)
            self._progress.notify_all()

    # On the pump's thread.

    def handle(self, event: Message) -> None:
        pending = self.pending
        if not (self._begun.is_set() or isinstance(event, JobOutput)):
            self._begun.set()
        if isinstance(event, c.Ended):
            for result in event.results:
                if (work := pending.get(result.task)) is None:
                    self._handle_retry(result)
                    continue
                if result.outcome == CANCELLED and self._is_left_to_withdrawer(result):
                    continue
                if result.cause == UNFIT and self._all_benched():
                    self.failure = result.reason
                work.ended(result)
                pending.pop(result.task, None)
            self._take_stock()
        elif isinstance(event, c.Started):
            for number in event.tasks:
                if (work := pending.get(number)) is not None:
                    work.started(event.node)
        elif isinstance(event, Output | c.Restarted) and event.task not in pending:
            self._handle_retry(event)
        elif isinstance(event, Output):
            pending[event.task].received(event.stream, event.data)
        elif isinstance(event, c.Restarted):
            pending[event.task].restarted(event.reason)
        elif isinstance(event, JobOutput):
            held = self._job_output.setdefault((event.node, event.stream), bytearray())
            relay(event.node, event.stream, held, event.data)

    def _handle_retry(self, event: Output | c.Restarted | Result) -> None:
        """`jobmesh retry` may run a task again whose future has long been done. Only its files still matter."""
        if self._stager is None:
            return
        if isinstance(event, c.Restarted):
            self._stager.reopen(event.task)
            self._stager.restarted(event.task)
        elif isinstance(event, Result):
            self._stager.ended(event)
        elif event.stream == FILES:
            self._stager.received(event)

    def _all_benched(self) -> bool:
        return all(node["state"] == "benched" for node in self.recent_nodes())

    def _is_left_to_withdrawer(self, result: Result) -> bool:
        with self.lock:
            if result.task in self._withdrawing:
                self._withdrawing[result.task] = result
                return True
            return result.task not in self.pending

    def finish(self, reason: str) -> None:
        with self.lock:
            self.send_batch()
            self.failure = self.failure or ("" if self.closed else reason)
            self._sealed = True
        for work in self.unfinished():
            work.failed(BrokenCluster(reason))
        self.pending.clear()
        while self.on_finish:
            self.on_finish.pop()()
        for (node, stream), held in self._job_output.items():
            relay(node, stream, held, final=True)
        self._take_stock()
        self._begun.set()
        self.pump.callbacks.put(self._finished.set)


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _finish_at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    sessions = list(_sessions)
    try:
        for session in sessions:
            session.shutdown(wait=True, grace=STOP_GRACE_SECONDS if interrupted else None)
    except KeyboardInterrupt:
        for session in sessions:
            session.shutdown(wait=True, grace=STOP_GRACE_SECONDS)


def _disown() -> None:
    for session in _sessions:
        session.inherited = True


# As the standard executors do: `atexit` would come too late for threads that wait on a future.
getattr(threading, "_register_atexit")(_finish_at_exit)  # noqa: B009
os.register_at_fork(after_in_child=_disown)
