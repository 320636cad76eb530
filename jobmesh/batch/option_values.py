"""Times, sizes, counts, signals and host lists, as Slurm spells them."""

from collections.abc import Callable
from typing import TypeVar

from jobmesh.batch.options import SlurmOptions
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.quantities import parse_integer
from jobmesh.protocols.slurm_values import NUMBER
from jobmesh.protocols.slurm_values import hosts as hosts
from jobmesh.protocols.slurm_values import matched as matched
from jobmesh.protocols.slurm_values import minutes as minutes
from jobmesh.protocols.system.signals import parse_signal

_T = TypeVar("_T")


def read(options: SlurmOptions, name: str, parse: Callable[[str], _T], default: _T) -> _T:
    """For a bad value, `parse` raises an error that says which form it expects."""
    if name not in options:
        return default
    with error_context(f"--{name}={options[name][:80]}", ValueError, JobmeshError):
        return parse(options[name].strip())


def count(text: str) -> int:
    return parse_integer(text, "write a whole number above zero", 1, 999_999_999)


def integer(text: str) -> int:
    return parse_integer(text, "write a whole number", -9_999_999_999, 9_999_999_999, signs="+-")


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
        pattern = rf"(?:gres[:/])?([a-z_][\w.@-]*)(?::(?![0-9]+$)[\w.-]+)?(?:[:=]{NUMBER})?"
        name, number = matched(pattern, entry, "write NAME or NAME:COUNT, with commas between").groups()
        found[name] = found.get(name, 0) + int(number or 1)
    return found


def gpus(text: str) -> int:
    return sum(
        int(matched(rf"(?:[\w.-]+:)?{NUMBER}", entry, "write COUNT or MODEL:COUNT")[1]) for entry in text.split(",")
    )


def warning(text: str) -> tuple[bool, str, int]:
    """From --signal: whether it is for the script itself, its name, and the seconds before the time limit."""
    flags, name, seconds = matched(rf"(?:([br]+):)?([\w+]+)(?:@{NUMBER})?", text, "write [B:]SIGNAL[@SECONDS]").groups()
    return "b" in (flags or "").lower(), parse_signal(name), int(seconds or 60)


def appends(text: str) -> bool:
    return matched("a(ppend)?|t(runcate)?", text, "write append or truncate")[0][0] in "aA"
