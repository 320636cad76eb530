"""Checks a job's edits before they are stored: one that cannot be applied would fail again at every restart."""

from collections.abc import Iterable, Sequence, Sized
from itertools import chain
from operator import itemgetter, lt

from jobmesh.controller.core.model import CONDITION_KINDS
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import MAX_MESSAGE_BYTES, Message
from jobmesh.protocols.messages.tasks import MAX_ARRAY_TASKS, JobSpec, Profile

_NUMBER, _PROFILE, _PAYLOAD, _BLOBS = map(itemgetter, range(4))
_MOST_TASK = 2**62 - 1
_MOST_SECONDS = 1e12
_MOST_RECOUNTED = 2**32
# So that a task fits into a message, behind a full batch of others. One that did not would end its node's every link.
_MOST_PAYLOAD_BYTES, _MOST_BLOBS = MAX_MESSAGE_BYTES // 2, 2**20


class EditCheck:
    def __init__(self, opened: bool, stored: Sequence[Message] = ()) -> None:
        """`stored` are the edits of a job that was rebuilt from the journal."""
        self._opened = opened
        self._profiles = {edit.number for edit in stored if isinstance(edit, c.Define)}
        self._array_profiles = {edit.profile for edit in stored if isinstance(edit, c.AddArray)}
        self._last_task = max(map(_last_task, stored), default=-1)
        self._blob_sizes: dict[int, int] | None = None if stored else {}

    def fault(self, edit: Message) -> str:
        """Why the edit cannot follow the earlier ones, if it cannot."""
        if isinstance(edit, c.Open) == self._opened:
            return "a job is opened once, by its first edit"
        self._opened = True
        if isinstance(edit, c.Add):
            numbers = list(map(_NUMBER, edit.tasks))
            size_fault = _size_fault(map(_PAYLOAD, edit.tasks), map(_BLOBS, edit.tasks))
            return self._undefined(map(_PROFILE, edit.tasks)) or size_fault or self._out_of_order(numbers)
        if isinstance(edit, c.AddArray):
            return self._undefined([edit.profile]) or _size_fault([edit.payload], ()) or self._array_fault(edit)
        if isinstance(edit, c.Define):
            if edit.number in self._profiles:
                return f"profile {edit.number} is defined twice"
            self._profiles.add(edit.number)
            return _profile_fault(edit.profile)
        if isinstance(edit, c.Recount):
            if max(map(abs, edit.changes)) > _MOST_RECOUNTED:
                return f"a count cannot change by more than {_MOST_RECOUNTED:,} at once"
            return self._undefined([edit.profile])
        if isinstance(edit, c.Put) and self._blob_sizes is not None:
            if edit.offset != self._blob_sizes.get(edit.blob, 0):
                return f"blob {edit.blob} does not continue at the byte where it stopped"
            self._blob_sizes[edit.blob] = edit.offset + len(edit.data)
        elif isinstance(edit, c.Drop) and self._blob_sizes is not None:
            self._blob_sizes.pop(edit.blob, None)
        elif isinstance(edit, c.Open):
            return _spec_fault(edit.spec)
        return ""

    def _undefined(self, profiles: Iterable[int]) -> str:
        unknown = set(profiles) - self._profiles
        return f"profile {min(unknown)} is not defined" if unknown else ""

    def _out_of_order(self, numbers: list[int]) -> str:
        if not all(map(lt, [self._last_task, *numbers], [*numbers, _MOST_TASK])):
            return f"the numbers of a job's tasks must rise, from 0 to below {_MOST_TASK}"
        self._last_task = numbers[-1] if numbers else self._last_task
        return ""

    def _array_fault(self, edit: c.AddArray) -> str:
        if edit.profile in self._array_profiles:
            return f"profile {edit.profile} has an array already"
        self._array_profiles.add(edit.profile)
        if any(start < 0 or stride < 1 for start, _, stride in edit.ranges):
            return "an array's ranges must rise from 0 or more"
        ranges = [numbers for row in edit.ranges if (numbers := range(*row))]
        if (count := sum(map(len, ranges))) > MAX_ARRAY_TASKS:
            return f"an array of {count:,} tasks is past the limit of {MAX_ARRAY_TASKS:,}"
        return self._out_of_order(list(chain.from_iterable(sorted({r[0], r[-1]}) for r in ranges)))


def _last_task(edit: Message) -> int:
    if isinstance(edit, c.AddArray):
        return max((numbers[-1] for row in edit.ranges if (numbers := range(*row))), default=-1)
    return edit.tasks[-1][0] if isinstance(edit, c.Add) and edit.tasks else -1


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
    for condition in spec.conditions:
        if condition.kind not in CONDITION_KINDS:
            return f"there is no kind of condition {condition.kind!r}"
        if abs(condition.delay) > _MOST_SECONDS:
            return f"a condition's time of {condition.delay:g} s would never come"
    return ""
