"""Sends blobs to one node. They are read on a thread, and no further ahead than the link has taken them."""

from collections import deque
from collections.abc import Iterator

from jobmesh.controller.storage.store import BlobPieces
from jobmesh.protocols.messages.agent_messages import BlobData
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.system.work_thread import WorkThread

READ_BYTES = 2**20


class BlobSender:
    def __init__(self, link: Link, reader: WorkThread) -> None:
        self._link, self._reader = link, reader
        self._blobs: deque[BlobPieces] = deque()  # They take turns, so that a small one does not wait for a large one.
        self._is_busy = False

    def send(self, blob: BlobPieces) -> None:
        self._blobs.append(blob)
        if not self._is_busy:
            self._read_more()

    def _read_more(self) -> None:
        self._is_busy = bool(self._blobs) and self._link.open
        if self._is_busy:
            self._reader.run(self._read, self._offer, lambda error: self._link.refuse(str(error)))

    def _read(self) -> list[Message]:
        pieces: list[Message] = []
        size = 0
        while self._blobs and size < READ_BYTES:
            blob = self._blobs.popleft()
            if isinstance(piece := next(blob, None), BlobData):
                size += len(piece.data)
                self._blobs.append(blob)
            if piece is not None:
                pieces.append(piece)
        return pieces

    def _offer(self, pieces: list[Message]) -> None:
        def taken() -> Iterator[Message]:
            yield from pieces
            self._read_more()  # No sooner: the link takes from its sources by turns, which would mix the two lots.

        self._link.send_lazily(taken())
