"""What the user gets of each task, in the right order: its output, its row in the log, its results."""

import os
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable

from jobmesh.frontend.arguments import is_standing
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import CANCELLED, FILES, NOTES, STDERR, STDOUT, Result
from jobmesh.run.nodes import host, is_one_per_node, is_serial
from jobmesh.run.options import RunOptions
from jobmesh.run.output.joblog import JobLog, JobLogRow, status_and_signal
from jobmesh.run.output.printer import OutputWriter, Printer
from jobmesh.run.output.results import open_results
from jobmesh.run.task_sender import TaskSender
from jobmesh.run.tasks import RunTask, TaskMaker, with_slot

Tagger = Callable[[RunTask, bytes], bytes]  # from a task and its slot


def tagger(options: RunOptions, maker: TaskMaker) -> Tagger | None:
    if options.tagstring is not None:
        template = maker.template(options.tagstring)
        return lambda task, slot: template.fill(task.values, task.seq, slot)
    if options.tag and options.every_node:
        return lambda task, slot: os.fsencode(host(task.nodes[0]))
    return (lambda task, slot: b" ".join(task.values)) if options.tag else None


class TaskReporter:
    def __init__(
        self, options: RunOptions, maker: TaskMaker, sender: TaskSender, writer: OutputWriter, one_slot: bool = False
    ) -> None:
        """Opens the log and the results. `one_slot` is for a standing controller that has no more."""
        self.drop_cancelled = False  # whether the output of a task that was stopped is left out
        self._sender, self.writer, self._stager = sender, writer, sender.stager
        tag = tagger(options, maker)
        self._results = open_results(options, maker, writer) if options.results else None
        self._log = JobLog(options.joblog, bool(options.resume) or options.appends_to_log) if options.joblog else None
        self._recording = bool(self._log or self._results)
        grouping = "task" if self._results else options.grouping
        self._printer = Printer(writer, grouping, tag and (lambda n: tag(sender.tasks[n], self._slots.get(n, b""))))
        # -j1 keeps the order on a standing controller too, since the user may not know that it has several nodes.
        implied = options.every_node or (is_standing(options) and is_one_per_node(options))
        in_order = options.keep_order or (implied and grouping == "task")
        # On one slot, the end of a task's long output may still be on its way when the next task's arrives.
        self._serial = one_slot or is_serial(options)
        in_order = (in_order and grouping != "none") or self._serial
        self._order = sender.order = deque[int]() if in_order else None
        self._waiting: dict[int, Result] = {}  # tasks that have ended, until it is their turn to be shown
        self._slots: dict[int, bytes] = {}
        self._received: dict[int, int] = {}
        self._verbose = options.verbose
        self._announced: dict[int, bool] = {}  # for --verbose, of the tasks that have started
        sender.tell_slots = (
            ((self._recording or self._verbose) and maker.command.needs_slot)
            or (self._results is not None and self._results.needs_slot)
            or (options.tagstring is not None and maker.template(options.tagstring).needs_slot)
        )

    def started(self, tasks: Iterable[int]) -> None:
        for task in tasks if self._verbose else ():
            self._announced.setdefault(task, False)
            self._announce(task)

    def _announce(self, task: int, has_ended: bool = False) -> None:
        """On one slot the start of a task may be heard of before the end of the last one, and is told after that."""
        is_due = not self._sender.tell_slots or task in self._slots
        is_due &= not (self._serial and self._order and self._order[0] != task)
        if self._announced.get(task) is False and (is_due or has_ended):
            self._announced[task] = True
            self.writer.write(STDERR, with_slot(self._sender.tasks[task].line, self._slots.get(task, b"0")) + b"\n")

    def output(self, output: Output) -> None:
        task = output.task
        if output.stream == NOTES:
            # The slot must be a number: it goes into the names of files, and into the log's commands.
            self._slots[task] = output.data if output.data.isdigit() and len(output.data) < 20 else b"0"
            self._announce(task)
            if self._may_show(task):
                self._printer.catch_up(task)
            return
        if output.stream == FILES and self._stager:
            self._stager.received(output)
            return
        if self._recording and output.stream == STDOUT:
            self._received[task] = output.offset + len(output.data)
        self._printer.add(output, self._may_show(task))

    def _may_show(self, task: int) -> bool:
        return (not self._order or self._order[0] == task) and (not self._sender.tell_slots or task in self._slots)

    def restarted(self, task: int, reason: str) -> None:
        if self._verbose:
            self._announced.setdefault(task, False)
            self._announce(task, has_ended=True)
        self._forget_attempt(task)
        if self._stager:
            self._stager.restarted(task)
        if self._printer.void(task):
            seq = self._sender.tasks[task].seq
            self.writer.say(f"task {seq} starts again, and its output so far is void: {reason}")

    def reopen(self, number: int) -> None:
        """For a task that has failed, and runs again. If its turn has passed, it goes next."""
        if self._stager:
            self._stager.reopen(number)
        if self._waiting.pop(number, None):
            self._printer.void(number)
        elif self._order is not None:
            insort(self._order, number, lo=min(1, len(self._order)))
        self._forget_attempt(number)

    def _forget_attempt(self, task: int) -> None:
        for noted in (self._slots, self._received, self._announced):
            noted.pop(task, None)

    def collect(self, result: Result) -> Result:
        """Puts the files that came back in place. If that fails, so has the task."""
        if not self._stager:
            return result
        for counts, size in zip((self._sender.sent, self._received), self._stager.traffic(result.task), strict=True):
            counts[result.task] = counts.get(result.task, 0) + size
        return self._stager.ended(result)

    def ended(self, result: Result) -> None:
        order = self._order
        if self._verbose and result.started:
            self.started([result.task])
        if self._recording and (size := self._printer.grouper.overflow_size(result.task)):
            self._received[result.task] += size
        if order is None:
            self._deliver(result)
        elif order[0] != result.task:
            self._waiting[result.task] = result
            self._printer.grouper.set_aside(result.task)
        else:
            order.popleft()
            self._deliver(result)
            while order and order[0] in self._waiting:
                self._deliver(self._waiting.pop(order.popleft()))
            if order and self._may_show(order[0]):
                self._announce(order[0])
                self._printer.catch_up(order[0])

    def _deliver(self, result: Result) -> None:
        number = result.task
        task = self._sender.tasks[number]
        if self._verbose:
            self._announce(number, has_ended=True)
        if result.outcome == CANCELLED:  # It is not recorded, so that a resumed run does it again.
            if self.drop_cancelled or self._results:
                self._printer.void(number)
        elif self._recording:
            self._record(task, result)
        self._printer.finish(number)
        if result.reason and result.outcome != CANCELLED:
            where = f" on {result.node}" if result.node else ""
            self.writer.say(f"task {task.seq}{where}: {result.reason}")
        del self._sender.tasks[number]
        for noted in (self._slots, self._received, self._announced, self._sender.sent):
            if noted:
                noted.pop(number, None)

    def _record(self, task: RunTask, result: Result) -> None:
        number, slot = result.task, self._slots.get(result.task, b"0")
        record = JobLogRow(
            task.seq,
            os.fsencode(host(result.node)),
            result.started,
            result.seconds,
            self._sender.sent.get(number, 0),
            self._received.get(number, 0),
            *status_and_signal(result),
            with_slot(task.line, slot),
        )
        if self._results is not None:
            self._results.add(task, slot, record, self._printer.grouper.take(number))
        if self._log is not None:
            self._log.add(record)

    def flush(self) -> None:
        self.writer.flush()
        if self._log is not None:
            self._log.flush()

    def close(self) -> None:
        """Gives up waiting for tasks that were added too late to get a result."""
        for number in sorted(self._waiting):
            self._deliver(self._waiting.pop(number))
        self.flush()
