"""What is compared, and what jobmesh aims for in each comparison."""

from collections import defaultdict
from typing import NamedTuple

from benchmarks.support.common import sized

LOCAL, TLS, JOURNAL = "jobmesh", "jobmesh over TLS", "jobmesh with the journal"
EXECUTOR, POOL = "`ProcessPoolExecutor`", "`multiprocessing.Pool`"
PARALLEL, SHARED = "GNU parallel", "GNU parallel, shared connection"
CAP_SECONDS = sized(60, 12)  # Whatever has not happened by then is recorded as infinity.


class Bar(NamedTuple):
    """A multiple of a contender's figure, in this row or another. With no contender, an amount in the row's unit."""

    amount: float
    contender: str | None = None
    row: str | None = None


class Row(NamedTuple):
    title: str
    unit: str
    targets: list[Bar]
    goals: list[Bar]
    judged: str = TLS

    @property
    def more_is_better(self):
        return self.unit == "/s"


ROWS = {
    "commands": Row("`/bin/true`", "/s", [Bar(0.8, "xargs")], [Bar(1.2, "xargs")]),
    "ssh": Row("`/bin/true` over ssh", "/s", [Bar(100, PARALLEL), Bar(15, SHARED)], [Bar(1, LOCAL, "commands")], LOCAL),
    "array": Row("A batch array of `true`", "/s", [Bar(20, "Slurm")], [Bar(50, "Slurm")], JOURNAL),
    "submit": Row("Calls, a future each", "/s", [Bar(3, EXECUTOR)], [Bar(8, EXECUTOR)]),
    "map": Row("Calls through `map`", "/s", [Bar(2, POOL)], [Bar(5, POOL)]),
    "call_trip": Row("One call's round trip", "ms", [Bar(4, EXECUTOR)], [Bar(2, EXECUTOR)]),
    "command_trip": Row("One command's round trip", "ms", [Bar(0.5, "Parsl")], [Bar(1.5, EXECUTOR)]),
    "cold_call": Row("Cold start of a call", "s", [Bar(0.5, "Dask")], [], LOCAL),
    "cold_command": Row("Cold start of a command", "s", [Bar(4, PARALLEL)], [Bar(2, PARALLEL)], LOCAL),
    "rules": Row("Small rules", "/s", [Bar(0.4, "GNU make")], [Bar(0.8, "GNU make")], LOCAL),
    "up_to_date": Row("Rules with nothing to do", "s", [Bar(0.25, "Snakemake")], [Bar(1, "mariobros")], LOCAL),
    "idle_memory": Row("Idle memory", "MiB", [Bar(1 / 2, "Parsl")], [Bar(1 / 3, "Parsl")]),
    "queued_memory": Row("Memory per queued call", "bytes", [Bar(0.5, "Dask")], [Bar(0.25, "Dask")]),
    "frozen": Row("A frozen node's task reruns", "s", [Bar(8)], [Bar(4)]),
    "daemon_killed": Row("A killed daemon's task reruns", "s", [Bar(1)], [Bar(0.05)]),
    "killed": Row("A wholly killed node's task reruns", "s", [Bar(1)], [Bar(0.05)]),
    "left": Row("Left running by a killed daemon", "processes", [Bar(0)], []),
}


class Figures:
    """Every run's figure, by row and contender, and who could not take part."""

    def __init__(self):
        self.runs = defaultdict(lambda: defaultdict(list))
        self.left_out = defaultdict(dict)

    def add(self, row, contender, *values):
        self.runs[row][contender] += values

    def add_all(self, row, values_by_contender):
        for contender, values in values_by_contender.items():
            self.add(row, contender, *values)


def is_ours(contender):
    return contender.startswith(LOCAL)
