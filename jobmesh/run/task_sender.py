"""Sends tasks to the job no faster than they start, so that endless input takes bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from jobmesh.controller.client.client import JobHandle
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES, memory_file, write_at
from jobmesh.protocols.messages.tasks import Command, FileRanges, Profile
from jobmesh.run.input.file_parts import FilePart
from jobmesh.run.nodes import is_local
from jobmesh.run.options import RunOptions
from jobmesh.run.replacement_strings import SLOT
from jobmesh.run.task_files import TaskFiles
from jobmesh.run.tasks import RunTask

WINDOW_BYTES = 2**24  # of tasks that have not started
TASK_BYTES, VALUE_BYTES = 1000, 50  # what each costs in memory besides its text
MOST_UNPRINTED = 50_000  # behind a slow task, with -k
INLINE_STDIN_BYTES = 2**17

# Only the node knows a task's slot, and says so on descriptor 3 if the output or a log is to show it.
_TELL_SLOT = b"printf " + SLOT + b" >&3; exec 3>&-; "


class TaskSender:
    """`run` has a thread of its own. The other methods are for the thread that follows the job."""

    def __init__(self, job: JobHandle, profile: Profile, files: TaskFiles, options: RunOptions) -> None:
        self.tasks: dict[int, RunTask] = {}  # by number, until they are printed
        self.order: deque[int] | None = None  # if it is set, each number is appended as its task is added
        self.sent: dict[int, int] = {}  # bytes of stdin and files
        self.added = 0
        self.error = ""
        self.exhausted = False  # all of the input has been read
        self.tell_slots = False
        self._renumber = options.every_node or options.shuffles_tasks
        self._local = is_local(options)
        self.job, self._profile, self._files = job, profile, files
        self.stager = files.stager
        self._profiles = {profile.nodes: job.define(profile)}
        self._weights: dict[int, int] = {}
        self._on_end: dict[int, Callable[[], object]] = {}
        self._blobs: dict[int, int] = {}  # of stdin
        self._weight_added = self._weight_gone = 0  # each is written by one thread alone
        self._room = threading.Event()
        self._adding = threading.Lock()
        self._closed = self._sealed = False
        self._ended = 0
        self._watched = not options.detach
        self.stopped = threading.Event()  # `run` has returned
        self.on_stop: Callable[[], object] = self.seal

    def run(self, tasks: Iterable[RunTask]) -> None:
        try:
            for task in tasks:
                number = self.added + 1 if self._renumber else task.seq
                profile, payload, blobs = self._compose(number, task)
                with self._adding:
                    if self._closed:
                        return
                    if self._watched:
                        self._remember(number, task, len(payload))
                    else:
                        self._on_end.clear()
                        self._blobs.clear()
                    self.added += 1
                    self.job.add(number, profile, payload, blobs)
                if not self._watched:
                    if self.added % (10_000 if task.stdin is None else 100) == 0:
                        self.job.wait_until_stored()
                elif self._weight_added - self._weight_gone > WINDOW_BYTES or len(self.tasks) > MOST_UNPRINTED:
                    self._wait_for_room()
            self.exhausted = True
        except JobmeshError as error:
            self.error = str(error)
        except OSError as error:
            self.error = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        finally:
            if not self.exhausted and not self._closed:
                self.error = self.error or "the input could not be read to its end"
            self.stopped.set()
            self.on_stop()

    def hand_over(self, is_stream: bool) -> bool:
        """For a job that is to run on unwatched: adds the rest of the input, and says whether the job is whole.

        A stream is left where it is, and the job unsealed, so that the controller closes it as incomplete.
        """
        if is_stream:
            with self._adding:
                is_whole = self._sealed
                self._closed = self._sealed = True
            return is_whole
        self._watched = False
        self._room.set()
        self.stopped.wait()
        if self.exhausted:
            self.seal()
        return self.exhausted

    def _compose(self, number: int, task: RunTask) -> tuple[int, bytes, tuple[int, ...]]:
        command = Command(_TELL_SLOT + task.line, notes=True) if self.tell_slots else Command(task.line)
        blobs: tuple[int, ...] = ()
        if task.stdin is not None:
            block = task.stdin
            stdin = self._offer(number, block) if isinstance(block, bytes) else self._offer_part(number, block)
            command = command._replace(stdin=stdin)
            blobs = (stdin,) if isinstance(stdin, int) else ()
        if number != task.seq:
            command = command._replace(env=((b"PARALLEL_SEQ", b"%d" % task.seq),))
        if self.stager is not None:
            command, staged = self._files.stage(number, task, command)
            blobs += staged
        nodes = task.nodes or self._profile.nodes
        if nodes not in self._profiles:
            self._profiles[nodes] = self.job.define(self._profile._replace(nodes=nodes))
        return self._profiles[nodes], command.pack(), blobs

    def _offer(self, number: int, block: bytes) -> bytes | int | str:
        """Returns a `Command.stdin`. On this machine the task reads a large block from our memory."""
        if len(block) <= INLINE_STDIN_BYTES:
            return block
        if self._local:
            descriptor = memory_file("block")
            self._on_end[number] = partial(os.close, descriptor)
            write_at(descriptor, block, 0)
            return f"/proc/{os.getpid()}/fd/{descriptor}"
        view = memoryview(block)
        starts = range(0, len(view), CHUNK_BYTES)
        blob = self._blobs[number] = self.job.lend(lambda: (bytes(view[at : at + CHUNK_BYTES]) for at in starts))
        return blob

    def _offer_part(self, number: int, part: FilePart) -> int | FileRanges:
        """On this machine the task's keeper reads the file itself."""
        self._on_end[number] = part.file.check
        if self._local:
            return f"/proc/{os.getpid()}/fd/{part.file.descriptor}", part.ranges
        blob = self._blobs[number] = self.job.lend(part.chunks)
        part.file.check()
        return blob

    def _remember(self, number: int, task: RunTask, size: int) -> None:
        if task.stdin is not None:
            size = self.sent[number] = task.stdin_size
            if self._local and not isinstance(task.stdin, bytes):
                size = 0  # It stays in its file.
            task = task._replace(stdin=None)
        self.tasks[number] = task
        weight = self._weights[number] = size + TASK_BYTES + 3 * len(task.line) + VALUE_BYTES * len(task.values)
        self._weight_added += weight
        if self.order is not None:
            self.order.append(number)

    def _has_room(self) -> bool:
        """True only once there is plenty of room, since a few large batches cost less than many small ones."""
        return self._weight_added - self._weight_gone <= WINDOW_BYTES * 0.75 and len(self.tasks) <= MOST_UNPRINTED

    def _wait_for_room(self) -> None:
        self._room.clear()
        if self._watched and not self._has_room():
            self._room.wait()

    def started(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._weight_gone += self._weights.pop(number, 0)

    def ended(self, number: int, may_be_retried: bool) -> None:
        self._weight_gone += self._weights.pop(number, 0)
        if number in self._on_end:
            self._on_end.pop(number)()
        if number in self._blobs:
            self.job.drop(self._blobs.pop(number), keep=may_be_retried)
        self._ended += 1
        if self._files.gives_receipts:
            self._seal_if_due()

    def reopen(self, number: int, task: RunTask, sent: int) -> None:
        """For a task that has ended, and runs again."""
        self.tasks[number], self.sent[number] = task, sent
        self._ended -= 1

    def wake(self) -> None:
        if self._has_room():
            self._room.set()

    def seal(self) -> None:
        """No task is added after this."""
        self._closed = True
        self._seal_if_due()

    def _seal_if_due(self) -> None:
        with self._adding:
            if self._closed and not self._sealed and (self._ended == self.added or not self._files.gives_receipts):
                self._sealed = True
                self.job.seal()
