"""One task's input and output, as its keeper holds them."""

import os
import select

from jobmesh.agent.keeper.bulk_io import PIPE_BYTES, Bypass, Overflow, ReaderWaits, widen
from jobmesh.agent.keeper.frames import frame
from jobmesh.agent.keeper.launch import LaunchError

READ_BYTES = 2**18
LAST_READS = 64  # enough to empty the widest pipe, and a bound so that a background writer holds no result up
OVERFLOW_AFTER_BYTES = 2**16
_USUAL_PIPE_BYTES = 2**16
_WHOLE_FILE = ((0, 2**62),)
_STDOUT, _OVERFLOW, _BYPASS = 1, 6, 7  # as in the task model


class Pipes:
    def __init__(
        self,
        poll: select.poll,
        outbox: bytearray,
        streams: int,
        stdin: bytes | str | tuple[str, tuple[tuple[int, int], ...]] | bool | None,
        overflow_folder: bytes,
        bypass: bool,
    ) -> None:
        """`stdin` is the whole input, a file or ranges of one, True for input that is still to come, or None."""
        self._poll, self._outbox, self._overflow_folder = poll, outbox, overflow_folder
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
        self._full_bypass: int | None = None  # its descriptor, while stdout waits for room in it
        self.reader_waits = ReaderWaits(outbox)
        self.fault = ""  # why output could not be kept
        self.outputs: dict[int, int] = {}  # read end to stream
        # The task's ends, by its own numbers. They stay open here, which spares a wake-up when each stream ends.
        self.far_ends: dict[int, int] = {}
        self._feed: int | None = None
        for stream in range(1, streams + 1):
            pipe, self.far_ends[stream] = os.pipe()
            self.outputs[pipe] = stream
            poll.register(pipe, select.POLLIN)
        if stdin is not None:
            self.far_ends[0], self._feed = os.pipe()
            os.set_blocking(self._feed, False)
            if self._input_file is not None or len(self._input) > _USUAL_PIPE_BYTES:
                widen(self._feed, PIPE_BYTES)
            poll.register(self._feed, select.POLLOUT if self._input_ended else 0)

    def listen(self, listening: bool) -> None:
        for pipe in self.outputs:
            self._poll.modify(pipe, select.POLLIN if listening else 0)

    def add_input(self, data: bytes) -> None:
        """No data ends it."""
        if self._feed is not None:
            self._input = memoryview(bytes(self._input) + data)
            self._input_ended |= not data
            self._poll.modify(self._feed, select.POLLOUT)

    def handle(self, descriptor: int) -> None:
        """The poll has found it ready."""
        if descriptor in self.outputs:
            self._read(descriptor)
        elif descriptor == self._feed:
            self._write(descriptor)
        elif descriptor == self._full_bypass:
            self._read_on()
            self.reader_waits.end()

    def _write(self, feed: int) -> None:
        try:
            if self._input_file is not None and self._send_file(feed, self._input_file):
                return
            self._input = self._input[os.write(feed, self._input) :]
        except BlockingIOError:
            return
        if self._input:
            return
        if self._input_ended:
            self._close_feed()
        else:
            self._poll.modify(feed, 0)
            self._outbox += frame("consumed")

    def _send_file(self, feed: int, file: int) -> bool:
        """Returns False at the end."""
        while self._input_ranges:
            start, end = self._input_ranges[0]
            if sent := os.sendfile(feed, file, start, min(PIPE_BYTES, end - start)):
                self._input_ranges[0] = start + sent, end
                return True
            del self._input_ranges[0]
        return False

    def _read(self, pipe: int) -> None:
        stream = self.outputs[pipe]
        if stream == _STDOUT and self._overflow_folder and self._stdout_bytes >= OVERFLOW_AFTER_BYTES:
            divert = self._let_bypass if self._live else self._let_overflow
            if divert(pipe):
                return
        data = os.read(pipe, READ_BYTES)
        if stream == _STDOUT:
            self._stdout_bytes += len(data)
        if len(data) == _USUAL_PIPE_BYTES:
            widen(pipe, READ_BYTES)
        self._outbox += frame("output", stream, data)

    def _let_overflow(self, pipe: int) -> bool:
        """False if the data is to go the usual way."""
        if self._overflow is None:
            try:
                self._overflow = Overflow(self._overflow_folder, pipe)
            except OSError:  # The folder has gone, or the caller is far behind.
                self._overflow_folder = b""
                return False
            self._outbox += frame("output", _OVERFLOW, self._overflow.key)
        try:
            self._overflow.take(pipe)
        except OSError as error:
            folder = os.fsdecode(os.path.dirname(self._overflow_folder))
            self.fault = f"cannot keep output in {folder}: {error.strerror}; set TMPDIR to a folder with more room"
        return True

    def _let_bypass(self, pipe: int) -> bool:
        """False if the data is to go the usual way."""
        try:
            if self._bypass is None:
                self._bypass = Bypass(self._overflow_folder)
                self._outbox += frame("output", _BYPASS, self._bypass.name)
            elif not self._bypass.is_open(pipe, self._stdout_bytes):
                return False
            elif self._bypass.take(pipe):
                self._outbox += frame("output", _BYPASS, b".")
        except BlockingIOError:
            assert self._bypass is not None and self._bypass.pipe is not None
            self._full_bypass = self._bypass.pipe
            self._poll.modify(pipe, 0)
            self._poll.register(self._full_bypass, select.POLLOUT)
            self.reader_waits.begin()
        except OSError:  # The folder takes no pipes, or the caller has closed this one.
            self._overflow_folder = b""
            return False
        return True

    def _read_on(self) -> None:
        if self._full_bypass is not None:
            self._poll.unregister(self._full_bypass)
            self._full_bypass = None
            self._poll.modify(next(iter(self.outputs)), select.POLLIN)

    def read_the_rest(self) -> None:
        if self._live:
            self._overflow_folder = b""
            self._read_on()
        for _ in range(LAST_READS):
            if not (ready := [descriptor for descriptor, _ in self._poll.poll(0) if descriptor in self.outputs]):
                break
            for pipe in ready:
                self._read(pipe)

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
        if self._feed is not None:
            self._poll.unregister(self._feed)
            os.close(self._feed)
            self._feed = None
