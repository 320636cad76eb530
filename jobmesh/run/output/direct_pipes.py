"""Long live output of tasks on this machine, which comes through a pipe from the keeper and not by the controller.

A task's stdout then has three parts: events, what the pipe brings, and events again once the task has ended.
This puts them in order, as if all had come as events. `agent/keeper/bulk_io.py` is the other half.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from jobmesh.protocols.files.spool import CHUNK_BYTES
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import BYPASS, STDOUT

_NAME_BYTES, _HEADER_BYTES = 16, 8


class _Stdout:
    def __init__(self, first: Output) -> None:
        self.first = first
        self.shown = 0  # bytes, from events and from the pipe
        self.pipe: int | None = None
        self.start: int | None = None  # where the pipe's part begins

    def read(self, size: int) -> bytes:
        try:
            return b"" if self.pipe is None else os.read(self.pipe, size)
        except BlockingIOError:
            return b""

    def distance(self) -> int | None:
        """How much must be shown before the pipe's part, if there is one."""
        if self.start is None and (header := self.read(_HEADER_BYTES)):
            self.start = int.from_bytes(header, "big")
        return None if self.start is None else max(0, self.start - self.shown)


class DirectPipes:
    def __init__(self, folder: bytes, show: Callable[[Output], object]) -> None:
        self.pending: set[int] = set()  # tasks whose pipes may hold more, of which no event will tell
        self._folder, self._pass_on = folder, show
        self._tasks: dict[int, _Stdout] = {}

    def output(self, output: Output) -> None:
        if output.stream not in (STDOUT, BYPASS):
            self._pass_on(output)
            return
        stdout = self._tasks.get(output.task) or self._tasks.setdefault(output.task, _Stdout(output))
        if output.stream == STDOUT:
            distance = stdout.distance()
            if distance is None or len(output.data) <= distance:
                self._show(stdout, output.data)
            else:
                self._show(stdout, output.data[:distance])
                self._drain(stdout)
                self._show(stdout, output.data[distance:])
        elif not output.offset:
            path = os.path.join(self._folder, output.data[:_NAME_BYTES])
            with suppress(OSError):  # The task has ended already, or we have no descriptor. It all comes as events.
                stdout.pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        if stdout.pipe is not None:
            self.pending.add(output.task)

    def read_on(self) -> None:
        """Shows a little from each pipe, so that no task keeps the others waiting."""
        self.pending = {task for task in self.pending if self._show_some(self._tasks[task])}

    def ended(self, task: int) -> None:
        if task in self._tasks:
            self._drain(self._tasks[task])
            self.void(task)

    def void(self, task: int) -> None:
        self.pending.discard(task)
        if (stdout := self._tasks.pop(task, None)) and stdout.pipe is not None:
            os.close(stdout.pipe)

    def _drain(self, stdout: _Stdout) -> None:
        while self._show_some(stdout):
            pass

    def _show_some(self, stdout: _Stdout) -> bool:
        return stdout.distance() == 0 and self._show(stdout, stdout.read(CHUNK_BYTES))

    def _show(self, stdout: _Stdout, data: bytes) -> bool:
        if data:
            self._pass_on(stdout.first._replace(stream=STDOUT, offset=stdout.shown, data=data))
            stdout.shown += len(data)
        return bool(data)
