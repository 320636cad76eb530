"""TLS between a socket and a protocol, which sees no byte until the handshake has ended and the peer's role is known.

Twisted's wrapper hands on each 16 kB record singly, which costs large output a fifth more CPU time.
"""

import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from OpenSSL import SSL
from twisted.internet.protocol import Protocol
from twisted.python.failure import Failure

from jobmesh.protocols.errors import OnFault
from jobmesh.protocols.net.credentials import role_of
from jobmesh.protocols.net.link import Cause, Link
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.transport import DescriptorTransport

Fault = tuple[str, Cause]  # in the user's words, and for programs
Protocols = Mapping[bytes, Callable[[], Protocol]]  # by their ALPN names

HANDSHAKE_SECONDS = 10.0
DIAL_HANDSHAKE_SECONDS = 5.0
_RECORD_BYTES = 2**14
_HOLDERS = {"agent": "it is an agent, or", "client": "it is a controller, or"}
_NOT_TLS: Fault = "it does not speak TLS", "not tls"
_FAULTS: dict[str, Fault] = {  # by OpenSSL's reason, since pyOpenSSL gives no code
    "certificate required": ("it wants a certificate, and this side gave none", ""),
    "peer did not return a certificate": ("it gave no certificate", ""),
    "unknown ca": ("it refused this side's certificate, which belongs to another mesh", "other mesh"),
    "certificate expired": ("it refused this side's certificate, which has expired", ""),
    "bad certificate": ("it refused this side's certificate as not valid yet: compare the clocks", ""),
    "wrong version number": _NOT_TLS,
    "http request": _NOT_TLS,
    "packet length too long": _NOT_TLS,
    "no application protocol": ("it is no jobmesh daemon", ""),
}


class TlsTerms(NamedTuple):
    """What this side offers, and whom it lets in."""

    context: SSL.Context
    dialling: bool
    roles: Collection[str]
    protocols: Protocols
    on_fault: OnFault


class TlsLayer:
    """The protocol of a socket, and the transport of the protocol that ALPN names."""

    def __init__(
        self, reactor: Reactor, terms: TlsTerms, connection: socket.socket, settled: Callable[[Fault | None], object]
    ) -> None:
        """`settled` is called once the handshake is over, with None if the peer was let in."""
        self.fault: Fault | None = None
        self.disconnecting = False
        self._terms, self._settled = terms, settled
        self._protocol: Protocol | None = None
        self._in_handshake = True
        self._tls = SSL.Connection(terms.context, None)
        self._tls.set_app_data(self)
        if terms.dialling:
            self._tls.set_connect_state()
        else:
            self._tls.set_accept_state()
        with suppress(OSError):  # If the peer has gone already, the first read says so.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.wire = DescriptorTransport(reactor, self, connection.detach())
        seconds = DIAL_HANDSHAKE_SECONDS if terms.dialling else HANDSHAKE_SECONDS
        self._timer = reactor.callLater(seconds, self.refuse, f"no TLS handshake in {seconds:.0f} s", "not tls")

    def refuse(self, reason: str, cause: Cause = "") -> None:
        self.fault = self.fault or (reason, cause)
        self.abortConnection()

    def makeConnection(self, transport: DescriptorTransport) -> None:
        self._advance()

    def dataReceived(self, data: bytes) -> None:
        if isinstance(self._protocol, Link):
            data = self._protocol.strip_last_word(data)
        if data and not self.fault:
            self._tls.bio_write(data)
            self._advance()

    def connectionLost(self, reason: Failure) -> None:
        self.disconnecting = True
        if self._timer.active():
            self._timer.cancel()
        if self._protocol is None:
            self._settled(self.fault or ("it closed the connection during the handshake", ""))
            return
        if isinstance(link := self._protocol, Link) and self.fault and not link.reason:
            link.reason, link.cause = self.fault
        self._protocol.connectionLost(reason)

    def _advance(self) -> None:
        records, ended = [], False
        try:
            if self._in_handshake:
                self._tls.do_handshake()
                self._in_handshake = False
                self._flush()
                self._check_peer()
            while self._protocol is not None:
                records.append(self._tls.recv(_RECORD_BYTES))
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            ended = True
        except SSL.Error as error:
            known = (fault for words, fault in _FAULTS.items() if words in str(error))
            self.fault = self.fault or next(known, (f"TLS failed: {error}", ""))
            ended = True
        except Exception as error:
            self.refuse(f"this side has failed: {error!r}")
            self._terms.on_fault(error)
        if records and self._protocol is not None:
            self._protocol.dataReceived(b"".join(records))
        else:
            self._flush()  # the handshake, or an alert
        if ended:
            self.loseConnection()
            self.wire.loseConnection()

    def _check_peer(self) -> None:
        certificate = self._tls.get_peer_certificate(as_cryptography=True)
        assert certificate is not None  # The handshake demands one.
        role, roles = role_of(certificate), self._terms.roles
        new_protocol = self._terms.protocols.get(self._tls.get_alpn_proto_negotiated())
        if role not in roles:
            kind = _HOLDERS.get(role, "it") if self._terms.dialling else "it"
            self.refuse(f"{kind} holds the {role}'s certificate, where {' or '.join(roles)}.pem is needed")
        elif new_protocol is None:
            self.refuse("it named no jobmesh protocol by ALPN")
        else:
            self._timer.cancel()
            protocol = self._protocol = new_protocol()
            if isinstance(protocol, Link):
                protocol.certified_role = role
                protocol.certified_until = certificate.not_valid_after_utc.timestamp()
                protocol.descriptor = self.wire.fileno()
            self._settled(None)
            protocol.makeConnection(self)

    def _flush(self, expected: int = 0) -> None:
        size = expected + 4096
        try:
            while len(data := self._tls.bio_read(size)) == size:
                self.wire.write(data)
        except SSL.WantReadError:
            return
        self.wire.write(data)

    def write(self, data: bytes) -> None:
        if not (self.disconnecting or self.fault):
            self._tls.sendall(data)
            self._flush(len(data) + len(data) // 256)

    def loseConnection(self) -> None:
        """The wire stays open until the peer has answered, since a close with input unread could lose output."""
        if not self.disconnecting:
            self.disconnecting = True
            if not (self.fault or self._in_handshake):
                self._tls.shutdown()
            self._flush()

    def abortConnection(self) -> None:
        self.disconnecting = True
        self.wire.abortConnection()
