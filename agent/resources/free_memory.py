"""Holds back tasks that ask for free memory while the machine has too little, and stops the youngest if it runs low."""

import os
from typing import TYPE_CHECKING
from weakref import WeakSet

from jobmesh.agent.core.model import Attempt, Family
from jobmesh.protocols.messages.agent_messages import JobOutput
from jobmesh.protocols.messages.tasks import OUT_OF_MEMORY, STDERR
from jobmesh.protocols.net.reactors import Alarm

if TYPE_CHECKING:
    from jobmesh.agent.runtime.runtime import ProcessRuntime

LOOK_SECONDS = 0.25


def available_bytes() -> int:
    """What the kernel could give out without swapping."""
    with open("/proc/meminfo") as file:
        kibibytes = {name: int(rest.split()[0]) for name, _, rest in (line.partition(":") for line in file)}
    return 1024 * kibibytes.get("MemAvailable", kibibytes["MemFree"])


class FreeMemory:
    def __init__(self, runtime: "ProcessRuntime") -> None:
        self._runtime = runtime
        self._alarm = Alarm(runtime.reactor, self._look)
        self._held: list[Attempt] = []
        self._told: WeakSet[Family] = WeakSet()

    def admits(self, attempt: Attempt) -> bool:
        """If not, the core is told later that the attempt is prepared."""
        family, available = attempt.family, available_bytes()
        self.watch()
        if available >= family.profile.free_memory:
            return True
        self._held.append(attempt)
        if family not in self._told:
            self._told.add(family)
            amounts = f"{family.profile.free_memory >> 20} MiB of free memory, and it has {available >> 20}"
            text = f"jobmesh: tasks on {family.session.name} wait for {amounts}\n"
            self._runtime.core.tell(family.session, JobOutput(family.job, STDERR, os.fsencode(text)))
        return False

    def watch(self) -> None:
        self._alarm.at(self._runtime.reactor.seconds() + LOOK_SECONDS)

    def _look(self) -> None:
        core, available = self._runtime.core, available_bytes()
        self._runtime.act()
        self._held = [attempt for attempt in self._held if attempt in attempt.family.session.preparing]
        lanes = [lane for session in core.sessions.values() for lane in session.lanes]
        running = [lane.attempts[0] for lane in lanes if lane.attempts and lane.family.profile.free_memory]
        if self._held or running:
            self.watch()
        # One at a time, each way, so that the next look sees what the last has done.
        if ready := next((attempt for attempt in self._held if attempt.family.profile.free_memory <= available), None):
            self._held.remove(ready)
            core.prepared(ready)
        starved = [attempt for attempt in running if available < attempt.family.profile.free_memory // 2]
        if starved and not any(attempt.verdict for attempt in running):
            reason = f"it was the youngest task when its node's free memory fell to {available >> 20} MiB"
            core.kill(max(starved, key=lambda attempt: (attempt.started, attempt.task)), OUT_OF_MEMORY, reason)
