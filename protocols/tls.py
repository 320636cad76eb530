"""Mutual TLS. No protocol sees a byte until the handshake has ended and the peer's role is known."""

import socket
from collections.abc import Callable, Collection, Mapping
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import SSL
from twisted.internet import ssl
from twisted.internet.interfaces import IHandshakeListener
from twisted.internet.protocol import Factory, Protocol
from twisted.logger import Logger
from twisted.protocols.tls import TLSMemoryBIOFactory, TLSMemoryBIOProtocol
from twisted.python.failure import Failure
from zope.interface import implementer

from jobmesh.protocols.addresses import Address
from jobmesh.protocols.credentials import Credentials, role_of
from jobmesh.protocols.link import Link
from jobmesh.protocols.reactors import Reactor
from jobmesh.protocols.sockets import Acceptor, Dial
from jobmesh.protocols.wire import LinkWire, take_descriptor

AMP_ALPN = b"jobmesh-amp"
HANDSHAKE_SECONDS = 10.0
DIAL_HANDSHAKE_SECONDS = 5.0
MAX_HANDSHAKES = 1024
_RECORD_BYTES = 2**14
_log = Logger()

_CAUSES = {
    "certificate required": "it wants a certificate, and this side gave none",
    "peer did not return a certificate": "it gave no certificate",
    "unknown ca": "it refused this side's certificate, which belongs to another mesh",
    "certificate expired": "it refused this side's certificate, which has expired",
    "bad certificate": "it refused this side's certificate as not valid yet: compare the clocks",
    "certificate verify failed": "its certificate belongs to another mesh, or has expired",
    "wrong version number": "it does not speak TLS",
    "no application protocol": "it is no jobmesh daemon",
}


def _explain(failure: Failure) -> str:
    if not failure.check(SSL.Error):
        return ""
    text = failure.getErrorMessage()
    return next((cause for words, cause in _CAUSES.items() if words in text), f"TLS failed: {text}")


def _factory(reactor: Reactor, credentials: Credentials, names: list[bytes], dialling: bool) -> Any:
    options = ssl.CertificateOptions(
        privateKey=credentials.key,  # type: ignore[arg-type]
        certificate=credentials.certificate,  # type: ignore[arg-type]
        trustRoot=ssl.Certificate.loadPEM(credentials.authority.public_bytes(Encoding.PEM)),
        raiseMinimumTo=ssl.TLSVersion.TLSv1_3,
        acceptableProtocols=names,
    )
    return TLSMemoryBIOFactory(options, dialling, Factory(), clock=reactor)


class _BulkTls(TLSMemoryBIOProtocol):
    """Twisted hands on each 16 kB record singly, with a system call or a parse. This hands on all that it has."""

    _tlsConnection: Any
    transport: Any
    wrappedProtocol: Any

    def _write(self, bytes: bytes) -> None:
        view = memoryview(bytes)
        try:
            while view and not self._lostTLSConnection:
                view = view[self._tlsConnection.send(view) :]
        except SSL.Error:
            # Twisted meets the same, and knows what to do.
            super()._write(view.tobytes())  # type: ignore[no-untyped-call]
        self._flushSendBIO(len(bytes) + len(bytes) // 256)

    def _flushSendBIO(self, expected: int = 0) -> None:
        size = expected + 4096
        try:
            while len(data := self._tlsConnection.bio_read(size)) == size:
                self.transport.write(data)
        except SSL.WantReadError:
            return
        self.transport.write(data)

    def _flushReceiveBIO(self) -> None:
        records, failure = [], None
        try:
            while not self._lostTLSConnection:
                records.append(self._tlsConnection.recv(_RECORD_BYTES))
        except SSL.WantReadError:
            pass
        except SSL.Error:
            failure = Failure()
        if records and not self._aborted:
            self.wrappedProtocol.dataReceived(b"".join(records))
        if failure is not None and not self._lostTLSConnection:
            if closed := failure.check(SSL.ZeroReturnError):
                self._shutdownTLS()  # type: ignore[no-untyped-call]
            self._tlsShutdownFinished(None if closed else failure)  # type: ignore[no-untyped-call]
        self._flushSendBIO()


@implementer(IHandshakeListener)
class _Gate(Protocol):
    """Checks the peer's role, then hands the connection to the protocol that ALPN names."""

    def __init__(
        self,
        roles: Collection[str],
        protocols: Mapping[bytes, Callable[[], Any]],
        settled: Callable[["_Gate"], object],
    ) -> None:
        self.inner: Any = None
        self.refusal = ""
        self._roles, self._protocols, self._settled = roles, protocols, settled

    def start(self, reactor: Reactor, factory: Any, connection: socket.socket, dialled: bool) -> None:
        self._dialled = dialled
        seconds = DIAL_HANDSHAKE_SECONDS if dialled else HANDSHAKE_SECONDS
        self._timer = reactor.callLater(seconds, self.refuse, f"no TLS handshake in {seconds:.0f} s")
        # Not the factory's own protocol, which would hold small writes back for a turn of the reactor.
        self._tls: Any = _BulkTls(factory, self)  # type: ignore[no-untyped-call]
        self._wire = LinkWire(reactor, self._tls, take_descriptor(connection))
        self._wire.start()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        self._wire.abortConnection()

    def handshakeCompleted(self) -> None:
        certificate = self._tls.getHandle().get_peer_certificate(as_cryptography=True)
        role = role_of(certificate)
        make = self._protocols.get(self._tls.negotiatedProtocol)
        if role not in self._roles:
            kind = (
                {"agent": "it is an agent, or", "client": "it is a controller, or"}.get(role, "it")
                if self._dialled
                else "it"
            )
            self.refuse(f"{kind} holds the {role}'s certificate, where {' or '.join(self._roles)}.pem is needed")
        elif make is None:
            self.refuse("it named no jobmesh protocol by ALPN")
        elif not self.refusal:
            self._timer.cancel()
            self.inner = make()
            if isinstance(self.inner, Link):
                self.inner.certified_role = role
                self.inner.certified_until = certificate.not_valid_after_utc.timestamp()
                self._wire.carry(self.inner)
            self._settled(self)
            self.inner.makeConnection(self._tls)

    def dataReceived(self, data: bytes) -> None:
        if self.inner is not None:
            self.inner.dataReceived(data)

    def connectionLost(self, reason: Failure) -> None:  # type: ignore[override]
        if self._timer.active():
            self._timer.cancel()
        if self.inner is None:
            self.refusal = self.refusal or _explain(reason) or "it closed the connection during the handshake"
            self._settled(self)
            return
        if isinstance(self.inner, Link):
            self.inner.reason = self.inner.reason or _explain(reason)
        self.inner.connectionLost(reason)


def serve(
    reactor: Reactor,
    listener: socket.socket,
    credentials: Credentials,
    roles: Collection[str],
    protocols: Mapping[bytes, Callable[[], Any]],
) -> Acceptor:
    factory = _factory(reactor, credentials, list(protocols), dialling=False)
    pending: dict[_Gate, str] = {}

    def settled(gate: _Gate) -> None:
        peer = pending.pop(gate, None)
        if gate.inner is None and peer:
            _log.warn("Refused a connection from {peer}: {reason}", peer=peer, reason=gate.refusal)

    def accepted(connection: socket.socket) -> None:
        if len(pending) >= MAX_HANDSHAKES:
            oldest = next(iter(pending))
            del pending[oldest]
            oldest.refuse("too many handshakes at once")
        gate = _Gate(roles, protocols, settled)
        try:
            pending[gate] = connection.getpeername()[0]
        except OSError:
            connection.close()
            return
        gate.start(reactor, factory, connection, dialled=False)

    return Acceptor(reactor, listener, accepted)


class Dialler:
    def __init__(self, reactor: Reactor, credentials: Credentials) -> None:
        self._reactor = reactor
        self._factory = _factory(reactor, credentials, [AMP_ALPN], dialling=True)

    def dial(self, address: Address, role: str, link: Link) -> None:
        """Puts `link` on a connection to a peer that holds `role`. However that goes, the link ends once."""

        def failed(reason: str) -> None:
            link.reason = reason
            link.ended()

        def settled(gate: _Gate) -> None:
            if gate.inner is None:
                failed(gate.refusal)

        def connected(connection: socket.socket) -> None:
            gate = _Gate([role], {AMP_ALPN: lambda: link}, settled)
            gate.start(self._reactor, self._factory, connection, dialled=True)

        Dial(self._reactor, address, connected, failed)
