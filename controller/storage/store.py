"""The one interface to where a controller keeps what its core does not: jobs' edits, blobs, events and history.

A standing controller has a `Journal`. One that lives and dies with its client has a `TransientStore`, or for a
dashboard a `TemporaryStore`. Callers need not know which: a store that keeps less answers for itself.
"""

import socket
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from jobmesh.controller.core.model import Charge, Job, Node, Recorder, Task
from jobmesh.controller.core.saved_state import SavedJob
from jobmesh.controller.storage.feed_files import FeedFile, Follower
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import MEMORY_BYTES, Spool, spool_failure
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import BlobData, NoBlob, Output
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import LOST, Result
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.system.work_thread import Failed, NewThread

if TYPE_CHECKING:  # A controller that keeps no history does not load SQLite.
    from jobmesh.controller.storage.database import Database

T = TypeVar("T")
Query = Callable[["Database"], T]  # It runs on the database's thread.
BlobPieces = Iterator[BlobData | NoBlob]
_NO_JOURNAL = "only a standing controller keeps a journal"


class Store(Recorder):
    """What is written out here holds for a store that keeps no history."""

    def __init__(self) -> None:
        self.trouble = ""  # why commits fail, for as long as they do
        self.ended_counts: Counter[str] = Counter()  # of tasks by their final state, and of attempts as "repeated"
        self._last_job = 0

    def start(
        self, reactor: Reactor, new_thread: NewThread, wake: Callable[[], object], on_trouble: Callable[[str], object]
    ) -> None:
        """`wake` asks for a call of `commit`. `on_trouble` is given `trouble` when that begins and ends."""
        self._reactor, self._wake, self._on_trouble = reactor, wake, on_trouble
        self._database_thread, self._file_thread = new_thread("database"), new_thread("files")

    def close(self) -> None:
        self._database_thread.close()
        self._file_thread.close()

    def wall_time(self) -> float:
        return time.time()

    def new_job_id(self) -> int:
        self._last_job += 1
        return self._last_job

    @abstractmethod
    def submit(self, job: int, token: str, number: int, edit: Message, stored: Callable[[str], None]) -> None:
        """Calls `stored` in the order of submission, with the reason if the edit could not be kept."""

    @abstractmethod
    def in_turn(self, callback: Callable[[], object]) -> None:
        """Calls back after every edit submitted so far has been stored or refused."""

    @abstractmethod
    def follow(self, job: int, position: int, follower: Follower, refuse: Callable[[str], object]) -> None: ...

    @abstractmethod
    def blob(self, job: int, blob: int, offset: int) -> BlobPieces:
        """The answer to a `Fetch`. Drawing on it may block, and raises JobmeshError if the `Fetch` is absurd."""

    @abstractmethod
    def finished(self, job: Job) -> None: ...

    @abstractmethod
    def commit(self) -> None:
        """Called at the end of each turn."""

    @abstractmethod
    def reruns(self, job: int, then: Callable[[dict[int, bool]], object], failed: Failed) -> None:
        """The tasks that had another attempt after a lost one, and whether that one is known to have started."""

    def must_wait_for_room(self, messages: list[Message]) -> bool:
        """If so, the output among a node's messages is not to be published before `in_turn` has called back."""
        return False

    def read(self, query: Query[T], then: Callable[[T], object], failed: Failed, whole: bool = True) -> None:
        """`query` sees all that has been recorded so far; or if that need not be `whole`, all that was acknowledged."""
        failed(JobmeshError("only a standing controller keeps a history"))

    def recall(self, query: Query[T], then: Callable[[T | None], object], failed: Failed) -> None:
        """Like `read`, for what the work itself needs. It gives None unless jobs outlive their client here."""
        then(None)

    def tail(self, database: "Database", job: int, task: int, after: int) -> tuple[list[Output], int]:
        """For a query: the last of a task's output that lies past the cursor `after`, and the next cursor."""
        return [], after

    def save_setting(self, name: str, value: object) -> None:
        """For the next controller, if there can be one."""

    def feed(self, job: int) -> FeedFile:
        """Of a job that has not finished."""
        raise JobmeshError(_NO_JOURNAL)

    def feed_path(self, job: int) -> str:
        raise JobmeshError(_NO_JOURNAL)

    def take_up(self, saved: SavedJob) -> None:
        """For a job that is about to run again: after a restart, or for a retry."""
        raise JobmeshError(_NO_JOURNAL)

    def forget(self, jobs: Collection[int]) -> None:
        raise JobmeshError(_NO_JOURNAL)


def check_offset(job: int, blob: int, offset: int, size: int) -> None:
    if not 0 <= offset <= size:
        raise JobmeshError(f"blob {blob} of job {job} has no byte {offset}")


def _pieces(job: int, blob: int, offset: int, source: Spool | c.Lend) -> BlobPieces:
    if isinstance(source, Spool):
        check_offset(job, blob, offset, len(source))
    end = 0
    for data in source.chunks() if isinstance(source, Spool) else source.read():
        end += len(data)
        if end > offset:
            yield BlobData(job, blob, offset, data[offset - end :], False)
            offset = end
    yield BlobData(job, blob, offset, b"", True)


class TransientStore(Store):
    """Passes events straight to the one client. Only a blob that is too large for memory touches the disk."""

    def __init__(self) -> None:
        super().__init__()
        self._blobs: dict[int, dict[int, Spool | c.Lend]] = {}  # by job and number
        self._queued = 0  # calls that the thread has yet to answer
        self._follower: Follower | None = None
        self._events: list[Message] = []
        self._lost: dict[tuple[int, int], bool] = {}  # by job and task: whether a lost attempt had started
        self._reruns: dict[int, dict[int, bool]] = {}  # the same, of the tasks that have had another attempt since

    def _on_thread(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """For what needs the disk, and for all that comes after it meanwhile."""

        def done(value: T) -> None:
            self._queued -= 1
            self._wake()
            then(value)

        self._queued += 1
        self._file_thread.run(work, done)

    def submit(self, job: int, token: str, number: int, edit: Message, stored: Callable[[str], None]) -> None:
        if self._queued or (isinstance(edit, c.Put | c.Drop) and self._uses_disk(job, edit)):
            self._on_thread(lambda: self._apply(job, edit), stored)
        else:
            stored(self._apply(job, edit))

    def _uses_disk(self, job: int, edit: c.Put | c.Drop) -> bool:
        blob = self._blobs.get(job, {}).get(edit.blob)
        size = len(blob) if isinstance(blob, Spool) else 0
        return size + (len(edit.data) if isinstance(edit, c.Put) else 0) > MEMORY_BYTES

    def _apply(self, job: int, edit: Message) -> str:
        """Returns why it could not."""
        if isinstance(edit, c.Put):
            spool = self._blobs.setdefault(job, {}).setdefault(edit.blob, Spool())
            assert isinstance(spool, Spool)
            try:
                spool.append(edit.data)
            except OSError as error:
                return spool_failure(error, socket.gethostname())
        elif isinstance(edit, c.Lend):
            self._blobs.setdefault(job, {})[edit.blob] = edit
        elif isinstance(edit, c.Drop):
            self._blobs.get(job, {}).pop(edit.blob, None)
        return ""

    def in_turn(self, callback: Callable[[], object]) -> None:
        if self._queued:
            self._on_thread(lambda: None, lambda _: callback())
        else:
            callback()

    def after_commit(self, callback: Callable[[], object]) -> None:
        callback()

    def follow(self, job: int, position: int, follower: Follower, refuse: Callable[[str], object]) -> None:
        self._follower = follower

    def blob(self, job: int, blob: int, offset: int) -> BlobPieces:
        source = self._blobs.get(job, {}).get(blob)
        return iter([NoBlob(job, blob)]) if source is None else _pieces(job, blob, offset, source)

    def finished(self, job: Job) -> None:
        if self._queued or job.id in self._blobs:
            self._file_thread.do(lambda: self._blobs.pop(job.id, None))  # which closes their files

    def reruns(self, job: int, then: Callable[[dict[int, bool]], object], failed: Failed) -> None:
        then(self._reruns.get(job, {}))

    def publish(self, job: Job, event: Message) -> None:
        self._events.append(event)

    def commit(self) -> None:
        if self._events and self._follower:
            events, self._events = self._events, []
            self._follower.send(events)

    def ended(self, task: Task, result: Result, charge: Charge, final: bool) -> None:
        if not self._lost and result.outcome != LOST:
            return
        job, key = task.family.job.id, (task.family.job.id, task.number)
        if key in self._lost and task.node is not None:
            self._reruns.setdefault(job, {})[task.number] = self._lost[key]
        if final:
            self._lost.pop(key, None)
        elif result.outcome == LOST:
            self._lost[key] = self._lost.get(key, False) or task.running

    def assigned(self, task: Task) -> None:
        pass

    def reopened(self, job: Job, numbers: Sequence[int]) -> None:
        pass

    def job_changed(self, job: Job) -> None:
        pass

    def node_changed(self, node: Node) -> None:
        pass

    unassigned, node_removed = assigned, node_changed
