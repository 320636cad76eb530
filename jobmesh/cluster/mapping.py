"""`map`: sends its items in chunks, and yields their results in order.

A chunk's size follows the time that items have been taking, so only a few chunks are cut ahead. The items that a chunk
gives back are cut anew.
"""

import marshal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from jobmesh.cluster.chunk import MOST_BYTES, Chunk, ChunkSizer, Outcome
from jobmesh.cluster.errors import CallKilled, failure, raised
from jobmesh.cluster.headers import CallHeader, CallSeries
from jobmesh.cluster.script.packer import Arguments
from jobmesh.cluster.submitter import CallSubmitter
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.options import TaskOptions, whole_number
from jobmesh.protocols import calls
from jobmesh.protocols.calls import records
from jobmesh.protocols.calls.script_state import Pickled, inline_size
from jobmesh.protocols.messages.tasks import CANCELLED, INLINE_BYTES, RAISED, Result

if TYPE_CHECKING:
    from jobmesh.frontend.progress import Progress

AHEAD, AHEAD_PER_RUNNING = 8, 4  # chunks that are sent and have not started
AHEAD_OF_FIXED_SIZE = 4096

Item = tuple[Pickled, Sequence[Blob]]  # its arguments, and the blobs that they name


@dataclass
class _Stretch:
    """Items that follow each other, and have yet to be sent."""

    start: int
    header: CallHeader
    items: deque[Item] = field(default_factory=deque)
    alone: bool = False  # each goes as a task of its own


class MapChunk(Chunk[Item]):
    def __init__(self, run: "MapRun", start: int, header: CallHeader, items: list[Item], blobs: list[Blob]) -> None:
        super().__init__(run.owner, items, run.sizer)
        self._run, self.profile = run, run.profile
        self.start = start  # the index of the first item without an outcome
        self._header, self.blobs = header, blobs  # The mesh keeps the blobs while they are held here.
        self.has_delivered = False

    def started(self, node: str) -> None:
        is_first = not self.has_started
        super().started(node)
        if is_first:
            self._run.chunk_started()

    def ended(self, result: Result) -> None:
        super().ended(result)
        unsuccessful = "cancelled" if result.outcome == CANCELLED else "failed"
        self._run.chunk_ended(self, "succeeded" if result.succeeded else unsuccessful)

    def withdrawn(self) -> None:
        self.set_exception(futures.CancelledError())

    def set_exception(self, exception: BaseException) -> None:
        self._run.halt(exception)
        self._run.chunk_ended(self, "cancelled")

    def _deliver(self, items: list[Item], outcomes: Sequence[Outcome]) -> None:
        remaining = iter(items)
        for must_move, group in groupby(outcomes, self._must_move):
            alike = list(group)
            their_items = deque(islice(remaining, len(alike)))
            if must_move:
                self._run.take_back(_Stretch(self.start, self._header, their_items))
            else:
                self.has_delivered = True
                self._run.deliver(self.start, alike, self.node)
            self.start += len(alike)

    def _must_move(self, outcome: Outcome) -> bool:
        """An item that this node could not load goes to another, if there is one."""
        if isinstance(outcome, BaseException) or outcome[0] == records.PLAIN:
            return False
        return records.is_unloadable(outcome) and self._run.avoid(self.node)

    def _give_back(self, items: list[Item]) -> None:
        # After a restart, one of them may be what took the node down. The controller can tell that only of a task.
        self._run.take_back(_Stretch(self.start + len(self.items), self._header, deque(items), self._was_restarted))


class _LoneItem(MapChunk):
    """An item that is a task of its own, which the controller may run again. Its whole value is its record."""

    def _take_records(self, value: bytearray) -> None:
        pass

    def ended(self, result: Result) -> None:
        self.node = result.node
        record = self.close_streams() or bytearray(result.value)
        if result.succeeded or (result.cause == RAISED and records.is_unloadable(record)):
            self._settle([record])
        else:
            self._run.session.keep_for_retry([blob.number for blob in self.blobs])
            self._settle([failure(result, record)])
        super().ended(result)


class MapRun:
    def __init__(
        self, submitter: CallSubmitter, owner: object, options: TaskOptions, function: object, chunksize: int | None
    ) -> None:
        chunksize = None if chunksize is None else whole_number("chunksize", chunksize, 1)
        self._buffer_unit = chunksize or 1  # items, in which `buffersize` counts
        self.owner, self.session, self._profiles = owner, submitter.session, submitter.profiles
        self._progress: Progress | None = None
        self._series = CallSeries(submitter.headers, submitter.packer, function)
        self.profile = self._profiles.current(options, self._series.header.config.adapt)
        if options.is_per_task:
            chunksize = 1
        elif submitter.workers.calls_per_worker:
            chunksize = chunksize or 1
        self._fixed_size, self.sizer = chunksize, ChunkSizer()
        self._changed = threading.Condition(threading.RLock())
        self._count = 0  # of the items that have been read
        self._newest = _Stretch(0, self._series.header)  # which they are added to
        self._earlier: deque[_Stretch] = deque()  # mostly of items that chunks have given back
        self._chunks: dict[MapChunk, None] = {}
        self._running = 0
        self._has_room = True  # for another chunk
        self._exhausted = False
        self._outcomes: dict[int, tuple[Sequence[Outcome], str]] = {}  # by the first one's index, with the node
        self._halted: BaseException | None = None
        self._counted = self._counted_ends = 0  # items, as the controller is told

    # In the caller's thread.

    def start(
        self,
        items: Iterator[Arguments],
        timeout: float | None = None,
        buffersize: int | None = None,
        progress: bool = False,
        executor: object = None,
    ) -> Iterator[Any]:
        """Returns the results. The `executor` is kept alive for as long as input is left to read."""
        deadline = None if timeout is None else time.monotonic() + timeout
        ahead = None if buffersize is None else whole_number("buffersize", buffersize, 1) * self._buffer_unit
        if progress:
            from jobmesh.frontend.progress import Progress

            self._progress = Progress()
        try:
            self._collect(items, ahead)
        except BaseException:
            self._abandon()
            raise
        return self._results(items, deadline, None if ahead is None else executor)

    def _collect(self, items: Iterator[Arguments], most: int | None) -> None:
        """Takes up to `most` more items, and sends them as there is room."""
        series, session = self._series, self.session
        fewest = self._fixed_size or 1
        goal = None if most is None else self._count + most
        for values in items:
            if session.closed or session.failure:
                session.check_open()
            generation = series.generation
            try:
                item = series.pack(values)
            except Exception as error:  # It will not pickle.
                self._begin_stretch(self._count + 1)
                self.deliver(self._count, [error], "")
            else:
                if series.generation != generation:
                    self._begin_stretch(self._count)
                self._newest.header = series.header
                self._newest.items.append(item)
            self._count += 1
            if self._has_room and len(self._newest.items) >= fewest:
                self._feed()
            if self._count == goal:
                break
        else:
            self._exhausted = True
        self._feed()
        if most != 1:  # One at a time, as results are read, would be a message for each.
            session.send_recounts()

    def _begin_stretch(self, start: int) -> None:
        with self._changed:
            if self._newest.items:
                self._earlier.append(self._newest)
            self._newest = _Stretch(start, self._series.header)

    def _results(self, items: Iterator[Arguments], deadline: float | None, keep: object) -> Iterator[Any]:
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
                        self._collect(items, 1)
                    yield load(outcome)
            if not self._exhausted and next(items, None) is not None:
                self.session.check_open()
        finally:
            self._abandon()

    def _await(self, index: int, deadline: float | None) -> tuple[Sequence[Outcome], str]:
        self.session.check_process()
        with self._changed:
            while index not in self._outcomes:
                if index >= self._newest.start:
                    self._feed(flush=True)
                if self._halted is not None and not any(chunk.start <= index for chunk in self._chunks):
                    raise self._halted
                if not self._changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise futures.TimeoutError
            return self._outcomes.pop(index)

    def _abandon(self) -> None:
        """Never blocks: the garbage collector may call it, on any thread."""
        self._halted = self._halted or futures.CancelledError()
        if self._chunks and not self.session.inherited:
            self.session.withdraw_later([chunk.number for chunk in list(self._chunks) if not chunk.has_started])
        if not self.session.inherited and self._changed.acquire(blocking=False):
            self._count_rest_as_cancelled()
            self._changed.release()
        progress, self._progress = self._progress, None
        if progress is not None:
            progress.total = self._count
            progress.finish()

    # In any thread.

    def halt(self, error: BaseException | None = None) -> None:
        """Nothing more is sent."""
        with self._changed:
            self._halted = self._halted or error or futures.CancelledError()
            self._changed.notify_all()

    def _feed(self, flush: bool = False) -> None:
        """Chunks of a fixed size wait to be filled, until `flush` is given or the input has ended."""
        with self._changed:
            new_items = self._count - self._counted
            self._counted += new_items
            self.session.recount(self.profile, total=new_items)
            ahead = AHEAD_OF_FIXED_SIZE if self._fixed_size else AHEAD + AHEAD_PER_RUNNING * self._running
            size = self._fixed_size or self.sizer.size
            fewest = size if self._fixed_size and not (flush or self._exhausted or self.session.closed) else 1
            while self._halted is None:
                self._has_room = len(self._chunks) - self._running < ahead
                if self._has_room and self._earlier:
                    self._send(self._earlier[0], size)
                    if not self._earlier[0].items:
                        self._earlier.popleft()
                elif self._has_room and len(self._newest.items) >= fewest:
                    self._send(self._newest, size)
                else:
                    return

    def _send(self, source: _Stretch, most: int) -> None:
        """Sends one chunk from the front of `source`."""
        items, needed = self._cut(source.items, 1 if source.alone else most)
        header = source.header  # Only now, since the caller's thread may have added items that need a later one.
        blobs = list(dict.fromkeys((*header.blobs, *needed)))
        arguments = [pickled for pickled, _ in items]
        is_alone = len(items) == 1
        if is_alone:
            payload = marshal.dumps((calls.SINGLE, header.value, arguments[0]))
        else:
            mode = calls.FIXED_CHUNK if self._fixed_size else calls.ELASTIC_CHUNK
            payload = marshal.dumps((mode, header.value, arguments))
        chunk = (_LoneItem if is_alone else MapChunk)(self, source.start, header, items, blobs)
        source.start += len(items)
        try:
            self.session.add(chunk, chunk.profile, payload, [blob.number for blob in blobs], accepted=True)
        except RuntimeError as error:  # The cluster has been stopped.
            self.halt(error)
        else:
            self._chunks[chunk] = None
            self.session.recount(chunk.profile, None if is_alone else chunk.number, total=-1)
            self.session.halt_hooks[self.halt] = self.owner

    def _cut(self, source: deque[Item], most: int) -> tuple[list[Item], dict[Blob, None]]:
        """Takes as many as fit into a chunk. Returns them with the blobs that they need."""
        blobs: dict[Blob, None] = {}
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
        return items, blobs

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
            self._earlier.append(stretch)
            self._feed()

    def avoid(self, node: str) -> bool:
        """Returns whether the items can go elsewhere."""
        profile = self._profiles.avoiding(self.profile, node)
        if profile is not None:
            self.profile = profile
        return profile is not None

    def deliver(self, start: int, outcomes: Sequence[Outcome], node: str) -> None:
        with self._changed:
            if (progress := self._progress) is not None:
                progress.done += len(outcomes)
                progress.total = self._count
                progress.update()
            if self.session.is_watched:
                self._count_outcomes(outcomes)
            self._outcomes[start] = outcomes, node
            self._changed.notify_all()
