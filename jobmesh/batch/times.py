"""Dates and times, as Slurm's commands read and print them. Bad text raises ValueError."""

import os
import re
import time
from datetime import date, datetime, timedelta

from jobmesh.batch.option_values import matched

_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_NAMED_TIMES = {"midnight": "0:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_DAY = r"\d{4}-\d\d-\d\d|today|tomorrow|\d\d?/\d\d?(?:/\d\d)?|\d\d\.\d\d(?:\.\d\d)?|\d{4}(?:\d\d)?"
_DAY_AND_TIME = rf"(?=.)(?:({_DAY})(?:[-t ]|$))?(?:(\d\d?)(?=:|\s*[ap]m)(?::(\d\d))?(?::(\d\d))?\s*([ap]m)?)?"
_ADVICE = "write now+2hours, 16:00, tomorrow or 2030-01-20T12:34"


def parse_time(text: str) -> float:
    """A time of day that has no date is today's."""
    return _parse(text)[0].timestamp()


def parse_future_time(text: str) -> float:
    """A time of day that has passed is tomorrow's."""
    moment, has_day = _parse(text)
    return (moment if has_day or moment.timestamp() >= time.time() else moment + timedelta(1)).timestamp()


def _parse(text: str) -> tuple[datetime, bool]:
    text = _NAMED_TIMES.get(text.lower(), text.lower())
    if offset := re.fullmatch(rf"now(?:\s*([-+])\s*([0-9]{{1,9}})\s*(?:({'|'.join(_UNIT_SECONDS)})s?)?)?", text):
        seconds = int(offset[1] + offset[2] if offset[1] else 0) * _UNIT_SECONDS[offset[3] or "second"]
        return datetime.fromtimestamp(time.time() + seconds), True
    day, *clock, half = matched(_DAY_AND_TIME, text, _ADVICE).groups()
    hour, minute, second = (int(field or 0) for field in clock)
    if half and hour > 12:
        raise ValueError(f"there is no hour {hour} {half}")
    if half:
        hour = hour % 12 + (12 if half == "pm" else 0)
    on = _date(day or "today")
    return datetime(on.year, on.month, on.day, hour, minute, second), bool(day)


def _date(text: str) -> date:
    """Other than in an ISO date, Slurm has the month first."""
    if text in ("today", "tomorrow"):
        return date.today() + timedelta(days=1 if text == "tomorrow" else 0)
    if "-" in text:
        return date.fromisoformat(text)
    month, day, *year = map(int, re.findall(r"\d\d?", text))
    return date(2000 + year[0] if year else date.today().year, month, day)


def format_duration(seconds: float, padded: bool = False) -> str:
    """[[D-]H:]M:SS, or padded [D-]HH:MM:SS."""
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or padded:
        return (f"{days}-" if days else "") + f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def format_time(when: float | None, otherwise: str) -> str:
    chosen = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(chosen if "%" in chosen else "%Y-%m-%dT%H:%M:%S", time.localtime(when)) if when else otherwise
