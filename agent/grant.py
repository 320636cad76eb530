"""What Slurm has granted on this host, if this process runs in a job. Many sites do not enforce it."""

import os
import re
import socket
from collections.abc import Iterator
from itertools import chain, repeat


def cpus() -> int | None:
    if count := _number("SLURM_CPUS_ON_NODE"):
        return count
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    counts = chain.from_iterable(repeat(int(count), int(times or 1)) for count, times in runs)
    hosts = expand_hosts(os.environ.get("SLURM_JOB_NODELIST", ""))
    here = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    return next((count for host, count in zip(hosts, counts, strict=False) if host == here), None)


def memory() -> int | None:
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * (cpus() or 0)
    return megabytes * 2**20 or None


def expand_hosts(text: str) -> Iterator[str]:
    """Reads a list such as `n[01-03,07],gpu[1-2]-ib`."""
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        yield from _expand(pattern)


def _expand(pattern: str) -> Iterator[str]:
    match = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", pattern)
    if not match:
        yield pattern
        return
    for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", match[2]):
        for number in range(int(first), int(last or first) + 1):
            for rest in _expand(match[3]):
                yield f"{match[1]}{number:0{len(first)}}{rest}"


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
