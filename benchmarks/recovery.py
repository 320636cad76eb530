"""How soon work goes on after a node or the controller has failed."""

import json
import os
import signal
import time
from pathlib import Path

from benchmarks.common import agent, print_table, shell, spread, wait_until, workplace
from jobmesh import Cluster

QUEUED = 100_000


def lines(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


def seconds_until_rerun(number, run):
    """From the signal to the agent until the task's second attempt has written its line."""
    log = f"starts-{number}-{run}"
    with agent("a") as a, agent("b") as b, Cluster([a.url, b.url]) as cluster:
        cluster.nodes()
        process = cluster.spawn(f"echo $JOBMESH_NODE >> {log}; test $JOBMESH_ATTEMPT = 2 || sleep 600")
        victim = {"a": a, "b": b}[wait_until(lambda: lines(log))[0]]
        time.sleep(1.05 + run * 0.3)  # at different points between two beats
        began = time.perf_counter()
        victim.send_signal(number)
        wait_until(lambda: len(lines(log)) == 2)
        seconds = time.perf_counter() - began
        assert process.result().attempts == 2
        victim.kill()
    return seconds


def seconds_until_serving():
    """From SIGKILL of the controller until a new one has listed the job, with its running tasks adopted."""
    shell(f"jobmesh up -S 2/:; seq {QUEUED} | jobmesh run --detach 'echo {{}} >> ledger; sleep 600'")
    seconds = []
    for _ in range(3):
        wait_until(lambda: json.loads(shell("jobmesh jobs --json"))[0]["running"] == 2)
        pid = json.loads(Path("home/controller.lock").read_text())["pid"]
        began = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: not os.path.exists(f"/proc/{pid}/fd/0"))
        (job,) = json.loads(shell("jobmesh up && jobmesh jobs --json"))
        seconds.append(time.perf_counter() - began)
        assert (job["running"], job["waiting"]) == (2, QUEUED - 2)
    assert len(lines("ledger")) == 2, "a running task was started again"
    return seconds


def main():
    with workplace():
        rows = [
            [name, spread([seconds_until_rerun(number, run) for run in range(3)])]
            for name, number in (
                ("A frozen agent's task reruns", signal.SIGSTOP),
                ("A killed agent's task reruns", signal.SIGKILL),
            )
        ]
        rows.append([f"A killed controller serves {QUEUED:,} queued tasks again", spread(seconds_until_serving())])
    print_table("Recovery", ["", "After"], rows)
