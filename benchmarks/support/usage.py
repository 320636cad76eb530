"""What processes use: CPU time and memory."""

import contextlib
from pathlib import Path

import psutil

MIB = 2**20


def tree(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def proportional_bytes(processes):
    """Their PSS, which counts a shared page once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def cpu_seconds(pid):
    """From the scheduler's own count, which is finer than the 10 ms ticks that psutil reads."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
