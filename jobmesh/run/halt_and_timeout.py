"""The limits that are judged as a run goes: when it stops early, and which task is too slow."""

import heapq
import math
from collections.abc import Iterable

from jobmesh.protocols.messages.tasks import Result
from jobmesh.run.option_values import HaltRule
from jobmesh.run.output.joblog import status_and_signal

MOST_FAILURES_COUNTED = 101
LEAST_TIMED_TASKS = 3
LEAST_LIMIT_SECONDS = 0.5  # Below this a task's time says more about the machine than about the task.
_COUNTED = {"fail": "failed", "success": "succeeded", "done": "ended"}


class HaltCounter:
    def __init__(self, rule: HaltRule, total: int) -> None:
        """`total` is the number of tasks, if the rule is a percentage."""
        self.rule, self._total = rule, total
        self.counted = _COUNTED[rule.kind]
        self.count = max(1, math.ceil(rule.amount * total / 100) if rule.percent else int(rule.amount))
        self._seen = self._failed = 0
        self._status: int | None = None

    @property
    def reached(self) -> bool:
        return self._status is not None

    def is_last(self, result: Result) -> bool:
        """Counts the result, and returns whether it is the one that stops the run."""
        if self.reached:
            return False
        if not result.succeeded:
            self._failed += 1
        if self.rule.kind in ("done", "success" if result.succeeded else "fail"):
            self._seen += 1
        if self._seen < self.count:
            return False
        if self.rule.kind == "success":
            self._status = 0
        elif self.count == 1 and not self.rule.percent:
            status, signal = status_and_signal(result)
            self._status = status % 256 or (128 + signal if signal else 0)
        else:
            self._status = self.status()
        return True

    def uncount_failure(self) -> None:
        """A task that was counted as failed runs again."""
        self._failed -= 1
        if self.rule.kind != "success":
            self._seen -= 1

    def status(self) -> int:
        if self._status is not None:
            return self._status
        if self.rule.percent and self._total:
            return math.ceil(100 * self._failed / self._total)
        return min(self._failed, MOST_FAILURES_COUNTED)


class MedianLimit:
    """--timeout with a percentage."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._shorter: list[float] = []  # negated, so that the longest of them is on top
        self._longer: list[float] = []
        self._running: dict[int, float] = {}  # since when, oldest first

    @property
    def seconds(self) -> float:
        if len(self._shorter) + len(self._longer) < LEAST_TIMED_TASKS:
            return math.inf
        return max(LEAST_LIMIT_SECONDS, self._longer[0] * self._factor)

    def started(self, tasks: Iterable[int], now: float) -> None:
        for task in tasks:
            self._running.setdefault(task, now)

    def ended(self, task: int, succeeded_in: float | None) -> None:
        self._running.pop(task, None)
        if succeeded_in is not None:
            heapq.heappush(self._longer, -heapq.heappushpop(self._shorter, -succeeded_in))
            if len(self._longer) > len(self._shorter) + 1:
                heapq.heappush(self._shorter, -heapq.heappop(self._longer))

    def time_left(self, now: float) -> float:
        return max(0.0, next(iter(self._running.values()), math.inf) + self.seconds - now)

    def take_overdue(self, now: float) -> list[int]:
        """The tasks that look overdue from here. This clock counts time spent suspended too, so their nodes decide.

        Each is given again after as long, in case the request to stop it is lost with a link.
        """
        overdue = []
        while not self.time_left(now):
            overdue.append(next(iter(self._running)))
            del self._running[overdue[-1]]
            self._running[overdue[-1]] = now
        return overdue
