"""Holds back tasks that ask for free memory while the machine has too little, and stops the youngest if it runs low."""

from weakref import WeakSet

from jobmesh.agent.core.model import Attempt, Family, ForcedEnd
from jobmesh.agent.core.states import RUNNING
from jobmesh.agent.core.supervisor import Supervisor
from jobmesh.protocols.messages.tasks import OUT_OF_MEMORY
from jobmesh.protocols.net.reactors import Alarm, Reactor

LOOK_SECONDS = 0.25


def available_bytes() -> int:
    """What the kernel could give out without swapping."""
    with open("/proc/meminfo") as file:
        kibibytes = {name: int(rest.split()[0]) for name, _, rest in (line.partition(":") for line in file)}
    return 1024 * kibibytes.get("MemAvailable", kibibytes["MemFree"])


class FreeMemory:
    def __init__(self, reactor: Reactor, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._alarm = Alarm(reactor, self._look)
        self._held: list[Attempt] = []
        self._told: WeakSet[Family] = WeakSet()

    def admits(self, attempt: Attempt) -> bool:
        """If not, the supervisor is told later that the attempt is prepared."""
        family, available = attempt.family, available_bytes()
        self.watch()
        if available >= family.profile.free_memory:
            return True
        self._held.append(attempt)
        if family not in self._told:
            self._told.add(family)
            amounts = f"{family.profile.free_memory >> 20} MiB of free memory, and it has {available >> 20}"
            self._supervisor.warn(family, f"tasks on {family.session.name} wait for {amounts}")
        return False

    def watch(self) -> None:
        self._alarm.after(LOOK_SECONDS)

    def _look(self) -> None:
        supervisor, available = self._supervisor, available_bytes()
        self._held = [attempt for attempt in self._held if attempt.is_preparing]
        running = [attempt for attempt in supervisor.running() if attempt.family.profile.free_memory]
        if self._held or running:
            self.watch()
        # One at a time, each way, so that the next look sees what the last has done.
        if ready := next((attempt for attempt in self._held if attempt.family.profile.free_memory <= available), None):
            self._held.remove(ready)
            supervisor.prepared(ready)
        starved = [attempt for attempt in running if available < attempt.family.profile.free_memory // 2]
        if starved and all(attempt.state is RUNNING for attempt in running):
            reason = f"it was the youngest task when its node's free memory fell to {available >> 20} MiB"
            youngest = max(starved, key=lambda attempt: (attempt.started, attempt.task))
            supervisor.kill(youngest, ForcedEnd(OUT_OF_MEMORY, reason))
