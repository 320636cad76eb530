"""Ready tasks, indexed so that no event has to look at more of them than it places.

A line holds tasks that are alike. A shape holds the lines that ask the same of a node. Shapes are kept in order of
urgency, and one that is pinned is seen by its own node alone.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from heapq import heapify, heappop, heappush, merge
from operator import attrgetter

from jobmesh.controller.core.model import RUNNING, Family, Job, Node, Past, Task

LOSSES_BEFORE_RUNNING_ALONE = 2
# A suspect's last chance comes this many tasks later, when whatever else is killing nodes may be over.
SUSPECT_SETBACK = 1000


class Line:
    def __init__(self, family: Family, avoid: frozenset[str], alone: bool, parkable: bool, displaced: bool) -> None:
        self.family, self.avoid, self.alone, self.parkable = family, avoid, alone, parkable
        self.displaced = displaced  # its tasks are still on nodes that have been silent too long
        self.tasks: deque[Task] = deque()  # an entry counts only while the task's `line` is this one
        self.main = False  # the one that array tasks are born into
        self.filed = False  # in a shape, or shelved
        self.shape: Shape | None = None

    def head(self) -> int | None:
        """The next task's number."""
        tasks = self.tasks
        while tasks:
            if tasks[0].line is self:
                return tasks[0].number
            tasks.popleft()
        family = self.family
        return family.unexpanded.first() if self.main and family.unexpanded and not family.array_held else None

    def length(self) -> int:
        """About how many tasks it holds."""
        family = self.family
        return len(self.tasks) + (family.unexpanded.first_run() if self.main and not family.array_held else 0)

    def pop(self) -> Task | None:
        number = self.head()
        if number is None:
            return None
        if not self.tasks:
            return bear(self.family, number)
        task = self.tasks.popleft()
        task.line = None
        return task


def bear(family: Family, number: int) -> Task:
    """Gives an array task its object."""
    family.unexpanded.discard(number)
    task = family.job.tasks[number] = Task(family, number, family.array_payload, ())
    return task


Rank = tuple[int, int, int, int, Line]  # minus the priority, the job, the next task, and a tie-breaker
_RANK = attrgetter("rank")


def _rank(line: Line, number: int) -> Rank:
    family = line.family
    return -family.profile.priority, family.job.id, number + line.alone * SUSPECT_SETBACK, id(line), line


class Shape:
    def __init__(self, key: tuple[object, ...], rank: Rank, job: Job | None) -> None:
        line = rank[-1]
        self.key, self.profile, self.avoid, self.alone = key, line.family.profile, line.avoid, line.alone
        self.job = job  # if what it asks of a node depends on the job
        self.pin = self.profile.nodes[0] if self.profile.pinned else ""
        # A displaced task holds its place under each limit, and hands it to its next attempt.
        self.counters = () if line.displaced else self.profile.counters
        self.reserved: Node | None = None
        self.lines = {line: rank}
        self.rank = rank  # of its most urgent line
        self._heap = [rank]  # an entry counts only while it is the one in `lines`

    @property
    def first(self) -> Line:
        return self.rank[-1]

    def set_rank(self, line: Line, rank: Rank | None) -> None:
        """None takes the line out."""
        lines, heap = self.lines, self._heap
        if rank is None:
            del lines[line]
        else:
            lines[line] = rank
            heappush(heap, rank)
        if len(heap) > 2 * len(lines) + 8:
            heap[:] = lines.values()
            heapify(heap)
        while heap and lines.get(heap[0][-1]) is not heap[0]:
            heappop(heap)
        if heap:
            self.rank = heap[0]


def _remove(index: dict[str, list[Shape]], key: str, shape: Shape) -> None:
    ordered = index[key]
    del ordered[bisect_left(ordered, shape.rank, key=_RANK)]
    if not ordered:
        del index[key]


class ReadyQueue:
    def __init__(self) -> None:
        self.shapes: dict[tuple[object, ...], Shape] = {}
        self.news = False  # there is work that the nodes with room have not been offered
        self.arrivals: list[Line] = []  # of which nobody has yet asked whether any node could run them
        self._time_limits_matter = False
        self.by_pin: dict[str, list[Shape]] = {}  # most urgent first
        self.by_counter: dict[str, list[Shape]] = {}  # likewise

    def push(self, task: Task, front: bool = False) -> None:
        family, past = task.family, task.past
        if past is None and task.node is None:
            line = family.lines.get(None) or self.main_line(family)
        else:
            past = past or Past()
            # One that still has a node will be charged with losing it, if it is taken from this line.
            alone = len(past.lost_with) + (task.state is RUNNING) >= LOSSES_BEFORE_RUNNING_ALONE
            # One that was parked on a lost node may be what took it down, so its next start must be seen.
            parkable = not past.moved_from and task.node is None
            key = frozenset(past.failed_on), alone, parkable, task.node is not None
            line = family.lines.get(key) or family.lines.setdefault(key, Line(family, *key))
        task.line = line
        if front:
            line.tasks.appendleft(task)
        else:
            line.tasks.append(task)
        if not line.filed:
            self.file(line)

    def main_line(self, family: Family) -> Line:
        if None not in family.lines:
            family.lines[None] = Line(family, frozenset(), alone=False, parkable=True, displaced=False)
            family.lines[None].main = True
        return family.lines[None]

    def file(self, line: Line) -> None:
        number = line.head()
        line.filed = number is not None
        if number is None:
            return
        job, profile = line.family.job, line.family.profile
        particular = job if job.benched or job.spec.limit_per_node else None
        key = (
            profile.cpus,
            profile.memory,
            profile.resources,
            not line.displaced and profile.counters,
            profile.nodes,
            profile.excluded,
            profile.python,
            self._time_limits_matter and profile.timeout,
            line.avoid,
            line.alone,
            particular,
        )
        if shape := self.shapes.get(key):
            self._set_rank(shape, line, _rank(line, number))
        else:
            shape = self.shapes[key] = Shape(key, _rank(line, number), particular)
            self._index(shape)
        line.shape = shape
        self.arrivals.append(line)
        self.news = True

    def advance(self, line: Line) -> None:
        """Called after tasks were taken from the line."""
        if line.shape is not None:
            if (number := line.head()) is None:
                self.shelve(line)
                line.filed = False
            else:
                self._set_rank(line.shape, line, _rank(line, number))

    def shelve(self, line: Line) -> None:
        """Takes the line out, until the caller files it again."""
        assert line.shape is not None
        self._set_rank(line.shape, line, None)
        line.shape = None

    def refile(self, job: Job) -> None:
        """Called when the job's lines may belong to other shapes, or have been emptied."""
        for family in job.families.values():
            for line in family.lines.values():
                if line.shape is not None:
                    self.shelve(line)
                    self.file(line)

    def tell_time_limits_apart(self, jobs: Iterable[Job]) -> None:
        """They matter only once a node has a lifetime, and a shape for each would slow every placement."""
        if not self._time_limits_matter:
            self._time_limits_matter = True
            for job in jobs:
                self.refile(job)

    def _set_rank(self, shape: Shape, line: Line, rank: Rank | None) -> None:
        _remove(self.by_pin, shape.pin, shape)
        for name, _, _ in shape.counters:
            _remove(self.by_counter, name, shape)
        shape.set_rank(line, rank)
        if shape.lines:
            self._index(shape)
            return
        del self.shapes[shape.key]
        if shape.reserved is not None:
            self.news = True

    def _index(self, shape: Shape) -> None:
        insort(self.by_pin.setdefault(shape.pin, []), shape, key=_RANK)
        for name, _, _ in shape.counters:
            insort(self.by_counter.setdefault(name, []), shape, key=_RANK)

    def shapes_for(self, node: Node) -> Iterable[Shape]:
        """Most urgent first. Any change to the queue spoils the rest."""
        lists = [self.by_pin[pin] for pin in ("", *node.labels) if pin in self.by_pin]
        return lists[0] if len(lists) == 1 else merge(*lists, key=_RANK)
