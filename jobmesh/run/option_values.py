"""The values that options take, from the text that GNU parallel accepts for them."""

import os
import re
from typing import NamedTuple

from jobmesh.controller.client.embed import count_slots
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.quantities import parse_duration, parse_integer

_ESCAPES = {b"n": b"\n", b"t": b"\t", b"r": b"\r", b"\\": b"\\"}
_LEGACY_HALTS = {"0": "never", "1": "soon,fail=1", "2": "now,fail=1", "-1": "soon,success=1", "-2": "now,success=1"}


class HaltRule(NamedTuple):
    now: bool  # running tasks are killed
    kind: str  # "fail", "success" or "done"
    amount: float
    percent: bool


class Timeout(NamedTuple):
    seconds: float | None = None
    times_median: float | None = None


def size(text: str) -> int:
    """`k` is 1000, and `K`, `Ki` and `ki` are 1024."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)(?:([kmgtKMGT])(i?))?", text.strip())
    if not match:
        raise JobmeshError(f"{text!r} is not a number: write something like 500, 10k or 2M")
    number, prefix, binary = match.groups("")
    base: int = 1024 if binary or prefix.isupper() else 1000
    if (amount := int(float(number) * base ** " kmgt".index(prefix.lower() or " "))) >= 2**62:
        raise JobmeshError(f"{text} is too large")
    return amount


def block_size(text: str) -> int:
    """A negative one is a number of blocks for each slot."""
    if not (amount := size(text.removeprefix("-"))):
        raise JobmeshError(f"a block holds from 1 byte upward, and {text!r} is less")
    return -amount if text.startswith("-") else amount


def cpus(text: str) -> int:
    if not (count := size(text)):
        raise JobmeshError("a task takes one CPU at least")
    return count


def resource(text: str) -> tuple[str, int]:
    name, equals, count = text.partition("=")
    if not name or not equals or not name.isprintable():
        raise JobmeshError(f"{text!r} is not a resource: write NAME=COUNT, as in gpus=1")
    return name, size(count)


def priority(text: str) -> int:
    return parse_integer(text, f"{text!r} is not a whole number", -999_999_999, 999_999_999, signs="+-")


def niceness(text: str) -> int:
    """Past either end it is that end, as for the kernel."""
    return max(-20, min(19, priority(text)))


def unescaped(text: str) -> bytes:
    r"""Reads `\n`, `\t`, `\r`, `\\`, and a byte in octal or hexadecimal."""

    def byte(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return _ESCAPES.get(code) or bytes([int(code[1:], 16) if code[:1] == b"x" else int(code, 8)])

    return re.sub(rb"\\([ntr\\]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2})", byte, os.fsencode(text))


def delimiter(text: str) -> bytes:
    if not text:
        raise JobmeshError("the delimiter is empty")
    return unescaped(text)


def pattern(text: str) -> re.Pattern[bytes]:
    """A regular expression, with those of Perl's classes that Python spells differently."""
    classes = {"space": r"\s", "blank": r" \t", "digit": "0-9", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9"}

    def spell(match: re.Match[str]) -> str:
        if match[1] not in classes:
            raise JobmeshError(f"{text!r}: write out the characters of {match[0]}")
        return classes[match[1]]

    with error_context(f"{text!r} is not a regular expression", re.error, OverflowError, RecursionError):
        return re.compile(os.fsencode(re.sub(r"\[:(\w+):\]", spell, text)))


def slots(text: str, path: str) -> str:
    """The rule of -j: the text, or what the file holds if there is one."""
    with error_context(f"-j {path}" if path else "-j", JobmeshError, OSError):
        if path:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(100).strip()
        count_slots(text, 1)
    return text


def timeout(text: str) -> Timeout:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?%", text):
        return Timeout(times_median=float(text[:-1]) / 100 or None)
    return Timeout(seconds=parse_duration(text) or None)


def halt_rule(text: str) -> HaltRule | None:
    spelled = _LEGACY_HALTS.get(text, text.lower())
    if re.fullmatch(r"[0-9.]+%", spelled):
        spelled = f"soon,fail={spelled}"
    if spelled.partition(",")[0] == "never":
        return None
    match = re.fullmatch(r"(now|soon),(fail|success|done)=([0-9]{1,12}(?:\.[0-9]+(?=%))?)(%?)", spelled)
    if not match or not float(match[3]) or (match[4] and float(match[3]) > 100):
        raise JobmeshError(f"{text!r} is no rule: write now or soon, then fail, success or done, as in now,fail=1")
    return HaltRule(match[1] == "now", match[2], float(match[3]), bool(match[4]))
