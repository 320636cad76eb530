"""How fast commands start, beside xargs and GNU parallel, and what an idle agent costs."""

import sys
import time
from pathlib import Path

from benchmarks.common import agent, print_table, shell, side_by_side, speedup, spread, workplace

TASKS = 10_000
PARALLEL_TASKS = 1000  # It is slow, and its rate does not depend on the count.
SPAWN = f"""
import jobmesh
with jobmesh.Cluster(slots=2) as cluster:
    processes = [cluster.spawn(["/bin/true"]) for _ in range({TASKS})]
assert not any(process.wait() for process in processes)
"""


def throughput():
    shell(f"seq {TASKS} > values; seq {PARALLEL_TASKS} > few; jobmesh up -S 2/:")
    Path("spawn.py").write_text(SPAWN)
    with agent() as node:
        seconds = side_by_side(
            {
                "`xargs -P2 -n1`": "xargs -P2 -n1 /bin/true < values",
                "GNU parallel": "parallel -j2 /bin/true < few",
                "`jobmesh run`": "jobmesh run -j2 /bin/true < values",
                "`jobmesh run`, over TLS": f"jobmesh run -S {node.url} /bin/true < values",
                "`jobmesh run`, with the journal": "jobmesh run --controller home /bin/true < values",
                "`Cluster.spawn`": f"{sys.executable} spawn.py",
            }
        )
    seconds["GNU parallel"] = [value * TASKS / PARALLEL_TASKS for value in seconds["GNU parallel"]]
    rates(f"{TASKS:,} `/bin/true` on two slots, start-up included", seconds)


def through_the_shell():
    seconds = side_by_side(
        {
            "`xargs` and `bash -c`": "xargs -P2 -I{} bash -c '/bin/true {} > /dev/null' < values",
            "`jobmesh run`": "jobmesh run -j2 '/bin/true {} > /dev/null' < values",
        }
    )
    rates(f"{TASKS:,} commands that need the shell", seconds)


def rates(title, seconds):
    peer = next(iter(seconds))
    rows = [
        [name, spread([TASKS / value for value in values], "/s", 0), f"{speedup(seconds, name, peer):.2f}x"]
        for name, values in seconds.items()
    ]
    print_table(title, ["", "Rate", "Against xargs"], rows)


def start_up():
    seconds = side_by_side({"GNU parallel": "parallel echo ::: a", "jobmesh": "jobmesh run echo ::: a"}, runs=15)
    rows = [
        [name, spread(values), f"{speedup(seconds, 'GNU parallel', name):.1f}x"] for name, values in seconds.items()
    ]
    print_table("`echo ::: a`, from start to exit", ["", "Time", "Against GNU parallel"], rows)


def family(pid):
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return [pid, *(member for child in children for member in family(child))]


def idle_agent():
    def memory():
        rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family(node.pid))
        return sum(int(rollup.partition("\nPss:")[2].split()[0]) for rollup in rollups) / 1024

    def cpu():
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in family(node.pid)) / 1e9

    def row(state):
        time.sleep(1)
        before = cpu()
        time.sleep(5)
        return [state, f"{memory():.0f} MiB", f"{(cpu() - before) / 5:.3%}"]

    with agent() as node:
        shell(f"jobmesh run -S {node.url} /bin/true < few")
        rows = [row("with no controller")]
        shell(f"jobmesh nodes add {node.url}")
        rows.append(row("linked to a controller"))
    print_table("An idle agent with its keepers, after 1,000 tasks", ["", "Memory (PSS)", "CPU"], rows)


def main():
    with workplace():
        throughput()
        through_the_shell()
        start_up()
        idle_agent()
