"""What is free on this node."""

import heapq
from collections.abc import Callable, Mapping, Sequence

from jobmesh.agent.core.model import Family, Lane
from jobmesh.protocols.messages.tasks import Profile


def _descriptors(profile: Profile) -> int:
    """That the agent holds for one lane."""
    return 10 if profile.kind == "call" else 3


class Capacity:
    def __init__(
        self,
        slots: int,
        memory: int,
        resources: Mapping[str, int],
        gpus: Sequence[str],
        descriptors: float,
        on_few_descriptors: Callable[[Family, int], object],
    ) -> None:
        """`on_few_descriptors` is told which family must wait for lack of them, and behind how many lanes."""
        self.slots = self.free_cpus = slots
        self._free_memory = memory
        self._free_resources = dict(resources)
        self._free_gpus = list(gpus)
        self._extras = memory, dict(resources), sorted(gpus)
        self._free_numbers: list[int] = []  # of slots that have had a lane
        self._lanes = 0
        self._free_descriptors, self._on_few_descriptors = descriptors, on_few_descriptors

    def resize(self, slots: int) -> None:
        self.free_cpus += slots - self.slots
        self.slots = slots

    def has_extras_for(self, family: Family) -> bool:
        """Whether all that it needs besides CPUs is free."""
        profile = family.profile
        if self._lanes and _descriptors(profile) > self._free_descriptors:
            self._on_few_descriptors(family, self._lanes)
            return False
        has_resources = all(amount <= self._free_resources.get(name, 0) for name, amount in profile.resources)
        return has_resources and profile.memory <= self._free_memory

    def take(self, family: Family) -> Lane:
        profile = family.profile
        self._count(profile, -1)
        self._lanes += 1
        slot = heapq.heappop(self._free_numbers) if self._free_numbers else self._lanes
        wanted = dict(profile.resources).get("gpus", 0)
        return Lane(family, slot, [self._free_gpus.pop(0) for _ in range(wanted)])

    def give_back(self, lane: Lane) -> None:
        self._count(lane.family.profile, +1)
        self._lanes -= 1
        heapq.heappush(self._free_numbers, lane.slot)
        self._free_gpus += lane.gpus

    def validate(self, lanes: Sequence[Lane]) -> None:
        """What is free and what these lanes hold must add up to the whole."""
        profiles = [lane.family.profile for lane in lanes]
        memory = self._free_memory + sum(profile.memory for profile in profiles)
        resources = {
            name: free + sum(dict(profile.resources).get(name, 0) for profile in profiles)
            for name, free in self._free_resources.items()
        }
        gpus = sorted(self._free_gpus + [gpu for lane in lanes for gpu in lane.gpus])
        assert self.free_cpus + sum(profile.cpus for profile in profiles) == self.slots, "CPUs are miscounted"
        assert (memory, resources, gpus) == self._extras, "memory, resources or GPUs are miscounted"
        numbers = sorted(self._free_numbers + [lane.slot for lane in lanes])
        assert self._lanes == len(lanes) and numbers == list(range(1, len(numbers) + 1)), "slots are misnumbered"

    def _count(self, profile: Profile, sign: int) -> None:
        self.free_cpus += sign * profile.cpus
        self._free_descriptors += sign * _descriptors(profile)
        self._free_memory += sign * profile.memory
        for name, amount in profile.resources:
            self._free_resources[name] = self._free_resources.get(name, 0) + sign * amount
