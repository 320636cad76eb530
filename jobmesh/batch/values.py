"""Times, sizes, counts, signals and host lists, as Slurm spells them."""

import re
import signal
from collections.abc import Callable
from itertools import product
from math import prod
from typing import TypeVar

from jobmesh.batch.options import Options
from jobmesh.protocols.errors import JobmeshError

_T = TypeVar("_T")
MOST_HOSTS = 100_000
_NUMBER = "([0-9]{1,9})"


def read(options: Options, name: str, parse: Callable[[str], _T], default: _T) -> _T:
    """`parse` raises ValueError with the form that it expects."""
    if name not in options:
        return default
    try:
        return parse(options[name].strip())
    except ValueError as error:
        raise JobmeshError(f"--{name}={options[name][:80]}: {error}") from None


def matched(pattern: str, text: str, advice: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII)):
        raise ValueError(advice)
    return match


def count(text: str) -> int:
    return int(matched("0*[1-9][0-9]{0,8}", text, "write a whole number above zero")[0])


def integer(text: str) -> int:
    return int(matched("[-+]?[0-9]{1,10}", text, "write a whole number")[0])


def minutes(text: str) -> int:
    """Rounded up. Zero stands for no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return 0
    advice = "write M, M:S, H:M:S, D-H, D-H:M or D-H:M:S"
    days, *rest = matched(f"(?:{_NUMBER}-)?{_NUMBER}(?::{_NUMBER})?(?::{_NUMBER})?", text, advice).groups()
    units = (3600, 60, 1) if days or rest[2] else (60, 1, 0)
    seconds = int(days or 0) * 86400 + sum(int(field or 0) * unit for field, unit in zip(rest, units, strict=True))
    return -(-seconds // 60)


def megabytes(text: str) -> int:
    """Rounded up."""
    number, unit = matched("([0-9]{1,12})(?:([kmgt])b?)?", text, "write a whole number with K, M, G or T").groups()
    size: int = int(number) * 1024 ** "kmgt".index((unit or "m").lower())
    if size >= 2**50:
        raise ValueError("no machine has so much")
    return -(-size // 1024)


def amounts(text: str) -> dict[str, int]:
    """From `name[:model][:count],...`. Models are not told apart."""
    found: dict[str, int] = {}
    for entry in text.split(",") if text.lower() not in ("", "none") else ():
        pattern = rf"(?:gres[:/])?([a-z_][\w.@-]*)(?::(?![0-9]+$)[\w.-]+)?(?:[:=]{_NUMBER})?"
        name, number = matched(pattern, entry, "write NAME or NAME:COUNT, with commas between").groups()
        found[name] = found.get(name, 0) + int(number or 1)
    return found


def gpus(text: str) -> int:
    return sum(
        int(matched(rf"(?:[\w.-]+:)?{_NUMBER}", entry, "write COUNT or MODEL:COUNT")[1]) for entry in text.split(",")
    )


def signal_number(text: str) -> int:
    name = "SIG" + text.upper().removeprefix("SIG")
    if name in signal.Signals.__members__:
        return int(signal.Signals[name])
    if not (text.isdecimal() and 0 < int(text) < signal.NSIG):
        raise ValueError(f"there is no signal {text}")
    return int(text)


def warning(text: str) -> tuple[bool, int, int]:
    """From --signal: whether it is for the script itself, its number, and the seconds before the time limit."""
    flags, name, seconds = matched(rf"(?:([br]+):)?(\w+)(?:@{_NUMBER})?", text, "write [B:]SIGNAL[@SECONDS]").groups()
    return "b" in (flags or "").lower(), signal_number(name), int(seconds or 60)


def appends(text: str) -> bool:
    return matched("a(ppend)?|t(runcate)?", text, "write append or truncate")[0][0] in "aA"


def hosts(text: str) -> list[str]:
    """Expands `n[01-03,07],login`."""
    names: list[str] = []
    for entry in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        pieces = re.split(r"\[([^\[\]]*)\]", entry)
        choices = [_numbered(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        if len(names) + prod(map(len, choices)) > MOST_HOSTS:
            raise ValueError(f"it names more than {MOST_HOSTS:,} hosts")
        names += map("".join, product(*choices))
    return names


def _numbered(text: str) -> list[str]:
    found: list[str] = []
    for part in text.split(","):
        first, last = matched(f"{_NUMBER}(?:-{_NUMBER})?", part, "write names, or ranges like n[01-03,07]").groups()
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= MOST_HOSTS - len(found):
            raise ValueError(f"the range {part} runs backwards, or makes more than {MOST_HOSTS:,} hosts")
        found += [str(number).zfill(len(first)) for number in numbers]
    return found
