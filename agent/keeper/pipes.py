"""One task's input and output, as its keeper holds them."""

from __future__ import annotations

import os
import select

from jobmesh.agent.keeper.bulk_io import PIPE_BYTES, Bypass, Overflow, widen
from jobmesh.agent.keeper.frames import frame
from jobmesh.agent.keeper.launch import LaunchError

READ_BYTES = 2**18
LAST_READS = 64  # enough to empty the widest pipe, and a bound so that a background writer holds no result up
OVERFLOW_AFTER_BYTES = 2**16
_USUAL_PIPE_BYTES = 2**16
_WHOLE_FILE = ((0, 2**62),)
_STDOUT, _OVERFLOW, _BYPASS = 1, 6, 7  # as in the task model


class Pipes:
    """What is to be frames to the agent comes back from these methods, as frames."""

    def __init__(
        self,
        poll: select.poll,
        ticket: int,
        streams: int,
        stdin: bytes | str | tuple[str, tuple[tuple[int, int], ...]] | bool | None,
        overflow_folder: bytes,
        bypass: bool,
    ) -> None:
        """`stdin` is the whole input, a file or ranges of one, True for input that is still to come, or None."""
        self._poll, self._ticket, self._overflow_folder = poll, ticket, overflow_folder
        stdin, ranges = stdin if isinstance(stdin, tuple) else (stdin, _WHOLE_FILE)
        self._input_ranges = list(ranges)
        try:
            self._input_file = os.open(stdin, os.O_RDONLY) if isinstance(stdin, str) else None
        except OSError as error:
            raise LaunchError(f"cannot read its stdin: {error.strerror}") from None
        self._input = memoryview(stdin if isinstance(stdin, bytes) else b"")
        self._input_ended = stdin is not True
        self._stdout_bytes = 0
        self._overflow: Overflow | None = None
        self._live = bypass
        self._bypass: Bypass | None = None
        self.full_bypass: int | None = None  # its descriptor, while stdout waits for room in it
        self.fault = ""  # why output could not be kept
        self.outputs: dict[int, int] = {}  # read end to stream
        # The task's ends, by its own numbers. They stay open here, which spares a wake-up when each stream ends.
        self.far_ends: dict[int, int] = {}
        self.feed: int | None = None
        for stream in range(1, streams + 1):
            pipe, self.far_ends[stream] = os.pipe()
            self.outputs[pipe] = stream
            poll.register(pipe, select.POLLIN)
        if stdin is not None:
            self.far_ends[0], self.feed = os.pipe()
            os.set_blocking(self.feed, False)
            if self._input_file is not None or len(self._input) > _USUAL_PIPE_BYTES:
                widen(self.feed, PIPE_BYTES)
            poll.register(self.feed, select.POLLOUT if self._input_ended else 0)

    def listen(self, listening: bool) -> None:
        for pipe in self.outputs:
            self._poll.modify(pipe, select.POLLIN if listening else 0)

    def add_input(self, data: bytes) -> None:
        """No data ends it."""
        if self.feed is not None:
            self._input = memoryview(bytes(self._input) + data)
            self._input_ended |= not data
            self._poll.modify(self.feed, select.POLLOUT)

    def write(self) -> bytes:
        assert self.feed is not None
        try:
            if self._input_file is not None and self._send_file(self.feed, self._input_file):
                return b""
            self._input = self._input[os.write(self.feed, self._input) :]
        except BlockingIOError:
            return b""
        if self._input:
            return b""
        if self._input_ended:
            self._close_feed()
            return b""
        self._poll.modify(self.feed, 0)
        return frame("consumed", self._ticket)

    def _send_file(self, feed: int, file: int) -> bool:
        """Returns False at the end."""
        while self._input_ranges:
            start, end = self._input_ranges[0]
            if sent := os.sendfile(feed, file, start, min(PIPE_BYTES, end - start)):
                self._input_ranges[0] = start + sent, end
                return True
            del self._input_ranges[0]
        return False

    def read(self, pipe: int) -> bytes:
        stream = self.outputs[pipe]
        if stream == _STDOUT and self._overflow_folder and self._stdout_bytes >= OVERFLOW_AFTER_BYTES:
            frames = self._let_bypass(pipe) if self._live else self._let_overflow(pipe)
            if frames is not None:
                return frames
        data = os.read(pipe, READ_BYTES)
        if stream == _STDOUT:
            self._stdout_bytes += len(data)
        if len(data) == _USUAL_PIPE_BYTES:
            widen(pipe, READ_BYTES)
        return frame("output", self._ticket, stream, data)

    def _let_overflow(self, pipe: int) -> bytes | None:
        """None if the data is to go the usual way."""
        announcement = b""
        if self._overflow is None:
            try:
                self._overflow = Overflow(self._overflow_folder, pipe)
            except OSError:  # The folder has gone, or the caller is far behind.
                self._overflow_folder = b""
                return None
            announcement = frame("output", self._ticket, _OVERFLOW, self._overflow.key)
        try:
            self._overflow.take(pipe)
        except OSError as error:
            folder = os.fsdecode(os.path.dirname(self._overflow_folder))
            self.fault = f"cannot keep output in {folder}: {error.strerror}; set TMPDIR to a folder with more room"
        return announcement

    def _let_bypass(self, pipe: int) -> bytes | None:
        """None if the data is to go the usual way."""
        try:
            if self._bypass is None:
                self._bypass = Bypass(self._overflow_folder)
                return frame("output", self._ticket, _BYPASS, self._bypass.name)
            if self._bypass.is_open(pipe, self._stdout_bytes):
                return frame("output", self._ticket, _BYPASS, b".") if self._bypass.take(pipe) else b""
        except BlockingIOError:
            assert self._bypass is not None and self._bypass.pipe is not None
            self.full_bypass = self._bypass.pipe
            self._poll.modify(pipe, 0)
            self._poll.register(self.full_bypass, select.POLLOUT)
            return b""
        except OSError:  # The folder takes no pipes, or the caller has closed this one.
            self._overflow_folder = b""
        return None

    def read_on(self) -> None:
        if self.full_bypass is not None:
            self._poll.unregister(self.full_bypass)
            self.full_bypass = None
            self._poll.modify(next(iter(self.outputs)), select.POLLIN)

    def read_the_rest(self) -> bytes:
        if self._live:
            self._overflow_folder = b""
            self.read_on()
        frames = []
        for _ in range(LAST_READS):
            if not (ready := [descriptor for descriptor, _ in self._poll.poll(0) if descriptor in self.outputs]):
                break
            frames += [self.read(pipe) for pipe in ready]
        return b"".join(frames)

    def close(self, keep_outputs: bool = False) -> None:
        """Outputs are kept open for processes that the task has left in the background."""
        self._close_feed()
        for descriptor in self.far_ends.values():
            os.close(descriptor)
        if self._input_file is not None:
            os.close(self._input_file)
        if self._overflow is not None:
            self._overflow.close()
        if self._bypass is not None:
            self._bypass.close()
        for pipe in self.outputs:
            self._poll.unregister(pipe)
            if not keep_outputs:
                os.close(pipe)

    def _close_feed(self) -> None:
        if self.feed is not None:
            self._poll.unregister(self.feed)
            os.close(self.feed)
            self.feed = None
