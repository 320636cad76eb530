"""An hour of mixed work, to see that nothing grows: python -m benchmarks.soak [MINUTES]"""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.commands import family
from benchmarks.common import agent, print_table, shell, workplace
from benchmarks.scale import resident_bytes
from jobmesh import Cluster

PAUSE_SECONDS = 5
COMMANDS = r"""
set -e
seq 200 | jobmesh run --controller home 'echo {}' > /dev/null
seq 4 | jobmesh run --controller home --retries 2 'head -c 2000000 /dev/zero; test $JOBMESH_ATTEMPT = 2 #' > /dev/null
job=$(jobmesh run --detach sleep ::: 600 600 600 600 600 600); jobmesh cancel $job; ! jobmesh wait $job
jobmesh submit --wait --array 1-20 -o /dev/null --wrap true > /dev/null
jobmesh jobs > /dev/null; jobmesh forget --all
"""


def python_work(cluster):
    assert sum(cluster.map(abs, range(2000))) == 1999 * 1000
    assert cluster.submit(len, bytes(1_000_000)).result() == 1_000_000
    assert cluster.submit(os._exit, 1).exception() is not None
    assert cluster.spawn(["cat"], stdin=bytes(500_000)).wait() == 0
    assert cluster.spawn("sleep 600", timeout=0.05).wait() < 0
    assert cluster.spawn("sleep 0.2 & true").wait() == 0


def sample(pids):
    def descriptors(pid):
        return len(os.listdir(f"/proc/{pid}/fd"))

    folder = sum(path.stat().st_size for path in Path("home").rglob("*") if path.is_file())
    cells = [f"{resident_bytes(pid) / 2**20:.1f} MiB, {descriptors(pid)} descriptors" for pid in pids]
    return [*cells, len(family(pids[1])), f"{folder / 2**20:.1f} MiB"]


def soak(minutes, pause=lambda: time.sleep(PAUSE_SECONDS)):
    with workplace(), agent() as node, Cluster(node.url) as lasting:
        shell(f"jobmesh up -S :,{node.url}")
        pids = json.loads(Path("home/controller.lock").read_text())["pid"], node.pid, os.getpid()
        began, rounds, rows = time.monotonic(), 0, []
        while len(rows) < 6:
            with Cluster.connect("home") as passing:
                python_work(passing)
            python_work(lasting)
            shell(COMMANDS)
            rounds += 1
            pause()
            if (elapsed := (time.monotonic() - began) / 60) >= minutes * (len(rows) + 1) / 6:
                rows.append([f"{elapsed:.0f} min", rounds, *sample(pids)])
                print(*rows[-1], sep=" | ", file=sys.stderr)
    headings = ["After", "Rounds", "Controller", "Agent", "A lasting `Cluster`", "Agent's processes", "State folder"]
    print_table("Soak", headings, rows)


if __name__ == "__main__":
    soak(float(sys.argv[1]) if sys.argv[1:] else 60)
