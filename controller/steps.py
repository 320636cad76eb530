"""Checks a job's steps before they are stored: one that cannot be applied would fail again at every restart."""

from collections.abc import Iterable
from itertools import chain
from operator import itemgetter, lt

from jobmesh.controller.model import Job
from jobmesh.protocols import orders as o
from jobmesh.protocols.codec import Message
from jobmesh.protocols.tasks import MAX_ARRAY_TASKS, JobSpec, Profile

_NUMBER, _PROFILE = itemgetter(0), itemgetter(1)
_MOST_TASK = 2**62 - 1


class StepCheck:
    def __init__(self, opened: bool, restored: Job | None) -> None:
        self._opened = opened
        self._profiles = set(restored.families if restored else ())
        self._array_profiles = {n for n, family in restored.families.items() if family.unborn} if restored else set()
        self._last_task = max(restored.tasks, default=-1) if restored else -1
        self._blob_sizes: dict[int, int] | None = None if restored else {}

    def fault(self, step: Message) -> str:
        """Why the step cannot follow the earlier ones, if it cannot."""
        if isinstance(step, o.Open) == self._opened:
            return "a job is opened once, by its first step"
        self._opened = True
        if isinstance(step, o.Add):
            numbers = list(map(_NUMBER, step.tasks))
            return self._undefined(map(_PROFILE, step.tasks)) or self._out_of_order(numbers)
        if isinstance(step, o.AddArray):
            return self._undefined([step.profile]) or self._array_fault(step)
        if isinstance(step, o.Define):
            if step.number in self._profiles:
                return f"profile {step.number} is defined twice"
            self._profiles.add(step.number)
            return Profile(*step.profile).fault
        if isinstance(step, o.Put) and self._blob_sizes is not None:
            if step.offset != self._blob_sizes.get(step.blob, 0):
                return f"blob {step.blob} does not continue at the byte where it stopped"
            self._blob_sizes[step.blob] = step.offset + len(step.data)
        elif isinstance(step, o.Drop) and self._blob_sizes is not None:
            self._blob_sizes.pop(step.blob, None)
        elif isinstance(step, o.Open):
            spec = JobSpec(*step.spec)
            if min(spec.limit, spec.limit_per_node, spec.delay) < 0:
                return "a job's limits and its delay cannot be negative"
        return ""

    def _undefined(self, profiles: Iterable[int]) -> str:
        unknown = set(profiles) - self._profiles
        return f"profile {min(unknown)} is not defined" if unknown else ""

    def _out_of_order(self, numbers: list[int]) -> str:
        if not all(map(lt, [self._last_task, *numbers], [*numbers, _MOST_TASK])):
            return f"the numbers of a job's tasks must rise, from 0 to below {_MOST_TASK}"
        self._last_task = numbers[-1] if numbers else self._last_task
        return ""

    def _array_fault(self, step: o.AddArray) -> str:
        if step.profile in self._array_profiles:
            return f"profile {step.profile} has an array already"
        self._array_profiles.add(step.profile)
        if any(start < 0 or stride < 1 for start, _, stride in step.ranges):
            return "an array's ranges must rise from 0 or more"
        ranges = [numbers for row in step.ranges if (numbers := range(*row))]
        if (count := sum(map(len, ranges))) > MAX_ARRAY_TASKS:
            return f"an array of {count:,} tasks is past the limit of {MAX_ARRAY_TASKS:,}"
        return self._out_of_order(list(chain.from_iterable(sorted({r[0], r[-1]}) for r in ranges)))
