"""Holds a job back until other jobs have started, ended, succeeded or failed."""

from collections.abc import Iterable, Sequence

from jobmesh.controller.model import NEVER, Job
from jobmesh.controller.queues import bear
from jobmesh.controller.scheduler import Scheduler
from jobmesh.protocols.tasks import CANCELLED, Condition, Result

# Jobs that finished while a submission was on its way. Older ones are read from the journal with it.
REMEMBERED_JOBS = 1000
_VERBS = {"succeeded": "succeed", "failed": "fail", "ended": "end", "started": "start", "each": "succeed"}


class Conditions:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.finished: dict[int, Job] = {}
        self._pending: dict[Job, list[tuple[Condition, Job | None]]] = {}
        self._pairs: dict[Job, list[Job]] = {}  # arrays that wait task by task, and what for
        self._watchers: dict[Job, dict[Job, None]] = {}
        self._timed: dict[Job, None] = {}
        self.wake_at = NEVER
        self._now = 0.0
        scheduler.on_changed = self._changed

    def remember(self, job: Job) -> None:
        self.finished[job.id] = job

    def tick(self, now: float) -> None:
        self._now = now
        if now >= self.wake_at:
            timed, self._timed, self.wake_at = self._timed, {}, NEVER
            for job in timed:
                self._review(job)

    def _changed(self, job: Job, results: Sequence[Result]) -> None:
        if job.awaits and job.sealed and job not in self._pending and job.unfinished:
            self._arm(job)
        done = job.sealed and not job.unfinished
        for watcher in list(self._watchers.get(job, ())):
            self._review(watcher)
            if job in self._pairs.get(watcher, ()):
                self._release_pairs(watcher, None if done else [result.task for result in results])
        if done:
            for index in (self._watchers, self._pending, self._pairs, self._timed):
                index.pop(job, None)
            self.remember(job.summary())
            while len(self.finished) > REMEMBERED_JOBS:
                del self.finished[next(iter(self.finished))]

    def _arm(self, job: Job) -> None:
        pending = self._pending[job] = []
        for condition in (Condition(*row) for row in job.spec.conditions):
            other = self._scheduler.jobs.get(condition.job) or self.finished.get(condition.job)
            if other is not None:
                self._watch(other, job)
            if condition.kind == "each" and other is not None and not job.spec.any_condition:
                self._pairs.setdefault(job, []).append(other)
            elif job.first_start is None:  # or else they held before the controller restarted
                pending.append((condition, other))
        if job in self._pairs:
            for family in job.families.values():
                family.array_held = True
            if any(other.unfinished < other.total or not other.unfinished for other in self._pairs[job]):
                self._release_pairs(job, None)
        self._review(job)

    def _watch(self, other: Job, watcher: Job) -> None:
        if self._scheduler.jobs.get(other.id) is other:
            self._watchers.setdefault(other, {})[watcher] = None

    def _review(self, job: Job) -> None:
        if not job.awaits or job not in self._pending:
            return
        pending = self._pending[job]
        answers = [self._holds(job, *entry) for entry in pending]
        open_ = [_describe(entry[0]) for entry, answer in zip(pending, answers, strict=True) if answer is None]
        if any(answers) if job.spec.any_condition and answers else all(answers):
            job.awaits = ""
            self._scheduler.placer.unshelve(job)
        elif not open_ if job.spec.any_condition else False in answers:
            condition, other = pending[answers.index(False)]
            cause = f"it waited for {_describe(condition)}" if other else f"there is no job {condition.job}"
            self._scheduler.cancel(job, None, 0.0, f"its dependency can never hold: {cause}")
        else:
            job.awaits = (" or " if job.spec.any_condition else " and ").join(open_)

    def _holds(self, job: Job, condition: Condition, other: Job | None) -> bool | None:
        """None while it is too early to tell."""
        if condition.kind == "namesakes":
            earlier = (j for j in reversed(self._scheduler.jobs.values()) if j.id < job.id and j.unfinished)
            namesake = next((j for j in earlier if j.spec.name == job.spec.name), None)
            if namesake is None:
                return True
            self._watch(namesake, job)
            return None
        if condition.kind == "time":
            return self._has_come(job, condition.delay)
        if other is None:
            return False
        if condition.task is None:
            ended, unsuccessful = other.sealed and not other.unfinished, bool(other.failed or other.cancelled)
        else:
            ended, unsuccessful = _has_ended(other, condition.task), _was_unsuccessful(other, condition.task)
        if condition.kind == "started":
            task = other.tasks.get(condition.task) if condition.task is not None else None
            began = other.first_start is not None and (condition.task is None or bool(task and task.attempt))
            return self._is_past(job, other, condition.delay) if began or ended else None
        if condition.kind in ("succeeded", "each") and unsuccessful:
            return False
        return (condition.kind != "failed" or unsuccessful) if ended else None

    def _is_past(self, job: Job, other: Job, delay: float) -> bool | None:
        other.first_start = other.first_start or self._scheduler.ledger.wall_time()
        return not delay or self._has_come(job, other.first_start + delay)

    def _has_come(self, job: Job, moment: float) -> bool | None:
        left = moment - self._scheduler.ledger.wall_time()
        if left <= 0:
            return True
        self._timed[job] = None
        self.wake_at = min(self.wake_at, self._now + left)
        return None

    def _release_pairs(self, job: Job, numbers: Iterable[int] | None) -> None:
        """Looks at the tasks with these numbers, or at all."""
        others, scheduler = self._pairs[job], self._scheduler
        for family in job.families.values():
            if not any(other.unfinished or other.failed or other.cancelled for other in others):
                family.array_held = False
                if not (line := scheduler.queue.main_line(family)).filed:
                    scheduler.queue.file(line)
                continue
            for number in [n for part in family.unborn.upward_of(0) for n in part] if numbers is None else numbers:
                if number not in family.unborn:
                    continue
                if failed := next((other for other in others if _was_unsuccessful(other, number)), None):
                    reason = f"its dependency can never hold: task {failed.id}_{number} did not succeed"
                    scheduler.stop([bear(family, number)], (CANCELLED, reason, 0.0))
                elif all(_has_ended(other, number) for other in others):
                    scheduler.queue.push(bear(family, number))


def _has_ended(job: Job, number: int) -> bool:
    return job.sealed and number not in job.tasks and all(number not in f.unborn for f in job.families.values())


def _was_unsuccessful(job: Job, number: int) -> bool:
    return number in job.unsuccessful or number in job.dropped


def _describe(condition: Condition) -> str:
    if condition.kind == "namesakes":
        return "earlier jobs of the same name to end"
    if condition.kind == "time":
        return "the time at which it is to begin"
    what = f"job {condition.job}" if condition.task is None else f"task {condition.job}_{condition.task}"
    later = f", and {condition.delay:g} s more" if condition.delay else ""
    return f"{what} to {_VERBS[condition.kind]}{later}"
