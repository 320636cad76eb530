"""Accepting and dialling, without ever blocking the reactor. Twisted's own would come with its slower transport."""

import errno
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

from twisted.internet.interfaces import IReadDescriptor
from twisted.python.failure import Failure
from zope.interface import implementer

from jobmesh.protocols.errors import OnFault
from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.link import Cause, Link
from jobmesh.protocols.net.reactors import Reactor

# Short, so that a link is back well inside the least patience once the network is.
CONNECT_SECONDS = 2.5


@implementer(IReadDescriptor)
class Acceptor:
    def __init__(
        self, reactor: Reactor, listener: socket.socket, accepted: Callable[[socket.socket], object], on_fault: OnFault
    ) -> None:
        self._reactor, self._listener, self._accepted, self._on_fault = reactor, listener, accepted, on_fault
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
        try:
            self._accepted(connection)
        except Exception as error:
            self._on_fault(error)

    def _resume(self) -> None:
        if self.fileno() >= 0:
            self._reactor.addReader(self)

    def close(self) -> None:
        if self.fileno() >= 0:
            self._reactor.removeReader(self)
            self._listener.close()

    def connectionLost(self, reason: Failure) -> None:
        self.close()


def dial(reactor: Reactor, address: Address, link: Link, connected: Callable[[socket.socket], object]) -> None:
    """Tries each address of a host in turn. Then it calls `connected`, or ends the link with the reason."""
    outcome: Future[socket.socket] = Future()

    def connect() -> None:
        try:
            outcome.set_result(socket.create_connection(address, CONNECT_SECONDS))
        except Exception as error:
            outcome.set_exception(error)
        reactor.callFromThread(finish)

    def finish() -> None:
        with link.catching_faults():
            try:
                connection = outcome.result()
            except (OSError, UnicodeError) as error:
                link.ended(*_explain(error, address))
            else:
                connected(connection)

    # A thread each: the reactor's pool would let ten slow hosts hold up every other node.
    try:
        threading.Thread(target=connect, daemon=True, name="jobmesh-dial").start()
    except RuntimeError as error:  # The user's limit of processes counts threads too.
        link.ended(str(error))


def _explain(error: OSError | UnicodeError, address: Address) -> tuple[str, Cause]:
    if isinstance(error, socket.gaierror | UnicodeError):
        return f"cannot look up {address.host}: {getattr(error, 'strerror', error)}", ""
    reason = os.strerror(error.errno or errno.ETIMEDOUT)  # Python's own timeout has no number.
    return reason, "connection refused" if isinstance(error, ConnectionRefusedError) else ""
