"""What a job waits for: --dependency and --begin."""

import re
from collections.abc import Callable

from jobmesh.batch.arrays import Array, covers, parse_array, parse_id
from jobmesh.batch.option_values import matched, read
from jobmesh.batch.options import SlurmOptions
from jobmesh.batch.records import Selection, fetch_jobs
from jobmesh.batch.times import parse_future_time
from jobmesh.controller.client.client import Client
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Condition

_KINDS = {"after": "started", "afterany": "ended", "afterok": "succeeded", "afternotok": "failed", "aftercorr": "each"}


def parse_conditions(options: SlurmOptions) -> tuple[list[Condition], bool]:
    """The conditions, and whether one of them is enough."""
    conditions = read(options, "dependency", _dependencies, list[Condition]())
    any_one = "?" in options.get("dependency", "")
    if begin := read(options, "begin", parse_future_time, 0.0):
        if any_one:
            raise JobmeshError("--begin cannot be combined with a dependency that has ? in it")
        conditions.append(Condition("time", delay=begin))
    return conditions, any_one


def check_conditions(
    client: Client, conditions: list[Condition], array: Array | None, tell: Callable[[str], object]
) -> list[Condition]:
    """Refuses what names no job or task. As in Slurm, aftercorr without counterparts waits for the whole job."""
    named: Selection = dict.fromkeys(condition.job for condition in conditions if condition.kind in _KINDS.values())
    known = {job["id"]: details for job, details in fetch_jobs(client, named)} if named else {}
    if unknown := named.keys() - known.keys():
        raise JobmeshError(f"there is no job {min(unknown)} to depend on; `jobmesh jobs` lists them")
    indices = {job: parse_array(details.indices).ranges for job, details in known.items() if details.indices}
    checked = []
    for condition in conditions:
        kind, job, task, _ = condition
        if task is not None and not any(task in numbers for numbers in indices.get(job, ())):
            client.ask(requests.ShowTask(job, task))  # It raises NotFound if there is no such task.
        if kind == "each" and not (array and covers(indices.get(job, []), array.ranges)):
            condition = condition._replace(kind="succeeded")
            tell(f"not every task has a counterpart in job {job}, so aftercorr waits for all of that job")
        checked.append(condition)
    return checked


def _dependencies(text: str) -> list[Condition]:
    if "," in text and "?" in text:
        raise ValueError("join its parts with , for all or with ? for any, but not with both")
    conditions = []
    for part in re.split("[,?]", text.lower()) if text not in ("", "0") else ():
        kind, *targets = (f"afterany:{part}" if part[:1].isdigit() else part).split(":")
        if part == "singleton":
            conditions.append(Condition("namesakes"))
        elif kind not in _KINDS or not targets:
            raise ValueError(f"write singleton, or KIND:JOB with one of {', '.join(_KINDS)}")
        for target in targets:
            name, minutes = matched(r"([0-9_*]+)(?:\+([0-9]{1,9}))?", target, f"{kind} needs a job's id").groups()
            job, indices = parse_id(name)
            task = indices[0][0] if indices else None
            meaning = "succeeded" if kind == "aftercorr" and indices else _KINDS[kind]
            conditions.append(Condition(meaning, job, task, 60.0 * int(minutes or 0)))
    return conditions
