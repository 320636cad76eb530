"""jobmesh beside every peer, on the work that each is known for. `peers:PART:PART` runs only those parts."""

import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.comparison import chart, command_lines, pools, report, rules
from benchmarks.comparison.rows import Figures
from benchmarks.support import virtualenvs
from benchmarks.support.common import ROOT, shell, timed

PEERS = ("dask", "ray", "parsl", "mariobros", "snakemake", "hyperqueue")
PARTS = {
    part.__name__: part
    for part in (
        command_lines.throughput,
        command_lines.over_ssh,
        command_lines.beside_slurm,
        command_lines.cold_commands,
        pools.cold_calls,
        rules.rules,
        pools.memory,
        pools.node_failures,
    )
}
VERSION_COMMANDS = {
    "xargs": "xargs --version",
    "GNU make": "make --version",
    "GNU parallel": "parallel --version",
    "Ninja": "ninja --version",
    "Slurm": "SLURM_CONF=/dev/null PATH=$PATH:/usr/sbin slurmd -V",
}


def versions():
    printed = {name: shell(f"{command} 2>/dev/null || true") for name, command in VERSION_COMMANDS.items()}
    found = [f"{name} {match[0]}" for name, text in printed.items() if (match := re.search(r"\d[\d.]+", text))]
    return found + [virtualenvs.version(peer) for peer in PEERS if virtualenvs.is_installed(peer)]


def main(*parts):
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"There is no part called {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
    figures, peers = Figures(), versions()
    try:
        for name in parts or PARTS:
            print(f"{name} took {timed(lambda name=name: PARTS[name](figures)):.0f} s", file=sys.stderr)
    except Exception:
        for key in report.measured_rows(figures):  # They took minutes, and are worth seeing.
            report.print_row(key, figures)
        raise
    print("![Each row's figures as bars, with the peers that beat jobmesh marked](performance.png)")
    report.print_report(figures)
    print(f"\nVersions: {', '.join(peers)}.")
    if os.environ.get("JOBMESH_BENCH_WRITES"):
        chart.draw(figures, ROOT / "docs/performance.png")
    else:
        chart.draw(figures, path := Path(tempfile.mkdtemp(prefix="jobmesh-chart-"), "performance.png"))
        print(f"The chart is in {path}", file=sys.stderr)
