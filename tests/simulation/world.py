"""A clock, a network and the referee, all driven by one seed."""

import heapq
import itertools
import random
from collections import deque

from jobmesh.protocols.codec import Decoder, Encoder


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.after_event = lambda: None
        self._events = []
        self._order = itertools.count()

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def later(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def run(self, until, done=lambda: False):
        while self._events and self._events[0][0] <= until and not done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            self.after_event()


class Process:
    """Something that can stall and crash. While it is stalled, what reaches it waits."""

    def __init__(self, world):
        self.world = world
        self.alive, self.stalled = True, False
        self.thaws_at = 0.0
        self._backlog = []
        self._flush_due = False
        self._alarm = float("inf")

    def call(self, action, *arguments):
        if self.stalled:
            self._backlog.append((action, arguments))
        elif self.alive:
            action(*arguments)
            if not self._flush_due:
                self._flush_due = True
                self.world.later(self.world.random.choice([0, 0, 0.001]), self._end_turn)

    def later(self, delay, action, *arguments):
        self.world.later(delay, self.call, action, *arguments)

    def _end_turn(self):
        self._flush_due = False
        if self.alive and not self.stalled:
            wake_at = self.flush()
            if wake_at < self._alarm or self._alarm <= self.world.now:
                self._alarm = wake_at
                self.world.at(wake_at + 1e-6, self._ring, wake_at)

    def _ring(self, due):
        if due == self._alarm:
            self._alarm = float("inf")
            self.call(lambda: None)

    def thaw(self):
        self.stalled, backlog, self._backlog = False, self._backlog, []
        if self.alive and self.world.random.random() < 0.5:
            self._end_turn()  # as in a reactor, timers may run before waiting input is read
        for action, arguments in [*backlog, (lambda: None, ())]:
            self.call(action, *arguments)


class Path:
    """One direction between a node and the controller. Like TCP, it delays what it cannot deliver."""

    def __init__(self):
        self.blocked = False
        self.delay = 0.002
        self.ends = []

    def unblock(self):
        self.blocked = False
        self.ends = [end for end in self.ends if end.in_flight or not end.closed]
        for end in self.ends:
            end.world.later(0, end.deliver)


class End:
    """One end of a link. Messages cross it in their real encoding."""

    encode = Encoder().encode

    def __init__(self, process, path):
        self.process, self.path, self.world = process, path, process.world
        self.other = self.received = self.lost = None
        self.closed = False
        self.heard = self.world.now
        self.in_flight = deque()
        self.cut_after = None  # messages
        self._decode = Decoder().decode
        path.ends.append(self)

    def send(self, messages, ahead=False):
        for message in messages:
            if self.cut_after is not None:
                self.cut_after -= 1
                if self.cut_after < 0:
                    self.cut()
            if not self.closed:
                self._carry(self.encode(message), ahead)

    def _carry(self, item, ahead=False):
        due = self.world.now + self.path.delay * self.world.random.uniform(0.5, 1.5)
        if ahead and self.in_flight and self.world.random.random() < 0.5:
            # Heartbeats overtake the stream, but not each other.
            place = max((index + 1 for index, entry in enumerate(self.in_flight) if entry[2]), default=0)
            self.in_flight.insert(place, (due, item, True))
        else:
            self.in_flight.append((due, item, ahead))
        self.world.at(due, self.deliver)

    def deliver(self):
        while self.in_flight and not self.path.blocked and self.in_flight[0][0] <= self.world.now:
            self.other.process.call(self.other.take, self.in_flight.popleft()[1])

    def take(self, item):
        if self.closed:
            return
        if isinstance(item, bytes):
            self.heard = self.world.now
            self.received(*self._decode(item))
        else:
            self.closed = True
            self.lost(item)

    def hang_up(self, how="closed"):
        """The other end hears of it after all that was sent."""
        if not self.closed:
            self.closed = True
            self._carry(how)

    def drop(self, reason=""):
        if not self.closed:
            self.in_flight.clear()
            self.hang_up()
            self.process.later(0, self.lost, "dropped")

    def cut(self):
        """Something between the two resets the connection, and what is in flight is lost."""
        for end in (self, self.other):
            end.cut_after = None
            end.in_flight.clear()
            end.in_flight.append((0, "closed", False))
            end._carry = lambda *_: None
            self.world.later(self.world.random.uniform(0, 0.01), end.deliver)
