"""What a job waits for: --dependency and --begin."""

import re
import time
from datetime import date, datetime, timedelta

from jobmesh.batch.arrays import parse_id
from jobmesh.batch.options import Options
from jobmesh.batch.values import matched, read
from jobmesh.controller.client import Client
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.tasks import Condition

_KINDS = {"after": "started", "afterany": "ended", "afterok": "succeeded", "afternotok": "failed", "aftercorr": "each"}
_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_NAMED_TIMES = {"midnight": "0:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}


def parse_conditions(options: Options) -> tuple[list[Condition], bool]:
    """The conditions, and whether one of them is enough."""
    conditions = read(options, "dependency", _dependencies, list[Condition]())
    any_one = "?" in options.get("dependency", "")
    if begin := read(options, "begin", _moment, 0.0):
        if any_one:
            raise JobmeshError("--begin cannot be combined with a dependency that has ? in it")
        conditions.append(Condition("time", delay=begin))
    return conditions, any_one


def check_jobs_exist(client: Client, conditions: list[Condition]) -> None:
    for job, task in {(c.job, c.task) for c in conditions if c.kind in _KINDS.values()}:
        found = client.ask("show", job=job, first=task or 0, limit=int(task is not None))["tasks"]
        if task is not None and [view["task"] for view in found] != [task]:
            raise JobmeshError(f"job {job} has no task {task}")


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


def parse_moment(text: str) -> float:
    """A time of day that has no date is today's."""
    text = _NAMED_TIMES.get(text.lower(), text.lower())
    if offset := re.fullmatch(rf"now(?:([-+][0-9]{{1,9}})(?:({'|'.join(_UNIT_SECONDS)})s?)?)?", text):
        return time.time() + int(offset[1] or 0) * _UNIT_SECONDS[offset[2] or "second"]
    days = {"today": date.today(), "tomorrow": date.today() + timedelta(1)}
    pattern = r"(?=.)(\d{4}-\d\d-\d\d|today|tomorrow)?t?(?:(\d\d?):(\d\d)(?::(\d\d))?)?"
    day, *clock = matched(pattern, text, "write now+2hours, 16:00, tomorrow or 2030-01-20T12:34").groups()
    midnight = datetime.fromisoformat(str(days.get(day or "today", day)))
    hour, minute, second = (int(field or 0) for field in clock)
    return midnight.replace(hour=hour, minute=minute, second=second).timestamp()


def _moment(text: str) -> float:
    """A time of day that has passed is tomorrow's."""
    moment = parse_moment(text)
    if moment < time.time() and (text.lower() in _NAMED_TIMES or re.fullmatch("[0-9:]+", text)):
        return (datetime.fromtimestamp(moment) + timedelta(1)).timestamp()
    return moment
