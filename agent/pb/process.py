"""A client's reference to one command."""

import os
import signal
from collections import deque
from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.spread import banana, pb

from jobmesh.agent.pb.arguments import Checked
from jobmesh.protocols.files.background_spool import BackgroundSpool
from jobmesh.protocols.files.spool import MEMORY_BYTES
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import EXITED, STDERR, STDOUT
from jobmesh.protocols.system.work_thread import WorkThread

PUSH_BYTES = 2**17  # Banana takes time in the square of a string's length.
_NO_STDIN = "the process has ended, or its stdin is closed"


class RemoteProcess(Checked):
    def __init__(
        self,
        key: m.Key,
        node: str,
        disk: WorkThread,
        tell_core: Callable[[Message], object],
        observer: pb.RemoteReference | None,
        on_progress: Callable[[], object],
    ) -> None:
        """`on_progress` is called when the observer or the disk has taken some output."""
        self._key, self._tell_core, self._observer, self._on_progress = key, tell_core, observer, on_progress
        self._output = {stream: BackgroundSpool(disk, node, self._progressed) for stream in (STDOUT, STDERR)}
        self._observed = observer is not None  # so that its output goes there, and not to `read`
        self._pushing = self._started = self._stdin_closed = False
        self._code: int | None = None
        self._end: tuple[int, str] | None = None  # its code and the reason, until the disk has taken all its output
        self._fault = ""  # why its output could not be kept
        self._last_line = b""  # of stderr, until there is room for it in memory
        self._readers: deque[Deferred[tuple[bytes, ...]]] = deque()
        self._waiters: list[Deferred[int]] = []
        self._early_signals: list[int] = []
        self._writes: deque[tuple[bytes, Deferred[None]]] = deque()  # only the first is with the core
        self._written = 0

    # For the client.

    def remote_poll(self) -> int | None:
        return self._code

    def remote_wait(self) -> int | Deferred[int]:
        if self._code is not None:
            return self._code
        self._waiters.append(Deferred())
        return self._waiters[-1]

    def remote_read(self) -> Deferred[tuple[bytes, ...]]:
        """It waits only for output that is on its way back from the disk."""
        self._readers.append(answer := Deferred[tuple[bytes, ...]]())
        self._pass_on()
        return answer

    def remote_write(self, data: object) -> Deferred[None] | None:
        if not isinstance(data, bytes):
            raise pb.Error("write takes bytes")
        if self._stdin_closed:
            raise pb.Error(_NO_STDIN)
        return self._write(data) if data else None

    def remote_close_stdin(self) -> None:
        if not self._stdin_closed:
            self._stdin_closed = True
            self._write(b"")

    def remote_signal(self, number: object) -> None:
        """Names suit a client whose system numbers its signals differently."""
        if isinstance(number, str):
            number = signal.Signals.__members__.get("SIG" + number.upper().removeprefix("SIG"))
        if not isinstance(number, int) or number not in signal.valid_signals():
            raise pb.Error("signal takes a signal's number, or a name such as 'TERM'")
        if self._started:
            self._tell_core(m.Signal(*self._key, int(number)))
        else:
            self._early_signals.append(int(number))

    def remote_kill(self) -> None:
        self._tell_core(m.Stop([self._key], 0))

    # From the core.

    def started(self) -> None:
        self._started = True
        while self._early_signals:
            self.remote_signal(self._early_signals.pop(0))
        self._send_input()

    def received(self, stream: int, data: bytes) -> None:
        if not self._fault:
            self._output[stream].append(data)
        self._pass_on()

    def consumed(self) -> None:
        if self._writes:
            data, written = self._writes.popleft()
            self._written += len(data)
            self._send_input()
            written.callback(None)

    def ended(self, outcome: str, code: int, reason: str) -> None:
        self._end = int(code if outcome == EXITED else code or -signal.SIGTERM), reason
        self._stdin_closed = True
        while self._writes:
            data, written = self._writes.popleft()
            if data:
                written.errback(pb.Error(_NO_STDIN))
        self._pass_on()

    @property
    def is_behind(self) -> bool:
        """Whether its observer or the disk has yet to take much of its output."""
        backlogs = (len(spool) if self._observed else spool.unwritten for spool in self._output.values())
        return max(backlogs) > MEMORY_BYTES // 2

    def _progressed(self) -> None:
        if not self._fault and (fault := self._output[STDOUT].fault or self._output[STDERR].fault):
            self._fault = fault
            self.remote_kill()
        self._pass_on()
        self._on_progress()

    def _pass_on(self) -> None:
        """Gives the client whatever it waits for, and can have by now."""
        spools = self._output.values()
        if self._end is not None and not any(spool.unwritten for spool in spools):
            self._code, reason = (-int(signal.SIGKILL), self._fault) if self._fault else self._end
            self._last_line = os.fsencode(f"jobmesh: {reason}\n") if reason else b""
            self._end = None
        if self._last_line and self._output[STDERR].has_room_in_memory:
            self._output[STDERR].append(self._last_line)
            self._last_line = b""
        while self._readers:
            pieces = self._peek(0 if self._observed else banana.SIZE_LIMIT)
            if not any(pieces) and any(spools) and not self._observed:
                break
            self._discard(pieces)
            self._readers.popleft().callback(pieces)
        self._push()
        while self._code is not None and self._waiters:
            self._waiters.pop(0).callback(self._code)

    def _write(self, data: bytes) -> Deferred[None]:
        written: Deferred[None] = Deferred()
        self._writes.append((data, written))
        if len(self._writes) == 1:
            self._send_input()
        return written

    def _send_input(self) -> None:
        if self._started and self._writes:
            self._tell_core(m.Input(*self._key, self._written, self._writes[0][0]))

    def _peek(self, size: int) -> tuple[bytes, ...]:
        return tuple(spool.read(spool.start, size) for spool in self._output.values())

    def _discard(self, pieces: tuple[bytes, ...]) -> None:
        for spool, piece in zip(self._output.values(), pieces, strict=True):
            spool.discard(spool.start + len(piece))

    def _push(self) -> None:
        """One call at a time, so the observer sets the pace. What it fails to take is left for `read`."""
        if self._observer is None or self._pushing or self._observer.broker.disconnected:
            return
        pieces = self._peek(PUSH_BYTES if self._observed else 0)
        if any(pieces):
            self._pushing = True
            call = self._observer.callRemote("output", *pieces)
            call.addCallbacks(lambda _: self._pushed(pieces), lambda _: self._pushed(None))
        elif self._code is not None and not (self._observed and any(self._output.values())):
            observer, self._observer = self._observer, None
            observer.callRemote("ended", self._code).addErrback(lambda _: None)

    def _pushed(self, taken: tuple[bytes, ...] | None) -> None:
        self._pushing = False
        if taken is None:
            self._observed = False
        else:
            self._discard(taken)
        self._progressed()
