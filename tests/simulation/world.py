"""Time and processes, driven by one seed."""

import heapq
import itertools
import random

MOST_EVENTS = 500_000  # A seed that needs more is spinning.


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.process = None  # whose code ran last
        self._events = []
        self._order = itertools.count()

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def later(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def run(self, until):
        events = self._events
        while events and events[0][0] <= until:
            self.now, order, action, arguments = heapq.heappop(events)
            action(*arguments)
            assert order < MOST_EVENTS, "something spins"
        self.now = until


class Timer:
    """Twisted's `IDelayedCall`."""

    def __init__(self, process, action, arguments):
        self._process, self._action, self._arguments = process, action, arguments
        self._is_active = True

    def active(self):
        return self._is_active

    def cancel(self):
        self._is_active = False

    def reset(self, delay):
        self.cancel()
        self._process.callLater(delay, self._action, *self._arguments)

    def fire(self):
        if self._is_active:
            self._is_active = False
            self._action(*self._arguments)


class Process:
    """A reactor that can stall and crash. While it is stalled, what reaches it waits."""

    def __init__(self, world):
        self.world = world
        self.alive, self.stalled = True, False
        self.clock_offset = world.random.choice([0.0, 100.0, 5000.0])  # No two machines share a monotonic clock.
        self.sockets = []
        self._turn_ends = 0.0
        self._late_timers, self._late_input = [], []

    def seconds(self):
        return self.world.now + self.clock_offset

    def callLater(self, delay, action, *arguments):
        world, timer = self.world, Timer(self, action, arguments)
        if delay:
            world.later(delay + 1e-6, self._ring, timer)
        else:
            if self._turn_ends < world.now:  # Some turns are slow, and gather more.
                self._turn_ends = world.now + (0.001 if world.random.random() < 0.3 else 0.0)
            world.at(self._turn_ends, self._ring, timer)
        return timer

    def callFromThread(self, action, *arguments):
        self.callLater(0, action, *arguments)

    def _ring(self, timer):
        if self.stalled:
            self._late_timers.append((timer.fire, ()))
        elif self.alive:
            self.world.process = self
            timer.fire()

    def call(self, action, *arguments):
        """For input."""
        if self.stalled:
            self._late_input.append((action, arguments))
        elif self.alive:
            self.world.process = self
            action(*arguments)

    def thaw(self):
        timers, inputs = self._late_timers, self._late_input
        self.stalled, self._late_timers, self._late_input = False, [], []
        # A reactor may run its timers before or after it reads what has been waiting.
        for action, arguments in timers + inputs if self.world.random.random() < 0.5 else inputs + timers:
            self.call(action, *arguments)

    def exit(self):
        self.alive = self.stalled = False

    def close_sockets(self, last_word=False):
        for socket in self.sockets:
            socket.close(last_word)
