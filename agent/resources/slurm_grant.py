"""What Slurm has granted on this host, if this process runs in a job. Many sites do not enforce it."""

import os
import re
import socket
from itertools import chain, repeat

from jobmesh.protocols import slurm_values


def cpus() -> int | None:
    if count := _number("SLURM_CPUS_ON_NODE"):
        return count
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    counts = chain.from_iterable(repeat(int(count), int(times or 1)) for count, times in runs)
    try:
        hosts = slurm_values.hosts(os.environ.get("SLURM_JOB_NODELIST", ""))
    except ValueError:
        return None
    here = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    return next((count for host, count in zip(hosts, counts, strict=False) if host == here), None)


def memory() -> int | None:
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * (cpus() or 0)
    return megabytes * 2**20 or None


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
