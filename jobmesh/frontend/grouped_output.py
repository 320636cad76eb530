"""Holds each task's output until it has ended, so that it comes out whole and once."""

import fcntl
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.spool import CHUNK_BYTES, Spool, spool_failure
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import OVERFLOW, STDOUT

MOST_FILES_SET_ASIDE = 32
_KEY_BYTES = 8192

Pieces = Iterator[tuple[int, bytes]]  # stream and data


class _Inbox:
    """Receives the files in which keepers on this machine put long output. Each comes before its event."""

    def __init__(self, receiver: socket.socket) -> None:
        receiver.setblocking(False)
        self._receiver = receiver
        self._files: dict[bytes, int] = {}

    def take(self, key: bytes) -> int | None:
        with suppress(BlockingIOError):
            while key not in self._files:
                other, files, _, _ = socket.recv_fds(self._receiver, _KEY_BYTES, 1)
                self._files.update(zip([other], files, strict=False))  # There is none if we are out of descriptors.
        return self._files.pop(key, None)


_inboxes: dict[bytes, _Inbox] = {}  # by folder


@contextmanager
def overflow_folder() -> Iterator[bytes]:
    """For `Profile.overflow`. The lock keeps an agent that ends from removing it while we may still read from it."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="jobmesh-", ignore_cleanup_errors=True))
            lock = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            receiver = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            receiver.bind(f"/proc/self/fd/{lock}/inbox")  # The folder's own path may be too long for an address.
            _inboxes[os.fsencode(folder)] = _Inbox(receiver)
            stack.callback(_inboxes.pop, os.fsencode(folder))
        except OSError:
            folder = ""  # Output then comes the usual way.
        yield os.fsencode(folder)


class Grouper:
    def __init__(self) -> None:
        self._running: dict[int, dict[int, Spool]] = {}
        self._overflows: dict[int, int | None] = {}  # the open file in which stdout goes on, unless it never came
        # Tasks that wait for their turn share one spool, however many they are.
        self._ended_spool = Spool()
        self._set_aside: dict[int, list[tuple[int, int, int]]] = {}  # stream, start and end

    def add(self, output: Output) -> None:
        streams = self._running.setdefault(output.task, {})
        if output.stream != OVERFLOW:
            append_to_spool(streams.get(output.stream) or streams.setdefault(output.stream, Spool()), output.data)
            return
        inbox = _inboxes.get(os.path.dirname(output.data))
        self._overflows[output.task] = inbox.take(output.data) if inbox else None

    def void(self, task: int) -> None:
        for spool in self._running.pop(task, {}).values():
            spool.close()
        self._set_aside.pop(task, None)
        if isinstance(file := self._overflows.pop(task, None), int):
            os.close(file)

    def has(self, task: int) -> bool:
        return task in self._running or task in self._set_aside

    def overflow_size(self, task: int) -> int:
        file = self._overflows.get(task)
        return os.fstat(file).st_size if isinstance(file, int) else 0

    def set_aside(self, task: int) -> None:
        """For a task that has ended, and will be taken later."""
        if task in self._running and not (task in self._overflows and len(self._overflows) <= MOST_FILES_SET_ASIDE):
            extents = []
            for stream, data in self.take(task):
                extents.append((stream, self._ended_spool.end, self._ended_spool.end + len(data)))
                append_to_spool(self._ended_spool, data)
            self._set_aside[task] = extents

    def take(self, task: int, copy: Callable[[int], int] | None = None) -> Pieces:
        """All of stdout, then all of stderr. `copy` is offered any file of stdout, and says how much it took."""
        for stream, spool in sorted(self._running.pop(task, {}).items()):
            yield from ((stream, data) for data in spool.chunks())
            spool.close()
            if stream == STDOUT and task in self._overflows:
                yield from _rest_of_stdout(task, self._overflows.pop(task), copy)
        if task in self._set_aside:
            for stream, start, end in self._set_aside.pop(task):
                yield stream, self._ended_spool.read(start, min(CHUNK_BYTES, end - start))
            if not self._set_aside:
                self._ended_spool.close()


def _rest_of_stdout(task: int, file: int | None, copy: Callable[[int], int] | None) -> Pieces:
    if file is None:
        raise JobmeshError(f"the output of task {task} is lost: its file could not be opened; raise `ulimit -n`")
    try:
        offset = copy(file) if copy else 0
        while data := os.pread(file, CHUNK_BYTES, offset):
            offset += len(data)
            yield STDOUT, data
    finally:
        os.close(file)


def append_to_spool(spool: Spool, data: bytes) -> None:
    try:
        spool.append(data)
    except OSError as error:
        raise JobmeshError(spool_failure(error, socket.gethostname())) from None
