"""A chunk of submitted calls, each of which is a future that can be cancelled or killed by itself.

The calls that it gives back go again singly. So to get one call out of it, all that have not started are called back.
"""

import marshal
import threading
import time
from collections.abc import Sequence
from typing import Any

from jobmesh.cluster.call import Call
from jobmesh.cluster.call_spec import CallSpec
from jobmesh.cluster.chunk import MOST_BYTES, Chunk, Outcome
from jobmesh.cluster.errors import CallKilled
from jobmesh.frontend.futures.session import JobSession
from jobmesh.protocols import calls
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import CANCELLED, Result

OPEN_SECONDS = 0.002  # at most: a chunk goes as soon as it is full or waited for, or the backlog has gone
YIELD_SECONDS = 5.0  # well past the time in which a running chunk ends, or gives up all but its running call


class SubmitChunk(Chunk[Call[Any]]):
    def __init__(self, session: JobSession, spec: CallSpec, owner: object) -> None:
        super().__init__(owner, [], spec.sizer)
        self._session, self.spec = session, spec
        self.due = time.monotonic() + OPEN_SECONDS
        self._room = MOST_BYTES
        self._being_cancelled: set[Call[Any]] = set()
        self._recalled = self._halted = False
        self._narrowed = threading.Event()  # to one running call, or none
        spec.unfinished_chunks += 1

    # Under the session's lock.

    def add(self, call: Call[Any], arguments: bytes) -> None:
        call.spec, call.chunk, call.payload = self.spec, self, arguments
        self.items.append(call)
        self._room -= len(arguments)
        if self._room <= 0 or len(self.items) >= self._sizer.size:
            self._session.send_open_task()

    def send(self) -> None:
        spec, arguments = self.spec, [call.payload for call in self.items]
        payload = marshal.dumps((calls.NUMBERED_CHUNK, spec.header, arguments))
        self._session.halt_hooks[self._halt] = self.owner
        self._session.add(self, spec.profile, payload, spec.blob_numbers, accepted=True, numbers=len(arguments) or 1)

    # In any thread.

    def withdraw(self, call: Call[Any]) -> None:
        """Blocks until the call is cancelled, or is known to have started."""
        self._being_cancelled.add(call)
        self._recalled = True
        try:
            self._session.send_open_task()
            # If the chunk is withdrawn, it ends as cancelled, and gives its calls back then.
            withdrawn = not self.has_started and self._session.job.withdraw([self.number])
            self._narrowed.wait(None if withdrawn else YIELD_SECONDS)
        except JobmeshError:  # The cluster has ended, and fails the call.
            pass
        finally:
            self._being_cancelled.discard(call)

    def stop_call(self) -> None:
        """A running chunk is left alone until it is known which of its calls would be hit."""
        self._session.send_open_task()
        with self._session.lock:
            if self._narrowed.is_set():
                self._stop_running_call()
            elif not (self.has_started or self._recalled):
                self._recalled = True
                self._session.withdraw_later([self.number])

    def _stop_running_call(self) -> None:
        for call in list(self.items):
            if call.stop_grace is not None:
                self._session.job.cancel([self.number], call.stop_grace)

    def _halt(self) -> None:
        self._halted = True

    # From the session.

    def started(self, node: str) -> None:
        super().started(node)
        if self.items:
            self.items[0].started(node)

    def restarted(self, reason: str) -> None:
        """The second attempt might wait long for a node, and meanwhile no call could be killed."""
        super().restarted(reason)
        self._session.job.cancel([self.number], 0)

    def ended(self, result: Result) -> None:
        super().ended(result)
        self._close()

    def withdrawn(self) -> None:
        self._keep_only(0)
        self._close()

    def failed(self, error: BaseException) -> None:
        self._settle([error] * len(self.items))
        self._close()

    def _close(self) -> None:
        self._narrowed.set()
        with self._session.lock:
            self.spec.unfinished_chunks -= 1
            self._session.halt_hooks.pop(self._halt, None)

    def _yielded(self) -> None:
        super()._yielded()
        self.started(self.node)
        with self._session.lock:
            self._narrowed.set()
            self._stop_running_call()

    def _blame(self, result: Result) -> None:
        """Not if the chunk was cancelled only so that its calls could go singly."""
        was_called_back = self._was_restarted or (self._recalled and not self.has_started)
        if result.outcome != CANCELLED or self._halted or not was_called_back:
            super()._blame(result)

    def _deliver(self, items: list[Call[Any]], outcomes: Sequence[Outcome]) -> None:
        for call, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                call.failed(outcome)
            else:
                call.take_record(outcome, self.node)

    def _give_back(self, items: list[Call[Any]]) -> None:
        spec = self.spec.ahead() if self.node else self.spec
        for call in items:
            if self._was_restarted:  # It may have run on the node that was lost, and so cannot be cancelled.
                call.started(self.node)
            if call.stop_grace is not None:
                call.failed(CallKilled("the call was killed"))
            elif (self._halted or call in self._being_cancelled) and not call.running():
                call.withdrawn()
            else:
                call.send_again(spec)
