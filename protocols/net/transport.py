"""Puts a link on a connected descriptor, with or without TLS in between."""

import os
from collections import deque
from typing import Protocol

from twisted.internet import main
from twisted.internet.interfaces import IReadDescriptor, IWriteDescriptor
from twisted.python.failure import Failure
from zope.interface import implementer

from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Reactor

READ_BYTES = 2**18


class ByteReceiver(Protocol):
    def makeConnection(self, transport: "DescriptorTransport") -> None: ...
    def dataReceived(self, data: bytes) -> None: ...
    def connectionLost(self, reason: Failure) -> None: ...


@implementer(IReadDescriptor, IWriteDescriptor)
class DescriptorTransport:
    """A transport on a socket or a pair of pipes, which it owns.

    Twisted's own transports wait for the next turn of the reactor before they write, which costs two
    system calls and that turn on every message. This one writes at once, and waits only when it must.
    """

    def __init__(self, reactor: Reactor, protocol: ByteReceiver, reading: int, writing: int | None = None) -> None:
        self.disconnecting = False
        self._reactor, self._protocol, self._reading = reactor, protocol, reading
        self._writer = self if writing is None else _WriteEnd(self, writing)
        self._unsent: deque[memoryview] = deque()
        self._aborted = False
        os.set_blocking(reading, False)
        os.set_blocking(self._writer.fileno(), False)

    def start(self) -> None:
        self._reactor.addReader(self)
        self._protocol.makeConnection(self)

    def fileno(self) -> int:
        return self._reading

    def logPrefix(self) -> str:
        return "jobmesh"

    def doRead(self) -> Exception | None:  # type: ignore[override]  # Reactors take no Failure, as declared.
        try:
            data = os.read(self._reading, READ_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            return main.CONNECTION_LOST
        if not data:
            return main.CONNECTION_DONE
        self._protocol.dataReceived(data)
        return None

    def write(self, data: bytes) -> None:
        if self._aborted or not data:
            return
        written = 0 if self._unsent else self._write(data)
        if written < len(data):
            self._unsent.append(memoryview(data)[written:])
            self._reactor.addWriter(self._writer)

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return os.write(self._writer.fileno(), data)
        except BlockingIOError:
            return 0
        except OSError:
            # What the peer sent before it went may still be unread, so leave the ending to doRead.
            return len(data)

    def doWrite(self) -> None:
        while self._unsent:
            written = self._write(self._unsent[0])
            if written < len(self._unsent[0]):
                self._unsent[0] = self._unsent[0][written:]
                return
            self._unsent.popleft()
        self._reactor.removeWriter(self._writer)
        if self.disconnecting:
            self.abortConnection()

    def pauseProducing(self) -> None:
        self._reactor.removeReader(self)

    def resumeProducing(self) -> None:
        if not self._aborted:
            self._reactor.addReader(self)

    def loseConnection(self) -> None:
        self.disconnecting = True
        if not self._unsent:
            self.abortConnection()

    def abortConnection(self) -> None:
        if not self._aborted:
            self._aborted = self.disconnecting = True
            self._reactor.removeReader(self)
            self._reactor.callLater(0, self.connectionLost, Failure(main.CONNECTION_DONE))

    def connectionLost(self, reason: Failure) -> None:
        if self._reading < 0:
            return
        self._aborted = self.disconnecting = True
        self._reactor.removeReader(self)
        self._reactor.removeWriter(self._writer)
        if self._writer is not self:
            os.close(self._writer.fileno())
        os.close(self._reading)
        self._reading = -1
        self._unsent.clear()
        self._protocol.connectionLost(reason)


@implementer(IWriteDescriptor)
class _WriteEnd:
    def __init__(self, wire: DescriptorTransport, descriptor: int) -> None:
        self._wire, self._descriptor = wire, descriptor

    def fileno(self) -> int:
        return self._descriptor

    def logPrefix(self) -> str:
        return "jobmesh"

    def doWrite(self) -> None:
        self._wire.doWrite()

    def connectionLost(self, reason: Failure) -> None:
        self._wire.connectionLost(reason)


def start_plain(reactor: Reactor, link: Link, reading: int, writing: int | None = None) -> None:
    """For descriptors that only this user can reach: a socket pair, a private Unix socket, or ssh."""
    link.descriptor = reading if writing is None else writing
    DescriptorTransport(reactor, link, reading, writing).start()
