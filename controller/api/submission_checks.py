"""Checks a job's steps before they are stored: one that cannot be applied would fail again at every restart."""

from collections.abc import Iterable, Sequence, Sized
from itertools import chain
from operator import itemgetter, lt

from jobmesh.controller.core.job_conditions import KINDS
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import MAX_MESSAGE_BYTES, Message
from jobmesh.protocols.messages.tasks import MAX_ARRAY_TASKS, Condition, JobSpec, Profile

_NUMBER, _PROFILE, _PAYLOAD, _BLOBS = map(itemgetter, range(4))
_MOST_TASK = 2**62 - 1
_MOST_SECONDS = 1e12
_MOST_RECOUNTED = 2**32
# So that a task fits into a message, behind a full batch of others. One that did not would end its node's every link.
_MOST_PAYLOAD_BYTES, _MOST_BLOBS = MAX_MESSAGE_BYTES // 2, 2**20


class StepCheck:
    def __init__(self, opened: bool, stored: Sequence[Message] = ()) -> None:
        """`stored` are the steps of a job that was rebuilt from the journal."""
        self._opened = opened
        self._profiles = {step.number for step in stored if isinstance(step, c.Define)}
        self._array_profiles = {step.profile for step in stored if isinstance(step, c.AddArray)}
        self._last_task = max(map(_last_task, stored), default=-1)
        self._blob_sizes: dict[int, int] | None = None if stored else {}

    def fault(self, step: Message) -> str:
        """Why the step cannot follow the earlier ones, if it cannot."""
        if isinstance(step, c.Open) == self._opened:
            return "a job is opened once, by its first step"
        self._opened = True
        if isinstance(step, c.Add):
            numbers = list(map(_NUMBER, step.tasks))
            size_fault = _size_fault(map(_PAYLOAD, step.tasks), map(_BLOBS, step.tasks))
            return self._undefined(map(_PROFILE, step.tasks)) or size_fault or self._out_of_order(numbers)
        if isinstance(step, c.AddArray):
            return self._undefined([step.profile]) or _size_fault([step.payload], ()) or self._array_fault(step)
        if isinstance(step, c.Define):
            if step.number in self._profiles:
                return f"profile {step.number} is defined twice"
            self._profiles.add(step.number)
            return _profile_fault(Profile(*step.profile))
        if isinstance(step, c.Recount):
            if max(map(abs, step.changes)) > _MOST_RECOUNTED:
                return f"a count cannot change by more than {_MOST_RECOUNTED:,} at once"
            return self._undefined([step.profile])
        if isinstance(step, c.Put) and self._blob_sizes is not None:
            if step.offset != self._blob_sizes.get(step.blob, 0):
                return f"blob {step.blob} does not continue at the byte where it stopped"
            self._blob_sizes[step.blob] = step.offset + len(step.data)
        elif isinstance(step, c.Drop) and self._blob_sizes is not None:
            self._blob_sizes.pop(step.blob, None)
        elif isinstance(step, c.Open):
            return _spec_fault(JobSpec(*step.spec))
        return ""

    def _undefined(self, profiles: Iterable[int]) -> str:
        unknown = set(profiles) - self._profiles
        return f"profile {min(unknown)} is not defined" if unknown else ""

    def _out_of_order(self, numbers: list[int]) -> str:
        if not all(map(lt, [self._last_task, *numbers], [*numbers, _MOST_TASK])):
            return f"the numbers of a job's tasks must rise, from 0 to below {_MOST_TASK}"
        self._last_task = numbers[-1] if numbers else self._last_task
        return ""

    def _array_fault(self, step: c.AddArray) -> str:
        if step.profile in self._array_profiles:
            return f"profile {step.profile} has an array already"
        self._array_profiles.add(step.profile)
        if any(start < 0 or stride < 1 for start, _, stride in step.ranges):
            return "an array's ranges must rise from 0 or more"
        ranges = [numbers for row in step.ranges if (numbers := range(*row))]
        if (count := sum(map(len, ranges))) > MAX_ARRAY_TASKS:
            return f"an array of {count:,} tasks is past the limit of {MAX_ARRAY_TASKS:,}"
        return self._out_of_order(list(chain.from_iterable(sorted({r[0], r[-1]}) for r in ranges)))


def _last_task(step: Message) -> int:
    if isinstance(step, c.AddArray):
        return max((numbers[-1] for row in step.ranges if (numbers := range(*row))), default=-1)
    return step.tasks[-1][0] if isinstance(step, c.Add) and step.tasks else -1


def _size_fault(payloads: Iterable[Sized], blobs: Iterable[Sized]) -> str:
    if max(map(len, payloads), default=0) > _MOST_PAYLOAD_BYTES or max(map(len, blobs), default=0) > _MOST_BLOBS:
        return f"a task may hold {_MOST_PAYLOAD_BYTES >> 20} MiB itself, and name {_MOST_BLOBS:,} blobs"
    return ""


def _profile_fault(profile: Profile) -> str:
    if profile.kind not in ("command", "call"):
        return f"there is no kind of task {profile.kind!r}"
    return profile.fault


def _spec_fault(spec: JobSpec) -> str:
    if min(spec.limit, spec.limit_per_node, spec.delay) < 0:
        return "a job's limits and its delay cannot be negative"
    if spec.hold_after and spec.hold_after[0] not in ("succeeded", "failed", "ended"):
        return f"a job cannot be held after tasks have {spec.hold_after[0]!r}"
    for condition in (Condition(*row) for row in spec.conditions):
        if condition.kind not in KINDS:
            return f"there is no kind of condition {condition.kind!r}"
        if abs(condition.delay) > _MOST_SECONDS:
            return f"a condition's time of {condition.delay:g} s would never come"
    return ""
