"""Ready tasks, indexed so that no event has to look at more of them than it places.

A bucket holds tasks that are alike. The buckets that ask the same of a node share a demand. Demands are kept in order
of urgency, and one that is pinned is seen by its own node alone.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from heapq import heapify, heappop, heappush, merge
from operator import attrgetter

from jobmesh.controller.core.model import ALL, AttemptHistory, Bucket, Family, Job, Node, Task
from jobmesh.controller.core.task_numbers import TaskNumbers

LOSSES_BEFORE_RUNNING_ALONE = 2
# A task that must run alone has its last chance this many tasks later, when whatever else kills nodes may be over.
ALONE_SETBACK = 1000

Rank = tuple[int, int, int, int, Bucket]  # minus the priority, the job, the next task, and a tie-breaker
_RANK = attrgetter("rank")
_NEEDS = ("cpus", "memory", "free_memory", "resources", "nodes", "excluded", "python")  # fields of a profile


def _rank(bucket: Bucket, number: int) -> Rank:
    family = bucket.family
    position = number + ALONE_SETBACK if bucket.alone else number
    return -family.profile.priority, family.job.id, position, id(bucket), bucket


class Demand:
    """What some buckets all ask of a node."""

    def __init__(self, key: tuple[object, ...], rank: Rank, job: Job | None) -> None:
        bucket = rank[-1]
        self.key, self.profile = key, bucket.family.profile
        self.avoid, self.alone = bucket.avoid, bucket.alone
        self.job = job  # if what it asks of a node depends on the job
        self.pin = self.profile.nodes[0] if self.profile.pinned else ""
        # A displaced task holds its place under each limit, and hands it to its next attempt.
        self.counters = () if bucket.displaced else self.profile.counters
        self.reserved: Node | None = None  # that keeps room for it
        self.buckets = {bucket: rank}
        self.rank = rank  # of its most urgent bucket
        self._heap = [rank]  # an entry counts only while it is the one in `buckets`

    @property
    def first(self) -> Bucket:
        return self.rank[-1]

    def allowance_on(self, node: Node) -> int:
        """How many more tasks its job's limit per node lets start there."""
        job = self.job
        return job.spec.limit_per_node - job.active_on[node] if job and job.spec.limit_per_node else ALL

    def set_rank(self, bucket: Bucket, rank: Rank | None) -> None:
        """None takes the bucket out."""
        buckets, heap = self.buckets, self._heap
        if rank is None:
            del buckets[bucket]
        else:
            buckets[bucket] = rank
            heappush(heap, rank)
        if len(heap) > 2 * len(buckets) + 8:
            heap[:] = buckets.values()
            heapify(heap)
        while heap and buckets.get(heap[0][-1]) is not heap[0]:
            heappop(heap)
        if heap:
            self.rank = heap[0]


def _remove(index: dict[str, list[Demand]], key: str, demand: Demand) -> None:
    ordered = index[key]
    del ordered[bisect_left(ordered, demand.rank, key=_RANK)]
    if not ordered:
        del index[key]


class ReadyQueue:
    """Each change that could let a task start sets `changed`, which the placer clears."""

    def __init__(self) -> None:
        self.demands: dict[tuple[object, ...], Demand] = {}
        self.demand_of: dict[Bucket, Demand] = {}
        self.by_pin: dict[str, list[Demand]] = {}  # most urgent first
        self.by_counter: dict[str, list[Demand]] = {}  # likewise
        self.changed = False
        self.arrivals: list[Bucket] = []  # of which nobody has yet asked whether any node could run them
        self._needs = set(_NEEDS)  # the fields in which the profiles of one demand agree
        self._needs_of = attrgetter(*self._needs)

    def push(self, task: Task, front: bool = False) -> None:
        family = task.family
        if task.history is None and task.node is None:
            bucket = family.fresh
        else:
            history, displaced = task.history or AttemptHistory(), task.node is not None
            # A displaced task that runs will be charged with losing its node, if it is taken from this bucket.
            losses = len(history.lost_with) + (1 if task.running else 0)
            # One that was prefetched by a lost node may be what took it down, so its next start must be seen.
            prefetchable = not history.moved_from and not displaced
            key = frozenset(history.failed_on), losses >= LOSSES_BEFORE_RUNNING_ALONE, prefetchable, displaced
            bucket = family.buckets.get(key) or family.buckets.setdefault(key, Bucket(family, *key))
        task.bucket = bucket
        if front:
            bucket.tasks.appendleft(task)
        else:
            bucket.tasks.append(task)
        if not bucket.listed:
            self.add(bucket)

    def remove(self, task: Task) -> None:
        """The room that was kept for it may go to others."""
        task.bucket = None
        self.changed = True

    def remove_unexpanded(self, family: Family, first: int, last: int) -> TaskNumbers:
        """Returns the numbers that were there."""
        self.changed = True
        return family.unexpanded.cut(first, last)

    def add(self, bucket: Bucket) -> None:
        """Puts the bucket in the index, unless it is empty."""
        number = bucket.head()
        bucket.listed = number is not None
        if number is None:
            return
        job, profile = bucket.family.job, bucket.family.profile
        particular = job if job.benched or job.spec.limit_per_node else None
        counters = not bucket.displaced and profile.counters
        key = self._needs_of(profile), counters, bucket.avoid, bucket.alone, particular
        if demand := self.demands.get(key):
            self._set_rank(demand, bucket, _rank(bucket, number))
        else:
            demand = self.demands[key] = Demand(key, _rank(bucket, number), particular)
            self._index(demand)
        self.demand_of[bucket] = demand
        self.arrivals.append(bucket)
        self.changed = True

    def advance(self, bucket: Bucket) -> None:
        """Called after tasks were taken from the bucket."""
        if demand := self.demand_of.get(bucket):
            if (number := bucket.head()) is None:
                self._take_out(bucket)
                bucket.listed = False
            else:
                self._set_rank(demand, bucket, _rank(bucket, number))

    def throttle(self, bucket: Bucket) -> None:
        """Takes the bucket out of the index while its job lets nothing start."""
        self._take_out(bucket)
        bucket.family.job.throttled.append(bucket)

    def unthrottle(self, job: Job) -> None:
        buckets, job.throttled = job.throttled, []
        for bucket in buckets:
            self.add(bucket)

    def set_held(self, job: Job, held: bool) -> None:
        job.held = held
        self.unthrottle(job)
        self.changed = True

    def reindex(self, job: Job) -> None:
        """Called when the job's buckets may belong to other demands, or have been emptied."""
        for family in job.families.values():
            for bucket in family.buckets.values():
                if bucket in self.demand_of:
                    self._take_out(bucket)
                    self.add(bucket)

    def tell_apart(self, fields: Collection[str], jobs: Iterable[Job]) -> None:
        """These fields of a profile now decide where a task may go. Until they do, more demands only slow placement."""
        if not self._needs.issuperset(fields):
            self._needs.update(fields)
            self._needs_of = attrgetter(*self._needs)
            for job in jobs:
                self.reindex(job)

    def _take_out(self, bucket: Bucket) -> None:
        self._set_rank(self.demand_of.pop(bucket), bucket, None)

    def _set_rank(self, demand: Demand, bucket: Bucket, rank: Rank | None) -> None:
        _remove(self.by_pin, demand.pin, demand)
        for name, _, _ in demand.counters:
            _remove(self.by_counter, name, demand)
        demand.set_rank(bucket, rank)
        if demand.buckets:
            self._index(demand)
            return
        del self.demands[demand.key]
        if demand.reserved is not None:
            self.changed = True

    def _index(self, demand: Demand) -> None:
        insort(self.by_pin.setdefault(demand.pin, []), demand, key=_RANK)
        for name, _, _ in demand.counters:
            insort(self.by_counter.setdefault(name, []), demand, key=_RANK)

    def demands_for(self, node: Node) -> Iterable[Demand]:
        """Most urgent first. Any change to the queue spoils the rest."""
        lists = [self.by_pin[pin] for pin in ("", *node.labels) if pin in self.by_pin]
        return lists[0] if len(lists) == 1 else merge(*lists, key=_RANK)

    def startable_tasks(self) -> Iterator[tuple[Family, int, bool]]:
        """Queued tasks that their jobs let start: a family, how many, and whether each needs a node to itself."""
        for bucket in self.demand_of:
            if (allowed := bucket.allowance()) and bucket.head() is not None:
                count = len(bucket.tasks) + (len(bucket.family.unexpanded) if bucket.has_array else 0)
                yield bucket.family, min(count, allowed), bucket.alone

    def foremost_families(self) -> Iterator[Family]:
        """The most urgent family of each demand."""
        return (demand.first.family for demand in self.demands.values())
