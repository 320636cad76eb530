"""Python calls on two slots, beside the standard pools, Dask and Ray. Needs the right to make a network namespace."""

import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.common import ROOT, RUNS, agent, print_table, shell, workplace
from benchmarks.virtualenvs import program

PEERS = ("dask", "ray")
COLUMNS = {
    "submit": ("`submit`, calls/s", "{:,.0f}"),
    "map": ("`map`, calls/s", "{:,.0f}"),
    "map_records": ("`map` of 1 kB records/s", "{:,.0f}"),
    "map_uneven": ("`map` of uneven calls/s", "{:,.0f}"),
    "round_trip": ("Round trip, ms", "{:.2f}"),
    "array": ("200 MB and back, s", "{:.2f}"),
    "cold": ("Cold start, s", "{:.2f}"),
}
ALL = [name for name in COLUMNS if name != "cold"]
OURS, JOURNAL, LOCAL = "jobmesh over TLS", "the same, through a journal", "jobmesh on this machine"
EXECUTOR, POOL = "`ProcessPoolExecutor`", "`multiprocessing.Pool`"
# Ray looks for a cloud provider, so the peers get a network that has only loopback.
ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && LAUNCHED=$("$0" -S -c "$NOW") exec "$0" "$@"']
TARGETS = [  # workload, our row, the peer's, and the least or the most that ours over theirs may be
    ("submit", OURS, EXECUTOR, "at least 3"),
    ("submit", OURS, "Ray", "at least 15"),
    ("map", OURS, POOL, "at least 2"),
    ("round_trip", OURS, EXECUTOR, "at most 4"),
    ("round_trip", OURS, "Ray", "at most 0.5"),
    ("array", OURS, EXECUTOR, "at most 1"),
    ("cold", OURS, "Dask", "at most 0.5"),
    ("cold", LOCAL, "Dask", "at most 0.5"),
]


def turn(python, contender, address="", workloads=ALL, prefix=()):
    env = {"LAUNCHED": str(time.monotonic()), "NOW": "import time; print(time.monotonic())"}
    env.update(RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR=os.getcwd())
    script = [*prefix, python, ROOT / "benchmarks/call_workloads.py", contender, address, *workloads]
    done = subprocess.run(script, env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    dask, ray = program("dask"), program("ray")
    few = ["submit", "round_trip"]
    with workplace(), agent() as node:
        shell(f"jobmesh up -S {node.url}")
        contenders = {
            OURS: (sys.executable, "jobmesh", node.url),
            JOURNAL: (sys.executable, "jobmesh", "home", [*few, "map", "array"]),
            LOCAL: (sys.executable, "jobmesh", ":", [*few, "map", "array"]),
            EXECUTOR: (sys.executable, "executor", "", [*few, "map", "array"]),
            POOL: (sys.executable, "pool", "", ["map", "map_records", "map_uneven"]),
            "Dask": (dask, "dask", "", few, ISOLATED),
            "Ray": (ray, "ray", "", few, ISOLATED),
        }
        runs = [{name: turn(*arguments) for name, arguments in contenders.items()} for _ in range(RUNS)]
    medians = {
        name: {workload: statistics.median(run[name][workload] for run in runs) for workload in figures}
        for name, figures in runs[0].items()
    }
    rows = [
        [name, *(form.format(figures[key]) if key in figures else "" for key, (_, form) in COLUMNS.items())]
        for name, figures in medians.items()
    ]
    print_table(f"Python calls, median of {RUNS} runs", ["", *(title for title, _ in COLUMNS.values())], rows)
    ratios = [
        [COLUMNS[key][0], f"{ours} / {peer}", f"{medians[ours][key] / medians[peer][key]:.2f}", target]
        for key, ours, peer, target in TARGETS
    ]
    print_table("Ratios", ["Figure", "Of", "Ratio", "Target"], ratios)
