"""`map`: sends its items in chunks, and yields their results in order.

A chunk's size follows the time that items have been taking, so only a few chunks are cut ahead. The items that a chunk
gives back are cut anew.
"""

import bisect
import marshal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple

from jobmesh.cluster.chunk import MOST_BYTES, Chunk, ChunkSizer, Outcome
from jobmesh.cluster.errors import CallKilled
from jobmesh.cluster.headers import CallSeries
from jobmesh.cluster.results import failure, is_unloadable, raised
from jobmesh.cluster.script.packer import Arguments
from jobmesh.cluster.submitter import CallSubmitter
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.item_counts import counted_as
from jobmesh.frontend.futures.options import TaskOptions
from jobmesh.protocols import calls
from jobmesh.protocols.calls import records
from jobmesh.protocols.calls.script_state import Pickled, inline_size
from jobmesh.protocols.messages.tasks import INLINE_BYTES, RAISED, Result

if TYPE_CHECKING:
    from jobmesh.frontend.progress import Progress

AHEAD, AHEAD_PER_RUNNING = 8, 4  # chunks that are sent and have not started
AHEAD_OF_FIXED_SIZE = 4096

Item = tuple[Pickled, Sequence[Blob]]  # its arguments, and the blobs that they name


class _Stretch(NamedTuple):
    """Items that follow each other."""

    start: int
    items: deque[Item]
    alone: bool = False  # each goes as a task of its own


class MapChunk(Chunk[Item]):
    def __init__(self, run: "MapRun", start: int, items: list[Item], blobs: Sequence[Blob]) -> None:
        super().__init__(run.owner, items, run.sizer)
        self._run, self.profile = run, run.profile
        self.start = start  # the index of the first item without an outcome
        self.blobs = blobs  # The mesh keeps them while they are held here.
        self.has_delivered = False

    def started(self, node: str) -> None:
        is_first = not self.has_started
        super().started(node)
        if is_first:
            self._run.chunk_started()

    def ended(self, result: Result) -> None:
        super().ended(result)
        self._run.chunk_ended(self, counted_as(result))

    def withdrawn(self) -> None:
        self.failed(futures.CancelledError())

    def failed(self, error: BaseException) -> None:
        self._run.halt(error)
        self._run.chunk_ended(self, "cancelled")

    def _deliver(self, items: list[Item], outcomes: Sequence[Outcome]) -> None:
        """Items that this node could not load go to another."""
        first, plain = 0, records.PLAIN
        for index, record in enumerate(outcomes):
            if (
                type(record) is bytearray
                and record[0] != plain
                and is_unloadable(record)
                and self._run.avoid(self.node)
            ):
                self._pass_on(self.start + first, outcomes[first:index])
                self._run.take_back(_Stretch(self.start + index, deque([items[index]])))
                first = index + 1
        self._pass_on(self.start + first, outcomes[first:])
        self.start += len(outcomes)

    def _pass_on(self, start: int, outcomes: Sequence[Outcome]) -> None:
        if outcomes:
            self.has_delivered = True
            self._run.deliver(start, outcomes, self.node)

    def _give_back(self, items: list[Item]) -> None:
        # After a restart, one of them may be what took the node down. The controller can tell that only of a task.
        self._run.take_back(_Stretch(self.start + len(self.items), deque(items), alone=self._was_restarted))


class _LoneItem(MapChunk):
    """An item that is a task of its own, which the controller may run again. Its whole value is its record."""

    def _take_records(self, value: bytearray) -> None:
        pass

    def ended(self, result: Result) -> None:
        self.node = result.node
        record = self.close_streams() or bytearray(result.value)
        if result.succeeded or (result.cause == RAISED and is_unloadable(record)):
            self._settle([record])
        else:
            self._run.session.keep_for_retry([blob.number for blob in self.blobs])
            self._settle([failure(result, record)])
        super().ended(result)


class MapRun:
    def __init__(
        self, submitter: CallSubmitter, owner: object, options: TaskOptions, function: object, chunksize: int | None
    ) -> None:
        self.owner, self.session, self._profiles = owner, submitter.session, submitter.profiles
        self.progress: Progress | None = None
        self._series = CallSeries(submitter.headers, submitter.packer, function)
        self._headers, self._header_starts = [self._series.header], [0]  # each serves the items from its start on
        self.profile = self._profiles.current(options, self._series.header.config)
        if options.is_per_task:
            chunksize = 1
        elif submitter.workers.calls_per_worker:
            chunksize = chunksize or 1
        self._fixed_size, self.sizer = chunksize, ChunkSizer()
        self._changed = threading.Condition(threading.RLock())
        self._unsent: deque[Item] = deque()
        self._unsent_start = self._count = 0
        self._returned: deque[_Stretch] = deque()
        self._chunks: dict[MapChunk, None] = {}
        self._running = 0
        self._has_room = True  # for another chunk
        self._exhausted = False
        self._outcomes: dict[int, tuple[Sequence[Outcome], str]] = {}  # by the first one's index, with the node
        self._halted: BaseException | None = None
        self._counted = self._counted_ends = 0  # items, as the controller is told

    # In the caller's thread.

    def collect(self, items: Iterator[Arguments], most: int | None) -> None:
        """Takes up to `most` more items, and sends them as there is room."""
        series, headers, append, session = self._series, self._headers, self._unsent.append, self.session
        fewest = self._fixed_size or 1
        goal = None if most is None else self._count + most
        for values in items:
            if session.closed or session.failure:
                session.check_open()
            try:
                item = series.pack(values)
                if series.header is not headers[-1]:
                    self._take_new_header()
                append(item)
            except Exception as error:
                self._skip(error)
            self._count += 1
            if self._has_room and len(self._unsent) >= fewest:
                self._feed()
            if self._count == goal:
                break
        else:
            self._exhausted = True
        self._feed()
        if most != 1:  # One at a time, as results are read, would be a message for each.
            session.send_recounts()

    def _take_new_header(self) -> None:
        with self._changed:
            if self._series.generation < len(self._headers):
                self._headers[-1] = self._series.header
            else:
                self._headers.append(self._series.header)
                self._header_starts.append(self._count)

    def _skip(self, error: Exception) -> None:
        """The item would not pickle."""
        with self._changed:
            if self._unsent:
                self._returned.append(_Stretch(self._unsent_start, self._unsent.copy()))
                self._unsent.clear()
            self._unsent_start = self._count + 1
            self.deliver(self._count, [error], "")

    def results(self, items: Iterator[Arguments], deadline: float | None, keep: object) -> Iterator[Any]:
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
                    if not self._exhausted and not self.session.closed:
                        self.collect(items, 1)
                    yield load(outcome)
            if not self._exhausted and next(items, None) is not None:
                self.session.check_open()
        finally:
            self.abandon()

    def _await(self, index: int, deadline: float | None) -> tuple[Sequence[Outcome], str]:
        self.session.check_process()
        with self._changed:
            while index not in self._outcomes:
                if index >= self._unsent_start:
                    self._feed(flush=True)
                if self._halted is not None and not any(chunk.start <= index for chunk in self._chunks):
                    raise self._halted
                if not self._changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise futures.TimeoutError
            return self._outcomes.pop(index)

    def abandon(self) -> None:
        """Never blocks: the garbage collector may call it, on any thread."""
        self._halted = self._halted or futures.CancelledError()
        if self._chunks and not self.session.inherited:
            self.session.withdraw_later([chunk.number for chunk in list(self._chunks) if not chunk.has_started])
        if not self.session.inherited and self._changed.acquire(blocking=False):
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
            ahead = AHEAD_OF_FIXED_SIZE if self._fixed_size else AHEAD + AHEAD_PER_RUNNING * self._running
            size = self._fixed_size or self.sizer.size
            fewest = size if self._fixed_size and not (flush or self._exhausted or self.session.closed) else 1
            while self._halted is None:
                self._has_room = len(self._chunks) - self._running < ahead
                if self._has_room and self._returned:
                    start, items, alone = self._returned.popleft()
                    start += self._send(start, items, 1 if alone else size)
                    if items:
                        self._returned.appendleft(_Stretch(start, items, alone))
                elif self._has_room and len(self._unsent) >= fewest:
                    self._unsent_start += self._send(self._unsent_start, self._unsent, size)
                else:
                    return

    def _send(self, start: int, source: deque[Item], most: int) -> int:
        """Sends one chunk from the front of `source`, and returns the number of its items."""
        later = bisect.bisect(self._header_starts, start)
        header = self._headers[later - 1]
        if later < len(self._headers):
            most = min(most, self._header_starts[later] - start)
        blobs = dict.fromkeys(header.blobs)
        items = self._cut(source, most, blobs)
        arguments = [pickled for pickled, _ in items]
        is_alone = len(items) == 1
        if is_alone:
            payload = marshal.dumps((calls.SINGLE, header.value, arguments[0]))
        else:
            mode = calls.FIXED_CHUNK if self._fixed_size else calls.ELASTIC_CHUNK
            payload = marshal.dumps((mode, header.value, arguments))
        chunk = (_LoneItem if is_alone else MapChunk)(self, start, items, list(blobs))
        try:
            self.session.add(chunk, chunk.profile, payload, [blob.number for blob in blobs], accepted=True)
        except RuntimeError as error:  # The cluster has been stopped.
            self.halt(error)
        else:
            self._chunks[chunk] = None
            self.session.recount(chunk.profile, None if is_alone else chunk.number, total=-1)
            self.session.halt_hooks[self.halt] = self.owner
        return len(arguments)

    def _cut(self, source: deque[Item], most: int, blobs: dict[Blob, None]) -> list[Item]:
        """Takes as many as fit into a chunk, and adds what they need to `blobs`."""
        items = []
        room = 64 * MOST_BYTES if self._fixed_size else MOST_BYTES
        for _ in range(min(most, len(source))):
            item = pickled, needed = source.popleft()
            items.append(item)
            if needed:
                room -= INLINE_BYTES // 8 + inline_size(pickled)
                if not self._fixed_size:
                    room -= sum(blob.size for blob in needed if blob not in blobs)
                blobs.update(dict.fromkeys(needed))
            else:
                room -= len(pickled)
            if room <= 0:
                break
        return items

    def _count_new_items(self) -> None:
        new = self._count - self._counted
        self._counted += new
        self.session.recount(self.profile, total=new)

    def _count_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        killed = sum(isinstance(outcome, CallKilled) for outcome in outcomes)
        failed = sum(isinstance(outcome, BaseException) or records.is_raised(outcome) for outcome in outcomes) - killed
        self._counted_ends += len(outcomes)
        self.session.recount(self.profile, succeeded=len(outcomes) - failed - killed, failed=failed, cancelled=killed)

    def _count_rest_as_cancelled(self) -> None:
        if self.session.is_watched and not self._chunks and (rest := self._counted - self._counted_ends) > 0:
            self._counted_ends += rest
            self.session.recount(self.profile, cancelled=rest)
            self.session.send_recounts()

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

    def chunk_ended(self, chunk: MapChunk, counted: str) -> None:
        with self._changed:
            self.session.recount(chunk.profile, None if chunk.has_delivered else chunk.number, **{counted: -1})
            del self._chunks[chunk]
            if chunk.has_started:
                self._running -= 1
            self._feed()
            if not self._chunks:
                self.session.halt_hooks.pop(self.halt, None)
            if self._halted is not None:
                self._count_rest_as_cancelled()
                self._changed.notify_all()

    def take_back(self, stretch: _Stretch) -> None:
        with self._changed:
            last = self._returned[-1] if self._returned else None
            if last is not None and (last.start + len(last.items), last.alone) == (stretch.start, stretch.alone):
                last.items.extend(stretch.items)
            else:
                self._returned.append(stretch)
            self._feed()

    def avoid(self, node: str) -> bool:
        """Returns whether the items can go elsewhere."""
        profile = self._profiles.avoiding(self.profile, node)
        if profile is not None:
            self.profile = profile
        return profile is not None

    def deliver(self, start: int, outcomes: Sequence[Outcome], node: str) -> None:
        with self._changed:
            if (progress := self.progress) is not None:
                progress.done += len(outcomes)
                progress.total = self._count
                progress.update()
            if self.session.is_watched:
                self._count_outcomes(outcomes)
            self._outcomes[start] = outcomes, node
            self._changed.notify_all()
