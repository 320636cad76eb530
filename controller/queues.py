"""Ready tasks, indexed so that no event has to look at more of them than it places.

A line holds tasks that are alike. A shape holds the lines that ask the same of a node. There are few
shapes, however many tasks wait, and one that is pinned is seen by its own node alone.
"""

import heapq
from collections import deque
from collections.abc import Iterable

from jobmesh.controller.model import RUNNING, Family, Job, Node, Past, Task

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

    def head(self) -> int | None:
        """The next task's number."""
        tasks = self.tasks
        while tasks:
            if tasks[0].line is self:
                return tasks[0].number
            tasks.popleft()
        family = self.family
        return family.unborn.first() if self.main and family.unborn and not family.array_held else None

    def length(self) -> int:
        """About how many tasks it holds."""
        family = self.family
        return len(self.tasks) + (family.unborn.first_run() if self.main and not family.array_held else 0)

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
    family.unborn.discard(number)
    task = family.job.tasks[number] = Task(family, number, family.array_payload, ())
    return task


class Shape:
    def __init__(self, key: tuple[object, ...], line: Line, job: Job | None) -> None:
        self.key, self.profile, self.avoid, self.alone = key, line.family.profile, line.avoid, line.alone
        self.job = job  # if what it asks of a node depends on the job
        self.lines: list[tuple[int, int, int, Line]] = []  # a heap, by job and first task
        self.reserved: Node | None = None
        self.checked = -1  # the version of the roster against which it was last found to fit or not

    def rank(self) -> tuple[int, int, int]:
        job, number, _, _ = self.lines[0]
        return -self.profile.priority, job, number


class ReadyQueue:
    def __init__(self) -> None:
        self.shapes: dict[tuple[object, ...], Shape] = {}
        self.news = False  # there is work that the nodes with room have not been offered
        self._time_limits_matter = False
        self._by_pin: dict[str, dict[Shape, None]] = {}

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
            profile.priority,
            profile.cpus,
            profile.memory,
            profile.resources,
            profile.nodes,
            profile.excluded,
            profile.python,
            self._time_limits_matter and profile.timeout,
            line.avoid,
            line.alone,
            particular,
        )
        shape = self.shapes.get(key)
        if shape is None:
            shape = self.shapes[key] = Shape(key, line, particular)
            self._by_pin.setdefault(_pin(shape), {})[shape] = None
        shape.checked = -1
        heapq.heappush(shape.lines, (job.id, number + line.alone * SUSPECT_SETBACK, id(line), line))
        self.news = True

    def advance(self, shape: Shape, shelved: bool = False) -> None:
        """Called after tasks were taken from the shape's first line, or that line was shelved."""
        job, _, _, line = shape.lines[0]
        number = None if shelved else line.head()
        if number is not None:
            heapq.heapreplace(shape.lines, (job, number + line.alone * SUSPECT_SETBACK, id(line), line))
            return
        heapq.heappop(shape.lines)
        line.filed = shelved
        if not shape.lines:
            self._remove(shape)

    def refile(self, job: Job) -> None:
        """Called when the job's lines may belong to other shapes, or have been emptied."""
        lines = []
        for shape in list(self.shapes.values()):
            if mine := [entry[3] for entry in shape.lines if entry[0] == job.id]:
                lines += mine
                shape.lines = [entry for entry in shape.lines if entry[0] != job.id]
                heapq.heapify(shape.lines)
                if not shape.lines:
                    self._remove(shape)
        for line in lines:
            self.file(line)

    def tell_time_limits_apart(self, jobs: Iterable[Job]) -> None:
        """They matter only once a node has a lifetime, and a shape for each would slow every placement."""
        if not self._time_limits_matter:
            self._time_limits_matter = True
            for job in jobs:
                self.refile(job)

    def _remove(self, shape: Shape) -> None:
        del self.shapes[shape.key]
        pin = _pin(shape)
        del self._by_pin[pin][shape]
        if not self._by_pin[pin]:
            del self._by_pin[pin]
        if shape.reserved is not None:
            self.news = True

    def shapes_for(self, node: Node) -> list[Shape]:
        """Most urgent first."""
        shapes = list(self._by_pin.get("", ()))
        if len(shapes) < len(self.shapes):
            for label in node.labels:
                shapes += self._by_pin.get(label, ())
        if len(shapes) > 1:
            shapes.sort(key=Shape.rank)
        return shapes


def _pin(shape: Shape) -> str:
    return shape.profile.nodes[0] if shape.profile.pinned else ""
