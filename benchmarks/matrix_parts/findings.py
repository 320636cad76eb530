"""Picks out the cells that cost much more than their neighbours, or grow faster than their input."""

import math
import re
from typing import NamedTuple

NEIGHBOUR_LIMIT = 3
TENFOLD_LIMIT = 12
MEASURES = {"time": "seconds", "memory": "peak_bytes"}
UNEXPLAINED = "**not established**"
# The first pattern that is found in "cell: measure" applies.
CAUSES = {
    r"^Short.* / ssh / 1: time": "The time includes a login, which the controller behind `submit` has made beforehand",
    r"^Short.*`exec` /.* 1,000: time": "Each task is a new `jobmesh exec`, which starts Python and loads Twisted",
    r"^Short.*node scripts.*: time": "Each job is a new Python",
    r"^Short.*(`make`|recipe|`spawn`) /.* 100,000: memory": "The program holds an object for each task. `run` streams",
    r"^Short.*`Cluster.submit`.*: time": "Each call has a future of its own, where `map` has one for a chunk",
    r"^(Large env|Long comm).* PB ": "PB sends the variables with every call, and codes each word in Python",
    r"^Long comm.*`make`.* 100,000: time": "A command past 100,000 bytes travels as a file, which bash then reads",
    r"^Long comm.*(recipe|`spawn`) / ssh.*: time": "The agent that goes to an ssh host has msgpack in pure Python",
    r"^Long comm.*(recipe|`spawn`).*: memory": "The program holds every command, where an array has one script",
    r"^Output.*`spawn`.*: memory": "`spawn` captures the output in memory",
    r"^Output.*recipe.*: time": "Each line crosses the link, and becomes a log record",
    r"^Output.*: time": "The output is brought to the caller. With `submit` and `make` the task writes its own file",
    r"^(A chain|A fan|Mixed).* / `submit`.*: time": "Each task is a job, which is connected, stored and synced alone",
}


class Cell(NamedTuple):
    table: str
    row: str
    family: str
    link: str
    size: int

    def __str__(self):
        return f"{self.table} / {self.row} / {self.link} / {self.size:,}"


class Excess(NamedTuple):
    ratio: float
    cell: Cell
    measure: str
    neighbour: str


def ratios(cost, other):
    return {name: getattr(cost, field) / (getattr(other, field) or math.inf) for name, field in MEASURES.items()}


def cause(cell, measure):
    return next((text for pattern, text in CAUSES.items() if re.search(pattern, f"{cell}: {measure}")), UNEXPLAINED)


def are_neighbours(cell, other):
    """The same input, with either another link or another front end that does the same work."""
    same_work = (cell.table, cell.size, cell.family) == (other.table, other.size, other.family)
    return same_work and (cell.row == other.row) != (cell.link == other.link)


def costly(costs):
    """Each cell is held against the cheapest of its neighbours."""
    for cell, cost in costs.items():
        against = {other: ratios(cost, costs[other]) for other in costs if are_neighbours(cell, other)}
        for measure in MEASURES if against else ():
            ratio, other = max((each[measure], other) for other, each in against.items())
            if ratio > NEIGHBOUR_LIMIT:
                neighbour = other.link if other.row == cell.row else other.row
                yield Excess(ratio, cell, measure, neighbour)


def by_cause(excesses):
    """One row for each cause, with its worst cell. Each cell that has none gets a row of its own."""
    groups = {}
    for excess in excesses:
        text = cause(excess.cell, excess.measure)
        groups.setdefault((text, excess if text == UNEXPLAINED else None), []).append(excess)
    for (text, _), group in groups.items():
        worst = max(group)
        ratio = f"{worst.ratio:.1f}x the {worst.measure} of {worst.neighbour}"
        yield text, len({excess.cell for excess in group}), worst.cell, ratio


def steep(costs):
    """Each cell is held against the next smaller input."""
    for cell, cost in costs.items():
        smaller = [other for other in costs if other._replace(size=cell.size) == cell and other.size < cell.size]
        if before := max(smaller, default=None):
            growth = cell.size / before.size
            limit = TENFOLD_LIMIT ** math.log10(growth)
            for measure, ratio in ratios(cost, costs[before]).items():
                if ratio > limit:
                    yield cell, measure, f"{growth:,.0f}x", f"{ratio:.1f}x", f"{limit:,.0f}x"
