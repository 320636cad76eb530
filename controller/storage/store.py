"""Where a controller keeps what its core does not: steps, blobs and jobs' events.

A standing controller has a `Journal`. One that lives and dies with its client needs only `Transient`.
"""

import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from jobmesh.controller.core.model import RUNNING, Job, Node, Recorder, Task
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES, Spool, spool_failure
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import BlobData, NoBlob
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import LOST, Result


class Follower(Protocol):
    """The link to a client."""

    @property
    def open(self) -> bool: ...

    def send(self, messages: list[Message]) -> None: ...

    def send_lazily(self, messages: Iterator[Message]) -> None: ...


class Store(Recorder, Protocol):
    def new_job_id(self) -> int: ...

    def submit(self, job: int, token: str, number: int, step: Message, stored: Callable[[str], None]) -> None:
        """Calls `stored` in the order of submission, with the reason if the step could not be kept."""

    def in_turn(self, callback: Callable[[], object]) -> None:
        """Calls back after every step submitted so far has been stored or refused."""

    def follow(self, job: int, position: int, follower: Follower, refuse: Callable[[str], object]) -> None: ...

    def blob(self, job: int, blob: int, offset: int) -> Iterator[Message]:
        """The answer to a `Fetch`."""

    def finished(self, job: Job) -> None: ...

    def save_setting(self, name: str, value: object) -> None: ...

    def commit(self) -> None:
        """Called at the end of each turn."""


def check_offset(job: int, blob: int, offset: int, size: int) -> None:
    if not 0 <= offset <= size:
        raise JobmeshError(f"blob {blob} of job {job} has no byte {offset}")


def _spooled_pieces(job: int, blob: int, offset: int, spool: Spool) -> Iterator[Message]:
    check_offset(job, blob, offset, size := spool.end)
    while True:
        data = spool.read(offset)
        yield BlobData(job, blob, offset, data, offset + len(data) >= size)
        offset += CHUNK_BYTES
        if offset >= size:
            return


def _lent_pieces(job: int, blob: int, offset: int, chunks: Iterable[bytes]) -> Iterator[Message]:
    end = 0
    for data in chunks:
        end += len(data)
        if end > offset:
            yield BlobData(job, blob, offset, data[offset - end :], False)
            offset = end
    yield BlobData(job, blob, offset, b"", True)


class Transient:
    def __init__(self) -> None:
        self._last_job = 0
        self._blobs: dict[int, dict[int, Spool]] = {}
        self._lent: dict[int, dict[int, c.Lend]] = {}
        self._follower: Follower | None = None
        self._events: list[Message] = []
        self._lost: dict[tuple[int, int], bool] = {}  # by job and task: whether a lost attempt had started
        self.reruns: dict[int, dict[int, bool]] = {}  # the same, of the tasks that have had another attempt since

    def new_job_id(self) -> int:
        self._last_job += 1
        return self._last_job

    def submit(self, job: int, token: str, number: int, step: Message, stored: Callable[[str], None]) -> None:
        try:
            if isinstance(step, c.Put):
                self._blobs.setdefault(job, {}).setdefault(step.blob, Spool()).append(step.data)
            elif isinstance(step, c.Lend):
                self._lent.setdefault(job, {})[step.blob] = step
            elif isinstance(step, c.Drop):
                self._lent.get(job, {}).pop(step.blob, None)
                self._blobs.get(job, {}).pop(step.blob, None)
        except OSError as error:
            stored(spool_failure(error, socket.gethostname()))
        else:
            stored("")

    def in_turn(self, callback: Callable[[], object]) -> None:
        callback()

    after_commit = in_turn

    def follow(self, job: int, position: int, follower: Follower, refuse: Callable[[str], object]) -> None:
        self._follower = follower

    def blob(self, job: int, blob: int, offset: int) -> Iterator[Message]:
        if lent := self._lent.get(job, {}).get(blob):
            return _lent_pieces(job, blob, offset, lent.read())
        spool = self._blobs.get(job, {}).get(blob)
        return iter([NoBlob(job, blob)]) if spool is None else _spooled_pieces(job, blob, offset, spool)

    def finished(self, job: Job) -> None:
        self._blobs.pop(job.id, None)
        self._lent.pop(job.id, None)

    def publish(self, job: Job, event: Message) -> None:
        self._events.append(event)

    def commit(self) -> None:
        if self._events and self._follower:
            events, self._events = self._events, []
            self._follower.send(events)

    def save_setting(self, name: str, value: object) -> None:
        pass

    def wall_time(self) -> float:
        return time.time()

    def assigned(self, task: Task) -> None:
        pass

    unassigned = assigned

    def ended(self, task: Task, result: Result, charge: int, final: bool) -> None:
        if not self._lost and result.outcome != LOST:
            return
        job, key = task.family.job.id, (task.family.job.id, task.number)
        if key in self._lost and task.node is not None:
            self.reruns.setdefault(job, {})[task.number] = self._lost[key]
        if final:
            self._lost.pop(key, None)
        elif result.outcome == LOST:
            self._lost[key] = self._lost.get(key, False) or task.state is RUNNING

    def reopened(self, job: Job, numbers: Sequence[int]) -> None:
        pass

    def job_changed(self, job: Job) -> None:
        pass

    def node_changed(self, node: Node) -> None:
        pass

    node_removed = node_changed
