"""Fetches one job's blobs from its controller, and knows which of them are whole on this node."""

from collections.abc import Callable, Iterable
from functools import partial

from twisted.internet.defer import Deferred, succeed

from jobmesh.agent.jobs.folders import BlobFolder
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import BlobData, Fetch, NoBlob
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.system.work_thread import WorkThread


class _Arrival:
    def __init__(self) -> None:
        self.size = 0  # that has come, whether or not it has been written
        self.waiters: list[Deferred[None]] = []


class JobBlobs:
    def __init__(
        self, reactor: Reactor, job: int, folder: BlobFolder, disk: WorkThread, send: Callable[[Fetch], None]
    ) -> None:
        self.on_drop: dict[int, Callable[[], object]] = {}  # by blob
        self._job, self._folder, self._disk, self._send = job, folder, disk, send
        self._whole: set[int] = set()
        self._arriving: dict[int, _Arrival] = {}
        # Waking a thread and being woken by it costs more than a small write, so a turn's pieces go together.
        self._pieces: list[tuple[BlobData, _Arrival, Callable[[], object]]] = []
        self._writer = Alarm(reactor, self._write_pieces)

    def missing(self, blobs: Iterable[int]) -> list[int]:
        """Also sends for them."""
        missing = [blob for blob in blobs if blob not in self._whole]
        for blob in missing:
            if blob not in self._arriving:
                self._arriving[blob] = _Arrival()
                self._send(Fetch(self._job, blob, 0))
        return missing

    def when_whole(self, blob: int) -> Deferred[None]:
        """Fails with JobmeshError if the blob cannot be had, or cannot be kept."""
        if not self.missing([blob]):
            return succeed(None)
        self._arriving[blob].waiters.append(Deferred())
        return self._arriving[blob].waiters[-1]

    def fetch_again(self) -> None:
        for blob, arrival in self._arriving.items():
            self._send(Fetch(self._job, blob, arrival.size))

    def receive(self, piece: BlobData, left_memory: Callable[[], object]) -> None:
        arrival = self._arriving.get(piece.blob)
        if arrival is None or arrival.size != piece.offset:
            left_memory()
            return
        arrival.size += len(piece.data)
        self._pieces.append((piece, arrival, left_memory))
        self._writer.soon()

    def stop_receiving(self) -> None:
        self._arriving.clear()

    def _write_pieces(self) -> None:
        pieces, self._pieces = self._pieces, []
        wanted = [piece for piece, arrival, _ in pieces if self._arriving.get(piece.blob) is arrival]

        def written(faults: dict[int, str]) -> None:
            for piece, arrival, left_memory in pieces:
                left_memory()
                if self._arriving.get(piece.blob) is not arrival:
                    continue
                if piece.blob in faults:
                    self.drop(piece.blob, faults[piece.blob])
                elif piece.last:
                    self._whole.add(piece.blob)
                    for waiter in self._arriving.pop(piece.blob).waiters:
                        waiter.callback(None)

        self._disk.run(partial(self._folder.write, wanted), written)

    def drop(self, blob: int, reason: str = "") -> None:
        if blob in self.on_drop:
            self.on_drop.pop(blob)()
        arrival = self._arriving.pop(blob, None)
        if arrival is not None or blob in self._whole:
            self._whole.discard(blob)
            self._disk.do(partial(self._folder.delete, blob))
        for waiter in arrival.waiters if arrival else ():
            waiter.errback(JobmeshError(reason or NoBlob(self._job, blob).reason))
