"""Each front end on each link, with many tasks and with odd inputs. Every result is checked.

For a trial: python -m benchmarks 'matrix:chain.*make.*(local|ssh):--scale=0.1'
"""

import argparse
import functools
import re
import sys
import time

from benchmarks.matrix_parts import findings
from benchmarks.matrix_parts.cell import Cost, Failure, measure
from benchmarks.matrix_parts.findings import Cell
from benchmarks.matrix_parts.links import LINKS, SLOTS
from benchmarks.matrix_parts.rows import TABLES
from benchmarks.support.common import print_table, sized, workplace
from benchmarks.support.usage import MIB

LEGEND = (
    f"Each cell is one run on one node of {SLOTS} slots: the time from start to exit, and peak memory (PSS, sampled)"
    " of all processes, those of the node included. A number in brackets is that of a cause, listed below the tables."
)


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix", description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="only cells whose 'table / row / link / size' has this")
    parser.add_argument("--scale", type=float, default=sized(1, 0.001), help="multiplies every size")
    parser.add_argument("--limit", type=int, default=400, help="seconds after which a cell has failed")
    parser.add_argument("--list", action="store_true", help="name the cells, and run none")
    return parser.parse_args(arguments)


def chosen_cells(table, options):
    """Gives each with its row, and the cause if it cannot be run."""
    for row in table.rows:
        for size in table.sizes:
            for link in LINKS:
                cell = Cell(table.title, row.name, row.family, link, max(1, round(size * options.scale)))
                if re.search(options.pattern, str(cell), re.IGNORECASE):
                    yield cell, row, row.gap(link, size)


def describe(outcome, gaps):
    if isinstance(outcome, Cost):
        return f"{outcome.seconds:.2f} s, {outcome.peak_bytes / MIB:,.0f} MiB"
    if isinstance(outcome, Failure):
        return "**failed**"
    return f"none [{gaps.setdefault(outcome, len(gaps) + 1)}]"


def print_outcomes(table, outcomes, gaps):
    lines = {}
    for cell, outcome in outcomes.items():
        lines.setdefault((cell.row, f"{cell.size:,}"), dict.fromkeys(LINKS, ""))[cell.link] = describe(outcome, gaps)
    print_table(table.title, ["", table.unit, *LINKS], [(*key, *line.values()) for key, line in lines.items()])


def print_list(title, headings, rows):
    if rows := list(rows):
        print_table(title, headings, rows)
    else:
        print(f"\n{title}: none.")


def costs_among(outcomes):
    return {cell: outcome for cell, outcome in outcomes.items() if isinstance(outcome, Cost)}


def print_findings(outcomes):
    costs = costs_among(outcomes)
    title = f"Cells that cost over {findings.NEIGHBOUR_LIMIT}x their cheapest neighbour"
    print_list(title, ["Cause", "Cells", "At worst", "Ratio"], findings.by_cause(findings.costly(costs)))
    title = f"Cells where ten times the input costs over {findings.TENFOLD_LIMIT}x"
    print_list(title, ["Cell", "In", "Input", "Cost", "Allowed"], findings.steep(costs))


def run_table(table, options, folder, began):
    def run(cell):
        outcome = measure(functools.partial(rows[cell.row].prepare, cell.size), cell.link, folder, options.limit)
        detail = f"{outcome.cpu_seconds:.2f} s of CPU" if isinstance(outcome, Cost) else outcome.reason
        minutes = (time.monotonic() - began) / 60
        print(f"[{minutes:4.1f} min] {cell}: {describe(outcome, {})}, {detail}", file=sys.stderr, flush=True)
        return outcome

    rows = {row.name: row for row in table.rows}
    outcomes = {cell: gap or run(cell) for cell, _, gap in chosen_cells(table, options)}
    for cell in {cell for cell, *_ in findings.steep(costs_among(outcomes))}:
        three = [outcomes[cell], run(cell), run(cell)]
        outcomes[cell] = next((each for each in three if isinstance(each, Failure)), None) or sorted(three)[1]
    return outcomes


def main(*arguments):
    options, outcomes, gaps, began = parse(arguments), {}, {}, time.monotonic()
    if options.list:
        print(*(cell for table in TABLES for cell, _, gap in chosen_cells(table, options) if not gap), sep="\n")
        return
    print(f"\n{LEGEND}", flush=True)
    with workplace() as folder:
        for table in TABLES:
            if found := run_table(table, options, folder, began):
                print_outcomes(table, found, gaps)
                outcomes.update(found)
    print_list("Cells that are not run", ["", "Cause"], [(f"[{number}]", text) for text, number in gaps.items()])
    print_findings(outcomes)
    if failures := [
        (cell, each.reason.replace("|", "/")) for cell, each in outcomes.items() if isinstance(each, Failure)
    ]:
        print_table("Cells that failed", ["Cell", "Reason"], failures)
        sys.exit(f"{len(failures)} cells of the matrix failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
