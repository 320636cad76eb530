"""Holds a job back until other jobs have started, ended, succeeded or failed.

A condition is filed under the news that could settle it, and is looked at only when that comes. So a change costs
what it settles, however many jobs wait for one, and however many one waits for.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import count, islice

from jobmesh.controller.core.job_commands import JobCommands
from jobmesh.controller.core.model import NEVER, Job, StopRequest
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.protocols.messages.tasks import CANCELLED, NEVER_HOLDS, Condition, Result

# Finished jobs are remembered for submissions that are on their way. Older ones are read from the journal with them.
REMEMBERED_SECONDS = 60.0
REMEMBERED_JOBS = 1000  # however old
MOST_DESCRIBED = 4
_AWAITED = {"succeeded": "succeed", "failed": "fail", "ended": "end", "started": "start", "each": "succeed"}


class _Wait:
    """One condition of one job."""

    def __init__(self, job: Job, condition: Condition, other: Job | None) -> None:
        self.job, self.condition, self.other = job, condition, other


class _Watch:
    """Who waits for a job that has not finished."""

    def __init__(self, job: Job) -> None:
        self.stage, self.dropped = _stage(job), job.dropped
        self.for_job: list[_Wait] = []
        self.for_start: list[_Wait] = []  # of one task
        self.for_end: dict[int, list[_Wait]] = {}  # by task
        self.paired: list[Job] = []  # arrays that wait task by task


class JobConditions:
    def __init__(self, scheduler: Scheduler, jobs: JobCommands) -> None:
        self._scheduler, self._jobs = scheduler, jobs
        self.finished: dict[int, Job] = {}  # their summaries
        self._stale: list[Job] = []  # to be forgotten at the next sweep
        self._open: dict[Job, dict[_Wait, None]] = {}  # the conditions that are not settled, of each job that has any
        self._pairs: dict[Job, list[Job]] = {}  # what each array waits for task by task
        self._watches: dict[Job, _Watch] = {}
        self._by_name: dict[str, list[int]] = {}  # the jobs that have not finished, rising
        self._timed: list[tuple[float, int, _Wait]] = []  # a heap
        self._tie_breaker = count()
        self._now = self._sweep_at = 0.0
        jobs.on_changed = self._changed

    @property
    def wake_at(self) -> float:
        return self._timed[0][0] if self._timed else NEVER

    def forget(self, id: int) -> None:
        self.finished.pop(id, None)

    def describe(self, job: Job) -> str:
        """What a blocked job waits for."""
        unsettled = self._open.get(job, {})
        words = [_describe(wait.condition) for wait in islice(unsettled, MOST_DESCRIBED)]
        if len(unsettled) > len(words):
            words.append(f"{len(unsettled) - len(words)} more")
        return (" or " if job.spec.any_condition else " and ").join(words) or "other jobs"

    def tick(self, now: float) -> None:
        self._now, due = now, []
        while now >= self.wake_at:
            due.append(heappop(self._timed)[2])
        self._review(due)
        if now >= self._sweep_at:
            for job in self._stale:
                if self.finished.get(job.id) is job:  # or else it has been asked for since
                    del self.finished[job.id]
            self._stale = list(self.finished.values())[:-REMEMBERED_JOBS]
            self._sweep_at = now + REMEMBERED_SECONDS

    def _changed(self, job: Job, results: Sequence[Result]) -> None:
        done = job.sealed and not job.unfinished
        self._index_name(job, done)
        if job.blocked and job.sealed and job not in self._open and not done:
            self._arm(job)
        if watch := self._watches.get(job):
            self._pass_on(job, watch, [result.task for result in results])
        if done:
            for index in (self._watches, self._open, self._pairs):
                index.pop(job, None)
            self.finished[job.id] = job.summary()

    def _index_name(self, job: Job, done: bool) -> None:
        ids = self._by_name.setdefault(job.spec.name, [])
        at = bisect_left(ids, job.id)
        is_listed = at < len(ids) and ids[at] == job.id
        if done and is_listed:
            del ids[at]
        elif not (done or is_listed):
            ids.insert(at, job.id)
        if not ids:
            del self._by_name[job.spec.name]

    def _pass_on(self, job: Job, watch: _Watch, ended: list[int]) -> None:
        moved_on = watch.stage != _stage(job) or not job.unfinished
        has_dropped = watch.dropped is not job.dropped
        watch.stage, watch.dropped = _stage(job), job.dropped
        waits, watch.for_start = watch.for_start, []
        if moved_on:
            waits += watch.for_job
            watch.for_job = []
        for number in list(watch.for_end) if moved_on or has_dropped else ended:
            waits += watch.for_end.pop(number, ())
        self._review(waits)
        for array in watch.paired:
            if array in self._pairs:
                self._release_pairs(array, ended, has_dropped)

    def _arm(self, job: Job) -> None:
        waits = self._open[job] = {}
        for condition in job.spec.conditions:
            other = self._scheduler.jobs.get(condition.job) or self.finished.get(condition.job)
            if condition.kind == "each" and other is not None and not job.spec.any_condition:
                self._pairs.setdefault(job, []).append(other)
                self._watch(other).paired.append(job)
            elif job.first_start is None:  # or else they held before the controller restarted
                waits[_Wait(job, condition, other)] = None
        if others := self._pairs.get(job):
            for family in job.families.values():
                family.array_held = True
            numbers = (number for other in others for number in _with_expanded_counterpart(job, other))
            self._release_pairs(job, numbers, some_were_dropped=True)
        if waits:
            self._review(list(waits))
        else:
            self._unblock(job)

    def _watch(self, job: Job) -> _Watch:
        if job not in self._watches and self._scheduler.jobs.get(job.id) is job:
            self._watches[job] = _Watch(job)
        return self._watches.get(job) or _Watch(job)  # A finished job has no more news.

    def _review(self, waits: Iterable[_Wait]) -> None:
        """Each is settled, or filed anew."""
        for wait in waits:
            job, unsettled = wait.job, self._open.get(wait.job, {})
            if wait not in unsettled or (holds := self._holds(wait)) is None:
                continue
            del unsettled[wait]
            if holds == job.spec.any_condition or not unsettled:
                unsettled.clear()
                if holds:
                    self._unblock(job)
                else:
                    self._cancel(wait)

    def _unblock(self, job: Job) -> None:
        job.blocked = False
        self._scheduler.queue.unthrottle(job)

    def _cancel(self, wait: _Wait) -> None:
        cause = f"it waited for {_describe(wait.condition)}" if wait.other else f"there is no job {wait.condition.job}"
        self._jobs.cancel(wait.job, None, 0.0, f"{NEVER_HOLDS}: {cause}")

    def _holds(self, wait: _Wait) -> bool | None:
        """None while it is too early to tell."""
        (kind, _, number, delay), other = wait.condition, wait.other
        if kind == "namesakes":
            return self._has_no_namesake(wait)
        if kind == "time":
            return self._has_come(wait, delay)
        if other is None:
            return False
        if number is None:
            began, unsuccessful, ended = _stage(other)
        else:
            began = number in other.tasks and other.tasks[number].attempt > 0
            unsuccessful, ended = _was_unsuccessful(other, number), _has_ended(other, number)
        if kind == "started" and (began or ended):
            other.first_start = other.first_start or self._scheduler.recorder.wall_time()
            return not delay or self._has_come(wait, other.first_start + delay)
        if kind in ("succeeded", "each") and unsuccessful:
            return False
        if ended:
            return kind != "failed" or unsuccessful
        watch = self._watch(other)
        if number is None:
            watch.for_job.append(wait)
        elif kind == "started":
            watch.for_start.append(wait)
        else:
            watch.for_end.setdefault(number, []).append(wait)
        return None

    def _has_no_namesake(self, wait: _Wait) -> bool | None:
        ids = self._by_name[wait.job.spec.name]
        if not (earlier := bisect_left(ids, wait.job.id)):
            return True
        wait.other = self._scheduler.jobs[ids[earlier - 1]]
        self._watch(wait.other).for_job.append(wait)
        return None

    def _has_come(self, wait: _Wait, moment: float) -> bool | None:
        left = moment - self._scheduler.recorder.wall_time()
        if left <= 0:
            return True
        heappush(self._timed, (self._now + left, next(self._tie_breaker), wait))
        return None

    def _release_pairs(self, job: Job, ended: Iterable[int], some_were_dropped: bool) -> None:
        """Acts on news of the tasks that the array waits for. Each of its own has a counterpart in each other job."""
        others, scheduler, cancelled_before = self._pairs[job], self._scheduler, job.cancelled
        all_ended = not any(other.unfinished for other in others)
        if some_were_dropped or all_ended:
            for numbers in (numbers for other in others for numbers in other.dropped.upward_of(0)):
                self._jobs.drop_unexpanded(job, numbers[0], numbers[-1])
        if all_ended:  # Those whose counterparts have succeeded can go as they are, with no object each.
            ended = sorted(set().union(*(other.unsuccessful for other in others)))
        for number in ended:
            family = job.family_of_unexpanded(number)
            if family is None:
                continue
            if failed := next((other for other in others if _was_unsuccessful(other, number)), None):
                reason = f"{NEVER_HOLDS}: task {failed.id}_{number} did not succeed"
                scheduler.stop([family.expand(number)], StopRequest(CANCELLED, reason, 0.0))
            elif all(_has_ended(other, number) for other in others):
                scheduler.queue.push(family.expand(number))
        if job.cancelled > cancelled_before and job.cancelled == job.total:
            job.reason = job.reason or f"{NEVER_HOLDS}: none of the tasks that it waited for succeeded"
        if all_ended:
            del self._pairs[job]
            for family in job.families.values():
                family.array_held = False
                if not family.fresh.listed:
                    scheduler.queue.add(family.fresh)


def _stage(job: Job) -> tuple[bool, bool, bool]:
    """Whether a task has started, whether one has not succeeded, and whether all have ended."""
    return job.first_start is not None, bool(job.failed or job.cancelled), job.sealed and not job.unfinished


def _with_expanded_counterpart(array: Job, other: Job) -> Iterable[int]:
    """The array's waiting tasks, without those whose counterparts are unexpanded too."""
    for family in array.families.values():
        rest = TaskNumbers(family.unexpanded.rows())
        for row in (row for theirs in other.families.values() for row in theirs.unexpanded.rows()):
            rest.cut(row[0], range(*row)[-1])
        yield from (number for row in rest.rows() for number in range(*row))


def _has_ended(job: Job, number: int) -> bool:
    return job.sealed and number not in job.tasks and job.family_of_unexpanded(number) is None


def _was_unsuccessful(job: Job, number: int) -> bool:
    return number in job.unsuccessful or number in job.dropped


def _describe(condition: Condition) -> str:
    if condition.kind == "namesakes":
        return "earlier jobs of the same name to end"
    if condition.kind == "time":
        return "the time at which it is to begin"
    what = f"job {condition.job}" if condition.task is None else f"task {condition.job}_{condition.task}"
    later = f", and {condition.delay:g} s more" if condition.delay else ""
    return f"{what} to {_AWAITED[condition.kind]}{later}"
