"""What a job's tasks are, read back from its steps at the cost of those that are asked for."""

import heapq
import os
import re
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from jobmesh.controller.core.task_numbers import Numbers
from jobmesh.controller.storage.database import Database, text
from jobmesh.protocols.messages.tasks import Command, Profile, TaskRow

LONGEST_COMMAND = 4096
_NUMBER = itemgetter(0)


class Rule(NamedTuple):
    label: str
    kind: str
    step: int


class Definitions:
    """For one query, on the journal's thread."""

    def __init__(self, database: Database, job: int) -> None:
        self._sql, self._unpack, self._job = database.sql, database.unpack_step, job
        self._rules: dict[int, Rule] = {}
        self._step_tasks: Sequence[TaskRow] = ()  # of the step that was read last
        query = "SELECT array_step FROM rules WHERE job = ? AND array_step IS NOT NULL"
        arrays = [self._step(number) for (number,) in self._sql.execute(query, [job]).fetchall()]
        self._arrays = [(Numbers(step.ranges), step) for step in arrays]

    def _step(self, number: int) -> Any:
        query = "SELECT step FROM steps WHERE job = ? AND number = ?"
        return self._unpack(self._sql.execute(query, [self._job, number]).fetchone()[0])

    def rule(self, profile: int) -> Rule:
        if profile not in self._rules:
            query = "SELECT label, kind, step FROM rules WHERE job = ? AND profile = ?"
            label, kind, step = self._sql.execute(query, [self._job, profile]).fetchone()
            self._rules[profile] = Rule(text(label), kind, step)
        return self._rules[profile]

    def profile(self, profile: int) -> Profile:
        return Profile(*self._step(self.rule(profile).step).profile)

    def _listed_near(self, number: int, before: bool) -> Sequence[TaskRow]:
        """The tasks of the last step that begins at or before `number`, or of the first that begins after it."""
        where = "first_task <= ? ORDER BY first_task DESC" if before else "first_task > ? ORDER BY first_task"
        row = self._sql.execute(f"SELECT step FROM steps WHERE job = ? AND {where} LIMIT 1", [self._job, number])
        return next((self._unpack(step)[0] for (step,) in row), ())

    def listed(self, first: int) -> Iterator[TaskRow]:
        """Those that belong to no array, from the one numbered `first`."""
        tasks = self._listed_near(first, before=True)
        yield from tasks[bisect_left(tasks, first, key=_NUMBER) :]
        while tasks := self._listed_near(tasks[0][0] if tasks else first, before=False):
            yield from tasks

    def upward_of(self, first: int) -> Iterator[TaskRow]:
        arrays = [_array_tasks(numbers, step, first) for numbers, step in self._arrays]
        return heapq.merge(self.listed(first), *arrays)

    def get(self, number: int) -> TaskRow | None:
        for numbers, step in self._arrays:
            if number in numbers:
                return number, step.profile, step.payload, (), ()
        tasks = self._step_tasks
        if not (tasks and tasks[0][0] <= number <= tasks[-1][0]):
            tasks = self._step_tasks = self._listed_near(number, before=True)
        at = bisect_left(tasks, number, key=_NUMBER)
        return tasks[at] if at < len(tasks) and tasks[at][0] == number else None

    def describe(self, task: TaskRow) -> str:
        rule = self.rule(task[1])
        if rule.kind != "command":
            return rule.label or "a Python call"
        command = Command.unpack(task[2])
        return command.title[:LONGEST_COMMAND] or spell(command.line, LONGEST_COMMAND)


def _array_tasks(numbers: Numbers, step: Any, first: int) -> Iterator[TaskRow]:
    return ((number, step.profile, step.payload, (), ()) for number in heapq.merge(*numbers.upward_of(first)))


def spell(line: bytes | Sequence[bytes], most: int = LONGEST_COMMAND, **known: Any) -> str:
    """A command line or path as text. A blank whose value is not known is shown as a variable."""
    shown = os.fsdecode(line[:most]) if isinstance(line, bytes) else shlex.join(map(os.fsdecode, line))
    shown = re.sub(r"\0\d+:\d+\0", "(a file sent with the job)", shown[:most])

    def fill(blank: re.Match[str]) -> str:
        value = known.get(blank[1])
        return f"${{{blank[1]}}}" if value in (None, "") else str(value).zfill(int(blank[2]))

    return re.sub(r"\0(\w+):(\d+)\0", fill, shown)
