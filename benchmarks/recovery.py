"""How soon work goes on after the controller has been killed."""

import json
import os
import signal
import time
from pathlib import Path

from benchmarks.support.common import RUNS, controller_pid, print_table, shell, sized, spread, wait_until, workplace

QUEUED = sized(100_000, 1000)


def seconds_until_serving():
    """From SIGKILL of the controller until a new one has listed the job, with its running tasks adopted."""
    shell(f"jobmesh up -S 2/:; seq {QUEUED} | jobmesh run --detach 'echo {{}} >> recorder; sleep 600'")
    seconds = []
    for _ in range(RUNS):
        wait_until(lambda: json.loads(shell("jobmesh jobs --json"))[0]["running"] == 2)
        pid = controller_pid()
        began = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: not os.path.exists(f"/proc/{pid}/fd/0"))
        (job,) = json.loads(shell("jobmesh up && jobmesh jobs --json"))
        seconds.append(time.perf_counter() - began)
        assert (job["running"], job["waiting"]) == (2, QUEUED - 2)
    assert len(Path("recorder").read_text().split()) == 2, "a running task was started again"
    return seconds


def main():
    with workplace():
        rows = [[f"A killed controller serves {QUEUED:,} queued tasks again", spread(seconds_until_serving())]]
    print_table("Recovery", ["", "After"], rows)
