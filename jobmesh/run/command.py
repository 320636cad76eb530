"""`jobmesh run`: puts the parts together, and works out the exit status."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import filterfalse
from typing import TYPE_CHECKING

from jobmesh.controller.client.client import Client
from jobmesh.controller.client.embed import Settings
from jobmesh.frontend import arguments, grouped_output, reruns
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.frontend.notices import USAGE_STATUS, say
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import STDERR, STDOUT, JobSpec
from jobmesh.run import nodes, task_profile
from jobmesh.run.events import RunFollower
from jobmesh.run.halt_and_timeout import MOST_FAILURES_COUNTED, HaltCounter
from jobmesh.run.input.read_ahead import ReadAhead
from jobmesh.run.input.rows import Values
from jobmesh.run.options import RunOptions, parse, usage
from jobmesh.run.output import printer, results
from jobmesh.run.output.direct_pipes import DirectPipes
from jobmesh.run.output.progress import RunProgress
from jobmesh.run.output.reporter import TaskReporter, tagger
from jobmesh.run.resume import PastLog
from jobmesh.run.task_files import TaskFiles
from jobmesh.run.task_sender import TaskSender
from jobmesh.run.tasks import RunTask, TaskMaker, on_every_node, shuffled, with_slot

if TYPE_CHECKING:
    from jobmesh.run.earlier_runs import RunRecord

EVERY_NODE_WAIT_SECONDS = 120.0  # that nodes have to answer before --onall goes on without them


def main(words: list[str]) -> int:
    options = parse(words)
    if options.help:
        print(usage())
        return 0
    if options.tmpdir:
        os.environ["TMPDIR"] = os.path.abspath(options.tmpdir)
    run = Run(options)
    return run.print_commands() if options.dry_run else run.execute()


class Run:
    """Making one refuses whatever can be refused before a node is started."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        nodes.choose_nodes(options)
        self._maker = TaskMaker(options)
        self._files = TaskFiles(options, self._maker)
        self._profile = self._files.adjust(task_profile.profile(options))
        self._needs_client = bool(options.halt or options.returns)
        self._unreached = 0
        self._skipped = 0  # as done already
        self._read_ahead: ReadAhead[Values] | None = None
        self._past: PastLog | None = None
        self._record: RunRecord | None = None

    def print_commands(self) -> int:
        options, writer = self._options, printer.OutputWriter()
        self._read_log()
        slots = 1 if options.every_node else nodes.guess_slots(options)
        tag = tagger(options, self._maker)
        tasks = self._tasks(lambda: slots, count=False)
        if options.every_node:
            tasks = on_every_node(tasks, sorted(spec.spelling for spec in nodes.specs(options)))
        try:
            for task in tasks:
                slot = b"%d" % ((task.seq - 1) % slots + 1)
                line = with_slot(task.line, slot) + b"\n"
                if options.verbose:
                    writer.write(STDERR, line)
                for _, data in printer.tagged([(STDOUT, line)], tag(task, slot)) if tag else [(STDOUT, line)]:
                    writer.write(STDOUT, data)
                writer.flush()
        finally:
            self._say_remarks()
        return 0

    def execute(self) -> int:
        options = self._options
        settings = Settings(slots="" if options.every_node else options.jobs, ssh=options.ssh)
        with ExitStack() as stack:
            if options.joblog or options.results:
                from jobmesh.run.earlier_runs import RunRecord

                self._record = RunRecord(options)
                stack.callback(self._record.close)
                self._record.wait_for_others()
                settings = self._record.added_to(settings)
            self._read_log()
            client = stack.enter_context(arguments.open_client(options, settings))
            nodes.check_groups(client, options)
            if options.detach:
                return self._detach(client)
            overflow = stack.enter_context(grouped_output.overflow_folder()) if nodes.is_local(options) else b""
            return self._follow(client, overflow)

    def _read_log(self) -> None:
        if self._options.resume and self._options.joblog:
            self._past = PastLog(self._options.joblog, must_exist=self._options.resume == "logged")

    def _tasks(self, slots: Callable[[], int], count: bool) -> Iterator[RunTask]:
        """`count` has the input read ahead, for its length."""
        options, maker = self._options, self._maker
        if self._past and options.resume == "logged":
            return self._past.failed_tasks()
        values = maker.values(slots)
        if count and maker.rows and not options.every_node:
            self._read_ahead = ReadAhead(values)
            values = iter(self._read_ahead)
        tasks = maker.tasks(values, slots)
        if self._past:
            tasks = self._past.remaining(tasks, maker.command, failed_too=options.resume == "failed")
        elif options.resume:
            if results.is_table(options.results):
                raise JobmeshError("--resume needs --joblog when --results is a table")
            tasks = filterfalse(results.ResultFiles(options, maker).has, tasks)
        tasks = self._counting_skipped(tasks) if options.resume else tasks
        return shuffled(tasks) if options.shuffles_tasks else tasks

    def _counting_skipped(self, tasks: Iterator[RunTask]) -> Iterator[RunTask]:
        for given, task in enumerate(tasks, 1):
            self._skipped = task.seq - given
            yield task

    def _open(self, client: Client, halt: HaltCounter | None) -> TaskSender:
        options = self._options
        at_once, per_node = nodes.job_limits(options, options.jobs)
        spec = JobSpec(
            name=os.fsdecode(b" ".join(options.command))[:200],
            origin="run",
            limit=at_once,
            limit_per_node=per_node,
            delay=options.delay,
            hold_after=(halt.counted, halt.count) if halt else None,
            attached=self._needs_client,
        )
        job = client.open(spec, follow=not options.detach)
        try:
            if self._record and job.is_standing:
                self._record.note_job(job.wait_until_stored())
            self._files.start(job)
        except JobmeshError:
            job.cancel()
            raise
        return TaskSender(job, self._profile, self._files, options)

    def _detach(self, client: Client) -> int:
        sender = self._open(client, None)
        sender.run(self._tasks(partial(nodes.all_slots, client, self._options), count=False))
        id = sender.job.wait_until_stored()
        notices = client.ask(requests.GetNotices(id))
        print(id)
        for notice in notices:
            say(notice)
        self._say_remarks(sender.error)
        return USAGE_STATUS if sender.error else 0

    def _reachable(self, client: Client) -> list[str]:
        views = nodes.settled_nodes(client, self._options, EVERY_NODE_WAIT_SECONDS)
        for view in filterfalse(nodes.is_usable, views):
            self._unreached += 1
            say(f"nothing runs on {view['name']}: {view['reason'] or view['state']}")
        return sorted((view["name"] for view in views if nodes.is_usable(view)), key=nodes.host)

    def _follow(self, client: Client, overflow: bytes) -> int:
        options = self._options
        bypass = bool(overflow) and options.grouping != "task" and not options.results
        self._profile = self._profile._replace(overflow=overflow, bypass=bypass)
        shows_progress, rule = options.bar or options.progress, options.halt
        needs_total = rule is not None and rule.percent
        tasks = self._tasks(partial(nodes.all_slots, client, options), count=shows_progress or needs_total)
        if options.every_node:
            tasks = on_every_node(tasks, self._reachable(client))
        total = 0
        if needs_total and self._read_ahead is not None:
            total = self._read_ahead.total()
        elif needs_total:
            listed = list(tasks)
            tasks, total = iter(listed), len(listed)
        halt = HaltCounter(rule, total) if rule else None
        sender = self._open(client, halt)
        job = sender.job
        progress = RunProgress(partial(self._total, sender), by_node=options.progress) if shows_progress else None
        writer = printer.OutputWriter(progress.bar.clear) if progress else printer.OutputWriter()
        one_slot = job.is_standing and nodes.has_one_slot(client, options)
        reporter = TaskReporter(options, self._maker, sender, writer, one_slot)
        outlives_logout = job.is_standing and not self._needs_client
        interrupts = Interrupts(job, client.wake if outlives_logout else None)
        follower = RunFollower(client, interrupts, options, sender, reporter)
        follower.pipes = DirectPipes(overflow, reporter.output) if bypass else None
        follower.progress, follower.halt = progress, halt
        if outlives_logout and self._maker.reads_stream:
            # A logout ends the writer of our input too. Only the thread that hears HUP can tell that from its end.
            sender.on_stop = client.wake
        threading.Thread(target=sender.run, args=[tasks], daemon=True).start()
        cut_short = follower.run()
        if interrupts.hung_up and follower.finished is None:
            return interrupts.leave_running(client, partial(sender.hand_over, self._maker.reads_stream))
        if follower.finished and (seqs := follower.restarted):
            certain, possible = ([seqs.get(n, n) for n in numbers] for numbers in reruns.ask_for_reruns(client, job))
            if certain or possible:
                say(reruns.remark_on_tasks(certain, possible))
        return self._conclude(cut_short, follower, sender)

    def _total(self, sender: TaskSender) -> int:
        if self._read_ahead is None or sender.exhausted:
            return sender.added
        return len(self._read_ahead) - self._skipped

    def _conclude(self, cut_short: int, follower: RunFollower, sender: TaskSender) -> int:
        finished, halt = follower.finished, follower.halt
        # A cancelled task that must not run twice may be running still, on a node that is silent.
        if self._record and finished and not (finished.cancelled and self._options.no_requeue):
            self._record.has_tasks = False
        if finished is None or cut_short:
            return cut_short
        self._say_remarks(sender.error, "" if halt and halt.reached else finished.reason)
        if sender.error:
            return USAGE_STATUS
        if halt and (halt.reached or not finished.cancelled):
            return halt.status() or self._unreached
        failed_tasks = finished.failed + finished.cancelled + follower.failed_here
        failures = len({*follower.failed_on.values()}) if self._options.every_node else failed_tasks
        return min(failures + self._unreached, MOST_FAILURES_COUNTED)

    def _say_remarks(self, *more: str) -> None:
        remarks = [self._maker.skipped()]
        if self._past and self._past.other_commands:
            remarks.append(f"of the tasks that were skipped, {self._past.other_commands} had run with another command")
        for remark in filter(None, [*remarks, *more]):
            say(remark)
