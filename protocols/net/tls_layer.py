"""TLS between a wire and a protocol, on pyOpenSSL's public interface.

Twisted's wrapper hands on each 16 kB record singly, which costs large output a fifth more CPU time.
"""

from collections.abc import Callable
from typing import Any

from OpenSSL import SSL, crypto
from twisted.internet.protocol import Protocol
from twisted.python.failure import Failure

from jobmesh.protocols.net.credentials import Credentials
from jobmesh.protocols.net.link import Cause
from jobmesh.protocols.net.transport import DescriptorTransport

Fault = tuple[str, Cause]  # in the user's words, and for programs
_RECORD_BYTES = 2**14
_PARTIAL_WRITE = 1  # OpenSSL's SSL_MODE_ENABLE_PARTIAL_WRITE
# The first is the quickest where the CPU knows AES, and as strong as the keys.
_CIPHERS = b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
_NOT_TLS: Fault = "it does not speak TLS", "not tls"
_OTHER_MESH: Fault = "its certificate belongs to another mesh", "other mesh"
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
_CERTIFICATE_FAULTS: dict[int, Fault] = {
    SSL.X509VerificationCodes.ERR_CERT_HAS_EXPIRED: ("its certificate has expired", ""),
    SSL.X509VerificationCodes.ERR_CERT_NOT_YET_VALID: ("its certificate is not valid yet: compare the clocks", ""),
}


def mutual_context(credentials: Credentials, names: list[bytes]) -> SSL.Context:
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


class TlsLayer:
    """The protocol of a wire, and the transport of the protocol that `on_handshake` sets once the handshake is over."""

    wire: DescriptorTransport

    def __init__(
        self, context: SSL.Context, dialled: bool, on_handshake: Callable[[], object], lost: Callable[[Failure], object]
    ) -> None:
        self.protocol: Protocol | None = None
        self.fault: Fault | None = None
        self.disconnecting = False
        self.connection = SSL.Connection(context, None)
        self.connection.set_app_data(self)
        if dialled:
            self.connection.set_connect_state()
        else:
            self.connection.set_accept_state()
        self._on_handshake, self._lost = on_handshake, lost
        self._in_handshake = True

    def makeConnection(self, transport: DescriptorTransport) -> None:
        self.wire = transport
        self._advance()

    def dataReceived(self, data: bytes) -> None:
        if not self.fault:
            self.connection.bio_write(data)
            self._advance()

    def connectionLost(self, reason: Failure) -> None:
        self.disconnecting = True
        self._lost(reason)

    def _advance(self) -> None:
        records, ended = [], False
        try:
            if self._in_handshake:
                self.connection.do_handshake()
                self._in_handshake = False
                self._flush()
                self._on_handshake()
            while self.protocol is not None:
                records.append(self.connection.recv(_RECORD_BYTES))
        except SSL.WantReadError:
            pass
        except SSL.ZeroReturnError:
            ended = True
        except SSL.Error as error:
            known = (fault for words, fault in _FAULTS.items() if words in str(error))
            self.fault = self.fault or next(known, (f"TLS failed: {error}", ""))
            ended = True
        if records and self.protocol is not None:
            self.protocol.dataReceived(b"".join(records))
        else:
            self._flush()  # the handshake, or an alert
        if ended:
            self.loseConnection()
            self.wire.loseConnection()

    def _flush(self, expected: int = 0) -> None:
        size = expected + 4096
        try:
            while len(data := self.connection.bio_read(size)) == size:
                self.wire.write(data)
        except SSL.WantReadError:
            return
        self.wire.write(data)

    def write(self, data: bytes) -> None:
        if not (self.disconnecting or self.fault):
            self.connection.sendall(data)
            self._flush(len(data) + len(data) // 256)

    def loseConnection(self) -> None:
        """The wire stays open until the peer has answered, since a close with input unread could lose output."""
        if not self.disconnecting:
            self.disconnecting = True
            if not (self.fault or self._in_handshake):
                self.connection.shutdown()
            self._flush()

    def abortConnection(self) -> None:
        self.disconnecting = True
        self.wire.abortConnection()
