"""Times and host lists as Slurm spells them, for batch scripts and for Slurm's own nodes. Faults are ValueErrors."""

import re
from itertools import product
from math import prod

MOST_HOSTS = 100_000
NUMBER = "([0-9]{1,9})"


def matched(pattern: str, text: str, advice: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII)):
        raise ValueError(advice)
    return match


def minutes(text: str) -> int:
    """Rounded up. Zero stands for no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return 0
    advice = "write M, M:S, H:M:S, D-H, D-H:M or D-H:M:S"
    days, *rest = matched(f"(?:{NUMBER}-)?{NUMBER}(?::{NUMBER})?(?::{NUMBER})?", text, advice).groups()
    units = (3600, 60, 1) if days or rest[2] else (60, 1, 0)
    seconds = int(days or 0) * 86400 + sum(int(field or 0) * unit for field, unit in zip(rest, units, strict=True))
    return -(-seconds // 60)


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
        first, last = matched(f"{NUMBER}(?:-{NUMBER})?", part, "write names, or ranges like n[01-03,07]").groups()
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= MOST_HOSTS - len(found):
            raise ValueError(f"the range {part} runs backwards, or makes more than {MOST_HOSTS:,} hosts")
        found += [str(number).zfill(len(first)) for number in numbers]
    return found
