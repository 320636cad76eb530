"""One job as its caller sees it: the unfinished tasks, and how the job is shut down."""

import contextlib
import os
import queue
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Protocol

from jobmesh.controller.client.client import JobHandle
from jobmesh.frontend.follower import JobListener
from jobmesh.frontend.futures.event_thread import EventThread, OpenTask
from jobmesh.frontend.futures.relay import Relay
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.agent_messages import JobOutput, Output
from jobmesh.protocols.messages.tasks import CANCELLED, FILES, UNFIT, JobSpec, Result
from jobmesh.protocols.messages.views import NodeView
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

if TYPE_CHECKING:
    from jobmesh.frontend.staging import Staged, Stager

NODES_SECONDS = 2.0
START_UP_SECONDS = 5.0
KILL_SECONDS = STOP_GRACE_SECONDS + 1


class BrokenCluster(JobmeshError, BrokenProcessPool):
    """The cluster can run nothing more."""


class PendingTask(Protocol):
    """What stands for one task in the caller."""

    number: int
    owner: object  # the executor that took it

    def running(self) -> bool: ...

    def started(self, node: str) -> None: ...

    def received(self, stream: int, data: bytes) -> None: ...

    def restarted(self, reason: str) -> None: ...

    def ended(self, result: Result) -> None: ...

    def withdrawn(self) -> None: ...

    def set_exception(self, exception: BaseException) -> None: ...


class JobSession(JobListener):
    def __init__(self, events: EventThread, spec: JobSpec) -> None:
        self.events, self.client = events, events.client
        self.is_standing = not self.client.connection.in_process
        self.is_watched = self.is_standing  # whether a history or a dashboard shows its tasks
        self.inherited = False  # from the parent, across fork()
        self.closed = False
        self.failure = ""
        self.halt_hooks: dict[Callable[[], object], object] = {}  # how to halt what may send more, and its owner
        self.open_task: OpenTask | None = None
        self.on_finish: list[Callable[[], object]] = []
        self.lock = threading.RLock()
        self.pending: dict[int, PendingTask] = {}
        self._progress = threading.Condition(self.lock)
        self._withdrawing: dict[int, Result | None] = {}  # with the result, if it came before the answer
        self._set_up_output: defaultdict[str, Relay] = defaultdict(Relay)  # by node
        self._stager: Stager | None = None
        self._nodes: Sequence[NodeView] = ()
        self._nodes_stale_at = 0.0
        self._spec = spec
        self._last_number = 0
        self._recounts: dict[int, tuple[Counter[str], list[int]]] = {}  # that have yet to be sent, by profile
        self._sealed = False
        self._begun = threading.Event()  # set when a task has started or ended
        self._finished = threading.Event()
        self._opened_at = time.monotonic()
        with events.lock:
            if events.ended:
                raise RuntimeError("cannot schedule new futures after shutdown")
            # A standing controller would list an empty job for a cluster that is used only through its groups.
            # An embedded one tells only clients that have a job about its nodes.
            self.opened = None if self.is_standing else self.client.open(spec)
            events.sessions.add(self)
        _sessions.add(self)

    @property
    def job(self) -> JobHandle:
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
        self,
        task: PendingTask,
        profile: int,
        payload: bytes,
        blobs: Sequence[int],
        accepted: bool = False,
        numbers: int = 1,
        staged: "Staged | None" = None,
    ) -> None:
        """What was `accepted` before a shutdown may still be added. A task may use up several `numbers`."""
        with self.lock:
            if self._sealed or (not accepted and (self.closed or self.failure)):
                self.check_open()
            if self.open_task is not None:
                self.send_open_task()
            task.number = self._last_number + 1
            self._last_number += numbers
            self.pending[task.number] = task
            if staged is not None:
                self.stager().track(task.number, staged)
            self.job.add(task.number, profile, payload, blobs)

    def keep_for_retry(self, blobs: Sequence[int]) -> None:
        if self.is_standing:
            self.job.kept_blobs.update(blobs)

    def recount(self, profile: int, not_retried: int | None = None, **changes: int) -> None:
        """Corrects the controller's counts of the job, and names a task that `jobmesh retry` is to leave out."""
        if self.is_watched:
            with self.lock:
                counts, tasks = self._recounts.setdefault(profile, (Counter(), []))
                counts.update(changes)
                if not_retried is not None:
                    tasks.append(not_retried)

    def send_recounts(self) -> None:
        with self.lock:
            # The garbage collector may abandon a map, and so add to them, at any moment.
            recounts, self._recounts = self._recounts, {}
            for profile, (counts, not_retried) in recounts.items():
                if not_retried or any(counts.values()):
                    self.job.recount(c.Recount(profile, **counts, not_retried=not_retried))

    def send_open_task(self) -> None:
        with self.lock:
            task, self.open_task = self.open_task, None
            if task is not None:
                task.send()

    def stager(self) -> "Stager":
        from jobmesh.frontend.staging import Stager

        with self.lock:
            if self._stager is None:
                self._stager = Stager(self.job, cleanup=True, for_retries=self.is_standing)
                self.on_finish.append(self._stager.close)
            return self._stager

    def recent_nodes(self) -> Sequence[NodeView]:
        """For the event thread, which must not wait long: the answer may be behind events that it has yet to read."""
        if time.monotonic() > self._nodes_stale_at:
            answers: queue.SimpleQueue[Sequence[NodeView] | JobmeshError] = queue.SimpleQueue()
            self.client.ask_later(requests.ListNodes(settled=NODES_SECONDS / 2), answers.put)
            with contextlib.suppress(queue.Empty):
                answer = answers.get(timeout=NODES_SECONDS)
                self._nodes = () if isinstance(answer, JobmeshError) else answer
            self._nodes_stale_at = time.monotonic() + NODES_SECONDS
        return self._nodes

    def unfinished(self, owner: object = None) -> list[PendingTask]:
        self.send_open_task()
        return [task for task in list(self.pending.values()) if owner is None or task.owner is owner]

    def cancel_unstarted(self, owner: object = None) -> None:
        self._halt_senders(owner)
        self.withdraw([task.number for task in self.unfinished(owner) if not task.running()])

    def stop(self, owner: object, grace: float) -> None:
        self._halt_senders(owner)
        if numbers := [task.number for task in self.unfinished(owner)]:
            self.job.cancel(numbers, grace)

    def _halt_senders(self, owner: object = None) -> None:
        self.send_open_task()
        for halt, its_owner in list(self.halt_hooks.items()):
            if owner is None or its_owner is owner:
                halt()

    def withdraw(self, wanted: Sequence[int]) -> None:
        """Blocks. Those of the tasks that have never started are cancelled."""
        if self.inherited:
            return
        with self.lock:
            asked = {n: task for n in wanted if (task := self.pending.get(n)) and n not in self._withdrawing}
            self._withdrawing.update(dict.fromkeys(asked))
        numbers: set[int] = set()
        try:
            numbers.update(self.job.withdraw(list(asked)) if asked else ())
        except JobmeshError:  # The job has ended, and that fails them.
            pass
        finally:
            for number, task in asked.items():
                self._settle_withdrawal(task, number, number in numbers)
            self._after_ends()

    def withdraw_later(self, numbers: Sequence[int]) -> None:
        """Never blocks. Those that have not started end as cancelled."""
        self.client.ask_later(requests.WithdrawTasks(self.job.token, tasks=numbers))

    def _settle_withdrawal(self, task: PendingTask, number: int, succeeded: bool) -> None:
        with self.lock:
            result = self._withdrawing.pop(number)
            still_ours = (succeeded or result) and self.pending.pop(number, None)
        if still_ours and succeeded:
            task.withdrawn()
        elif still_ours and result:
            task.ended(result)

    def wait_for(self, owner: object) -> None:
        if self.events.is_current():
            return
        with self._progress:
            while tasks := self.unfinished(owner):
                for task in tasks:
                    while task.number in self.pending:
                        self._progress.wait()
        self.events.callbacks.wait()

    def shutdown(self, wait: bool, cancel_futures: bool = False, grace: float | None = None) -> None:
        """Given a `grace`, it stops the tasks."""
        if self.inherited:
            return
        self.closed = True
        self.send_open_task()
        if grace is not None and self.opened:
            self._halt_senders()
            self._sealed = True
            self.job.cancel(grace=grace)
        elif cancel_futures:
            if wait and self.pending:
                # A pool's first calls are running by the time it can be shut down, and programs count on that.
                self._begun.wait(self._opened_at + START_UP_SECONDS - time.monotonic())
            self.cancel_unstarted()
        self._after_ends()
        if wait and not self.events.is_current():
            if grace is not None and not self._finished.wait(KILL_SECONDS):
                self.client.close()  # A node is silent. Its agent kills the tasks once it finds us gone.
            self._finished.wait()
            if self.events.ended:
                self.events.join()

    def _after_ends(self) -> None:
        """Sends what has waited for tasks to end, and wakes those who wait for them."""
        with self.lock:
            if self.open_task is not None and not self.pending:
                self.send_open_task()
            if self.is_watched:
                self.send_recounts()
            # Not before: a chunk that ends early leaves items to be sent again.
            if self.closed and not (self.pending or self._sealed):
                self._sealed = True
                if self.opened is not None:
                    self.opened.seal()
                else:
                    self.events.dismiss(self)
            self._progress.notify_all()

    # On the event thread. `jobmesh retry` may run a task that is no longer pending, of which only the files matter.

    def on_started(self, event: c.Started) -> None:
        if not self._begun.is_set():
            self._begun.set()
        for number in event.tasks:
            if (task := self.pending.get(number)) is not None:
                task.started(event.node)

    def on_output(self, event: Output) -> None:
        if event.stream == FILES:
            self.stager().received(event)
        elif (task := self.pending.get(event.task)) is not None:
            task.received(event.stream, event.data)

    def on_restarted(self, event: c.Restarted) -> None:
        if self._stager is not None:
            self._stager.reopen(event.task)
            self._stager.restarted(event.task)
        if (task := self.pending.get(event.task)) is not None:
            task.restarted(event.reason)

    def on_ended(self, event: c.Ended) -> None:
        if not self._begun.is_set():
            self._begun.set()
        for result in event.results:
            if self._stager is not None:
                result = self._stager.ended(result)
            task = self.pending.get(result.task)
            if task is None or (result.outcome == CANCELLED and self._is_left_to_withdrawer(result)):
                continue
            if result.cause == UNFIT and all(node["state"] == "benched" for node in self.recent_nodes()):
                self.failure = result.reason
            task.ended(result)
            self.pending.pop(result.task, None)
        self._after_ends()

    def on_job_output(self, event: JobOutput) -> None:
        self._set_up_output[event.node].feed(event.node, event.stream, event.data)

    def _is_left_to_withdrawer(self, result: Result) -> bool:
        with self.lock:
            if result.task in self._withdrawing:
                self._withdrawing[result.task] = result
                return True
            return result.task not in self.pending

    def finish(self, reason: str) -> None:
        with self.lock:
            self.send_open_task()
            if not (self.failure or self.closed):
                self.failure = reason
            self._sealed = True
        for task in self.unfinished():
            task.set_exception(BrokenCluster(reason))
        self.pending.clear()
        while self.on_finish:
            self.on_finish.pop()()
        for node, relay in self._set_up_output.items():
            relay.flush(node)
        self._after_ends()
        self._begun.set()
        self.events.callbacks.put(self._finished.set)


_sessions: "weakref.WeakSet[JobSession]" = weakref.WeakSet()


def _finish_at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    sessions = list(_sessions)
    try:
        for session in sessions:
            session.shutdown(wait=True, grace=STOP_GRACE_SECONDS if interrupted else None)
    except KeyboardInterrupt:
        for session in sessions:
            session.shutdown(wait=True, grace=STOP_GRACE_SECONDS)


def _mark_inherited() -> None:
    for session in _sessions:
        session.inherited = True


# As the standard executors do: `atexit` would come too late for threads that wait on a future.
getattr(threading, "_register_atexit")(_finish_at_exit)  # noqa: B009
os.register_at_fork(after_in_child=_mark_inherited)
