"""Decides which ready task goes to which node.

Free slots are filled first, evenly across the nodes. Then short tasks are parked on the nodes, enough
to hide a round trip. Parked tasks are recalled when another node stands idle.
"""

from collections.abc import Callable, Collection
from itertools import islice

from jobmesh.controller.core.benching import may_park
from jobmesh.controller.core.fit import could_run, is_benched
from jobmesh.controller.core.model import ASSIGNED, NEVER, Family, Job, Node, Task
from jobmesh.controller.core.ready_queue import Line, ReadyQueue, Shape

PARKED_SECONDS = 0.1  # of work per slot, on top of two round trips
LEAST_PARKED = 16  # at a time, where there is room
MOST_PARKED_PER_SLOT = 4096
MOST_PARKED_BYTES = 2**24
MOST_PASSED_OVER = 200  # shapes that do not fit yet, in search of a less urgent one that does
ALL = 2**31


class _HeldBack:
    """What a node keeps free for a more urgent task that does not fit yet."""

    def __init__(self) -> None:
        self.cpus = self.memory = 0
        self.resources: dict[str, int] = {}


_NOTHING_HELD = _HeldBack()


def _cpus_run_out_first(node: Node, family: Family) -> bool:
    """Whether a task that is parked there will find its memory free as soon as its CPUs are."""
    uses = ((family.profile.memory, family.profile.cpus), (node.used_memory, node.used_cpus))
    return all(memory * node.slots <= cpus * node.facts.memory for memory, cpus in uses)


def _is_at_node_limit(shape: Shape, node: Node) -> bool:
    job = shape.job
    return job is not None and 0 < job.spec.limit_per_node <= job.active_on.get(node, 0)


class Placer:
    def __init__(
        self,
        queue: ReadyQueue,
        nodes: Collection[Node],
        assign: Callable[[Node, Line, int, float], int],
    ) -> None:
        """`assign` sends a node up to so many tasks of a line, and returns how many it sent."""
        self._queue, self._nodes, self._assign = queue, nodes, assign
        self.freed: dict[Node, None] = {}  # since the last placement
        self._roomy: dict[Node, None] = {}  # that were left with room, least recently served first
        self._idle: dict[Node, None] = {}  # with a free slot
        self._parked_on: dict[Node, None] = {}
        self.counters: dict[str, int] = {}  # how much of each is in use
        self._holding_back: dict[Node, None] = {}  # that have passed tasks over, to keep room or counters for others
        self._delayed: dict[Job, None] = {}
        self.wake_at = NEVER

    def place(self, now: float) -> None:
        queue = self._queue
        if now >= self.wake_at:
            self.wake_at, delayed, self._delayed = NEVER, self._delayed, {}
            for job in delayed:
                self.unshelve(job)
        while self.freed or queue.news:
            self._roomy.update(self.freed)
            nodes = list(self._roomy if queue.news and queue.shapes else self.freed)
            freed, self.freed, queue.news = self.freed, {}, False
            for parking in (False, True):
                turn = nodes
                while turn and queue.shapes:
                    turn = [
                        node
                        for served, node in enumerate(turn)
                        if queue.shapes and self._fill(node, parking, len(turn) - served, len(turn) == 1, now)
                    ]
            for node in freed:
                self._take_stock(node)

    def _take_stock(self, node: Node) -> None:
        usable = node.up and not node.draining
        if usable and node.used_cpus < node.slots:
            self._idle[node] = None
        else:
            self._idle.pop(node, None)
        if node.up and node.used_cpus > node.slots:
            self._parked_on[node] = None
        else:
            self._parked_on.pop(node, None)
        if not usable:
            self._roomy.pop(node, None)

    def _fill(self, node: Node, parking: bool, takers: int, alone: bool, now: float) -> bool:
        """Gives the node its share of one line, which so many nodes wait for. Returns whether it may take more."""
        if not node.up or node.draining or (not parking and node.used_cpus >= node.slots):
            return False
        held, passed_over = _NOTHING_HELD, 0
        for shape in self._queue.shapes_for(node):
            if not self._admits(shape, node, now):
                continue
            line = shape.first
            if line.head() is None:
                self._queue.advance(line)
                return True
            if not (allowed := self._allowance(line, now)):
                self._queue.shelve(line)
                line.family.job.shelved.append(line)
                return True
            if shape.counters and (allowed := min(allowed, self._counter_room(node, shape, now))) <= 0:
                continue
            room = self._parking_room(node, line, held) if parking else self._free_room(node, shape, held)
            if room > 0:
                share = ALL if alone else max(LEAST_PARKED if parking else 1, min(line.length(), allowed) // takers)
                self._assign(node, line, min(room, allowed, share), now)
                if shape.reserved is node:
                    shape.reserved = None
                self._queue.advance(line)
                if self._holding_back:  # What they keep room for may be among these tasks, or now past its limit.
                    self.freed.update(self._holding_back)
                    self._holding_back = {}
                self._roomy[node] = self._roomy.pop(node, None)
                self._take_stock(node)
                return True
            if _is_at_node_limit(shape, node):
                continue
            if (passed_over := passed_over + 1) > MOST_PASSED_OVER:
                break
            profile = shape.profile
            if profile.cpus > 1 or shape.alone or profile.memory or profile.resources:
                if shape.reserved is None or not shape.reserved.up or shape.reserved.draining:
                    shape.reserved = node
                if shape.reserved is not node:
                    continue
                held = self._hold_back(node, shape, held)
                self._holding_back[node] = None
                if not held.cpus:
                    continue
            if parking:
                break
        return False

    def _admits(self, shape: Shape, node: Node, now: float) -> bool:
        profile = shape.profile
        if not could_run(node, profile) or (
            shape.job is not None and is_benched(node, shape.job, profile, self._nodes)
        ):
            return False
        if profile.timeout is not None and now + profile.timeout > node.ends_at:
            return False
        return node.name not in shape.avoid or not any(
            other.up and not other.draining and other.name not in shape.avoid and self._admits(shape, other, now)
            for other in self._nodes
        )

    def _allowance(self, line: Line, now: float) -> int:
        """How many of its tasks the limits of its job let start."""
        job = line.family.job
        spec = job.spec
        allowed = spec.limit - job.active if spec.limit and not line.displaced else ALL
        if spec.delay:
            allowed = min(allowed, int(now >= job.next_start))
            if now < job.next_start:
                self._delayed[job] = None
                self.wake_at = min(self.wake_at, job.next_start)
        return 0 if job.held or job.awaits else max(0, allowed)

    def _counter_room(self, node: Node, shape: Shape, now: float) -> int:
        """How many of its tasks the counters let start. What more urgent tasks wait for is kept for them."""
        if self.scarce_counter(shape.first.family):
            return 0
        room = ALL
        for name, amount, capacity in shape.counters:
            used = self.counters.get(name, 0)
            for other in islice(self._queue.by_counter[name], MOST_PASSED_OVER):
                if other is shape or capacity - used < amount:
                    break
                if self._has_claim(other, shape, now):
                    wanted, most = next(counter[1:] for counter in other.counters if counter[0] == name)
                    capacity = min(capacity, most) - wanted
                    self._holding_back[node] = None
            room = min(room, (capacity - used) // amount)
        return room

    def _has_claim(self, urgent: Shape, later: Shape, now: float) -> bool:
        """Between equal priorities, no counter stands idle for a task that lacks only a slot."""
        line = urgent.first
        if line.family.profile.priority == later.first.family.profile.priority and not self.scarce_counter(line.family):
            return False
        if line.head() is None or not self._allowance(line, now):
            return False
        return any(
            node.up and not node.draining and self._admits(urgent, node, now) and not _is_at_node_limit(urgent, node)
            for node in self._nodes
        )

    def _free_room(self, node: Node, shape: Shape, held: _HeldBack) -> int:
        profile = shape.profile
        if shape.alone:
            return int(not node.tasks and not held.cpus)
        room = (node.slots - node.used_cpus - held.cpus) // profile.cpus
        if profile.memory:
            room = min(room, (node.facts.memory - node.used_memory - held.memory) // profile.memory)
        for name, amount in profile.resources:
            free = node.resources.get(name, 0) - node.used_resources.get(name, 0) - held.resources.get(name, 0)
            room = min(room, free // amount if amount else room)
        if shape.job is not None and shape.job.spec.limit_per_node:
            room = min(room, shape.job.spec.limit_per_node - shape.job.active_on.get(node, 0))
        return room

    def _hold_back(self, node: Node, shape: Shape, before: _HeldBack) -> _HeldBack:
        """Keeps narrower tasks from starving this one. While it waits for a GPU, say, they may use the CPUs."""
        profile, held = shape.profile, _HeldBack()
        held.cpus, held.memory, held.resources = before.cpus, before.memory, dict(before.resources)
        lacks_resource = False
        for name, amount in profile.resources:
            held.resources[name] = held.resources.get(name, 0) + amount
            lacks_resource |= node.used_resources.get(name, 0) + amount > node.resources.get(name, 0)
        if shape.alone or not lacks_resource:
            held.memory += profile.memory
            if shape.alone or not profile.memory or node.used_memory + profile.memory <= node.facts.memory:
                held.cpus += node.slots if shape.alone else profile.cpus
        return held

    def _parking_room(self, node: Node, line: Line, held: _HeldBack) -> int:
        family = line.family
        if not (family.parkable and line.parkable) or family.mean_seconds is None or node.recalling:
            return 0
        if not may_park(family.job, node):
            return 0
        if family.profile.memory and (held.memory or not _cpus_run_out_first(node, family)):
            return 0
        if len(node.tasks) == 1 and node.used_cpus > family.profile.cpus:
            return 0  # A wide task or a suspect has the node, for who knows how long.
        per_slot = (PARKED_SECONDS + 2 * node.round_trip) / (family.mean_seconds + 1e-6)
        lanes = node.slots // family.profile.cpus
        size = len(line.tasks[0].payload) if line.tasks else len(family.array_payload)
        depth = min(int(lanes * min(per_slot, MOST_PARKED_PER_SLOT) + 0.75), MOST_PARKED_BYTES // (size + 1))
        room = depth + (node.slots - node.used_cpus) // family.profile.cpus
        return room if room * 2 >= depth else 0  # A few large batches cost less than many small ones.

    def occupy(self, node: Node, family: Family, count: int) -> None:
        """Counts all that `count` tasks use but their CPUs. A negative count frees it."""
        profile, job = family.profile, family.job
        node.used_memory += count * profile.memory
        for name, amount in profile.resources:
            node.used_resources[name] = node.used_resources.get(name, 0) + count * amount
        if job.spec.limit_per_node:
            job.active_on[node] = job.active_on.get(node, 0) + count
        for name, amount, _ in profile.counters:
            self.counters[name] = self.counters.get(name, 0) + count * amount
            if count < 0:
                self._queue.news = True

    def unshelve(self, job: Job) -> None:
        lines, job.shelved = job.shelved, []
        for line in lines:
            self._queue.file(line)

    def scarce_counter(self, family: Family) -> str:
        counters = family.profile.counters
        return next((name for name, n, most in counters if self.counters.get(name, 0) + n > most), "")

    def surplus(self) -> list[tuple[Node, list[Task]]]:
        """Parked tasks that idle nodes could run."""
        if not self._idle or not self._parked_on:
            return []
        wanted = []
        donors = sorted(self._parked_on, key=lambda node: node.used_cpus / node.slots, reverse=True)
        for donor, idle in zip(donors, self._idle, strict=False):
            if donor.recalling is None:
                parked = donor.used_cpus - donor.slots
                share = -(-parked * idle.slots // (idle.slots + donor.slots))
                wanted.append((donor, self._movable_tail(donor, idle, min(parked, max(share, idle.slots)))))
        return wanted

    def stuck(self, node: Node) -> list[Task]:
        """Called for a node on which nothing has ended for a tick: its unstarted tasks that should move."""
        if len(node.tasks) == len(node.running):
            return []
        if node.used_cpus > node.slots:
            tasks = [task for task in node.tasks.values() if task.state is ASSIGNED]
            for task in tasks:
                task.family.mean_seconds = max(task.family.mean_seconds or 0.0, 1.0)
            return tasks
        # Other controllers are using its slots.
        idle = next((other for other in islice(self._idle, 16) if len(other.tasks) == len(other.running)), None)
        return self._movable_tail(node, idle, idle.slots - idle.used_cpus) if idle else []

    def _movable_tail(self, donor: Node, taker: Node, count: int) -> list[Task]:
        tasks: list[Task] = []
        for task in reversed(donor.tasks.values()):
            job = task.family.job
            if len(tasks) >= count or task.state is not ASSIGNED:
                break
            avoided = task.past is not None and taker.name in task.past.failed_on
            if could_run(taker, task.family.profile) and taker.name not in job.benched and not avoided:
                tasks.append(task)
        return tasks
