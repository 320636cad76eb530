"""`map`: sends its items in chunks, and still treats each as a call of its own.

A chunk's size follows the time that items have been taking, so only a few chunks are cut ahead. A chunk may
end early, at a crash or because its items turn out slow. The items that it never started are then cut anew.
"""

import bisect
import marshal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple

from jobmesh.cluster.call import Streams, failure, is_unloadable, raised
from jobmesh.cluster.errors import CallKilled
from jobmesh.cluster.headers import Head, Series
from jobmesh.cluster.submitter import Submitter
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.item_counts import counted_as
from jobmesh.frontend.futures.options import Options
from jobmesh.protocols import calls
from jobmesh.protocols.calls import records
from jobmesh.protocols.calls.pickler import Piece
from jobmesh.protocols.messages.tasks import BROKEN, INLINE_BYTES, LOST, RAISED, VALUE, Result

if TYPE_CHECKING:
    from jobmesh.frontend.progress import Progress

CHUNK_SECONDS = 0.01
MOST_ITEMS, MOST_BYTES = 2048, 4 * INLINE_BYTES  # in one chunk
AHEAD, AHEAD_PER_RUNNING = 8, 4  # chunks that are sent and have not started
AHEAD_OF_FIXED_SIZE = 4096

Item = tuple[Any, Sequence[Blob]]  # a parcel, and the blobs that it names
Outcome = Piece | BaseException  # a record, or a failure that left none


class _Run(NamedTuple):
    """Items that follow each other."""

    start: int
    items: deque[Item]
    alone: bool = False  # each goes as a task of its own


class Chunk(Streams):
    number = 0

    def __init__(self, mapping: "Mapping", start: int, items: list[Item], head: Head, profile: int) -> None:
        self.owner, self.start, self.items = mapping.owner, start, items  # those still without an outcome
        self.profile, self.single = profile, len(items) == 1
        self.has_started = self.was_restarted = False
        self.delivered = 0
        self._mapping, self._head = mapping, head  # which keeps its blobs on the mesh

    def running(self) -> bool:
        return self.has_started

    def started(self, node: str) -> None:
        self.node = node
        if not self.has_started:
            self.has_started = True
            self._mapping.chunk_started()

    def received(self, stream: int, data: bytes) -> None:
        super().received(stream, data)
        if stream == VALUE and not self.single:
            assert self._held is not None
            self._take(self._held[VALUE])

    def _take(self, value: bytearray) -> None:
        found: list[Any] = records.take_records(value)
        if None in found:
            self._sort(found[: found.index(None)])
            self._mapping.note_pace(calls.CHUNK_BUDGET_SECONDS)
            self._give_back(keep=1)
            del found[: found.index(None) + 1]
        self._sort(found)

    def _sort(self, found: Sequence[bytearray]) -> None:
        """Items that this node could not load go to another."""
        start = 0
        for index in [index for index, record in enumerate(found) if record[0] != records.PLAIN]:
            if is_unloadable(found[index]) and self._mapping.avoid(self.node):
                self._deliver(found[start:index])
                self._mapping.take_back(_Run(self.start, deque([self.items.pop(0)])))
                self.start, start = self.start + 1, index + 1
        self._deliver(found[start:])

    def _deliver(self, outcomes: Sequence[Outcome]) -> None:
        if outcomes:
            start, count = self.start, len(outcomes)
            self.start, self.delivered = start + count, self.delivered + count
            del self.items[:count]
            self._mapping.deliver(start, outcomes, self.node)

    def _give_back(self, keep: int = 0, alone: bool = False) -> None:
        rest = self.items[keep:]
        del self.items[keep:]
        if rest:
            self._mapping.take_back(_Run(self.start + keep, deque(rest), alone))

    def restarted(self, reason: str) -> None:
        self.close_streams()
        self.was_restarted = True

    def ended(self, result: Result) -> None:
        self.node = result.node
        value = self.close_streams()
        value += result.value
        has_run = result.succeeded or result.cause == RAISED
        if self.single and (result.succeeded or (has_run and is_unloadable(value))):
            self._sort([value])
        elif self.single:
            self._mapping.keep_for_retry([*self._head.blobs, *self.items[0][1]])
            self._deliver([failure(result, value)])
        else:
            self._take(value)
            if not has_run and self.items:
                # A crash is the fault of the item that was running. These are the fault of none.
                count = len(self.items) if result.outcome in (BROKEN, LOST) else 1
                self._deliver([failure(result) for _ in range(count)])
        if has_run and self.delivered:
            self._mapping.note_pace(result.seconds / self.delivered)
        # One of them may be what took the node down, which the controller can tell only of a whole task.
        self._give_back(alone=self.was_restarted)
        self._mapping.chunk_ended(self, counted_as(result))

    def withdrawn(self) -> None:
        self.failed(futures.CancelledError())

    def failed(self, error: BaseException) -> None:
        self._mapping.halt(error)
        self._mapping.chunk_ended(self, "cancelled")


class Mapping:
    def __init__(
        self, submitter: Submitter, owner: object, options: Options, function: object, chunksize: int | None
    ) -> None:
        self.owner = owner
        self.progress: Progress | None = None
        self._submitter, self._session = submitter, submitter.session
        self._series = Series(submitter.heads, submitter.packer, function)
        self._heads, self._heads_starts = [self._series.head], [0]  # each serves the items from its start on
        self._profile = submitter.profile(options, self._series.head.plan)
        if options.is_per_task:
            chunksize = 1
        elif submitter.preparation.calls_per_worker:
            chunksize = chunksize or 1
        self._elastic = chunksize is None
        self._size = chunksize or 1
        self._pace = 0.0  # seconds for an item
        self._changed = threading.Condition(threading.RLock())
        self._fresh: deque[Item] = deque()
        self._fresh_start = self._count = 0
        self._returned: deque[_Run] = deque()
        self._chunks: dict[Chunk, None] = {}
        self._running = 0
        self._hungry = True  # has room for another chunk
        self._exhausted = False
        self._outcomes: dict[int, tuple[Sequence[Outcome], str]] = {}  # by the first one's index, with the node
        self._halted: BaseException | None = None
        self._counted = self._counted_ends = 0  # items, as the controller is told

    # In the caller's thread.

    def collect(self, items: Iterator[tuple[Any, ...]], most: int | None) -> None:
        """Takes up to `most` more items, each with None for its keywords, and sends them as there is room."""
        series, heads, append, session = self._series, self._heads, self._fresh.append, self._session
        full = 1 if self._elastic else self._size
        goal = None if most is None else self._count + most
        for values in items:
            if session.closed or session.failure:
                session.check_open()
            try:
                item = series.pack(values)
                if series.head is not heads[-1]:
                    self._take_new_head()
                append(item)
            except Exception as error:
                self._skip(error)
            self._count += 1
            if self._hungry and len(self._fresh) >= full:
                self._feed()
            if self._count == goal:
                break
        else:
            self._exhausted = True
        self._feed()
        if most != 1:
            session.send_recounts()

    def _take_new_head(self) -> None:
        with self._changed:
            if self._series.round < len(self._heads):
                self._heads[-1] = self._series.head
            else:
                self._heads.append(self._series.head)
                self._heads_starts.append(self._count)

    def _skip(self, error: Exception) -> None:
        """The item would not pickle."""
        with self._changed:
            if self._fresh:
                self._returned.append(_Run(self._fresh_start, self._fresh.copy()))
                self._fresh.clear()
            self._fresh_start = self._count + 1
            self.deliver(self._count, [error], "")

    def results(self, items: Iterator[tuple[Any, ...]], deadline: float | None, keep: object) -> Iterator[Any]:
        """`keep` stays alive for as long as results are read."""
        index, load = 0, records.load
        try:
            while index < self._count:
                outcomes, node = self._await(index, deadline)
                index += len(outcomes)
                for outcome in outcomes:
                    if isinstance(outcome, BaseException):
                        raise outcome
                    if outcome[0] != records.PLAIN and records.is_raised(outcome):
                        raise raised(outcome, node)
                    if not self._exhausted and not self._session.closed:
                        self.collect(items, 1)
                    yield load(outcome)
            if not self._exhausted and next(items, None) is not None:
                self._session.check_open()
        finally:
            self.abandon()

    def _await(self, index: int, deadline: float | None) -> tuple[Sequence[Outcome], str]:
        self._session.check_process()
        with self._changed:
            while index not in self._outcomes:
                if index >= self._fresh_start:
                    self._feed(flush=True)
                if self._halted is not None and not any(chunk.start <= index for chunk in self._chunks):
                    raise self._halted
                if not self._changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise futures.TimeoutError
            return self._outcomes.pop(index)

    def abandon(self) -> None:
        """Never blocks: the garbage collector may call it, on any thread."""
        self._halted = self._halted or futures.CancelledError()
        if self._chunks and not self._session.inherited:
            self._session.withdraw_later([chunk.number for chunk in list(self._chunks) if not chunk.has_started])
        if not self._session.inherited and self._changed.acquire(blocking=False):
            self._count_rest_as_cancelled()
            self._changed.release()
        self._end_progress()

    # In any thread.

    def halt(self, error: BaseException | None = None) -> None:
        """Nothing more is sent."""
        with self._changed:
            self._halted = self._halted or error or futures.CancelledError()
            self._changed.notify_all()

    def _feed(self, flush: bool = False) -> None:
        """Chunks of a fixed size wait to be filled, until `flush` is given or the input has ended."""
        with self._changed:
            self._count_new_items()
            ahead = AHEAD + AHEAD_PER_RUNNING * self._running if self._elastic else AHEAD_OF_FIXED_SIZE
            while self._halted is None:
                self._hungry = len(self._chunks) - self._running < ahead
                if self._hungry and self._returned:
                    start, items, alone = self._returned.popleft()
                    start += self._send(start, items, 1 if alone else self._size)
                    if items:
                        self._returned.appendleft(_Run(start, items, alone))
                elif self._hungry and len(self._fresh) >= (
                    1 if self._elastic or flush or self._exhausted or self._session.closed else self._size
                ):
                    self._fresh_start += self._send(self._fresh_start, self._fresh, self._size)
                else:
                    return

    def _send(self, start: int, source: deque[Item], most: int) -> int:
        items, room = [], MOST_BYTES if self._elastic else 64 * MOST_BYTES
        later = bisect.bisect(self._heads_starts, start)
        head, count = self._heads[later - 1], min(most, len(source))
        if later < len(self._heads):
            count = min(count, self._heads_starts[later] - start)
        blobs = dict.fromkeys(head.blobs)
        for _ in range(count):
            item = parcel, needed = source.popleft()
            items.append(item)
            if needed:
                room -= INLINE_BYTES // 8 + sum(len(piece) for piece in parcel[1] if type(piece) is bytes)
                room -= sum(blob.size for blob in needed if blob not in blobs) if self._elastic else 0
                blobs.update(dict.fromkeys(needed))
            else:
                room -= len(parcel)
            if room <= 0:
                break
        chunk = Chunk(self, start, items, head, self._profile)
        mode = calls.SINGLE if chunk.single else calls.ELASTIC_CHUNK if self._elastic else calls.FIXED_CHUNK
        payload = marshal.dumps((mode, head.value, items[0][0] if chunk.single else [item[0] for item in items]))
        count = len(items)
        try:
            self._session.add(chunk, self._profile, payload, [blob.number for blob in blobs], accepted=True)
        except RuntimeError as error:
            self.halt(error)
        else:
            self._chunks[chunk] = None
            self._session.recount(chunk.profile, None if chunk.single else chunk.number, total=-1)
            self._session.feeders[self.halt] = self.owner
        return count

    def _count_new_items(self) -> None:
        new = self._count - self._counted
        self._counted += new
        self._session.recount(self._profile, total=new)

    def _count_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        killed = sum(isinstance(outcome, CallKilled) for outcome in outcomes)
        failed = sum(isinstance(outcome, BaseException) or records.is_raised(outcome) for outcome in outcomes) - killed
        self._counted_ends += len(outcomes)
        self._session.recount(self._profile, succeeded=len(outcomes) - failed - killed, failed=failed, cancelled=killed)

    def _count_rest_as_cancelled(self) -> None:
        if self._session.is_watched and not self._chunks and (rest := self._counted - self._counted_ends) > 0:
            self._counted_ends += rest
            self._session.recount(self._profile, cancelled=rest)
            self._session.send_recounts()

    def _end_progress(self) -> None:
        progress, self.progress = self.progress, None
        if progress is not None:
            progress.total = self._count
            progress.finish()

    # From the chunks.

    def chunk_started(self) -> None:
        with self._changed:
            self._running += 1
            self._feed()

    def chunk_ended(self, chunk: Chunk, counted: str) -> None:
        with self._changed:
            self._session.recount(chunk.profile, None if chunk.delivered else chunk.number, **{counted: -1})
            del self._chunks[chunk]
            self._running -= chunk.has_started
            self._feed()
            if not self._chunks:
                self._session.feeders.pop(self.halt, None)
            if self._halted is not None:
                self._count_rest_as_cancelled()
                self._changed.notify_all()

    def keep_for_retry(self, blobs: Sequence[Blob]) -> None:
        self._session.keep_for_retry([blob.number for blob in blobs])

    def note_pace(self, seconds: float) -> None:
        """Slows down at once, and speeds up by steps."""
        if self._elastic:
            self._pace = max(seconds, (self._pace + seconds) / 2 if self._pace < 8 * seconds else self._pace / 8)
            self._size = max(1, min(int(CHUNK_SECONDS / (self._pace + 1e-7)), 2 * self._size + 16, MOST_ITEMS))

    def take_back(self, run: _Run) -> None:
        with self._changed:
            last = self._returned[-1] if self._returned else None
            if last is not None and (last.start + len(last.items), last.alone) == (run.start, run.alone):
                last.items.extend(run.items)
            else:
                self._returned.append(run)
            self._feed()

    def avoid(self, node: str) -> bool:
        """Returns whether the items can go elsewhere."""
        profile = self._submitter.avoiding(self._profile, node)
        self._profile = self._profile if profile is None else profile
        return profile is not None

    def deliver(self, start: int, outcomes: Sequence[Outcome], node: str) -> None:
        with self._changed:
            if (progress := self.progress) is not None:
                progress.done, progress.total = progress.done + len(outcomes), self._count
                progress.update()
            if self._session.is_watched:
                self._count_outcomes(outcomes)
            self._outcomes[start] = outcomes, node
            self._changed.notify_all()
