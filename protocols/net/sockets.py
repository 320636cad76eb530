"""Accepting and dialling, without ever blocking the reactor. Twisted's own would come with its slower transport."""

import errno
import os
import socket
import threading
from collections.abc import Callable

from twisted.internet.interfaces import IReadDescriptor, IWriteDescriptor
from twisted.python.failure import Failure
from zope.interface import implementer

from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.link import Cause
from jobmesh.protocols.net.reactors import Reactor

# Short, so that a link is back well inside the least patience once the network is.
CONNECT_SECONDS = 2.5


@implementer(IReadDescriptor)
class Acceptor:
    def __init__(self, reactor: Reactor, listener: socket.socket, accepted: Callable[[socket.socket], object]) -> None:
        self._reactor, self._listener, self._accepted = reactor, listener, accepted
        listener.setblocking(False)
        reactor.addReader(self)

    def fileno(self) -> int:
        return self._listener.fileno()

    def logPrefix(self) -> str:
        return "jobmesh"

    def doRead(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._reactor.removeReader(self)
                self._reactor.callLater(0.5, self._resume)
            return
        self._accepted(connection)

    def _resume(self) -> None:
        if self.fileno() >= 0:
            self._reactor.addReader(self)

    def close(self) -> None:
        if self.fileno() >= 0:
            self._reactor.removeReader(self)
            self._listener.close()

    def connectionLost(self, reason: Failure) -> None:
        self.close()


@implementer(IWriteDescriptor)
class Dial:
    """Tries each address of a host in turn, then calls `connected` or `failed` once."""

    def __init__(
        self,
        reactor: Reactor,
        address: Address,
        connected: Callable[[socket.socket], object],
        failed: Callable[[str, Cause], object],
    ) -> None:
        self._reactor, self._connected, self._failed = reactor, connected, failed
        self._candidates: list[tuple[int, int, int, str, tuple[object, ...]]] = []
        self._socket: socket.socket | None = None
        # A thread each: the reactor's pool would let ten slow names hold up every other node.
        threading.Thread(target=self._resolve, args=[address], daemon=True, name="jobmesh-resolver").start()

    def _resolve(self, address: Address) -> None:
        reason = ""
        try:
            self._candidates += socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            reason = f"cannot look up {address.host}: {getattr(error, 'strerror', error)}"
        self._reactor.callFromThread(self._try_next, reason)

    def _try_next(self, reason: str, status: int = 0) -> None:
        while self._candidates:
            family, kind, protocol, _, target = self._candidates.pop(0)
            try:
                self._socket = socket.socket(family, kind, protocol)
            except OSError as error:
                reason = os.strerror(error.errno or 0)
                continue
            self._socket.setblocking(False)
            status = self._socket.connect_ex(target)
            if status in (0, errno.EINPROGRESS):
                self._timer = self._reactor.callLater(CONNECT_SECONDS, self._settle, errno.ETIMEDOUT)
                self._reactor.addWriter(self)
                return
            self._socket.close()
            reason = os.strerror(status)
        self._failed(reason, "connection refused" if status == errno.ECONNREFUSED else "")

    def _settle(self, status: int = 0) -> None:
        connection = self._socket
        assert connection is not None
        self._reactor.removeWriter(self)
        if self._timer.active():
            self._timer.cancel()
        status = status or connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if status:
            connection.close()
            self._try_next(os.strerror(status), status)
        else:
            self._connected(connection)

    def fileno(self) -> int:
        return self._socket.fileno() if self._socket else -1

    def logPrefix(self) -> str:
        return "jobmesh"

    def doWrite(self) -> None:
        self._settle()

    def connectionLost(self, reason: Failure) -> None:
        self._settle()
