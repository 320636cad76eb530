"""Whole numbers, durations and amounts of memory as people type them."""

import re

from jobmesh.protocols.errors import JobmeshError

LEAST_NODE_TIMEOUT_SECONDS = 2.0
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)"


def parse_integer(text: str, complaint: str, least: int = 0, most: int = 10**18 - 1, signs: str = "") -> int:
    """ASCII digits, perhaps after one of the `signs`. `int` alone would take `1_0` and other scripts' digits."""
    match = re.fullmatch(r"([-+]?)[0-9]{1,18}", text)
    if not (match and match[1] in signs and least <= int(text) <= most):
        raise JobmeshError(complaint)
    return int(text)


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `1.5s` or `1h30m`."""
    cleaned = text.strip().lower()
    if not cleaned or not re.fullmatch(f"(?:{_PART}[smhd])*{_PART}?", cleaned):
        raise JobmeshError(f"{text!r} is not a duration: write seconds, or something like 1h30m")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(f"{_PART}([smhd]?)", cleaned))


def parse_node_timeout(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < LEAST_NODE_TIMEOUT_SECONDS:
        raise JobmeshError(
            f"a node timeout must be at least {LEAST_NODE_TIMEOUT_SECONDS:g} s: nodes beat once a second"
        )
    return seconds


def parse_memory(text: str) -> int:
    """Bytes, from `500M`, `1.5 GiB` or `4gb`: always in powers of 1024. 0 is for no limit."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+) *(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise JobmeshError(f"{text!r} is not an amount of memory: write something like 500M or 4G")
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if 0 < size < 2**20:  # A small bare number was surely not meant as bytes.
        raise JobmeshError(f"{text!r} is less than any task needs: write something like 500M or 4G")
    if size >= 2**62:
        raise JobmeshError(f"{text!r} is more memory than any node has")
    return size
