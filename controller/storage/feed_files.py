"""A job's feed: its events, output included, appended to one file. A client's place in it is an offset."""

import os
from collections.abc import Callable, Iterator

from jobmesh.controller.storage.store import Follower
from jobmesh.protocols.files.spool import CHUNK_BYTES, write_at
from jobmesh.protocols.messages.client_messages import Feed, Refused
from jobmesh.protocols.messages.codec import Message


class FeedFile:
    def __init__(self, job: int, path: str, length: int) -> None:
        """What the file holds past `length` was never committed, and is overwritten."""
        self.job, self.path = job, path
        self.length = self.committed = length
        self.on_growth: list[Callable[[], object]] = []
        self._unwritten = bytearray()
        self._descriptor: int | None = None
        self._idle: dict[Follower, int] = {}  # followers that have all there is, and their positions

    @property
    def watched(self) -> bool:
        return bool(self._idle or self.on_growth)

    def append(self, data: bytes) -> None:
        """Never fails: the data waits in memory until `write` succeeds."""
        self._unwritten += data

    def append_now(self, data: bytes) -> int:
        """Returns the data's position. Raises OSError, and leaves the feed as it was, if there is no room."""
        descriptor = self.write()
        try:
            write_at(descriptor, data, self.length)
        except OSError:
            os.ftruncate(descriptor, self.length)
            raise
        self.length += len(data)
        return self.length - len(data)

    @property
    def end(self) -> int:
        return self.length + len(self._unwritten)

    def write(self) -> int:
        """Returns the descriptor, which stays open until `close`."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        if self._unwritten:
            write_at(self._descriptor, bytes(self._unwritten), self.length)
            self.length += len(self._unwritten)
            self._unwritten.clear()
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def follow(self, follower: Follower, position: int) -> None:
        if position >= self.committed:
            self._idle[follower] = position
        else:
            follower.send_lazily(self._pieces(follower, position))

    def grew(self, committed: int) -> None:
        self.committed = committed
        idle, self._idle = self._idle, {}
        for follower, position in idle.items():
            if follower.open:
                self.follow(follower, position)
        callbacks, self.on_growth = self.on_growth, []
        for callback in callbacks:
            callback()

    def _pieces(self, follower: Follower, position: int) -> Iterator[Message]:
        while position < self.committed:
            try:
                data = read_exactly(self.path, position, min(CHUNK_BYTES, self.committed - position))
            except OSError as error:
                yield Refused(self.job, f"cannot read the output of job {self.job}: {error}")
                return
            yield Feed(self.job, position, data)
            position += len(data)
        self._idle[follower] = position


def read_exactly(path: str, position: int, size: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        data = os.pread(file.fileno(), size, position)
    if len(data) < size:
        raise OSError(f"{path} has been cut short")
    return data
