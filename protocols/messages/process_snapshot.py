"""How a new agent proves that nothing is left of an earlier one."""

from collections.abc import Sequence
from typing import NamedTuple


class ProcessSnapshot(NamedTuple):
    """What an agent saw at its start, after it had killed the tasks that dead agents had left."""

    place: str  # the kernel's boot, the pid namespace and the user: two agents with the same see the same processes
    tag: int  # in the mark that all of this agent's processes carry
    taken_at: float  # on that kernel's monotonic clock
    living: Sequence[int]  # the tags that some process still had

    def shows_death_of(self, other: "ProcessSnapshot") -> bool:
        return self.place == other.place and self.taken_at > other.taken_at and other.tag not in self.living
