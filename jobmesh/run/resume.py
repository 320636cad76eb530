"""Skips the tasks that a job log has, once it is sure that they are the same tasks."""

import codecs
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from jobmesh.frontend.quoting import quote
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.run.input.read_ahead import SpooledList
from jobmesh.run.output.joblog import COLUMNS
from jobmesh.run.output.printer import readable
from jobmesh.run.replacement_strings import ANY_SLOT, CommandTemplate
from jobmesh.run.tasks import RunTask, with_slot
from jobmesh.run.value_sources import MAX_LINE_BYTES

_PAGE = 1024
_ROW = re.compile(
    rb"([0-9]{1,18})\t[^\t]*\t[^\t]*\t[^\t]*\t *([0-9]{1,18})\t[^\t]*\t *(-?[0-9]{1,9})\t *([0-9]{1,9})\t(.*?)\r?\n?",
    re.DOTALL,
)
_WORDS = rb"""(?:[^\n;&|<>()'"]|'[^']*'|"'")*"""


class LoggedTask(NamedTuple):
    sent: int
    succeeded: bool
    command: bytes
    whole: bool  # False for a last row with no line end, which a crash may have cut short


class PastLog:
    """Holds only where each task's last row is, so that a log of millions takes little memory."""

    def __init__(self, path: str, must_exist: bool) -> None:
        if path == "-" or (must_exist and not os.path.exists(path)):
            raise JobmeshError(f"there is no job log {path} to go on from")
        self.path = path
        self.last = 0  # the highest number in it
        self.other_commands = 0  # skipped tasks that were run with the same values and another command
        self._pages: dict[int, array[int]] = {}
        with error_context(f"cannot read the job log {path}", OSError), suppress(FileNotFoundError):
            self._file = open(path, "rb")  # noqa: SIM115
            if not self._file.seekable():
                raise JobmeshError(f"cannot resume from {path}, which is not a file")
            self._index()
            self._size = self._file.tell()

    def _index(self) -> None:
        offset, number, is_log = 0, 0, False
        while line := self._file.readline(2 * MAX_LINE_BYTES):
            text = line.removeprefix(codecs.BOM_UTF8)
            offset, number = offset + len(line), number + 1
            if row := _ROW.fullmatch(text):
                page, within = divmod(int(row[1]), _PAGE)
                if page not in self._pages:
                    self._pages[page] = array("q", bytes(8 * _PAGE))
                self._pages[page][within] = offset - len(text) + 1
                self.last, is_log = max(self.last, int(row[1])), True
            elif text.lower().split() == [column.lower() for column in COLUMNS]:
                is_log = True
            elif text.strip() and not (is_log and re.fullmatch(rb"[0-9]+(\t[^\t]*){0,7}", text.rstrip(b"\r\n"))):
                # What is let through is a row that a crash has cut short.
                raise JobmeshError(f"line {number} of {self.path} is not a row of a job log, with tabs between columns")

    def find(self, seq: int) -> LoggedTask | None:
        page = self._pages.get(seq // _PAGE)
        if page is None or not page[seq % _PAGE]:
            return None
        self._file.seek(page[seq % _PAGE] - 1)
        # No further than the log went at first: this run appends to it.
        line = self._file.readline(min(2 * MAX_LINE_BYTES, self._size - self._file.tell()))
        row = _ROW.fullmatch(line)
        if row is None:
            raise JobmeshError(f"the job log {self.path} was changed while it was being read")
        succeeded = not int(row[3]) and not int(row[4])
        return LoggedTask(int(row[2]), succeeded, row[5].replace(b"\0", b"\n"), line.endswith(b"\n"))

    def failed_tasks(self) -> Iterator[RunTask]:
        for page in sorted(self._pages):
            for seq in range(page * _PAGE, (page + 1) * _PAGE):
                if (logged := self.find(seq)) and not logged.succeeded:
                    if not logged.whole:
                        raise JobmeshError(f"the last row of {self.path} has no line end, and may have been cut short")
                    yield RunTask(seq, (), logged.command)

    def remaining(self, tasks: Iterator[RunTask], command: CommandTemplate, failed_too: bool) -> Iterator[RunTask]:
        """Gives none until the input has been checked as far as the log goes, unless they hold blocks of stdin."""
        waiting: SpooledList[tuple[object, ...]] = SpooledList()
        seq = 0
        for task in tasks if self.last else ():
            seq, logged = task.seq, self.find(task.seq)
            if logged and (logged.succeeded or not failed_too) and (logged.whole or logged.command == task.line):
                self._compare(task, logged, command)
            elif task.stdin is None:
                waiting.append(tuple(task))
            else:
                yield task
            if seq == self.last:
                break
        if seq < self.last:
            self._refuse(f"it has a task {self.last}, and the input ends at task {seq}")
        yield from map(RunTask._make, waiting)
        yield from tasks

    def _compare(self, task: RunTask, logged: LoggedTask, command: CommandTemplate) -> None:
        if task.stdin is not None and task.stdin_size != logged.sent:
            self._refuse(f"task {task.seq} had {logged.sent} bytes of stdin, and now has {task.stdin_size}")
        if task.line == logged.command:
            return
        around_slots = ANY_SLOT.split(task.line)[::2]
        if len(around_slots) > 1 and re.fullmatch(rb"\d+".join(map(re.escape, around_slots)), logged.command):
            return
        if not _only_command_differs(task, logged.command, command):
            now = readable(with_slot(task.line, b"{%}"))
            self._refuse(f"task {task.seq} was `{readable(logged.command)}`, and is now `{now}`")
        self.other_commands += 1

    def _refuse(self, difference: str) -> NoReturn:
        raise JobmeshError(
            f"the input no longer matches the job log {self.path}: {difference}; "
            "give the same input again, or name a new log"
        )


def _only_command_differs(task: RunTask, before: bytes, command: CommandTemplate) -> bool:
    """A command is often mended before a run is resumed. The old one must hold the same values, in order."""
    pieces = command.pieces(len(task.values))
    if command.values_are_code and not b"".join(pieces).strip():
        return False
    if len(pieces) > 1 and _fits(pieces, before):
        return False  # the same command, so other values
    position = 0
    for value in task.values:
        forms = {form for each in (value, *command.inserted([value])) for form in (quote(each), each) if form}
        pattern = rb"(?<![\w./+-])(?:%s)(?![\w/+-]|\.\w)" % b"|".join(map(re.escape, forms))
        if not (found := re.compile(pattern).search(before, position)):
            return False
        position = found.end()
    return True


def _fits(pieces: list[bytes], line: bytes) -> bool:
    if len(pieces) > 4 or len(line) > 1000:  # A pattern for these could take very long to fail.
        return line.startswith(pieces[0]) and line.endswith(pieces[-1])
    return bool(re.fullmatch(_WORDS.join(map(re.escape, pieces)), line))
