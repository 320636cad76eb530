"""TCP, under the real `Link`: connections that can be slow, blocked one way, or reset at any byte."""

from collections import deque

from twisted.internet.error import ConnectionDone
from twisted.python.failure import Failure

from jobmesh.protocols.net.sockets import CONNECT_SECONDS

USUAL_DELAY = 0.002
SEGMENT_SECONDS = 0.1  # A slow path delivers a large write in pieces that take this long.
LARGE_BYTES = 8192
CLOSED, LAST_WORD = "closed", "last word"


class Path:
    """One direction of a machine's way to the network. Like TCP, it delays what it cannot deliver."""

    def __init__(self, world):
        self.world = world
        self.delay = USUAL_DELAY
        self.rate = None  # bytes a second, which its connections share
        self.free_at = 0.0
        self.streamed_at = -float("inf")  # when it last carried a large write
        self.blocks = 0
        self.blocked_sockets = {}

    def unblock(self):
        self.blocks -= 1
        sockets, self.blocked_sockets = self.blocked_sockets, {}
        for socket in sockets:
            self.world.later(0, socket.deliver)


class Socket:
    """One end of a connection, and its link's transport."""

    disconnecting = False

    def __init__(self, process, path):
        self.process, self.path, self.world = process, path, process.world
        self.link = self.other = None
        self.closed = False
        self.is_local = False  # a Unix socket
        self.cut_after = None  # bytes
        self.on_cut = lambda: None
        self._unsent = deque()
        self._in_flight = deque()
        self._is_reset = False
        process.sockets = [socket for socket in process.sockets if not socket.closed] + [self]

    def getPeer(self):
        return "peer"

    getHost = getPeer

    def write(self, data):
        if self.closed:
            return
        if len(data) > LARGE_BYTES:
            self.path.streamed_at = self.world.now
        if self.cut_after is not None:
            self.cut_after -= len(data)
            if self.cut_after < 0:
                self._send(data[: self.cut_after])
                self.cut_after = None
                self.world.later(self.world.random.choice([0, 2 * USUAL_DELAY]), self.cut)
                self._is_reset = True
        self._send(data)

    def _send(self, item):
        if self._is_reset:
            return
        if self.path.rate is None and not self._unsent:
            self._launch(item)
        else:
            self._unsent.append(item)
            if len(self._unsent) == 1:
                self._transmit()

    def _transmit(self):
        path, item, seconds = self.path, self._unsent[0], 0.0
        if path.rate is not None and not isinstance(item, str):
            size = int(path.rate * SEGMENT_SECONDS)
            if len(item) > size:
                self._unsent[0] = memoryview(item)[size:]
                self._unsent.appendleft(bytes(item[:size]))
            seconds = len(self._unsent[0]) / path.rate
        path.free_at = max(path.free_at, self.world.now) + seconds
        self.world.at(path.free_at, self._transmitted)

    def _transmitted(self):
        if self._unsent:
            self._launch(self._unsent.popleft())
        if self._unsent:
            self._transmit()

    def _launch(self, item):
        due = self.world.now + self.path.delay * (0.5 + self.world.random.random())
        self._in_flight.append((due, item))
        self.world.at(due, self.deliver)

    def deliver(self):
        if self.path.blocks:
            self.path.blocked_sockets[self] = None
            return
        while self._in_flight and self._in_flight[0][0] <= self.world.now:
            self.other.process.call(self.other._take, self._in_flight.popleft()[1])

    def _take(self, item):
        if self.closed:
            return
        if not isinstance(item, str):
            self.link.dataReceived(bytes(item))
            return
        if item is LAST_WORD and self.link.last_word:
            self.link.heard_last_word, self.link.reason = True, "its agent was killed"
        self.closed = True
        self._lost()

    def _lost(self):
        self.link.connectionLost(Failure(ConnectionDone()))

    def close(self, last_word=False):
        """The other end hears of it after all that was sent."""
        if not self.closed:
            self.closed = True
            self._send(LAST_WORD if last_word else CLOSED)

    def loseConnection(self):
        if not self.closed:
            self.close()
            self.process.callLater(0, self._lost)

    def abortConnection(self):
        while len(self._unsent) > 1:
            self._unsent.pop()
        self.loseConnection()

    def cut(self):
        """Something between the two resets the connection, and what is in flight is lost."""
        self.on_cut()
        for socket in (self, self.other):
            socket.cut_after, socket._is_reset = None, True
            socket._unsent.clear()
            socket._in_flight.clear()
            if socket.is_local:  # One kernel holds both ends, so neither can learn of it later than the other.
                self.world.later(0, socket.process.call, socket._take, CLOSED)
            else:
                socket._launch(CLOSED)


def dial(caller, link, there, back, listener, new_link, is_local=False):
    """`listener` gives the process that listens, if any does, and `new_link` the link that it accepts with."""
    world, give_up_at = caller.world, caller.world.now + CONNECT_SECONDS

    def fail(reason):
        link.reason = reason
        link.ended()

    def connect():
        if there.blocks or back.blocks:
            if world.now + 1.0 < give_up_at:
                caller.callLater(1.0, connect)
            else:
                caller.callLater(max(0.0, give_up_at - world.now), fail, "Connection timed out")
        elif (process := listener()) is None:
            fail("Connection refused")
        else:
            ours, theirs = Socket(caller, there), Socket(process, back)
            ours.other, theirs.other, ours.link = theirs, ours, link
            ours.is_local = theirs.is_local = is_local
            process.call(accept, theirs)
            link.makeConnection(ours)

    def accept(socket):
        socket.link = new_link()
        socket.link.makeConnection(socket)

    caller.callLater(USUAL_DELAY, connect)
