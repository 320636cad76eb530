"""A spool for a reactor's thread, which never waits for the disk."""

from collections.abc import Callable
from functools import cached_property

from jobmesh.protocols.files.spool import CHUNK_BYTES, MEMORY_BYTES, Spool, spool_failure
from jobmesh.protocols.system.work_thread import WorkThread


class BackgroundSpool:
    """Its oldest bytes are in memory. The rest go to a temporary file, and come back as the oldest are discarded.

    `on_change` is called after each operation on that file. Whoever appends must pause while much is `unwritten`,
    and stop at a `fault`: the spool then ends with the last byte that it could keep.
    """

    def __init__(self, disk: WorkThread, host: str, on_change: Callable[[], object]) -> None:
        self.start = self.end = self.unwritten = 0
        self.fault = ""
        self._disk, self._host, self._on_change = disk, host, on_change
        self._memory = bytearray()
        self._is_loading = False
        self._file_fault = ""  # This and `_file` belong to the disk's thread.

    @cached_property
    def _file(self) -> Spool:
        return Spool(memory_bytes=0)

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def has_room_in_memory(self) -> bool:
        return len(self) == len(self._memory) < MEMORY_BYTES

    def append(self, data: bytes) -> None:
        if self.has_room_in_memory:
            self._memory += data
        else:
            self.unwritten += len(data)
            self._disk.run(lambda: self._write(data), self._written)
        self.end += len(data)

    def read(self, offset: int, size: int = CHUNK_BYTES) -> bytes:
        """Only what is in memory, and so perhaps nothing."""
        return bytes(memoryview(self._memory)[offset - self.start : offset - self.start + size])

    def discard(self, before: int) -> None:
        """Only what has been read can be discarded."""
        before = min(before, self.start + len(self._memory))
        if before > self.start:
            del self._memory[: before - self.start]
            self.start = before
            self._load_more()

    def close(self) -> None:
        if len(self) > len(self._memory):
            self._disk.do(lambda: self._file.close())
        self.start = self.end
        self._memory.clear()
        self._on_change = lambda: None

    def _load_more(self) -> None:
        if len(self._memory) < min(len(self), MEMORY_BYTES) and not self._is_loading:
            self._is_loading = True
            self._disk.run(self._load, self._loaded)

    def _written(self, size: int) -> None:
        self.unwritten -= size
        self.fault = self._file_fault
        self._on_change()

    def _loaded(self, data: bytes) -> None:
        self._is_loading = False
        if len(self):  # Or else it has been closed.
            self._memory += data
        if not data:
            self.fault, self.end = self._file_fault, self.start + len(self._memory)
        self._load_more()
        self._on_change()

    # On the disk's thread.

    def _write(self, data: bytes) -> int:
        try:
            if not self._file_fault:
                self._file.append(data)
        except OSError as error:
            self._file_fault = spool_failure(error, self._host)
        return len(data)

    def _load(self) -> bytes:
        try:
            data = self._file.read(self._file.start)
            self._file.discard(self._file.start + len(data))
        except OSError as error:
            self._file_fault, data = spool_failure(error, self._host), b""
        return data
