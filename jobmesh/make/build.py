"""Follows a build's job, and keeps the records as the results come in."""

import os
import re

from jobmesh.controller.client.client import Client
from jobmesh.frontend.follower import JobFollower
from jobmesh.frontend.grouped_output import Grouper
from jobmesh.frontend.interrupts import CLOSED_PIPE_STATUS, Interrupts
from jobmesh.frontend.notices import say
from jobmesh.frontend.progress import Progress
from jobmesh.frontend.reruns import ask_for_reruns, remark_on_names
from jobmesh.frontend.streams import write_all
from jobmesh.make.files import shown
from jobmesh.make.planning.graph import File
from jobmesh.make.planning.plan import command_digest, group_version, source_versions
from jobmesh.make.records.cleanup import Cleaner
from jobmesh.make.records.targets import Changes, PendingTarget
from jobmesh.make.submitter import TargetSubmitter
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.signatures import exists, refresh
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import CANCELLED, EXITED, SKIPPED, Result
from jobmesh.protocols.system.signals import describe_exit

FAILURE_STATUS = 1
_GNU_VARIABLE = re.compile(rb"\$[@<^]")


class Build(JobFollower):
    def __init__(self, client: Client, submitter: TargetSubmitter, shows_bar: bool) -> None:
        job, planned = submitter.job, submitter.planned
        self._submitter, self._journal, self._pending = submitter, planned.journal, planned.pending
        self._grouper = Grouper()
        self._progress = Progress() if shows_bar else None
        self._ended = self._made = self._failed = 0
        self._obstacles: set[str] = set()  # why no node could start tasks
        self._cleaner = Cleaner(planned.records)
        self._attempted: list[PendingTarget] = []
        self._has_restarts = False
        super().__init__(client, job, Interrupts(job, client.wake if job.is_standing else None))

    def run(self) -> int:
        self._advance()
        while self.finished is None and not self.interrupts.hung_up:
            try:
                self.follow()
            except (JobmeshError, OSError) as error:
                if self.client.failure or (self.job.refusal and not self.job.id):
                    raise
                # The tasks must stop, and their targets be cleaned up, whatever has become of our output.
                if not self.interrupts.explains_failure() and not self.interrupts.status:
                    self._progress = None
                    if not isinstance(error, BrokenPipeError):
                        say(str(error))
                    self.interrupts.stop_for(error)
        if self.finished is None:  # The journal stays open, and the next build takes over what the tasks have made.
            return self.interrupts.leave_running(self.client, lambda: self._submitter.sealed)
        self._journal.close(self._attempted)
        return self._conclude(self.finished)

    def _advance(self) -> None:
        if not self.interrupts.status:
            for refusal in self._submitter.advance(self._ended):
                self._failed += 1
                self._say(refusal)

    def timeout(self) -> float | None:
        return self._progress.interval if self._progress else None

    def after_events(self, was_idle: bool) -> None:
        if self.finished is None:
            self._advance()
            if self._progress:
                self._count(self._progress)
                self._progress.update()

    def on_output(self, event: Output) -> None:
        self._grouper.add(event)

    def on_restarted(self, event: c.Restarted) -> None:
        self._grouper.void(event.task)
        self._has_restarts = True
        self._say(f"{shown(self._submitter.sent[event.task - 1].name)} starts again: {event.reason}")

    def on_notice(self, event: c.Notice) -> None:
        self._say(event.text)

    def _count(self, progress: Progress) -> None:
        progress.total, progress.failed = len(self._pending), self._failed
        progress.done = self._made + self._failed

    def on_ended(self, event: c.Ended) -> None:
        """All is recorded before anything is printed, which may block or fail."""
        self._ended += len(event.results)
        self._journal.check_still_ours()
        ended = {self._submitter.sent[result.task - 1]: result for result in event.results}
        remarks = self._record({file: result for file, result in ended.items() if result.attempts})
        self._failed += sum(map(_has_failed, event.results))
        for file, result in ended.items():
            self._print(result.task)
            if _has_failed(result):
                self._report_failure(file, result, remarks.get(file, []))

    def _record(self, attempts: dict[File, Result]) -> dict[File, list[str]]:
        """Returns what it has done to clean up after each failure."""
        self._attempted += [self._pending[file] for file in attempts if not file.is_group]
        for folder in {file.path.rpartition("/")[0] for file in attempts}:
            refresh(folder)
        changes: Changes = {}
        made, remarks = [], {}
        for file, result in attempts.items():
            if result.succeeded:
                self._submitter.succeeded(file)
            if file.is_group:
                file.look()
                file.version = group_version(file)
                continue
            target = self._pending[file]
            if result.attempts > 1:
                self._cleaner.after_restarts(target)
            if result.succeeded:
                record = target.record()
                changes[file.path] = record._replace(command=command_digest(file), versions=source_versions(file))
                made.append(target)
                continue
            refresh(os.path.dirname(target.marker))
            if found := target.record_from_files(file.record):  # It may have finished just before it was stopped.
                remarks[file] = self._cleaner.after_attempt(target, found.finished)
                # With nothing left and nothing running, a file that appears later is the user's own.
                is_clear = not found.finished and result.outcome == EXITED and not exists(target.path)
                changes[file.path] = None if is_clear else found
        self._journal.append(changes)
        self._made += len(made)
        for target in made:
            self._cleaner.after_attempt(target, has_finished=True)
        self._journal.append(self._cleaner.take_changes())
        return remarks

    def _report_failure(self, file: File, result: Result, remarks: list[str]) -> None:
        if not result.node:  # What keeps one task from every node may keep thousands, and is said once.
            if result.reason in self._obstacles:
                return
            self._obstacles.add(result.reason)
        remarks = [result.reason or describe_exit(result.code), *remarks]
        if result.outcome == EXITED and (found := _GNU_VARIABLE.search(file.command or b"")):
            remarks.append(f"if {found[0].decode()} is meant as in GNU make, write ${{TARGET}} or ${{SOURCES}}")
        assert file.rule is not None
        node = f" on {result.node}" if result.node else ""
        self._say(f"{file.rule.where}: {shown(file.name)} failed{node}: {'; '.join(remarks)}")

    def _print(self, task: int) -> None:
        if self._grouper.has(task):
            if self._progress:
                self._progress.clear()
            for stream, data in self._grouper.take(task):
                write_all(stream, data)

    def _say(self, text: str) -> None:
        if self._progress:
            self._progress.clear()
        say(text)

    def _conclude(self, finished: c.Finished) -> int:
        total, status = len(self._pending), self.interrupts.status
        if self._progress:
            self._count(self._progress)
            self._progress.finish()
        if remark := self._cleaner.remark():
            say(remark)
        if self._has_restarts:
            sent, reruns = self._submitter.sent, ask_for_reruns(self.client, self.job)
            certain, possible = ([shown(sent[task - 1].name) for task in tasks] for tasks in reruns)
            if certain or possible:
                say(remark_on_names(certain, possible))
        if self._made == total:
            return status
        if finished.reason and not status:
            say(finished.reason)
        if status != CLOSED_PIPE_STATUS:
            say(f"{self._made} made, {self._failed} failed, {max(0, total - self._made - self._failed)} left undone")
        return status or FAILURE_STATUS


def _has_failed(result: Result) -> bool:
    return not result.succeeded and result.outcome not in (SKIPPED, CANCELLED)
