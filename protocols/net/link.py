"""The one AMP conversation that all daemons and clients hold, whichever side dialled.

After `Hello`, messages travel as one stream, cut into `Batch` boxes wherever AMP's size limit
falls. `Credit` bounds what the receiver must take of that stream. The window bounds what is on its
way, so that heartbeats never queue behind much, however slow the link is.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, Protocol, cast

from twisted.internet.interfaces import ITCPTransport
from twisted.logger import Logger
from twisted.protocols import amp
from twisted.python.failure import Failure

from jobmesh.protocols.errors import JobmeshError, OnFault, Unsupported, reraise
from jobmesh.protocols.heartbeats import HEARTBEAT_SECONDS
from jobmesh.protocols.messages import validation
from jobmesh.protocols.messages.capabilities import FIRST_VERSION, Capabilities, FieldCounts, own_field_counts
from jobmesh.protocols.messages.codec import BadMessage, Message, Unchecked, pack, packer, to_row, unpack_untrusted
from jobmesh.protocols.net import boxes
from jobmesh.protocols.net.boxes import BATCH, DATA_COMMANDS, HEARTBEAT, PROBE, TAKEN, data_box
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.net.send_window import LEAST_BYTES, SendWindow

# A link speaks the newest that both sides know. So an upgraded controller adopts the tasks that older agents hold.
OLDEST_VERSION, PROTOCOL_VERSION = 1, 2
SILENT_BEATS = 4  # that the dialling side lets pass before it tries a new link
HELLO_BEATS = 10
CREDIT_BYTES = 2**21
MAX_BOX_BYTES = 2**20  # AMP would let one grow without end.
_FIRST_FACTS = 13  # The first version refuses a greeting of more fields.
_FEW_PIECES = 16
_REASON_LENGTH = 1000
_HELLO_TAG = b"1"  # AMP numbers its questions, and this is the only one
_log = Logger()

Cause = Literal["", "connection refused", "other mesh", "not tls"]  # the failures that programs tell apart


class Listener(Protocol):
    def received(self, messages: list[Message]) -> None:
        """Raises JobmeshError to refuse one, which ends the link."""

    def heartbeat(self) -> Message | None:
        """What to send with the next heartbeat."""

    def lost(self, link: "Link") -> None: ...


# Given a link with its peer's role and greeting (`Facts`, from an agent), returns its listener or raises JobmeshError.
Welcome = Callable[["Link", str, object], Listener]


class Link(amp.AMP):
    def __init__(
        self,
        reactor: Reactor,
        role: str,
        greeting: object,
        welcome: Welcome,
        *,
        dialling: bool,
        on_fault: OnFault = reraise,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dialling = dialling
        self.reason = ""  # why it ended
        self.cause: Cause = ""
        self.dropped = False  # by this side
        self.refused = False  # it ended over a message that one side cannot take
        self.dismissed = False  # the peer has asked not to be dialled again
        self.certified_role: str | None = None  # the peer's, on TLS
        self.certified_until: float | None = None
        self.last_word = b""  # what the peer's survivor will write if the peer is killed
        self.heard_last_word = False
        self.descriptor = -1  # that this side's raw bytes are written to
        self.version = OLDEST_VERSION  # of the protocol, as agreed
        self.peer = Capabilities(own_field_counts())
        self.heard_at = 0.0  # when the peer's last bytes came
        self.silent_beats = 0
        self.silence_limit: int | None = SILENT_BEATS if dialling else None
        self.hello_limit = HELLO_BEATS
        self.on_end: list[Callable[[Link], object]] = []
        self.on_fault = on_fault
        self.listener: Listener | None = None
        self._reactor, self._role, self._greeting, self._welcome = reactor, role, greeting, welcome
        self._awaits_answer = dialling
        self._pack, self._stream = packer(), boxes.StreamReader()
        self._bytes_in_parser = 0
        self._unfinished_box = b""
        self._undelivered: list[Message] = []
        self._unsent: deque[memoryview] = deque()
        self._sources: deque[Iterator[Message]] = deque()
        self._credit = CREDIT_BYTES
        self._window: SendWindow | None = None  # Version 1 has no probes.
        self._credit_owed = 0
        self._paused = self._closing = False
        self._next_tick = Alarm(reactor, self._tick)

    @property
    def open(self) -> bool:
        return self.transport is not None and not self.dropped

    def send(self, messages: list[Message]) -> None:
        if self.open:
            self._enqueue(messages)
            self._flush()

    def send_lazily(self, messages: Iterator[Message]) -> None:
        """Draws on `messages` only as fast as the peer takes them, and behind what `send` is given."""
        self._sources.append(messages)
        self._flush()

    def send_ahead(self, item: Message | None) -> None:
        data = b"".join(self._encode([] if item is None else [item]))
        if self.open:
            self._connection.write(b"".join(data_box(HEARTBEAT, data)))

    def pause(self, paused: bool) -> None:
        """Stops the peer's stream within its credit. Heartbeats go on."""
        self._paused = paused
        self._grant_credit()

    def close(self) -> None:
        """Ends the link once all is sent, or at the next heartbeat if the peer does not take it."""
        self._closing = True
        self._flush()

    def drop(self, reason: str) -> None:
        if self.open:
            self.dropped = True
            self.reason = self.reason or reason
            self._connection.abortConnection()

    def refuse(self, reason: str) -> None:
        """Ends the link over something that the peer has sent, and tells it why."""
        if self.open:
            reason = reason[:_REASON_LENGTH].encode(errors="replace").decode()
            _log.warn("Refused a message, and dropped its link: {reason}", reason=reason)
            self.callRemote(boxes.Refuse, reason=reason)  # type: ignore[no-untyped-call]
            self.refused = True
            self.drop(f"a message from it was refused: {reason}")

    def log_at_peer(self, text: str) -> None:
        """Ends the link. Of a link that it has accepted, jobmesh 0.1.0 logs nothing but an unknown command's name."""
        self.sendBox(amp.AmpBox({amp.COMMAND: text.encode()}))  # type: ignore[no-untyped-call]

    def fail(self, error: Exception) -> None:
        """Ends the link over a fault of our own: all that the peer sends has been checked."""
        reason = f"this side has failed: {error!r}"
        self.drop(reason)
        if self.transport is None and self.listener is None:  # No lost connection will end it.
            self.ended(reason)
        self.on_fault(error)

    @contextmanager
    def catching_faults(self) -> Iterator[None]:
        """For what the reactor calls, which would only log an exception and go on."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def _encode(self, messages: list[Message]) -> list[bytes]:
        rows: Iterator[object] = map(to_row, messages)
        if self.peer.lacks_anything:
            rows = map(self.peer.trim, rows)
        try:
            return list(map(self._pack, rows))
        except Unsupported as error:
            self.refused = True
            self.drop(f"{error}: upgrade its jobmesh")
            return []

    def _enqueue(self, messages: list[Message]) -> None:
        pieces = [piece for packed in self._encode(messages) for piece in boxes.with_length(packed)]
        if sum(map(len, pieces)) > amp.MAX_VALUE_LENGTH and len(pieces) <= _FEW_PIECES:
            self._unsent += map(memoryview, pieces)  # A box more costs less than a copy of bulk data.
        else:
            self._unsent.append(memoryview(b"".join(pieces)))

    def _flush(self) -> None:
        pieces: list[bytes | memoryview] = []
        window = self._window
        while self._credit > 0 and self.open and (self._unsent or self._draw_from_source()):
            room = window.room if window else amp.MAX_VALUE_LENGTH
            data = self._take_unsent(min(amp.MAX_VALUE_LENGTH, max(LEAST_BYTES, room))) if room > 0 else b""
            if data:
                self._credit -= len(data)
                pieces += data_box(BATCH, data)
            if window and window.sent(len(data)):
                window.probed(self._reactor.seconds())
                pieces += data_box(PROBE)
            if not data:
                break
        if pieces and self.open:
            self._connection.write(b"".join(pieces))
        if self._closing and not self._unsent and self.open:
            self._connection.loseConnection()

    def _take_unsent(self, most: int) -> memoryview:
        data = self._unsent.popleft()
        if len(data) > most:
            self._unsent.appendleft(data[most:])
        return data[:most]

    def _draw_from_source(self) -> bool:
        while self._sources:
            item = next(self._sources[0], None)
            if item is not None:
                self._sources.rotate(-1)
                self._enqueue([item])
                return True
            self._sources.popleft()
        return False

    def _grant_credit(self) -> None:
        if self._credit_owed >= CREDIT_BYTES // 4 and not self._paused and self.open:
            size, self._credit_owed = self._credit_owed, 0
            self.callRemote(boxes.Credit, size=size)  # type: ignore[no-untyped-call]

    def _tick(self) -> None:
        # Counting heartbeats, not seconds, keeps a stall of this process from passing for the peer's silence.
        self._next_tick.after(HEARTBEAT_SECONDS)
        self.silent_beats += 1
        if self._window:
            self._window.age()
        limit = self.silence_limit if self.listener else self.hello_limit
        if self._closing and self.silent_beats > 1:
            self.drop("closed")
        elif limit is not None and self.silent_beats > limit:
            self.drop(f"no answer for {limit * HEARTBEAT_SECONDS:.0f} s")
        elif self.listener and not self._closing:
            with self.catching_faults():
                self.send_ahead(self.listener.heartbeat())

    def makeConnection(self, transport: object) -> None:
        # This skips AMP's own method, which would log every redial. So does `connectionLost`.
        self._connection = cast(ITCPTransport, transport)
        amp.BinaryBoxProtocol.makeConnection(self, transport)
        self._next_tick.after(HEARTBEAT_SECONDS)
        if self.dialling:
            hello = self.callRemote(boxes.Hello, version=OLDEST_VERSION, **self._introduction())  # type: ignore[no-untyped-call]
            hello.addCallback(lambda answer: self._take_greeting(**answer))
            hello.addErrback(lambda failure: self.drop(failure.getErrorMessage()))

    def _introduction(self) -> dict[str, object]:
        greeting, more = self._greeting, None
        if isinstance(greeting, tuple):
            greeting, more = greeting[:_FIRST_FACTS], pack(greeting[_FIRST_FACTS:])
        introduction = {"role": self._role, "greeting": pack(greeting), "more": more}
        return {**introduction, "newest": PROTOCOL_VERSION, "knows": pack(own_field_counts())}

    @boxes.Hello.responder
    def _hello(self, version: int, newest: int | None, **introduction: Unchecked) -> dict[str, object]:
        if version > PROTOCOL_VERSION or (newest or version) < OLDEST_VERSION:
            raise JobmeshError(
                f"it speaks version {PROTOCOL_VERSION} of the protocol, and this side {version}: "
                "install the same jobmesh on both"
            )
        if self.listener is not None:
            raise JobmeshError("a second Hello")
        try:
            self._take_greeting(newest=newest or version, **introduction)
        except JobmeshError as error:
            raise JobmeshError(str(error)[:_REASON_LENGTH]) from None  # AMP could not send a longer one.
        return self._introduction()

    def _take_greeting(
        self, role: str, greeting: bytes, newest: int | None, more: bytes | None, knows: bytes | None
    ) -> None:
        if self.certified_role is not None and (role == "agent") != (self.certified_role == "agent"):
            raise JobmeshError(f"the {role} holds the wrong certificate: {self.certified_role}.pem")
        self.version = min(PROTOCOL_VERSION, newest or OLDEST_VERSION)
        try:
            unpacked = validation.read_greeting(role, greeting, more)
            if self.version < 2:
                self.peer = Capabilities(FIRST_VERSION)
            elif knows:
                self.peer = Capabilities(validation.read_value("knows", FieldCounts, unpack_untrusted(knows)))
            self._window = SendWindow() if self.version >= 2 else None
            self._read = validation.reader(role, self._role)
            self.listener = self._welcome(self, role, unpacked)
        except BadMessage as fault:
            raise JobmeshError(f"the {role}'s greeting is malformed: {fault}") from None
        except JobmeshError:
            raise
        except Exception as error:
            self.fail(error)

    def strip_last_word(self, data: bytes) -> bytes:
        """A killed agent's last word comes raw, at the very end, under any TLS."""
        if not (self.last_word and data.endswith(self.last_word)):
            return data
        self.heard_last_word, self.reason = True, "its agent was killed"
        self._connection.abortConnection()
        return data.removesuffix(self.last_word)

    def dataReceived(self, data: bytes) -> None:
        data = self.strip_last_word(data)
        if self.dropped or not data:
            return
        if self.listener and not self._closing:
            self.silent_beats, self.heard_at = 0, self._reactor.seconds()
        try:
            if not self._bytes_in_parser:  # For these, AMP's parser would add over a tenth to a call's round trip.
                found, self._unfinished_box, data = boxes.split_data_boxes(self._unfinished_box + data)
                for name, content in found:
                    self._take(name, content)
            if data:
                self._bytes_in_parser += len(data)
                super().dataReceived(data)  # type: ignore[no-untyped-call]
            if self._bytes_in_parser > MAX_BOX_BYTES:
                raise BadMessage("it is an oversized AMP box")
            self._deliver()
            self._grant_credit()
        except (BadMessage, JobmeshError) as fault:
            self.refuse(str(fault))
        except Exception as error:
            self.fail(error)

    def lengthLimitExceeded(self, length: int) -> None:
        raise BadMessage("it is no AMP box")

    def _take(self, name: bytes, data: bytes) -> None:
        if self.listener is None:
            raise BadMessage("it came before Hello")
        if name == BATCH:
            self._credit_owed += len(data)
            if self._credit_owed > CREDIT_BYTES + amp.MAX_VALUE_LENGTH:
                raise BadMessage("it is past the sender's credit")
            self._undelivered += map(self._read, self._stream.feed(data))
        elif name == PROBE:
            self._connection.write(b"".join(data_box(TAKEN)))
        elif name == TAKEN:
            if not (self._window and self._window.awaits_answer):
                raise BadMessage("it answers a probe that was not sent")
            self._window.answered(self._reactor.seconds(), has_more=bool(self._unsent) and self._credit > 0)
            self._flush()
        elif data:
            self._undelivered.append(self._read(unpack_untrusted(data)))

    def _deliver(self) -> None:
        if self._undelivered and self.listener and not self.dropped:
            messages, self._undelivered = self._undelivered, []
            self.listener.received(messages)

    def ampBoxReceived(self, box: amp.AmpBox) -> None:
        """AMP would answer a faulty box with a traceback in the log, and no reason for the peer."""
        self._bytes_in_parser -= boxes.box_size(box)
        if len(box.keys() & {amp.COMMAND, amp.ANSWER, amp.ERROR}) > 1:
            raise BadMessage("it is an AMP box of two kinds at once")
        name = box.get(amp.COMMAND)
        if name in DATA_COMMANDS and b"data" in box:
            return self._take(name, box[b"data"])
        self._deliver()
        if self.dropped:
            return
        if name is None:
            self._take_answer(box)
        else:
            self._take_command(name, box)

    def _take_answer(self, box: amp.AmpBox) -> None:
        if not (self._awaits_answer and _HELLO_TAG in (box.get(amp.ANSWER), box.get(amp.ERROR))):
            raise BadMessage("it is an AMP box that asks nothing, and answers nothing that was asked")
        if amp.ERROR in box and not {amp.ERROR_CODE, amp.ERROR_DESCRIPTION} <= box.keys():
            raise BadMessage("it is an AMP error without its code and description")
        self._awaits_answer = False
        super().ampBoxReceived(box)  # type: ignore[no-untyped-call]

    def _take_command(self, name: bytes, box: amp.AmpBox) -> None:
        if name not in boxes.COMMANDS:
            raise BadMessage(f"there is no command {name!r}")
        try:
            arguments = boxes.COMMANDS[name].parseArguments(box, self)  # type: ignore[no-untyped-call]
        except (KeyError, ValueError) as error:
            raise BadMessage(f"{name.decode()} has a missing or bad argument ({error})") from None
        if name == b"Credit":
            self._credit += arguments["size"]
            self._flush()
        elif name == b"Refuse":
            self.refused = True
            self.drop(f"it refused a message from this side: {arguments['reason']}")
        elif self.dialling or amp.ASK not in box:
            raise BadMessage("Hello is for the side that dialled, and asks for an answer")
        else:
            super().ampBoxReceived(box)  # type: ignore[no-untyped-call]

    def connectionLost(self, reason: Failure) -> None:  # type: ignore[override]
        self._next_tick.cancel()
        self.reason = self.reason or "the connection was closed"
        self._unsent.clear()
        self._sources.clear()
        self.transport = None
        amp.BinaryBoxProtocol.connectionLost(self, reason)
        self.ended()

    def ended(self, reason: str = "", cause: Cause = "") -> None:
        """Also called, with the reason, for a link that never got a connection."""
        self.reason, self.cause = reason or self.reason, cause or self.cause
        callbacks, self.on_end = self.on_end, []
        with self.catching_faults():
            if self.listener is not None:
                self.listener.lost(self)
            for callback in callbacks:
                callback(self)
