"""The mesh's jobs as Slurm's commands see them: a row for each task, with those that wait kept as ranges."""

import re
import time
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobmesh.batch.arrays import INDEX_BOUND, common, merged, parse_id, spelled
from jobmesh.batch.stored_details import SlurmDetails
from jobmesh.batch.times import format_duration
from jobmesh.controller.client.client import Client
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests, tasks
from jobmesh.protocols.messages.tasks import Result
from jobmesh.protocols.messages.views import JobRecord

SETTLING_SECONDS = 3.0  # for nodes that are still being reached
STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "FAILED": "F",
    "CANCELLED": "CA",
    "TIMEOUT": "TO",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    # No job here is ever in these, but programs ask for them.
    "PREEMPTED": "PR",
    "CONFIGURING": "CF",
    "REQUEUED": "RQ",
    "RESIZING": "RS",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
}
UNFINISHED = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}
_LIVE_STATES = {"stopping": "COMPLETING", "suspended": "SUSPENDED"}
_ENDS = {
    tasks.TIMED_OUT: ("TIMEOUT", "TimeLimit"),
    tasks.OUT_OF_MEMORY: ("OUT_OF_MEMORY", "OutOfMemory"),
    tasks.LOST: ("NODE_FAIL", "NodeDown"),
    tasks.CANCELLED: ("CANCELLED", "None"),
    tasks.SKIPPED: ("CANCELLED", "DependencyNeverSatisfied"),
    tasks.BROKEN: ("FAILED", "JobLaunchFailure"),
}
_CAUSES = {
    "journal": "SystemFailure",
    "hold": "JobHeldUser",
    "conditions": "Dependency",
    "nodes": "ReqNodeNotAvail",
    "limit": "JobArrayTaskLimit",
    "counters": "Licenses",
}

Selection = dict[int, list[range] | None]  # jobs, each with some of its tasks or with all


class SlurmRow(NamedTuple):
    job: JobRecord
    details: SlurmDetails
    indices: Sequence[range]
    state: str
    reason: str = "None"
    node: str = ""
    started: float = 0.0
    seconds: float = 0.0
    result: Result = Result(0, "")

    @property
    def is_one_task(self) -> bool:
        return len(self.indices) == 1 and len(self.indices[0]) == 1

    @property
    def spelled_indices(self) -> str:
        limit = self.job["limit"]
        return spelled(self.indices) + (f"%{limit}" if limit and not self.is_one_task else "")

    @property
    def id(self) -> str:
        if not self.details.is_array:
            return str(self.job["id"])
        return f"{self.job['id']}_" + (self.spelled_indices if self.is_one_task else f"[{self.spelled_indices}]")

    @property
    def own_id(self) -> int:
        """As the task sees it in SLURM_JOB_ID."""
        id = self.job["id"]
        return id * INDEX_BOUND + self.indices[0][0] if self.details.is_array and self.is_one_task else id

    @property
    def ended(self) -> float:
        if self.state in UNFINISHED:
            return 0.0
        return self.started + self.seconds if self.started else self.job["ended"] or self.job["submitted"]

    @property
    def deadline(self) -> float:
        """When its time limit ends, or 0."""
        return self.started + 60 * self.details.minutes if self.started and self.details.minutes else 0.0

    @property
    def step(self) -> str:
        """The one step that is recorded: the script, or else the command."""
        return "batch" if self.job["origin"] == "submit" else "0"

    @property
    def time_limit(self) -> str:
        return format_duration(60 * self.details.minutes, padded=True) if self.details.minutes else "UNLIMITED"

    @property
    def exit_code(self) -> str:
        code = self.result.code if self.node else 0
        return f"{max(code, 0)}:{max(-code, 0)}"

    def one_by_one(self) -> Iterator["SlurmRow"]:
        return (self._replace(indices=[range(n, n + 1)]) for numbers in self.indices for n in numbers)


def parse_selection(lists: Iterable[str]) -> Selection:
    selection: Selection = {}
    for text in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", " ".join(lists)):
        try:
            job, indices = parse_id(text)
        except ValueError as error:
            raise JobmeshError(str(error)) from None
        earlier = selection.setdefault(job, [])
        if indices is None or earlier is None:
            selection[job] = None
        else:
            earlier += indices
    return {job: indices and merged(indices) for job, indices in selection.items()}


def parse_states(text: str) -> set[str]:
    names = {code: name for name, code in STATES.items()}
    states = {names.get(word, word) for word in text.upper().split(",") if word}
    if unknown := states - {"ALL", *STATES}:
        raise JobmeshError(f"there is no state {min(unknown)}: the states are {', '.join(STATES)}")
    return set(STATES) if "ALL" in states else states


def all_results(client: Client, job: int, first: int = 0, last: int = 2**62) -> Iterator[Result]:
    while first <= last and (page := client.ask(requests.GetResults(job, first=first, last=last))):
        yield from (Result(*row) for row in page)
        first = page[-1][0] + 1


def fetch_jobs(
    client: Client, selection: Selection, since: float | None = None
) -> list[tuple[JobRecord, SlurmDetails]]:
    """With no selection, those that have not finished and those that have since then."""
    jobs = client.ask(requests.GetRecords(jobs=list(selection) or None, since=since))
    return [(job, SlurmDetails.of(job)) for job in jobs]


def rows(
    client: Client, job: JobRecord, details: SlurmDetails, only: list[range] | None, ended: bool
) -> Iterator[SlurmRow]:
    """The job's tasks, or `only` some. Those that have `ended` are fetched as they are needed."""

    def among(ranges: Iterable[tuple[int, int, int]]) -> list[range]:
        whole = [range(*row) for row in ranges]
        return merged(whole if only is None else (common(ours, theirs) for ours in whole for theirs in only))

    running = {task[0]: task for task in job["running"] if only is None or any(task[0] in some for some in only)}
    waiting = among(job["waiting"])
    if ended and job["succeeded"] + job["failed"] + job["cancelled"]:
        starts = [numbers.start for numbers in waiting]
        for span in only or [range(2**62)]:
            for result in all_results(client, job["id"], span[0], span[-1]):
                # It may have ended since the job was looked at, and must not be listed twice.
                seen = result.task in running or (waiting and result.task in waiting[bisect(starts, result.task) - 1])
                if result.task in span and not seen:
                    yield _ended(job, details, result)
        if dropped := among(job["dropped"]):
            yield SlurmRow(job, details, dropped, "CANCELLED", _cancel_reason(job["why"]))
    if waiting:
        reason = _CAUSES.get(job["cause"], "Resources")
        if reason == "Dependency" and not details.dependency:
            reason = "BeginTime"
        yield SlurmRow(job, details, waiting, "PENDING", reason)
    for number, state, node, started, _ in sorted(running.values()):
        state = _LIVE_STATES.get(state, "RUNNING")
        yield SlurmRow(job, details, [range(number, number + 1)], state, "None", node, started, time.time() - started)


def _cancel_reason(why: str) -> str:
    return "DependencyNeverSatisfied" if why.startswith(tasks.NEVER_HOLDS) else "None"


def _ended(job: JobRecord, details: SlurmDetails, result: Result) -> SlurmRow:
    state, reason = _ENDS.get(result.outcome, ("FAILED", "NonZeroExitCode"))
    if result.succeeded:
        state, reason = "COMPLETED", "None"
    elif result.outcome == tasks.CANCELLED:
        reason = _cancel_reason(result.reason)
    indices, started = [range(result.task, result.task + 1)], result.started or 0.0
    return SlurmRow(job, details, indices, state, reason, result.node, started, result.seconds or 0.0, result)
