"""A job's feed: its events, output included, appended to one file. A client's place in it is an offset."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.client_messages import Feed, Refused
from jobmesh.protocols.messages.codec import Message, build, from_row, unpack
from jobmesh.protocols.system.work_thread import WorkThread

TAIL_BYTES = 2**16  # of a task's output, for the dashboard
READ_BYTES = 2**20


class Follower(Protocol):
    """The link to a client."""

    @property
    def open(self) -> bool: ...

    def send(self, messages: list[Message]) -> None: ...

    def send_lazily(self, messages: Iterator[Message]) -> None: ...


class FeedFile:
    """The journal writes the file. This passes it on to followers, and reads it only for those that lag."""

    def __init__(self, job: int, path: str, length: int, reader: WorkThread) -> None:
        """What the file holds past `length` was never committed, and is overwritten."""
        self.job, self.path, self.committed, self._reader = job, path, length, reader
        self.uncommitted = bytearray()
        self.on_growth: list[Callable[[], object]] = []
        self._idle: dict[Follower, int] = {}  # followers that have all there is, and their positions

    @property
    def end(self) -> int:
        return self.committed + len(self.uncommitted)

    def follow(self, follower: Follower, position: int) -> None:
        def failed(error: JobmeshError) -> None:
            follower.send([Refused(self.job, f"cannot read the output of job {self.job}: {error}")])

        if position >= self.committed:
            self._idle[follower] = position
        else:
            read = partial(read_exactly, self.path, position, min(READ_BYTES, self.committed - position))
            self._reader.run(read, lambda data: follower.send_lazily(self._pieces(follower, position, data)), failed)

    def grew(self, data: bytes) -> None:
        """`data` has been committed."""
        start = self.committed
        self.committed += len(data)
        del self.uncommitted[: len(data)]
        idle, self._idle = self._idle, {}
        for follower, position in idle.items():
            if follower.open:
                follower.send_lazily(self._pieces(follower, position, data[position - start :]))
        callbacks, self.on_growth = self.on_growth, []
        for callback in callbacks:
            callback()

    def _pieces(self, follower: Follower, position: int, data: bytes) -> Iterator[Message]:
        for at in range(0, len(data), CHUNK_BYTES):
            yield Feed(self.job, position + at, data[at : at + CHUNK_BYTES])
        self.follow(follower, position + len(data))


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """Makes fewer system calls than `open`. After each, a thread has to win the GIL back."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_exactly(path: str, position: int, size: int) -> bytes:
    with opened(path, os.O_RDONLY) as descriptor:
        data = os.pread(descriptor, size, position)
    if len(data) < size:
        raise OSError(f"{path} has been cut short")
    return data


def read_output(path: str, task: int, position: int, size: int) -> Output:
    try:
        return build(Output, from_row(unpack(read_exactly(path, position, size))))
    except (ValueError, TypeError, KeyError):
        raise JobmeshError(f"the output of task {task} in {path} is damaged") from None
