"""What `jobmesh run` does at each of its job's events."""

import math
import time
from typing import NamedTuple

from jobmesh.controller.client.client import Client
from jobmesh.frontend.follower import JobFollower
from jobmesh.frontend.interrupts import HANG_UP_STATUS, Interrupts
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.agent_messages import JobOutput, Output
from jobmesh.protocols.messages.tasks import CANCELLED, STDERR, Result
from jobmesh.run import nodes, option_values
from jobmesh.run.halt_and_timeout import HaltCounter, MedianLimit
from jobmesh.run.options import RunOptions
from jobmesh.run.output.direct_pipes import DirectPipes
from jobmesh.run.output.printer import readable
from jobmesh.run.output.progress import RunProgress
from jobmesh.run.output.reporter import TaskReporter
from jobmesh.run.task_sender import TaskSender
from jobmesh.run.tasks import RunTask, with_slot

REREAD_SECONDS = 1.0


class _Failure(NamedTuple):
    task: RunTask
    result: Result
    sent: int  # bytes of stdin


class RunFollower(JobFollower):
    def __init__(
        self, client: Client, interrupts: Interrupts, options: RunOptions, sender: TaskSender, reporter: TaskReporter
    ) -> None:
        super().__init__(client, sender.job, interrupts)
        self.progress: RunProgress | None = None
        self.halt: HaltCounter | None = None
        self.pipes: DirectPipes | None = None
        self.failed_on: dict[int, str] = {}  # by task, the node of each that was tied to one
        self.restarted: dict[int, int] = {}  # by task, the number that the user knows it by
        self.failed_here = 0  # tasks that the controller counts as successes, and whose files could not be kept
        self._sender, self._reporter, self._writer = sender, reporter, reporter.writer
        self._median = MedianLimit(options.timeout.times_median) if options.timeout.times_median else None
        self._options, self._slots_rule = options, options.jobs
        self._slots_complaint = ""  # the last one about the file of -j
        self._retryable: dict[int, _Failure] = {}  # for `jobmesh retry`

    def run(self) -> int:
        """Returns a status only if the run was cut short by a signal, a closed pipe or an error."""
        try:
            self.follow()
            if self.finished:
                self._reporter.close()
        except (JobmeshError, OSError) as error:
            if self.interrupts.explains_failure():
                return HANG_UP_STATUS
            if not isinstance(error, JobmeshError | BrokenPipeError):
                raise
            if isinstance(error, JobmeshError):
                self._writer.abandon(str(error))
            self.interrupts.stop_for(error)
            if self.job.id and not self.client.failure:
                self.skip_to_end()
        finally:
            if self._sender.stager:
                self._sender.stager.close()
        return self.interrupts.status

    def timeout(self) -> float | None:
        if self.pipes and self.pipes.pending:
            return 0
        seconds = self.progress.bar.interval if self.progress else math.inf
        if self._options.jobs_file:
            seconds = min(seconds, REREAD_SECONDS)
        if self._median:
            seconds = min(seconds, self._median.time_left(time.monotonic()))
        return None if seconds == math.inf else seconds

    def after_events(self, was_idle: bool) -> None:
        if self.pipes:
            self.pipes.read_on()
        self._reporter.flush()
        self._sender.wake()
        # Events that wait unread may hold the end of a task that looks overdue.
        if self._median and was_idle and (overdue := self._median.take_overdue(time.monotonic())):
            limit = round(self._median.seconds, 2)
            self.client.ask_later(requests.TimeOutTasks(self.job.token, tasks=overdue, after=limit))
        if self._options.jobs_file:
            self._reread_slots()
        if self.progress:
            self.progress.update(last=self.finished is not None)
        if self._sender.stopped.is_set() and not (self.finished or self.interrupts.hung_up):
            self._sender.seal()

    def _reread_slots(self) -> None:
        """The user may change the file of -j during the run. An empty one is being written."""
        try:
            rule = option_values.slots("", self._options.jobs_file)
        except JobmeshError as error:
            if str(error) != self._slots_complaint:
                self._writer.say(f"{error}; going on as before")
            self._slots_complaint = str(error)
            return
        if rule and rule != self._slots_rule:
            self._slots_rule = rule
            at_once, per_node = nodes.job_limits(self._options, rule)
            limits = requests.SetLimits(self.job.token, at_once=at_once, per_node=per_node)
            self.client.ask_later(limits if per_node else requests.SetSlots(rule))

    def on_output(self, event: Output) -> None:
        (self.pipes or self._reporter).output(event)

    def on_job_output(self, event: JobOutput) -> None:
        self._writer.write(STDERR, event.data)

    def on_notice(self, event: c.Notice) -> None:
        self._writer.say(event.text)

    def on_started(self, event: c.Started) -> None:
        self._sender.started(event.tasks)
        self._reporter.started(event.tasks)
        if self.progress:
            self.progress.started(event.node, event.tasks)
        if self._median:
            self._median.started(event.tasks, time.monotonic())

    def on_restarted(self, event: c.Restarted) -> None:
        if event.task in self._retryable:
            self._reopen(event.task, self._retryable.pop(event.task))
            return
        self.restarted[event.task] = self._sender.tasks[event.task].seq
        if self.pipes:
            self.pipes.void(event.task)
        self._reporter.restarted(event.task, event.reason)
        if self.progress:
            self.progress.stopped(event.task)
        if self._median:
            self._median.ended(event.task, None)

    def on_ended(self, event: c.Ended) -> None:
        for result in event.results:
            self._ended(result)

    def _ended(self, result: Result) -> None:
        task = self._sender.tasks[result.task]
        may_be_retried = not result.succeeded and result.outcome != CANCELLED and self.job.is_standing
        if may_be_retried:
            self._retryable[result.task] = _Failure(task, result, self._sender.sent.get(result.task, 0))
        if self.pipes:
            self.pipes.ended(result.task)
        if self._median:
            self._median.ended(result.task, result.seconds if result.succeeded else None)
        ran_well = result.succeeded
        result = self._reporter.collect(result)
        if ran_well and not result.succeeded:
            self.failed_here += 1
        if task.nodes and not result.succeeded:
            self.failed_on[result.task] = task.nodes[0]
        self._sender.ended(result.task, may_be_retried)
        self._reporter.ended(result)
        if self.progress:
            self.progress.ended(result)
        if self.halt and result.outcome != CANCELLED:
            if self.halt.is_last(result):
                self._stop_early(self.halt, task, result)
            elif self.failed_here or self.halt.reached:
                self._release_job()  # The controller does not know of every failure, so it may hold the job too soon.

    def _reopen(self, number: int, failure: _Failure) -> None:
        self._writer.say(f"task {failure.task.seq} runs again, at another command's request")
        self.failed_on.pop(number, None)
        self._sender.reopen(number, failure.task, failure.sent)
        self._reporter.reopen(number)
        if self.progress:
            self.progress.reopened(failure.result)
        if self.halt:
            self.halt.uncount_failure()

    def _release_job(self) -> None:
        self.client.ask_later(requests.HoldJob(self.job.token, held=False))

    def _stop_early(self, halt: HaltCounter, task: RunTask, result: Result) -> None:
        """The controller holds the job at that result, so nothing has started in the meantime."""
        self._sender.seal()
        self._reporter.drop_cancelled = True
        if halt.rule.now:
            self.job.cancel()
        else:
            # Tasks that have started cannot be withdrawn, and keep their retries.
            unstarted = requests.WithdrawTasks(self.job.token, list(self._sender.tasks))
            self.client.ask_later(unstarted, lambda answer: self._release_job())
        how = "succeeded" if result.succeeded else "failed"
        then = "stopping" if halt.rule.now else "starting no more tasks"
        self._writer.say(f"{then}, since task {task.seq} {how}: {readable(with_slot(task.line, b'{%}'))}")
