"""Turns a plan's targets into the tasks of one job."""

import heapq
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jobmesh.controller.client.client import JobHandle
from jobmesh.frontend import caller
from jobmesh.frontend.quoting import quote
from jobmesh.make.files import shown
from jobmesh.make.planning.graph import File
from jobmesh.make.planning.plan import BuildPlan, is_deferred, render
from jobmesh.make.planning.resources import RuleDemand
from jobmesh.make.planning.rules import Rule
from jobmesh.make.records.store import BuildJournal
from jobmesh.make.records.targets import PendingTarget, Records
from jobmesh.make.shell.failure_checks import strict
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Command, DeclaredOutput, Profile, blank

ENCLOSING_BUILDS = "JOBMESH_MAKE_BUILDS"  # in a command's environment
_MOST_LINE_BYTES = 100_000  # Linux takes 128 KiB in one argument. A longer command travels as a file.
_MOST_LABELS = 100  # Each label needs a profile, and only tasks that share one travel in batches.


class PlannedBuild(NamedTuple):
    plan: BuildPlan
    pending: dict[File, PendingTarget]
    demands: dict[Rule, RuleDemand]
    journal: BuildJournal
    records: Records  # as they were when it was planned


class TargetSubmitter:
    """Adds all targets at once, except one whose template reads its sources, and what depends on that."""

    def __init__(self, job: JobHandle, planned: PlannedBuild, profile: Profile, latency: float) -> None:
        """`latency` is the seconds that a target has to appear."""
        self.job, self.planned = job, planned
        self._profile, self._latency = profile, latency
        self.sent: list[File] = []  # by task number, less one
        self._numbers: dict[File, int] = {}
        scheduled = planned.plan.scheduled
        self._priorities = _priorities(scheduled)
        self._by_rank = sorted(scheduled, key=lambda file: -self._priorities[file])
        self._ranks = {file: rank for rank, file in enumerate(self._by_rank)}
        self._deferred = set(filter(is_deferred, scheduled))
        self._blockers = {file: sum(source in self._ranks for source in file.sources) for file in scheduled}
        self._ready = [rank for file, rank in self._ranks.items() if not self._blockers[file]]  # a heap
        # A task that a node has prefetched would go before a more urgent one that becomes ready later.
        blocked = [self._priorities[file] for file in scheduled if self._blockers[file]]
        self._prefetch_from = max(blocked, default=-math.inf)
        self._profiles: dict[tuple[object, ...], int] = {}
        commonest = Counter(file.rule for file in scheduled).most_common(_MOST_LABELS + 1)
        least = commonest[-1][1] if len(commonest) > _MOST_LABELS else 0
        self._labels = {rule: shown(rule.pattern.text) for rule, count in commonest if rule and count > least}
        self.sealed = False

    def succeeded(self, file: File) -> None:
        if self._deferred:
            self._unblock(file, deferred=True)

    def advance(self, ended: int) -> list[str]:
        """Adds the targets that are ready, and returns the reasons of those that cannot be added."""
        refusals = []
        while self._ready:
            file = self._by_rank[heapq.heappop(self._ready)]
            try:
                self._add(file)
            except JobmeshError as error:
                refusals.append(str(error))
            else:
                self._unblock(file, deferred=False)
        if not self.sealed and len(self.sent) in (ended, len(self._ranks)):
            self.sealed = True
            self.job.seal()
        return refusals

    def _unblock(self, file: File, deferred: bool) -> None:
        for dependant in file.dependants:
            if dependant in self._ranks and (dependant in self._deferred) == deferred:
                self._blockers[dependant] -= 1
                if not self._blockers[dependant]:
                    heapq.heappush(self._ready, self._ranks[dependant])

    def _add(self, file: File) -> None:
        rule, priority = file.rule, self._priorities[file]
        assert rule is not None
        if rule.disabled:
            raise JobmeshError(f"{rule.where}: [{rule.name}] is disabled, and {shown(file.name)} is needed")
        line: bytes | Sequence[bytes] = (b"true",)
        if not file.is_group:
            line = strict(render(file)) if rule.has_default_shell else render(file)
        blobs = []
        if isinstance(line, bytes) and len(line) > _MOST_LINE_BYTES:
            blobs = [self.job.put(line)]
            line = (*file.shell, blank(str(blobs[0])))
        label, demand = self._labels.get(rule, "other rules"), self.planned.demands.get(rule, RuleDemand())
        if (key := (label, demand, priority, rule.timeout, file.shell)) not in self._profiles:
            profile = self._profile._replace(label=label, priority=priority, timeout=rule.timeout, **demand._asdict())
            profile = profile._replace(shell=file.shell or profile.shell, prefetchable=priority >= self._prefetch_from)
            self._profiles[key] = self.job.define(profile)
        output = None if file.is_group else self._declared_output(file)
        command = Command(line, title=shown(file.name), declared_output=output)
        after = [self._numbers[source] for source in file.sources if source in self._numbers]
        self.sent.append(file)
        self._numbers[file] = len(self.sent)
        self.job.add(len(self.sent), self._profiles[key], command.pack(), blobs, after)

    def _declared_output(self, file: File) -> DeclaredOutput:
        target = self.planned.pending[file]
        made_in = {source.path.rpartition("/")[0] for source in file.sources if source in self._ranks}
        return DeclaredOutput(
            os.fsencode(target.path),
            os.fsencode(target.backup) if target.movable else b"",
            os.fsencode(target.interrupted),
            os.fsencode(target.marker),
            os.fsencode(self.planned.journal.path),
            self._latency if file.dependants or target.existed else 0.0,
            [os.fsencode(folder) for folder in made_in],
        )


def base_profile(journal: BuildJournal, only_here: bool) -> Profile:
    builds = f"{os.environ.get(ENCLOSING_BUILDS, '')} {journal.id}".strip()
    setup = b"" if only_here else _check_for_directory(journal)
    return caller.profile()._replace(env=((ENCLOSING_BUILDS.encode(), os.fsencode(builds)),), setup=setup)


def _check_for_directory(journal: BuildJournal) -> bytes:
    """A node that fails this gets none of the build's tasks, which go to the others."""
    here = caller.directory()
    complaint = quote(b"it does not share the directory %s, as a build's nodes must" % here)
    path = quote(os.path.join(here, os.fsencode(journal.path)))
    return b"test -e %s || { printf %%s %s >&2; exit 1; }" % (path, complaint)


def _priorities(scheduled: Sequence[File]) -> dict[File, int]:
    """A target is as urgent as the most urgent one that waits for it."""
    priorities: dict[File, int] = {}
    for file in reversed(scheduled):
        inherited = [priorities.get(dependant, dependant.priority) for dependant in file.dependants]
        priorities[file] = max([file.priority, *filter(None, inherited)])
    return priorities
