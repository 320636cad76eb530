"""Follows a build's job, and keeps the records as the results come in."""

import os
import re
from collections import deque
from collections.abc import Sequence

from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend.grouped_output import Grouper
from jobmesh.frontend.interrupts import Interrupts
from jobmesh.frontend.notices import USAGE_STATUS, say
from jobmesh.frontend.progress import Progress
from jobmesh.frontend.reruns import ask_for_reruns, remark_on_names
from jobmesh.frontend.streams import write_all
from jobmesh.make import files
from jobmesh.make.planning.graph import File, shown
from jobmesh.make.planning.plan import command_digest
from jobmesh.make.records.cleanup import Tidier
from jobmesh.make.records.targets import FINISHED, UNFINISHED, Changes, Claim, unfinished
from jobmesh.make.submitter import Options, Submitter, Work
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import CANCELLED, EXITED, SKIPPED, Result
from jobmesh.protocols.system.signals import describe_signal

FAILURE_STATUS = 1
_GNU_VARIABLE = re.compile(rb"\$[@<^]")


class Build:
    def __init__(self, client: Client, job: JobHandle, work: Work, options: Options) -> None:
        self._client, self._job, self._work = client, job, work
        self._submitter = Submitter(job, work, options)
        self._grouper = Grouper()
        self._progress = Progress() if options.bar else None
        self._ended = self._made = self._failed = 0
        self._obstacles: set[str] = set()  # why no node could start tasks
        self._tidier = Tidier(work.records)
        self._attempted: list[Claim] = []
        self._events: deque[Message] = deque()
        self._interrupts = Interrupts(job, client.wake if job.is_standing else None)
        self._has_restarts = False

    def run(self) -> int:
        interrupts = self._interrupts
        self._advance()
        while True:
            try:
                finished = self._follow()
                break
            except (JobmeshError, OSError) as error:
                if self._client.failure or (self._job.refusal and not self._job.id):
                    raise
                if interrupts.explains_failure():
                    finished = None
                    break
                # The tasks must stop, and their targets be put right, whatever has become of our output.
                if not interrupts.status:
                    self._progress = None
                    if not isinstance(error, BrokenPipeError):
                        say(str(error))
                    interrupts.stop(141 if isinstance(error, BrokenPipeError) else USAGE_STATUS)
        if finished is None:  # The journal stays open, and the next build takes over what the tasks have made.
            return interrupts.leave_running(self._client, lambda: self._submitter.sealed)
        self._work.journal.close(self._attempted)
        return self._conclude(finished)

    def _advance(self) -> None:
        submitter = self._submitter
        if not self._interrupts.status:
            submitter.advance(self._ended)
        while submitter.refused:
            self._failed += 1
            self._say(submitter.refused.pop(0))

    def _follow(self) -> c.Finished | None:
        """None after a logout."""
        progress = self._progress
        while not self._interrupts.hung_up:
            if not self._events:
                self._events += self._client.next_events(progress.interval if progress else None)
            while self._events:
                event = self._events.popleft()
                if isinstance(event, c.Ended):
                    self._record(event.results)
                elif isinstance(event, Output):
                    self._grouper.add(event)
                elif isinstance(event, c.Restarted):
                    self._grouper.void(event.task)
                    self._has_restarts = True
                    self._say(f"{shown(self._submitter.sent[event.task - 1].name)} starts again: {event.reason}")
                elif isinstance(event, c.Notice):
                    self._say(event.text)
                elif isinstance(event, c.Refused) and not self._interrupts.status:
                    raise JobmeshError(event.reason)
                elif isinstance(event, c.Finished):
                    return event
            self._advance()
            if progress:
                self._count(progress)
                progress.update()
        return None

    def _count(self, progress: Progress) -> None:
        progress.total, progress.failed = len(self._work.plan.targets), self._failed
        progress.done = self._made + self._failed

    def _record(self, results: Sequence[Result]) -> None:
        """All is recorded before anything is printed, which may block or fail."""
        self._ended += len(results)
        self._work.journal.confirm()
        ended = [(self._submitter.sent[result.task - 1], result) for result in results if result.attempts]
        self._attempted += [self._work.claims[file] for file, _ in ended if not file.is_group]
        for folder in {file.path.rpartition("/")[0] for file, _ in ended}:
            files.refresh(folder)
        changes: Changes = {}
        made, complaints = [], {}
        for file, result in ended:
            if result.attempts > 1 and not file.is_group:
                self._tidier.after_restarts(self._work.claims[file])
            if not result.succeeded:
                complaints[file] = self._fail(file, result, changes)
                continue
            self._submitter.succeeded(file)
            if file.is_group:
                file.look()
                file.version = self._work.plan.group_version(file)
                continue
            claim = self._work.claims[file]
            versions = self._work.plan.source_versions(file)
            changes[file.path] = claim.record()._replace(command=command_digest(file), versions=versions)
            made.append(claim)
        self._work.journal.note(changes)
        self._made += len(made)
        for claim in made:
            self._tidier.after_success(claim)
        self._work.journal.note(self._tidier.take_changes())
        for result in results:
            file = self._submitter.sent[result.task - 1]
            if not result.attempts and result.outcome not in (SKIPPED, CANCELLED):
                complaints[file] = self._fail(file, result, changes)
            self._print(result.task)
            if complaint := complaints.get(file):
                self._say(complaint)

    def _fail(self, file: File, result: Result, changes: Changes) -> str:
        """Puts the target right, and returns what to tell the user."""
        self._failed += result.outcome != CANCELLED
        remarks = [result.reason or _ending(result.code)]
        claim = self._work.claims.get(file)
        if claim is not None and result.attempts:
            files.refresh(os.path.dirname(claim.marker))
            progress = claim.progress()
            if progress == FINISHED:  # just before it was stopped
                changes[file.path] = claim.record()
                self._tidier.after_success(claim)
            elif progress == UNFINISHED:
                remarks += self._tidier.after_failure(claim)
                # With nothing left and nothing running, a file that appears later is the user's own.
                is_clear = result.outcome == EXITED and not files.exists(claim.path)
                changes[file.path] = None if is_clear else unfinished(file.record)
        if result.outcome == CANCELLED:
            return ""
        if not result.node:  # What keeps one task from every node may keep thousands, and is said once.
            if result.reason in self._obstacles:
                return ""
            self._obstacles.add(result.reason)
        if result.outcome == EXITED and (found := _GNU_VARIABLE.search(file.command or b"")):
            remarks.append(f"if {found[0].decode()} is meant as in GNU make, write ${{TARGET}} or ${{SOURCES}}")
        assert file.rule is not None
        node = f" on {result.node}" if result.node else ""
        return f"{file.rule.where}: {shown(file.name)} failed{node}: {'; '.join(remarks)}"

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

    def _tell_of_reruns(self) -> None:
        sent, reruns = self._submitter.sent, ask_for_reruns(self._client, self._job)
        certain, possible = ([shown(sent[task - 1].name) for task in tasks] for tasks in reruns)
        if certain or possible:
            say(remark_on_names(certain, possible))

    def _conclude(self, finished: c.Finished) -> int:
        total, status = len(self._work.plan.targets), self._interrupts.status
        if self._progress:
            self._count(self._progress)
            self._progress.finish()
        if remark := self._tidier.remark():
            say(remark)
        if self._has_restarts:
            self._tell_of_reruns()
        if self._made == total:
            return status
        if finished.reason and not status:
            say(finished.reason)
        if status != 141:
            say(f"{self._made} made, {self._failed} failed, {max(0, total - self._made - self._failed)} left undone")
        return status or FAILURE_STATUS


def _ending(code: int) -> str:
    return f"exit status {code}" if code > 0 else describe_signal(-code)
