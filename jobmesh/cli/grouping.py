"""Holds each task's output until it has ended, so that it comes out whole and once."""

import socket
from collections.abc import Iterator

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import Output
from jobmesh.protocols.spool import CHUNK_BYTES, Spool, spool_failure

Pieces = Iterator[tuple[int, bytes]]  # stream and data


class Grouper:
    def __init__(self) -> None:
        self._running: dict[int, dict[int, Spool]] = {}
        # Tasks that wait for their turn share one spool, however many they are.
        self._shelf = Spool()
        self._shelved: dict[int, list[tuple[int, int, int]]] = {}  # stream, start and end

    def add(self, output: Output) -> None:
        streams = self._running.setdefault(output.task, {})
        keep(streams.get(output.stream) or streams.setdefault(output.stream, Spool()), output.data)

    def void(self, task: int) -> None:
        for spool in self._running.pop(task, {}).values():
            spool.close()
        self._shelved.pop(task, None)

    def has(self, task: int) -> bool:
        return task in self._running or task in self._shelved

    def shelve(self, task: int) -> None:
        """For a task that has ended, and will be taken later."""
        if task in self._running:
            extents = []
            for stream, data in self.take(task):
                extents.append((stream, self._shelf.end, self._shelf.end + len(data)))
                keep(self._shelf, data)
            self._shelved[task] = extents

    def take(self, task: int) -> Pieces:
        """All of stdout, then all of stderr."""
        for stream, spool in sorted(self._running.pop(task, {}).items()):
            yield from ((stream, data) for data in spool.chunks())
            spool.close()
        if task in self._shelved:
            for stream, start, end in self._shelved.pop(task):
                yield stream, self._shelf.read(start, min(CHUNK_BYTES, end - start))
            if not self._shelved:
                self._shelf.close()


def keep(spool: Spool, data: bytes) -> None:
    try:
        spool.append(data)
    except OSError as error:
        raise JobmeshError(spool_failure(error, socket.gethostname())) from None
