"""An hour of mixed work, to see that nothing grows. It is run only by name: SOAK_MINUTES shortens it."""

import os
import sys
import time
from pathlib import Path

import psutil

from benchmarks.support.common import agent, controller_pid, print_table, shell, workplace
from benchmarks.support.usage import MIB, tree
from jobmesh import Cluster

PAUSE_SECONDS = 10
SAMPLES = 6
COMMANDS = r"""
set -e
seq 200 | jobmesh run --controller home 'echo {}' > /dev/null
seq 4 | jobmesh run --controller home --retries 2 'head -c 2000000 /dev/zero; test $JOBMESH_ATTEMPT = 2 #' > /dev/null
job=$(jobmesh run --detach sleep ::: 600 600 600 600 600 600); jobmesh cancel $job
jobmesh wait $job 2> /dev/null && exit 1
jobmesh submit --wait --array 1-20 -o /dev/null --wrap true > /dev/null
echo text | jobmesh exec cat > /dev/null
rm -f part-*; jobmesh make --controller home part-{1..20} 2> /dev/null
jobmesh jobs > /dev/null; jobmesh forget --all
"""
MARIO_FILE = "part-(.*):\n    echo x > ${TARGET}\n"


def python_work(cluster):
    assert sum(cluster.map(abs, range(2000))) == 1999 * 1000
    assert cluster.submit(len, bytes(1_000_000)).result() == 1_000_000
    assert cluster.submit(os._exit, 1).exception() is not None
    assert cluster.spawn(["cat"], stdin=bytes(500_000)).wait() == 0
    assert cluster.spawn("sleep 600", timeout=0.05).wait() < 0
    assert cluster.spawn("sleep 0.2 & true").wait() == 0


def sample(processes, node):
    folder = sum(path.stat().st_size for path in Path("home").rglob("*") if path.is_file())
    cells = [f"{process.memory_info().rss / MIB:.1f} MiB, {process.num_fds()}" for process in processes]
    return [*cells, len(tree(node.pid)), f"{folder / MIB:.2f} MiB"]


def main():
    minutes = float(os.environ.get("SOAK_MINUTES", 60))
    with workplace(), agent() as node, Cluster(node.url) as lasting:
        shell(f"jobmesh up -S :,{node.url}")
        Path("mario.ini").write_text(MARIO_FILE)
        processes = [psutil.Process(pid) for pid in (controller_pid(), node.pid, os.getpid())]
        began, rounds, rows = time.monotonic(), 0, []
        while len(rows) < SAMPLES:
            with Cluster.connect("home") as passing:
                python_work(passing)
            python_work(lasting)
            shell(COMMANDS)
            rounds += 1
            time.sleep(PAUSE_SECONDS)
            if (elapsed := (time.monotonic() - began) / 60) >= minutes * (len(rows) + 1) / SAMPLES:
                rows.append([f"{elapsed:.0f} min", rounds, *sample(processes, node)])
                print(*rows[-1], sep=" | ", file=sys.stderr)
    headings = ["After", "Rounds", "Controller", "Agent", "A lasting `Cluster`", "Agent's processes", "State folder"]
    print_table("Resident memory and open descriptors", headings, rows)
