"""Mutual TLS. No protocol sees a byte until the handshake has ended and the peer's role is known."""

import socket
from collections.abc import Callable, Collection, Mapping

from OpenSSL import SSL
from twisted.internet.protocol import Protocol
from twisted.logger import Logger
from twisted.python.failure import Failure

from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.credentials import Credentials, role_of
from jobmesh.protocols.net.link import Cause, Link
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.sockets import Acceptor, Dial
from jobmesh.protocols.net.tls_layer import Fault, TlsLayer, mutual_context
from jobmesh.protocols.net.transport import LinkTransport

AMP_ALPN = b"jobmesh-amp"
HANDSHAKE_SECONDS = 10.0
DIAL_HANDSHAKE_SECONDS = 5.0
MAX_HANDSHAKES = 1024
_HOLDERS = {"agent": "it is an agent, or", "client": "it is a controller, or"}
_log = Logger()

Protocols = Mapping[bytes, Callable[[], Protocol]]  # by their ALPN names


class _Handshake:
    """Checks the peer's role, then hands the connection to the protocol that ALPN names."""

    def __init__(self, roles: Collection[str], protocols: Protocols, settled: Callable[[Fault | None], object]) -> None:
        """`settled` is called once, with None if the peer was let in."""
        self._roles, self._protocols, self._settled = roles, protocols, settled

    def start(self, reactor: Reactor, context: SSL.Context, connection: socket.socket, dialled: bool) -> None:
        self._dialled = dialled
        seconds = DIAL_HANDSHAKE_SECONDS if dialled else HANDSHAKE_SECONDS
        self._timer = reactor.callLater(seconds, self.refuse, f"no TLS handshake in {seconds:.0f} s", "not tls")
        self._tls = TlsLayer(context, dialled, self._check_peer, self._lost)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._wire = LinkTransport(reactor, self._tls, connection.detach())
        self._wire.start()

    def refuse(self, reason: str, cause: Cause = "") -> None:
        self._tls.fault = self._tls.fault or (reason, cause)
        self._wire.abortConnection()

    def _check_peer(self) -> None:
        certificate = self._tls.connection.get_peer_certificate(as_cryptography=True)
        assert certificate is not None  # The handshake demands one.
        role = role_of(certificate)
        make = self._protocols.get(self._tls.connection.get_alpn_proto_negotiated())
        if role not in self._roles:
            kind = _HOLDERS.get(role, "it") if self._dialled else "it"
            self.refuse(f"{kind} holds the {role}'s certificate, where {' or '.join(self._roles)}.pem is needed")
        elif make is None:
            self.refuse("it named no jobmesh protocol by ALPN")
        elif not self._tls.fault:
            self._timer.cancel()
            inner = self._tls.protocol = make()
            if isinstance(inner, Link):
                inner.certified_role = role
                inner.certified_until = certificate.not_valid_after_utc.timestamp()
                self._wire.carry(inner)
            self._settled(None)
            inner.makeConnection(self._tls)

    def _lost(self, reason: Failure) -> None:
        if self._timer.active():
            self._timer.cancel()
        if (inner := self._tls.protocol) is None:
            self._settled(self._tls.fault or ("it closed the connection during the handshake", ""))
            return
        if isinstance(inner, Link) and self._tls.fault and not inner.reason:
            inner.reason, inner.cause = self._tls.fault
        inner.connectionLost(reason)


def serve(
    reactor: Reactor, listener: socket.socket, credentials: Credentials, roles: Collection[str], protocols: Protocols
) -> Acceptor:
    context = mutual_context(credentials, list(protocols))
    pending: dict[_Handshake, str] = {}

    def accepted(connection: socket.socket) -> None:
        def settled(fault: Fault | None) -> None:
            peer = pending.pop(handshake, None)
            if fault and peer:
                _log.warn("Refused a connection from {peer}: {reason}", peer=peer, reason=fault[0])

        if len(pending) >= MAX_HANDSHAKES:
            oldest = next(iter(pending))
            del pending[oldest]
            oldest.refuse("too many handshakes at once")
        handshake = _Handshake(roles, protocols, settled)
        try:
            pending[handshake] = connection.getpeername()[0]
        except OSError:
            connection.close()
            return
        handshake.start(reactor, context, connection, dialled=False)

    return Acceptor(reactor, listener, accepted)


class Dialler:
    def __init__(self, reactor: Reactor, credentials: Credentials) -> None:
        self._reactor = reactor
        self._context = mutual_context(credentials, [AMP_ALPN])

    def dial(self, address: Address, role: str, link: Link) -> None:
        """Puts `link` on a connection to a peer that holds `role`. However that goes, the link ends once."""

        def settled(fault: Fault | None) -> None:
            if fault:
                link.ended(*fault)

        def connected(connection: socket.socket) -> None:
            handshake = _Handshake([role], {AMP_ALPN: lambda: link}, settled)
            handshake.start(self._reactor, self._context, connection, dialled=True)

        Dial(self._reactor, address, connected, link.ended)
