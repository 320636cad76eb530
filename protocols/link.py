"""The one AMP conversation that all daemons and clients hold, whichever side dialled.

After `Hello`, messages travel as one msgpack stream, cut into `Batch` boxes wherever AMP's size limit
falls. Only a window of that stream is in flight at a time, so `Pulse`s never queue behind much.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

from twisted.internet.interfaces import IDelayedCall
from twisted.logger import Logger
from twisted.protocols import amp
from twisted.python.failure import Failure

from jobmesh.protocols.codec import Decoder, Encoder, Message, from_row, pack, to_row, unpack
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.reactors import Reactor

PROTOCOL_VERSION = 1
PULSE_SECONDS = 1.0
SILENT_PULSES = 4  # that the dialling side lets pass before it tries a new link
HELLO_PULSES = 10
WINDOW_BYTES = 2**21
_MAX_KEYS = 8
_log = Logger()


class Hello(amp.Command):
    arguments: ClassVar = [(b"version", amp.Integer()), (b"role", amp.Unicode()), (b"greeting", amp.String())]
    response: ClassVar = [(b"role", amp.Unicode()), (b"greeting", amp.String())]
    errors: ClassVar = {JobmeshError: b"REFUSED"}


class Batch(amp.Command):
    arguments: ClassVar = [(b"data", amp.String())]
    requiresAnswer = False


class Credit(amp.Command):
    """Lets the peer send this much more of its stream."""

    arguments: ClassVar = [(b"size", amp.Integer())]
    requiresAnswer = False


class Pulse(amp.Command):
    """A heartbeat. It may carry one small message, ahead of the stream."""

    arguments: ClassVar = [(b"data", amp.String())]
    requiresAnswer = False


class Listener(Protocol):
    def received(self, messages: list[Message]) -> None: ...

    def pulse(self) -> Message | None:
        """What to send with the next heartbeat."""

    def lost(self, link: "Link") -> None: ...


# Given a link with its peer's role and greeting, returns who listens to it, or raises JobmeshError.
Welcome = Callable[["Link", str, Any], Listener]
_BATCH_HEAD = b"\0\x08_command\0\x05Batch\0\x04data"


class Link(amp.AMP):
    def __init__(self, reactor: Reactor, role: str, greeting: object, welcome: Welcome, *, dialling: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reason = ""  # why it ended
        self.dropped = False  # by this side
        self.dismissed = False  # the peer has asked not to be dialled again
        self.certified_role: str | None = None  # the peer's, on TLS
        self.certified_until: float | None = None
        self.last_word = b""  # what the peer's survivor will write if the peer is killed
        self.heard_last_word = False
        self.descriptor = -1  # that this side's raw bytes are written to
        self.silent_pulses = 0
        self.silence_limit: int | None = SILENT_PULSES if dialling else None
        self.hello_limit = HELLO_PULSES
        self.on_end: list[Callable[[Link], object]] = []
        self.listener: Listener | None = None
        self._reactor, self._role, self._greeting, self._welcome = reactor, role, greeting, welcome
        self._dialling = dialling
        self._encode, self._decode = Encoder().encode, Decoder().decode
        self._unsent: deque[memoryview] = deque()
        self._sources: deque[Iterator[Message]] = deque()
        self._credit = WINDOW_BYTES
        self._owed = 0
        self._unfinished = b""  # the start of a `Batch` box
        self._paused = self._closing = False
        self._timer: IDelayedCall | None = None

    @property
    def open(self) -> bool:
        return self.transport is not None and not self.dropped

    def send(self, messages: list[Message]) -> None:
        if self.open:
            self._unsent.append(memoryview(b"".join(map(self._encode, messages))))
            self._pump()

    def send_lazily(self, messages: Iterator[Message]) -> None:
        """Draws on `messages` only as fast as the peer takes them, and behind what `send` is given."""
        self._sources.append(messages)
        self._pump()

    def send_ahead(self, item: Message | None) -> None:
        if self.open:
            self.callRemote(Pulse, data=pack(to_row(item)) if item is not None else b"")  # type: ignore[no-untyped-call]

    def pause(self, paused: bool) -> None:
        """Stops the peer's stream within a window. Heartbeats go on."""
        self._paused = paused
        self._grant()

    def close(self) -> None:
        """Ends the link once all is sent, or at the next pulse if the peer does not take it."""
        self._closing = True
        self._pump()

    def drop(self, reason: str) -> None:
        if self.open:
            self.dropped = True
            self.reason = self.reason or reason
            self._wire.abortConnection()

    @property
    def _wire(self) -> Any:
        return self.transport

    def _pump(self) -> None:
        boxes: list[bytes | memoryview] = []
        while self._credit > 0 and self.open and (self._unsent or self._draw()):
            data = self._unsent.popleft()
            if len(data) > amp.MAX_VALUE_LENGTH:
                self._unsent.appendleft(data[amp.MAX_VALUE_LENGTH :])
                data = data[: amp.MAX_VALUE_LENGTH]
            self._credit -= len(data)
            # The bytes that callRemote(Batch) would write, at a tenth of its cost.
            boxes += (_BATCH_HEAD, struct.pack("!H", len(data)), data, b"\0\0")
        if boxes:
            self._wire.write(b"".join(boxes))
        if self._closing and not self._unsent and self.open:
            self._wire.loseConnection()

    def _draw(self) -> bool:
        while self._sources:
            item = next(self._sources[0], None)
            if item is not None:
                self._sources.rotate(-1)
                self._unsent.append(memoryview(self._encode(item)))
                return True
            self._sources.popleft()
        return False

    def _grant(self) -> None:
        if self._owed >= WINDOW_BYTES // 4 and not self._paused and self.open:
            size, self._owed = self._owed, 0
            self.callRemote(Credit, size=size)  # type: ignore[no-untyped-call]

    def _tick(self) -> None:
        # Counting pulses, not seconds, keeps a stall of this process from passing for the peer's silence.
        self._timer = self._reactor.callLater(PULSE_SECONDS, self._tick)
        self.silent_pulses += 1
        limit = self.silence_limit if self.listener else self.hello_limit
        if self._closing and self.silent_pulses > 1:
            self.drop("closed")
        elif limit is not None and self.silent_pulses > limit:
            self.drop(f"no answer for {limit * PULSE_SECONDS:.0f} s")
        elif self.listener and not self._closing:
            self.send_ahead(self.listener.pulse())

    def makeConnection(self, transport: Any) -> None:
        # Past AMP's own, here and below, which would log every redial.
        amp.BinaryBoxProtocol.makeConnection(self, transport)

    def connectionMade(self) -> None:
        self._timer = self._reactor.callLater(PULSE_SECONDS, self._tick)
        if self._dialling:
            greeting = pack(self._greeting)
            hello = self.callRemote(Hello, version=PROTOCOL_VERSION, role=self._role, greeting=greeting)  # type: ignore[no-untyped-call]
            hello.addCallback(lambda answer: self._meet(**answer)).addErrback(self._refused)

    @Hello.responder
    def _hello(self, version: int, role: str, greeting: bytes) -> dict[str, object]:
        if version != PROTOCOL_VERSION:
            raise JobmeshError(
                f"it speaks version {PROTOCOL_VERSION} of the protocol, and this side {version}: "
                "install the same jobmesh on both"
            )
        if self.listener is not None:
            raise JobmeshError("a second Hello")
        self._meet(role, greeting)
        return {"role": self._role, "greeting": pack(self._greeting)}

    def _meet(self, role: str, greeting: bytes) -> None:
        if self.certified_role is not None and (role == "agent") != (self.certified_role == "agent"):
            raise JobmeshError(f"the {role} holds the wrong certificate: {self.certified_role}.pem")
        self.listener = self._welcome(self, role, unpack(greeting))

    def _refused(self, failure: Failure) -> None:
        self.drop(failure.getErrorMessage())

    @Credit.responder
    def _credited(self, size: int) -> dict[str, object]:
        self._credit += size
        self._pump()
        return {}

    def dataReceived(self, data: bytes) -> None:
        if self.listener and not self._closing:
            self.silent_pulses = 0
        try:
            if data := self._skim(data):
                super().dataReceived(data)  # type: ignore[no-untyped-call]
        except Exception as error:
            _log.failure("Dropping a link over a message that could not be handled")
            self.drop(f"a message could not be handled: {error!r}")

    def _skim(self, data: bytes) -> bytes:
        """Takes the `Batch` boxes from the front, at a fraction of what AMP's parser costs. Returns what is left."""
        if self.listener is None or self._unprocessed or self._currentBox is not None:
            return data
        data, self._unfinished = self._unfinished + data, b""
        at, view, batches = 0, memoryview(data), []
        while data.startswith(_BATCH_HEAD, at):
            start = at + len(_BATCH_HEAD) + 2
            end = start + int.from_bytes(data[start - 2 : start], "big")
            if end + 2 > len(data):
                self._unfinished, at = data[at:], len(data)
            elif data[end] or data[end + 1]:
                break
            else:
                batches.append(view[start:end])
                at = end + 2
        if batches and not self.dropped:
            self._take(self.listener, batches)
        return data[at:]

    def _take(self, listener: Listener, batches: list[Any]) -> None:
        messages: list[Message] = []
        for data in batches:
            self._owed += len(data)
            messages += self._decode(data)
        if messages:
            listener.received(messages)
        self._grant()

    def ampBoxReceived(self, box: amp.AmpBox) -> None:
        command = box.get(amp.COMMAND)
        if self.dropped:
            return
        if command != b"Batch" and command != b"Pulse":
            super().ampBoxReceived(box)  # type: ignore[no-untyped-call]
        elif self.listener is None:
            self.drop("it sent messages before Hello")
        elif command == b"Batch":
            self._take(self.listener, [box[b"data"]])
        elif box[b"data"]:
            self.listener.received([from_row(unpack(box[b"data"]))])

    def proto_value(self, string: bytes) -> str:
        # AMP itself lets a box grow without end.
        if self._currentBox is not None and len(self._currentBox) >= _MAX_KEYS:
            self._currentBox.clear()
            self.drop("it sent an oversized AMP box")
        return super().proto_value(string)  # type: ignore[no-untyped-call,no-any-return]

    def connectionLost(self, reason: Failure) -> None:  # type: ignore[override]
        if self._timer is not None and self._timer.active():
            self._timer.cancel()
        self.reason = self.reason or "the connection was closed"
        self._unsent.clear()
        self._sources.clear()
        self.transport = None
        amp.BinaryBoxProtocol.connectionLost(self, reason)
        self.ended()

    def ended(self) -> None:
        """Also called for a link whose connection failed before it was made."""
        listener, callbacks, self.on_end = self.listener, self.on_end, []
        if listener is not None:
            listener.lost(self)
        for callback in callbacks:
            callback(self)
