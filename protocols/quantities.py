"""Durations as people type them."""

import re

from jobmesh.protocols.errors import JobmeshError

LEAST_NODE_TIMEOUT_SECONDS = 2.0
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)"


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
