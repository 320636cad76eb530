"""Serving and dialling with mutual TLS."""

import socket
from collections.abc import Collection
from typing import Any

from OpenSSL import SSL, crypto
from twisted.logger import Logger

from jobmesh.protocols.errors import OnFault
from jobmesh.protocols.net import sockets
from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.credentials import Credentials
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.tls_layer import Fault, Protocols, TlsLayer, TlsTerms

AMP_ALPN = b"jobmesh-amp"
MAX_HANDSHAKES = 1024
_PARTIAL_WRITE = 1  # OpenSSL's SSL_MODE_ENABLE_PARTIAL_WRITE
# The first is the quickest where the CPU knows AES, and as strong as the keys.
_CIPHERS = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
_OTHER_MESH: Fault = "its certificate belongs to another mesh", "other mesh"
_CERTIFICATE_FAULTS: dict[int, Fault] = {
    SSL.X509VerificationCodes.ERR_CERT_HAS_EXPIRED: ("its certificate has expired", ""),
    SSL.X509VerificationCodes.ERR_CERT_NOT_YET_VALID: ("its certificate is not valid yet: compare the clocks", ""),
}
_log = Logger()


def serve(
    reactor: Reactor,
    listener: socket.socket,
    credentials: Credentials,
    roles: Collection[str],
    protocols: Protocols,
    on_fault: OnFault,
) -> sockets.Acceptor:
    terms = TlsTerms(_mutual_context(credentials, list(protocols)), False, roles, protocols, on_fault)
    pending: dict[TlsLayer, str] = {}  # the peers' addresses, the oldest handshake first

    def accepted(connection: socket.socket) -> None:
        def settled(fault: Fault | None) -> None:
            peer = pending.pop(layer, None)
            if fault and peer:
                _log.warn("Refused a connection from {peer}: {reason}", peer=peer, reason=fault[0])

        try:
            peer = connection.getpeername()[0]
        except OSError:
            return connection.close()
        if len(pending) >= MAX_HANDSHAKES:
            oldest = next(iter(pending))
            del pending[oldest]
            oldest.refuse("too many handshakes at once")
        layer = TlsLayer(reactor, terms, connection, settled)
        pending[layer] = peer
        layer.wire.start()

    return sockets.Acceptor(reactor, listener, accepted, on_fault)


class Dialler:
    def __init__(self, reactor: Reactor, credentials: Credentials) -> None:
        self._reactor = reactor
        self._context = _mutual_context(credentials, [AMP_ALPN])

    def dial(self, address: Address, role: str, link: Link) -> None:
        """Puts `link` on a connection to a peer that holds `role`. However that goes, the link ends once."""
        terms = TlsTerms(self._context, True, [role], {AMP_ALPN: lambda: link}, link.fail)

        def settled(fault: Fault | None) -> None:
            if fault:
                link.ended(*fault)

        def connected(connection: socket.socket) -> None:
            TlsLayer(self._reactor, terms, connection, settled).wire.start()

        sockets.dial(self._reactor, address, link, connected)


def _mutual_context(credentials: Credentials, names: list[bytes]) -> SSL.Context:
    """For either side. `names` are the protocols to offer or accept by ALPN."""

    def verify(connection: SSL.Connection, certificate: object, code: int, depth: int, valid: int) -> bool:
        if not valid:
            connection.get_app_data().fault = _CERTIFICATE_FAULTS.get(code, _OTHER_MESH)
        return bool(valid)

    def choose(connection: SSL.Connection, offered: list[bytes]) -> Any:
        return next((name for name in offered if name in names), SSL.NO_OVERLAPPING_PROTOCOLS)

    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(_CIPHERS)
    context.clear_mode(_PARTIAL_WRITE)  # with which every record takes a turn of a loop in Python
    context.set_options(SSL.OP_NO_TICKET)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.use_certificate(credentials.certificate)
    context.use_privatekey(credentials.key)
    store = context.get_cert_store()
    assert store is not None
    store.add_cert(crypto.X509.from_cryptography(credentials.authority))
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, verify)
    context.set_alpn_protos(names)
    context.set_alpn_select_callback(choose)
    return context
