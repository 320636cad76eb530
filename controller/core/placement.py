"""Decides which ready task goes to which node, and counts what the tasks on nodes use.

Free slots are filled first, evenly across the nodes. Then the nodes prefetch short tasks, enough to hide a round trip.
Prefetched tasks are recalled when another node stands idle. A placement looks only at what has changed since the last,
so each change to a node's room is made here, or in the queue, and marks itself.
"""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import islice
from math import ceil

from jobmesh.controller.core.fit import could_run, is_benched
from jobmesh.controller.core.model import ALL, NEVER, Bucket, Family, Job, Node, Task, Usage
from jobmesh.controller.core.node_capacity import free_room, hold_back, prefetch_room
from jobmesh.controller.core.ready_queue import Demand, ReadyQueue
from jobmesh.controller.core.states import ASSIGNED, ATTEMPT_TRANSITIONS, RUNNING, TASK_TRANSITIONS, AttemptEvent

LEAST_PREFETCHED = 16  # at a time, where there is room
MOST_PASSED_OVER = 200  # demands that do not fit yet, in search of a less urgent one that does
_NOTHING = Usage()  # shared, since most placements hold nothing back


class Placer:
    def __init__(
        self, queue: ReadyQueue, nodes: Collection[Node], assign: Callable[[Node, Bucket, int, float], int]
    ) -> None:
        """`assign` sends a node up to so many tasks of a bucket, and returns how many it sent."""
        self._queue, self._nodes, self._assign = queue, nodes, assign
        self._freed: dict[Node, None] = {}  # since the last placement
        self._roomy: dict[Node, None] = {}  # that were left with room, least recently served first
        self._idle: dict[Node, None] = {}  # with a free slot
        self._prefetching: dict[Node, None] = {}  # with more tasks than slots
        self.counters: Counter[str] = Counter()  # how much of each is in use
        self._holding_back: dict[Node, None] = {}  # that have passed tasks over, to keep room or counters for others
        self._delayed: dict[Job, None] = {}
        self.wake_at = NEVER

    # Changes.

    def bind(self, task: Task, node: Node, cpus: int, now: float) -> None:
        """Begins an attempt."""
        family = task.family
        task.state = TASK_TRANSITIONS[task.state, "place"]
        task.attempt_state = ASSIGNED
        task.node = node
        task.cpus = cpus
        task.since = now
        node.tasks[family.job.id, task.number] = task
        node.usage.cpus += cpus
        family.job.active += 1
        if family.needs_more_than_cpus:
            self._count_extras(node, family, +1)

    def unbind(self, task: Task, how: AttemptEvent) -> None:
        """Ends its attempt, and frees what that used."""
        node, family, state = task.node, task.family, task.attempt_state
        assert node is not None and state is not None
        job = family.job
        task.attempt_state = ATTEMPT_TRANSITIONS[state, how]
        task.node = task.offsets = None
        del node.tasks[job.id, task.number]
        if state is RUNNING:
            del node.running[task]
        node.usage.cpus -= task.cpus
        job.active -= 1
        self._freed[node] = None
        if task.bucket is not None:
            self._queue.remove(task)
        if family.needs_more_than_cpus:
            self._count_extras(node, family, -1)
        if job.throttled and job.spec.limit:
            self._queue.unthrottle(job)

    def _count_extras(self, node: Node, family: Family, count: int) -> None:
        """Counts all that `count` tasks use but their CPUs. A negative count frees it."""
        profile, job = family.profile, family.job
        node.usage.memory += count * profile.memory
        for name, amount in profile.resources:
            node.usage.resources[name] += count * amount
        if job.spec.limit_per_node:
            job.active_on[node] += count
        for name, amount, _ in profile.counters:
            self.counters[name] += count * amount
            if count < 0:
                self._queue.changed = True

    def offer(self, node: Node) -> None:
        """The node may have room."""
        self._freed[node] = None

    def reconsider(self, node: Node) -> None:
        """Tasks that waited for the node, or that kept away from others for its sake, may now go elsewhere."""
        self._freed[node] = None
        self._queue.changed = True

    def set_draining(self, node: Node, draining: bool) -> None:
        node.draining = draining
        self.reconsider(node)

    def awaits_placement(self, node: Node) -> bool:
        """Whether it has room that has not yet been offered to the queue."""
        return node.up and node in self._freed

    def has_work(self) -> bool:
        return bool(self._freed) or self._queue.changed

    # Placing.

    def place(self, now: float) -> None:
        queue = self._queue
        if now >= self.wake_at:
            self.wake_at = NEVER
            delayed, self._delayed = self._delayed, {}
            for job in delayed:
                queue.unthrottle(job)
        while self._freed or queue.changed:
            freed, self._freed = self._freed, {}
            self._roomy.update(freed)
            nodes = list(self._roomy if queue.changed and queue.demands else freed)
            queue.changed = False
            for prefetching in (False, True):
                turn = nodes
                while turn and queue.demands:
                    turn = [
                        node
                        for served, node in enumerate(turn)
                        if queue.demands and self._fill(node, prefetching, len(turn) - served, len(turn) == 1, now)
                    ]
            for node in freed:
                self._classify(node)
        if self._idle and self._prefetching:
            self._recall_surplus()

    def _classify(self, node: Node) -> None:
        usable, cpus = node.usable, node.usage.cpus
        if usable and cpus < node.slots:
            self._idle[node] = None
        else:
            self._idle.pop(node, None)
        if cpus > node.slots and node.up:
            self._prefetching[node] = None
        else:
            self._prefetching.pop(node, None)
        if not usable:
            self._roomy.pop(node, None)

    def _fill(self, node: Node, prefetching: bool, takers: int, is_only: bool, now: float) -> bool:
        """Gives the node its share of one bucket, which so many nodes wait for. Returns whether it may take more."""
        if (not prefetching and node.usage.cpus >= node.slots) or not node.usable:
            return False
        held, passed_over = _NOTHING, 0
        for demand in self._queue.demands_for(node):
            if not self._admits(demand, node, now):
                continue
            bucket = demand.first
            if bucket.head() is None:
                self._queue.advance(bucket)
                return True
            if not (allowed := self._allowance(bucket, now)):
                self._queue.throttle(bucket)
                return True
            if demand.counters:
                allowed = min(allowed, self._counter_room(node, demand, now))
                if allowed <= 0:
                    continue
            room = prefetch_room(node, bucket, held) if prefetching else free_room(node, demand, held)
            if room > 0:
                least = LEAST_PREFETCHED if prefetching else 1
                share = ALL if is_only else max(least, min(bucket.length(), allowed) // takers)
                self._assign(node, bucket, min(room, allowed, share), now)
                if demand.reserved is node:
                    demand.reserved = None
                self._queue.advance(bucket)
                if self._holding_back:  # What they keep room for may be among these tasks, or now past its limit.
                    self._freed.update(self._holding_back)
                    self._holding_back = {}
                self._roomy[node] = self._roomy.pop(node, None)  # to the end of the order
                self._classify(node)
                return True
            if demand.allowance_on(node) <= 0:
                continue
            passed_over += 1
            if passed_over > MOST_PASSED_OVER:
                break
            profile = demand.profile
            if profile.cpus > 1 or demand.alone or profile.memory or profile.resources:
                if demand.reserved is None or not demand.reserved.usable:
                    demand.reserved = node
                if demand.reserved is not node:
                    continue
                held = Usage() if held is _NOTHING else held
                hold_back(node, demand, held)
                self._holding_back[node] = None
                if not held.cpus:
                    continue
            if prefetching:
                break
        return False

    def _admits(self, demand: Demand, node: Node, now: float) -> bool:
        profile = demand.profile
        if not could_run(node, profile) or (demand.job and is_benched(node, demand.job, profile, self._nodes)):
            return False
        if profile.timeout is not None and now + profile.timeout > node.ends_at:
            return False
        return node.name not in demand.avoid or not any(
            other.usable and other.name not in demand.avoid and self._admits(demand, other, now)
            for other in self._nodes
        )

    def _allowance(self, bucket: Bucket, now: float) -> int:
        """How many of its tasks the limits of its job let start."""
        job = bucket.family.job
        if not job.spec.delay:
            return bucket.allowance()
        if now >= job.next_start:
            return min(1, bucket.allowance())
        self._delayed[job] = None
        self.wake_at = min(self.wake_at, job.next_start)
        return 0

    def _counter_room(self, node: Node, demand: Demand, now: float) -> int:
        """How many of its tasks the counters let start. What more urgent tasks wait for is kept for them."""
        if self.scarce_counter(demand.first.family):
            return 0
        room = ALL
        for name, amount, capacity in demand.counters:
            used = self.counters[name]
            for other in islice(self._queue.by_counter[name], MOST_PASSED_OVER):
                if other is demand or capacity - used < amount:
                    break
                if self._has_claim(other, demand, now):
                    wanted, most = next((n, most) for counter, n, most in other.counters if counter == name)
                    capacity = min(capacity, most) - wanted
                    self._holding_back[node] = None
            room = min(room, (capacity - used) // amount)
        return room

    def _has_claim(self, urgent: Demand, later: Demand, now: float) -> bool:
        """Between equal priorities, no counter stands idle for a task that lacks only a slot."""
        bucket = urgent.first
        is_equal = bucket.family.profile.priority == later.first.family.profile.priority
        if is_equal and not self.scarce_counter(bucket.family):
            return False
        if bucket.head() is None or not self._allowance(bucket, now):
            return False
        return any(
            node.usable and self._admits(urgent, node, now) and urgent.allowance_on(node) > 0 for node in self._nodes
        )

    def scarce_counter(self, family: Family) -> str:
        return next((name for name, n, most in family.profile.counters if self.counters[name] + n > most), "")

    # Moving tasks that have not started.

    def _recall_surplus(self) -> None:
        """Asks for prefetched tasks that idle nodes could run."""
        donors = sorted(self._prefetching, key=lambda node: node.usage.cpus / node.slots, reverse=True)
        for donor, idle in zip(donors, self._idle, strict=False):
            if not donor.recalls.asked:
                prefetched = donor.usage.cpus - donor.slots
                share = ceil(prefetched * idle.slots / (idle.slots + donor.slots))
                donor.recall(self._movable_tail(donor, idle, min(prefetched, max(share, idle.slots))))

    def stuck(self, node: Node) -> list[Task]:
        """Called for a node on which nothing has ended for a tick: its unstarted tasks that should move."""
        if len(node.tasks) == len(node.running):
            return []
        if node.usage.cpus > node.slots:
            tasks = node.unstarted_tasks()
            for task in tasks:
                task.family.mean_seconds = max(task.family.mean_seconds or 0.0, 1.0)
            return tasks
        # Other controllers are using its slots.
        idle = next((other for other in islice(self._idle, 16) if len(other.tasks) == len(other.running)), None)
        return self._movable_tail(node, idle, idle.slots - idle.usage.cpus) if idle else []

    def _movable_tail(self, donor: Node, taker: Node, count: int) -> list[Task]:
        tasks: list[Task] = []
        for task in reversed(donor.tasks.values()):
            job = task.family.job
            if len(tasks) >= count or task.running:
                break
            avoided = task.history is not None and taker.name in task.history.failed_on
            if could_run(taker, task.family.profile) and taker.name not in job.benched and not avoided:
                tasks.append(task)
        return tasks
