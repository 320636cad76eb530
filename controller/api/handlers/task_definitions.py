"""What a job's tasks are, read back from its edits at the cost of those that are asked for."""

import heapq
import os
import re
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeVar

from jobmesh.controller.core.saved_state import JobRow, text
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.errors import NotFound
from jobmesh.protocols.messages.client_messages import Add, AddArray, Define
from jobmesh.protocols.messages.tasks import Command, Profile, TaskRow
from jobmesh.protocols.messages.validation import read_value

LONGEST_COMMAND = 4096
_SHOWN_TYPES = tuple[bytes | Sequence[bytes], bytes | None, Sequence[tuple[int, bytes, bool]], str]
_NUMBER = itemgetter(0)
_Edit = TypeVar("_Edit")


class _ProfileRow(NamedTuple):
    label: str
    kind: str
    edit: int


class Definitions:
    """For one query, on the database's thread."""

    def __init__(self, database: Database, job: JobRow) -> None:
        self.database, self.job, self._sql = database, job, database.sql
        self._rules: dict[int, _ProfileRow] = {}
        self._recent_tasks: Sequence[TaskRow] = ()  # of the edit that was read last
        query = "SELECT array_step FROM rules WHERE job = ? AND array_step IS NOT NULL"
        arrays = [self._edit(number, AddArray) for (number,) in self._sql.execute(query, [job.id]).fetchall()]
        self._arrays = [(TaskNumbers(array.ranges), array) for array in arrays]

    def _edit(self, number: int, kind: type[_Edit]) -> _Edit:
        query = "SELECT step FROM steps WHERE job = ? AND number = ?"
        edit = self.database.unpack_edit(self._sql.execute(query, [self.job.id, number]).fetchone()[0])
        assert isinstance(edit, kind)
        return edit

    def rule(self, profile: int) -> _ProfileRow:
        if profile not in self._rules:
            query = "SELECT label, kind, step FROM rules WHERE job = ? AND profile = ?"
            label, kind, edit = self._sql.execute(query, [self.job.id, profile]).fetchone()
            self._rules[profile] = _ProfileRow(text(label), kind, edit)
        return self._rules[profile]

    def profile(self, profile: int) -> Profile:
        return self._edit(self.rule(profile).edit, Define).profile

    def _listed_near(self, number: int, before: bool) -> Sequence[TaskRow]:
        """The tasks of the last edit that begins at or before `number`, or of the first that begins after it."""
        where = "first_task <= ? ORDER BY first_task DESC" if before else "first_task > ? ORDER BY first_task"
        rows = self._sql.execute(f"SELECT number FROM steps WHERE job = ? AND {where} LIMIT 1", [self.job.id, number])
        return next((self._edit(edit, Add).tasks for (edit,) in rows), ())

    def listed(self, first: int) -> Iterator[TaskRow]:
        """Those that belong to no array, from the one numbered `first`."""
        tasks = self._listed_near(first, before=True)
        yield from tasks[bisect_left(tasks, first, key=_NUMBER) :]
        while tasks := self._listed_near(tasks[0][0] if tasks else first, before=False):
            yield from tasks

    def upward_of(self, first: int) -> Iterator[TaskRow]:
        arrays = [_array_tasks(numbers, array, first) for numbers, array in self._arrays]
        return heapq.merge(self.listed(first), *arrays)

    def get(self, number: int) -> TaskRow | None:
        for numbers, array in self._arrays:
            if number in numbers:
                return number, array.profile, array.payload, (), ()
        tasks = self._recent_tasks
        if not (tasks and tasks[0][0] <= number <= tasks[-1][0]):
            tasks = self._recent_tasks = self._listed_near(number, before=True)
        at = bisect_left(tasks, number, key=_NUMBER)
        return tasks[at] if at < len(tasks) and tasks[at][0] == number else None

    def known(self, number: int) -> TaskRow:
        if (row := self.get(number)) is None:
            raise NotFound(f"job {self.job.id} has no task {number}")
        return row

    def describe(self, task: TaskRow) -> str:
        _, profile, payload, _, _ = task
        rule = self.rule(profile)
        if rule.kind != "command":
            return rule.label or "a Python call"
        command = shown_command(payload)
        return command.title[:LONGEST_COMMAND] or spell(command.line, {})


def shown_command(payload: bytes) -> Command:
    """Checks the parts that users are shown: a payload is the client's own, and only a node has looked into it."""
    try:
        command = Command.unpack(payload)
        read_value("command", _SHOWN_TYPES, (command.line, command.cwd, command.redirects, command.title))
    except (ValueError, TypeError):
        return Command(b"", title="(a malformed command)")
    return command


def _array_tasks(numbers: TaskNumbers, array: AddArray, first: int) -> Iterator[TaskRow]:
    return ((number, array.profile, array.payload, (), ()) for number in heapq.merge(*numbers.upward_of(first)))


def spell(line: bytes | Sequence[bytes], known: Mapping[str, str], most: int = LONGEST_COMMAND) -> str:
    """A command line or path as text. A blank whose value is not known is shown as a variable."""
    shown = os.fsdecode(line[:most]) if isinstance(line, bytes) else shlex.join(map(os.fsdecode, line))
    shown = re.sub(r"\0\d+:\d+\0", "(a file sent with the job)", shown[:most])

    def fill(blank: re.Match[str]) -> str:
        value = known.get(blank[1])
        return value.zfill(int(blank[2])) if value else f"${{{blank[1]}}}"

    return re.sub(r"\0(\w+):(\d{1,4})\0", fill, shown)
