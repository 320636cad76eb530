"""How much of a link's stream may be on its way, so that a heartbeat never queues behind much.

Once bytes are written, nothing overtakes them: not in the kernel, in ssh or in a router. So the sender follows them
with probes, which the peer answers at once. It keeps the window so small that these take little longer than they would
on an empty link.
"""

from collections import deque

LEAST_BYTES = 2**12
FIRST_BYTES = 2**14  # one second at 128 kbit/s
MOST_BYTES = 2**22
QUEUED_SECONDS = 0.1  # that our own bytes may add to a round trip, on top of half of it
MOST_ROUND_TRIP_SECONDS = 1.5  # Links that share a queue take each other's bytes for distance, and would outbid it.


class SendWindow:
    def __init__(self) -> None:
        self.room = self._size = FIRST_BYTES
        self._unprobed = 0
        self._probes: deque[tuple[float, int, int]] = deque()  # when sent, bytes since the last, and all on their way
        self._empty_round_trip = float("inf")
        self._bytes_this_second = self._bytes_last_second = 0

    def sent(self, size: int) -> bool:
        """Returns whether a probe is to follow."""
        self.room -= size
        self._unprobed += size
        return self._unprobed * 4 >= self._size or (self.room <= 0 < self._unprobed)

    def probed(self, now: float) -> None:
        self._probes.append((now, self._unprobed, self._size - self.room))
        self._bytes_this_second += self._unprobed
        self._unprobed = 0

    @property
    def awaits_answer(self) -> bool:
        return bool(self._probes)

    def answered(self, now: float, has_more: bool) -> None:
        """Of the oldest probe. `has_more` is whether the sender has been waiting for room."""
        sent_at, arrived, on_their_way = self._probes.popleft()
        seconds = max(now - sent_at, 1e-6)
        self.room += arrived
        # With the least window, what delay is left is not ours.
        self._empty_round_trip = seconds if self._size == LEAST_BYTES else min(self._empty_round_trip, seconds)
        allowed = min(MOST_ROUND_TRIP_SECONDS, 1.5 * self._empty_round_trip + QUEUED_SECONDS)
        if seconds > allowed:
            self._resize(min(self._size, on_their_way * allowed / seconds))
        elif has_more:  # It at most doubles in a round trip.
            self._resize(self._size + min(arrived, self._size) * min(1.0, allowed / seconds - 1))

    def age(self) -> None:
        """Called every second. Room that has not been used lately says nothing of the link as it is now."""
        self._resize(min(self._size, max(FIRST_BYTES, 2 * (self._bytes_this_second + self._bytes_last_second))))
        self._bytes_last_second, self._bytes_this_second = self._bytes_this_second, 0

    def _resize(self, wanted: float) -> None:
        size = max(LEAST_BYTES, min(MOST_BYTES, int(wanted)))
        self.room += size - self._size
        self._size = size
