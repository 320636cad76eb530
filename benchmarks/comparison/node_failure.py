"""Makes the node of a running command fail. It runs in a pid namespace, where every process is the turn's own."""

import contextlib
import math
import os
import random
import signal
import time
from pathlib import Path

from benchmarks.comparison.rows import CAP_SECONDS
from benchmarks.support.common import sized

# The first attempt starts a child and waits. The second only makes a file.
TASK = "cd {}; if mkdir first; then sleep 600 & echo $$ $! > pids.new; mv pids.new pids; wait; else : > rerun; fi"
START_SECONDS = 120
CLEAN_UP_SECONDS = sized(15, 3)  # Ray documents the longest time for it, 10 s.


def living_parents():
    """The parent of each process that has not ended."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, parent = (path / "stat").read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.name)] = int(parent)
    return parents


def lineage(pid, parents):
    return [pid, *lineage(parents[pid], parents)] if pid > 1 and pid in parents else []


def seconds_until(condition, began, cap):
    """Looks less often as time passes, so that the error stays near 1% and a long wait costs little."""
    while not condition():
        if (waited := time.monotonic() - began) > cap:
            return math.inf
        time.sleep(max(0.0005, waited / 100))
    return time.monotonic() - began


def start_task(pool):
    """Returns its future, its own processes, and all of its node's, the daemon first."""
    assert pool.count_failures([["sleep", "0.2"]] * 4) == 0  # so that the other node has a worker ready
    task = pool.spawn(["sh", "-c", TASK.format(os.getcwd())])
    assert seconds_until(Path("pids").exists, time.monotonic(), START_SECONDS) < math.inf, "the task never started"
    pids = [int(word) for word in Path("pids").read_text().split()]
    time.sleep(1.5 + random.random())  # for the other node to be up, and to fall anywhere between two heartbeats
    parents = living_parents()
    daemon = lineage(pids[0], parents)[pool.daemon_generation]
    assert daemon not in lineage(os.getpid(), parents) and not os.path.exists("rerun")
    node = [pid for pid in parents if daemon in lineage(pid, parents)]
    return task, pids, sorted(node, key=lambda pid: len(lineage(pid, parents)))


def send(number, pids):
    """Returns the time, and tells the launcher."""
    began = time.monotonic()
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    Path("signalled").touch()
    return began


def seconds_until_rerun(pool, number, victims=None):
    """So many of the node's processes get the signal, the daemon first; by default all."""
    task, _, node = start_task(pool)
    seconds = seconds_until(Path("rerun").exists, send(number, node[:victims]), CAP_SECONDS)
    if seconds < math.inf:
        (result,) = pool.gather([task])
        assert getattr(result, "returncode", result) == 0
    return seconds


def frozen(pool):
    return seconds_until_rerun(pool, signal.SIGSTOP)


def killed(pool):
    return seconds_until_rerun(pool, signal.SIGKILL)


def daemon_killed(pool):
    return seconds_until_rerun(pool, signal.SIGKILL, victims=1)


def left(pool):
    """How many of the task's processes outlive a daemon that is killed alone."""
    _, pids, (daemon, *_) = start_task(pool)
    seconds_until(lambda: not living_parents().keys() & pids, send(signal.SIGKILL, [daemon]), CLEAN_UP_SECONDS)
    return len(living_parents().keys() & pids)
