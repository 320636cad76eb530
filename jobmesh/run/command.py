"""`jobmesh run`: puts the parts together, and works out the exit status."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.controller.client.embed import Settings, count_slots
from jobmesh.frontend.arguments import is_standing, open_client
from jobmesh.frontend.grouped_output import overflow_folder
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.frontend.notices import USAGE_STATUS, say
from jobmesh.frontend.reruns import ask_for_reruns, remark_on_tasks
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import STDERR, STDOUT, JobSpec
from jobmesh.run import nodes, task_profile
from jobmesh.run.events import RunFollower
from jobmesh.run.input.read_ahead import ReadAhead
from jobmesh.run.input.rows import Values
from jobmesh.run.limits import MOST_FAILURES_COUNTED, HaltCounter, MedianLimit, SlotsFile
from jobmesh.run.options import RunOptions, parse, usage
from jobmesh.run.output.direct_pipes import DirectPipes
from jobmesh.run.output.joblog import log_path
from jobmesh.run.output.printer import OutputWriter, tagged
from jobmesh.run.output.reporter import TaskReporter, results_store, tagger
from jobmesh.run.task_files import TaskFiles
from jobmesh.run.task_sender import TaskSender
from jobmesh.run.tasks import RunTask, TaskMaker, on_every_node, shuffled, with_slot

if TYPE_CHECKING:
    from jobmesh.run.earlier_runs import RunRecord
    from jobmesh.run.resume import PastLog

# How long nodes have to answer before -m and -X count their slots, and before --onall goes on without them.
SPREAD_WAIT_SECONDS, EVERY_NODE_WAIT_SECONDS = 5.0, 120.0


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if options.help:
        print(usage())
        return 0
    if options.tmpdir:
        os.environ["TMPDIR"] = os.path.abspath(options.tmpdir)
    run = Run(options)
    if options.dry_run:
        run.read_log()
        return run.print_commands()
    settings = Settings(slots="" if options.every_node else options.jobs, ssh=options.ssh)
    if not (options.joblog or options.results):
        return _connect_and_run(run, options, settings)
    from jobmesh.run.earlier_runs import RunRecord

    with RunRecord(options) as run.record:
        run.record.wait_for_others()
        run.read_log()
        return _connect_and_run(run, options, run.record.added_to(settings))


def _connect_and_run(run: "Run", options: RunOptions, settings: Settings) -> int:
    with open_client(options, settings) as client:
        nodes.check_groups(client, run.groups, SPREAD_WAIT_SECONDS)
        if options.detach:
            return run.detach(client)
        with overflow_folder() if nodes.is_local(options) else nullcontext(b"") as folder:
            return run.follow(client, folder)


class Run:
    """Making one refuses whatever can be refused before a node is started."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self.groups = nodes.choose_nodes(options)
        self._maker = TaskMaker(options)
        self._files = TaskFiles(options, self._maker)
        self._profile = self._files.adjust(task_profile.profile(options, self.groups))
        self._needs_client = bool(options.halt or options.returns)
        self._unreached = 0
        self._skipped = 0  # as done already
        self._read_ahead: ReadAhead[Values] | None = None
        self._past: PastLog | None = None
        self.record: RunRecord | None = None

    def read_log(self) -> None:
        options = self._options
        if options.resume and options.joblog:
            from jobmesh.run.resume import read_log

            self._past = read_log(log_path(options.joblog), must_exist=options.resume == "logged")

    def _tasks(self, slots: Callable[[], int], count: bool) -> Iterator[RunTask]:
        """`count` has the input read ahead, for its length."""
        options, maker = self._options, self._maker
        if self._past and options.resume == "logged":
            return self._past.failed_tasks()
        values = maker.values(slots)
        if count and maker.rows and not self._options.every_node:
            self._read_ahead = ReadAhead(values)
            values = iter(self._read_ahead)
        tasks = maker.tasks(values, slots)
        if self._past:
            tasks = self._past.remaining(tasks, maker.command, failed_too=options.resume == "failed")
        elif options.resume:
            from jobmesh.run.output.results import ResultFiles

            if not isinstance(store := results_store(options, maker, OutputWriter()), ResultFiles):
                raise JobmeshError("--resume needs --joblog when --results is a table")
            tasks = (task for task in tasks if not store.has(task))
        tasks = self._counting_skipped(tasks) if options.resume else tasks
        return shuffled(tasks) if maker.shuffles_tasks else tasks

    def _counting_skipped(self, tasks: Iterator[RunTask]) -> Iterator[RunTask]:
        for given, task in enumerate(tasks, 1):
            self._skipped = task.seq - given
            yield task

    def _slots(self, client: Client) -> int:
        if self._options.every_node:
            return 1
        if is_standing(self._options) and self._options.jobs:
            return nodes.guess_slots(self._options)
        views = nodes.settled_nodes(client, self.groups, SPREAD_WAIT_SECONDS)
        return sum(view["slots"] for view in views if nodes.is_usable(view)) or nodes.guess_slots(self._options)

    def _remarks(self) -> list[str]:
        remarks = [self._maker.skipped()]
        if self._past and self._past.other_commands:
            remarks.append(f"of the tasks that were skipped, {self._past.other_commands} had run with another command")
        return [remark for remark in remarks if remark]

    def print_commands(self) -> int:
        options, writer = self._options, OutputWriter()
        slots = 1 if options.every_node else nodes.guess_slots(options)
        tag = tagger(options, self._maker)
        tasks = self._tasks(lambda: slots, count=False)
        if self._options.every_node:
            tasks = on_every_node(tasks, nodes.spellings(options))
        try:
            for task in tasks:
                slot = b"%d" % ((task.seq - 1) % slots + 1)
                line = [(STDOUT, with_slot(task.line, slot) + b"\n")]
                if options.verbose:
                    writer.write(STDERR, line[0][1])
                for _, data in tagged(line, tag(task, slot)) if tag else line:
                    writer.write(STDOUT, data)
                writer.flush()
        finally:
            for remark in self._remarks():
                say(remark)
        return 0

    def _limits(self, rule: str) -> tuple[int, int]:
        """On the job's tasks at once, and on each node. Our own controller takes -j as the nodes' slots instead."""
        given = count_slots(rule, nodes.local_cpus()) if rule else 0
        if self._options.every_node:
            return given, 1
        return 0, given if is_standing(self._options) else 0

    def _change_slots(self, client: Client, job: JobHandle, rule: str) -> None:
        at_once, per_node = self._limits(rule)
        if per_node:
            client.ask_later(requests.SetLimits(job.token, at_once=at_once, per_node=per_node))
        else:
            client.ask_later(requests.SetSlots(rule))

    def _open(self, client: Client, halt: HaltCounter | None) -> tuple[JobHandle, TaskSender]:
        options = self._options
        at_once, per_node = self._limits(options.jobs)
        spec = JobSpec(
            name=os.fsdecode(b" ".join(self._maker.words))[:200],
            origin="run",
            limit=at_once,
            limit_per_node=per_node,
            delay=options.delay,
            hold_after=(halt.counted, halt.count) if halt else None,
            attached=self._needs_client,
        )
        job = client.open(spec, follow=not options.detach)
        try:
            if self.record and job.is_standing:
                self.record.note_job(job.wait_until_stored())
            self._files.start(job)
        except JobmeshError:
            job.cancel()
            raise
        sender = TaskSender(job, self._profile, self._files)
        sender.renumber = options.every_node or self._maker.shuffles_tasks
        sender.local = nodes.is_local(options)
        return job, sender

    def detach(self, client: Client) -> int:
        job, sender = self._open(client, None)
        sender.watched = False
        sender.run(self._tasks(lambda: self._slots(client), count=False))
        id = job.wait_until_stored()
        why = client.ask(requests.GetNotices(id))
        print(id)
        for text in filter(None, [*why, *self._remarks(), sender.error]):
            say(text)
        return USAGE_STATUS if sender.error else 0

    def _reachable(self, client: Client) -> list[str]:
        views = list(nodes.settled_nodes(client, self.groups, EVERY_NODE_WAIT_SECONDS))
        for view in views:
            if not nodes.is_usable(view):
                self._unreached += 1
                say(f"nothing runs on {view['name']}: {view['reason'] or view['state']}")
        return sorted((view["name"] for view in views if nodes.is_usable(view)), key=nodes.host)

    def follow(self, client: Client, overflow: bytes) -> int:
        options = self._options
        bypass = bool(overflow) and options.grouping != "task" and not options.results
        self._profile = self._profile._replace(overflow=overflow, bypass=bypass)
        shows_progress, rule = options.bar or options.progress, options.halt
        needs_total = rule is not None and rule.percent
        tasks = self._tasks(lambda: self._slots(client), count=shows_progress or needs_total)
        if self._options.every_node:
            tasks = on_every_node(tasks, self._reachable(client))
        total = 0
        if needs_total:
            tasks, total = (tasks, self._read_ahead.total()) if self._read_ahead else _counted(tasks)
        halt = HaltCounter(rule, total) if rule else None
        job, sender = self._open(client, halt)
        progress = None
        if shows_progress:
            from jobmesh.run.output.progress import RunProgress

            progress = RunProgress(lambda: self._total(sender), by_node=options.progress)
        writer = OutputWriter(progress.bar.clear) if progress else OutputWriter()
        one_slot = job.is_standing and nodes.has_one_slot(client, options, self.groups)
        reporter = TaskReporter(options, self._maker, sender, writer, one_slot)
        outlives_logout = job.is_standing and not self._needs_client
        interrupts = Interrupts(job, client.wake if outlives_logout else None)
        follower = RunFollower(client, job, interrupts, sender, reporter)
        follower.pipes = DirectPipes(overflow, reporter.output) if bypass else None
        follower.progress, follower.halt = progress, halt
        if options.timeout.times_median:
            follower.median = MedianLimit(options.timeout.times_median)
        if options.jobs_file:
            follower.slots_file = SlotsFile(options.jobs_file, options.jobs, partial(self._change_slots, client, job))
        if outlives_logout and self._maker.reads_stream:
            # A logout ends the writer of our input too. Only the thread that hears HUP can tell that from its end.
            sender.on_stop = client.wake
        threading.Thread(target=sender.run, args=[tasks], daemon=True).start()
        cut_short = follower.run()
        if interrupts.hung_up and follower.finished is None:
            return interrupts.leave_running(client, partial(sender.hand_over, self._maker.reads_stream))
        if follower.finished and (seqs := follower.restarted):
            certain, possible = ([seqs.get(task, task) for task in tasks] for tasks in ask_for_reruns(client, job))
            if certain or possible:
                say(remark_on_tasks(certain, possible))
        return self._conclude(cut_short, follower, sender)

    def _total(self, sender: TaskSender) -> int:
        if self._read_ahead is None or sender.exhausted:
            return sender.added
        return len(self._read_ahead) - self._skipped

    def _conclude(self, cut_short: int, follower: RunFollower, sender: TaskSender) -> int:
        finished, halt = follower.finished, follower.halt
        # A cancelled task that must not run twice may be running still, on a node that is silent.
        if self.record and finished and not (finished.cancelled and self._options.no_requeue):
            self.record.has_tasks = False
        if finished is None or cut_short:
            return cut_short
        for text in filter(None, [*self._remarks(), sender.error, "" if halt and halt.reached else finished.reason]):
            say(text)
        if sender.error:
            return USAGE_STATUS
        if halt and (halt.reached or not finished.cancelled):
            return halt.status() or self._unreached
        failed_tasks = finished.failed + finished.cancelled + follower.failed_here
        failures = len({*follower.failed_on.values()}) if self._options.every_node else failed_tasks
        return min(failures + self._unreached, MOST_FAILURES_COUNTED)


def _counted(tasks: Iterator[RunTask]) -> tuple[Iterator[RunTask], int]:
    listed = list(tasks)
    return iter(listed), len(listed)
