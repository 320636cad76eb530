"""--bar, and the row for each node that --progress and --eta add to it."""

from collections import Counter
from collections.abc import Callable, Iterable

from jobmesh.frontend.progress import Progress
from jobmesh.frontend.tables import duration, printable
from jobmesh.protocols.messages.tasks import CANCELLED, Result
from jobmesh.run.nodes import host


class RunProgress:
    def __init__(self, total: Callable[[], int], by_node: bool) -> None:
        self.bar = Progress(self._rows if by_node else None)
        self._total = total
        self._running: dict[int, str] = {}
        self._done: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}

    def started(self, node: str, tasks: Iterable[int]) -> None:
        self._running.update(dict.fromkeys(tasks, node))

    def stopped(self, task: int) -> None:
        self._running.pop(task, None)

    def ended(self, result: Result) -> None:
        self.stopped(result.task)
        if result.outcome != CANCELLED:
            self._count(result, 1)

    def reopened(self, failure: Result) -> None:
        self._count(failure, -1)

    def _count(self, result: Result, change: int) -> None:
        self.bar.done += change
        self._done[result.node] += change
        self._seconds[result.node] = self._seconds.get(result.node, 0.0) + change * result.seconds
        if not result.succeeded:
            self.bar.failed += change
            self._failed[result.node] += change

    def update(self, last: bool) -> None:
        self.bar.total = max(self._total(), self.bar.done)
        if last:
            self.bar.finish()
        else:
            self.bar.update()

    def _rows(self) -> list[str]:
        running = Counter(self._running.values())
        names = {node: printable(host(node)) for node in sorted({*running, *self._done}) if node}
        width = max(map(len, names.values()), default=0)
        rows = []
        for node, name in names.items():
            done = self._done[node]
            failed = f", {self._failed[node]} failed" if self._failed[node] else ""
            each = f", {duration(self._seconds[node] / done)} each" if done else ""
            rows.append(f"  {name:{width}}  {running[node]} running, {done} done{failed}{each}")
        return rows
