"""How `submit` sends a call: as a task of its own, or behind a backlog of quick calls, together with its like.

A batch runs as `map`'s chunks do, and each call in it still has its own outcome. Calls that it never started,
because one before them crashed or turned out slow, or because the program wants one of them back, go again singly.
"""

import copy
import marshal
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jobmesh.cluster.call import Call, Streams, failure
from jobmesh.cluster.errors import CallKilled
from jobmesh.protocols import calls
from jobmesh.protocols.calls import records
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, INLINE_BYTES, LOST, RAISED, VALUE, Result

if TYPE_CHECKING:
    from jobmesh.cluster.headers import Head
    from jobmesh.cluster.submitter import Submitter
    from jobmesh.frontend.futures.blobs import Blob
    from jobmesh.frontend.futures.options import Options
    from jobmesh.protocols.calls.script_state import Parcel

QUICK_SECONDS = 0.0002
BACKLOG = 8  # unfinished tasks
BATCH_SECONDS, MOST_CALLS, MOST_BYTES = 0.01, 1024, 4 * INLINE_BYTES
HOLD_SECONDS = 0.002  # at most: a batch goes as soon as it is full or waited for, or the backlog has gone
YIELD_SECONDS = 5.0  # well past the time in which a running batch ends, or gives up all but its running call


class Route:
    """What the calls of one function under one profile share."""

    def __init__(self, submitter: "Submitter", head: "Head", profile: int, options: "Options") -> None:
        self.submitter, self.session, self.profile = submitter, submitter.session, profile
        self.head, self.blobs, self.numbers = head.value, head.blobs, head.numbers
        self._versions = head.versions  # which workers keep while a call may ask for them
        self.pace = float("inf")  # seconds for a call
        self.batches = 0  # unfinished
        self._cpus = options.cpus
        # A history shows each call, and one node may have one slot, which keeps calls in order.
        is_watched = self.session.is_watched
        self._may_batch = not (
            is_watched or options.node or options.is_per_task or submitter.preparation.calls_per_worker
        )

    def send(self, call: Call[Any], parcel: "Parcel", blobs: Sequence["Blob"]) -> None:
        session = self.session
        if (
            self.pace < QUICK_SECONDS
            and (self.batches or len(session.pending) >= BACKLOG)
            and type(parcel) is bytes
            and self._may_batch
            and self.submitter.slots() >= 2 * self._cpus
        ):
            call.order, call.payload = self, parcel
            with session.lock:
                if session.closed or session.failure:
                    session.check_open()
                batch = session.batch
                if batch is None or batch.route is not self or batch.owner is not call.owner:
                    session.send_batch()
                    batch = session.batch = Batch(self, call.owner)
                    session.client.wake()
                batch.add(call)
            return
        route = self
        if blobs:
            route = copy.copy(self)
            route.blobs, route.numbers = (*self.blobs, *blobs), (*self.numbers, *(blob.number for blob in blobs))
        call.order, call.payload = route, self.payload(parcel)
        session.add(call, self.profile, call.payload, route.numbers)

    def payload(self, parcel: "Parcel") -> bytes:
        return marshal.dumps((calls.SINGLE, self.head, parcel))

    def note_pace(self, seconds: float) -> None:
        self.pace = max(seconds, min(self.pace, 1.0) / 4)

    def avoiding(self, node: str) -> "Route | None":
        profile = self.submitter.avoiding(self.profile, node)
        return None if profile is None else self._under(profile)

    def ahead(self) -> "Route":
        """For calls whose turn had come."""
        return self._under(self.submitter.ahead_of(self.profile))

    def _under(self, profile: int) -> "Route":
        route = copy.copy(self)
        route.profile = profile
        return route


class Batch(Streams):
    number = 0

    def __init__(self, route: Route, owner: object) -> None:
        self.route, self.owner, self._session = route, owner, route.session
        self.due = time.monotonic() + HOLD_SECONDS
        self._calls: deque[Call[Any]] = deque()  # those still without an outcome
        self._most, self._room = min(MOST_CALLS, BATCH_SECONDS / (route.pace + 1e-7)), MOST_BYTES
        self._recorded = 0
        self._has_started = self._was_restarted = self._recalled = self._halted = False
        self._narrowed = threading.Event()  # to one running call, or none
        route.batches += 1

    # Under the session's lock.

    def add(self, call: Call[Any]) -> None:
        call.batch = self
        self._calls.append(call)
        self._room -= len(call.payload)
        if self._room <= 0 or len(self._calls) >= self._most:
            self._session.send_batch()

    def send(self) -> None:
        route, parcels = self.route, [call.payload for call in self._calls]
        payload = marshal.dumps((calls.BATCH, route.head, parcels))
        self._session.feeders[self._halt] = self.owner
        self._session.add(self, route.profile, payload, route.numbers, accepted=True, numbers=len(parcels) or 1)

    # In any thread.

    def withdraw(self, call: Call[Any]) -> None:
        """Blocks until the call is cancelled, or is known to have started."""
        call.unwanted = self._recalled = True
        try:
            self._session.send_batch()
            # If it is withdrawn, it ends as cancelled, and gives its calls back then.
            withdrawn = not self._has_started and self._session.job.withdraw([self.number])
            self._narrowed.wait(None if withdrawn else YIELD_SECONDS)
        except JobmeshError:  # The cluster has ended, and fails the call.
            pass
        finally:
            call.unwanted = False

    def stop(self, call: Call[Any]) -> None:
        """A running batch is left alone until it is known which of its calls would be hit."""
        self._session.send_batch()
        with self._session.lock:
            if self._narrowed.is_set():
                self._stop_running_call()
            elif not (self._has_started or self._recalled):
                self._recalled = True
                self._session.withdraw_later([self.number])

    def _stop_running_call(self) -> None:
        for call in list(self._calls):
            if call.grace is not None:
                self._session.job.cancel([self.number], call.grace)

    def _halt(self) -> None:
        self._halted = True

    # From the session.

    def running(self) -> bool:
        return self._has_started

    def started(self, node: str) -> None:
        self.node, self._has_started = node, True
        if self._calls:
            self._calls[0].started(node)

    def restarted(self, reason: str) -> None:
        """A second attempt would run none of the calls, and might wait long for a node before giving them back."""
        self.close_streams()
        self._was_restarted = True
        self._session.job.cancel([self.number], 0)

    def received(self, stream: int, data: bytes) -> None:
        super().received(stream, data)
        if stream == VALUE:
            assert self._held is not None
            self._take(self._held[VALUE])

    def _take(self, value: bytearray) -> None:
        for record in records.take_records(value):
            if record is not None:
                self._recorded += 1
                self._calls.popleft().recorded(record, self.node)
                continue
            self.route.note_pace(calls.CHUNK_BUDGET_SECONDS)
            self._give_back(keep=1)
            self.started(self.node)
            with self._session.lock:
                self._narrowed.set()
                self._stop_running_call()

    def ended(self, result: Result) -> None:
        self.node = result.node
        self._was_restarted |= result.attempts > 1
        value = self.close_streams()
        value += result.value
        self._take(value)
        if result.succeeded or result.cause == RAISED:
            self.route.note_pace(result.seconds / (self._recorded or 1))
        elif result.outcome != CANCELLED or not self._was_called_off():
            # A crash is the fault of the call that was running. These are the fault of none.
            count = len(self._calls) if result.outcome in (BROKEN, LOST, CANCELLED) else min(1, len(self._calls))
            for _ in range(count):
                self._calls.popleft().failed(failure(result))
        self.withdrawn()

    def _was_called_off(self) -> bool:
        """Whether it was cancelled only so that its calls could go singly."""
        return not self._halted and (self._was_restarted or (self._recalled and not self._has_started))

    def withdrawn(self) -> None:
        self._give_back()
        self._narrowed.set()
        with self._session.lock:
            self.route.batches -= 1
            self._session.feeders.pop(self._halt, None)

    def failed(self, error: BaseException) -> None:
        while self._calls:
            self._calls.popleft().failed(error)
        self.withdrawn()

    def _give_back(self, keep: int = 0) -> None:
        rest = [self._calls.pop() for _ in range(len(self._calls) - keep)]
        route = self.route.ahead() if rest and self.node else self.route
        for call in reversed(rest):
            if self._was_restarted:  # It may have run on the node that was lost, and so cannot be cancelled.
                call.started(self.node)
            if call.grace is not None:
                call.failed(CallKilled("the call was killed"))
            elif (call.unwanted or self._halted) and not call.running():
                call.batch = None
                call.withdrawn()
            else:
                call.send_again(route)
