"""Turns a plan's steps into the tasks of one job."""

import heapq
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jobmesh.controller.client.client import JobHandle
from jobmesh.frontend import caller
from jobmesh.frontend.quoting import quote
from jobmesh.make.planning.graph import File, shown
from jobmesh.make.planning.plan import Plan, is_disabled, is_late, render
from jobmesh.make.planning.resources import Demand
from jobmesh.make.planning.rules import Rule
from jobmesh.make.records.store import Journal
from jobmesh.make.records.targets import Claim, Records
from jobmesh.make.shell.failure_checks import strict
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Command, Product, blank

ENCLOSING_BUILDS = "JOBMESH_MAKE_BUILDS"  # in a command's environment
_MOST_LINE_BYTES = 100_000  # Linux takes 128 KiB in one argument. A longer command travels as a file.
_MOST_LABELS = 100  # Each takes a profile, and only tasks that share one travel in batches.


class Options(NamedTuple):
    requeue: bool
    latency: float  # seconds that a target has to appear
    bar: bool
    only_here: bool  # no other node takes part
    overflow: bytes  # as in `Profile`


class Work(NamedTuple):
    plan: Plan
    claims: dict[File, Claim]
    demands: dict[Rule, Demand]
    journal: Journal
    records: Records  # as they were when it was planned


class Submitter:
    """Adds all steps at once, but for a command whose template reads its sources, and what depends on that."""

    def __init__(self, job: JobHandle, work: Work, options: Options) -> None:
        self._job, self._work, self._options = job, work, options
        self.sent: list[File] = []  # by task number, less one
        self.refused: list[str] = []  # why steps cannot be added
        self._numbers: dict[File, int] = {}
        steps = work.plan.steps
        self._ranks = _ranks(steps)
        self._late = set(filter(is_late, steps))
        self._blockers = {file: sum(source in self._ranks for source in file.sources) for file in steps}
        self._ready = [self._ranks[file] for file in steps if not self._blockers[file]]
        heapq.heapify(self._ready)
        builds = f"{os.environ.get(ENCLOSING_BUILDS, '')} {work.journal.id}".strip()
        self._profile = caller.profile()._replace(
            requeue=options.requeue,
            env=((ENCLOSING_BUILDS.encode(), os.fsencode(builds)),),
            setup=b"" if options.only_here else _check_for_directory(work.journal),
            overflow=options.overflow,
        )
        # A task that is parked on a node would go before a more urgent one that becomes ready later.
        self._parkable_from = max((-self._ranks[file][0] for file in steps if self._blockers[file]), default=-math.inf)
        self._profiles: dict[tuple[object, ...], int] = {}
        commonest = Counter(file.rule for file in steps).most_common(_MOST_LABELS + 1)
        least = commonest[-1][1] if len(commonest) > _MOST_LABELS else 0
        self._labels = {rule: shown(rule.pattern.text) for rule, count in commonest if rule and count > least}
        self.sealed = False

    def succeeded(self, file: File) -> None:
        if self._late:
            self._unblock(file, late=True)

    def advance(self, ended: int) -> None:
        while self._ready:
            rank = heapq.heappop(self._ready)
            file = self._work.plan.steps[rank[1]]
            try:
                self._add(file, -rank[0])
            except JobmeshError as error:
                self.refused.append(str(error))
            else:
                self._unblock(file, late=False)
        if not self.sealed and len(self.sent) in (ended, len(self._ranks)):
            self.sealed = True
            self._job.seal()

    def _unblock(self, file: File, late: bool) -> None:
        for dependant in file.dependants:
            if dependant in self._ranks and (dependant in self._late) == late:
                self._blockers[dependant] -= 1
                if not self._blockers[dependant]:
                    heapq.heappush(self._ready, self._ranks[dependant])

    def _add(self, file: File, priority: int) -> None:
        rule = file.rule
        assert rule is not None
        if is_disabled(file):
            raise JobmeshError(f"{rule.where}: [{rule.name}] is disabled, and {shown(file.name)} is needed")
        line: bytes | Sequence[bytes] = (b"true",)
        if not file.is_group:
            line = strict(render(file)) if rule.has_default_shell else render(file)
        blobs = []
        if isinstance(line, bytes) and len(line) > _MOST_LINE_BYTES:
            blobs = [self._job.put(line)]
            line = (*file.shell, blank(str(blobs[0])))
        label, demand = self._labels.get(rule, "other rules"), self._work.demands.get(rule, Demand())
        if (key := (label, demand, priority, rule.timeout, file.shell)) not in self._profiles:
            profile = self._profile._replace(label=label, priority=priority, timeout=rule.timeout, **demand._asdict())
            profile = profile._replace(shell=file.shell or profile.shell, parkable=priority >= self._parkable_from)
            self._profiles[key] = self._job.define(profile)
        command = Command(line, title=shown(file.name), product=None if file.is_group else self._product(file))
        after = [self._numbers[source] for source in file.sources if source in self._numbers]
        self.sent.append(file)
        self._numbers[file] = len(self.sent)
        self._job.add(len(self.sent), self._profiles[key], command.pack(), blobs, after)

    def _product(self, file: File) -> Product:
        claim = self._work.claims[file]
        made_in = {source.path.rpartition("/")[0] for source in file.sources if source in self._ranks}
        return Product(
            os.fsencode(claim.path),
            os.fsencode(claim.shelf) if claim.movable else b"",
            os.fsencode(claim.interrupted),
            os.fsencode(claim.marker),
            os.fsencode(self._work.journal.path),
            self._options.latency if file.dependants or claim.existed else 0.0,
            [os.fsencode(folder) for folder in made_in],
        )


def _check_for_directory(journal: Journal) -> bytes:
    """A node that fails this gets none of the build's tasks, which go to the others."""
    here = caller.directory()
    complaint = quote(b"it does not share the directory %s, as a build's nodes must" % here)
    path = quote(os.path.join(here, os.fsencode(journal.path)))
    return b"test -e %s || { printf %%s %s >&2; exit 1; }" % (path, complaint)


def _ranks(steps: Sequence[File]) -> dict[File, tuple[int, int]]:
    """Minus the priority, and the position. A step is as urgent as the most urgent one that waits for it."""
    ranks: dict[File, tuple[int, int]] = {}
    for index in reversed(range(len(steps))):
        file = steps[index]
        assert file.rule is not None
        urgencies = [-ranks[f][0] if f in ranks else f.rule.priority if f.rule else 0 for f in file.dependants]
        ranks[file] = -max([file.rule.priority, *filter(None, urgencies)]), index
    return ranks
