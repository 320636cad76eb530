"""Python calls that carry data or take uneven times, on two slots, beside the standard pools."""

import functools

from benchmarks.comparison.launcher import take_turn
from benchmarks.comparison.rows import EXECUTOR, JOURNAL, LOCAL, POOL, TLS
from benchmarks.support.common import in_rotation, print_table, spread

COLUMNS = {
    "map_records": ("`map` of 1 kB records", "/s", 0),
    "map_uneven": ("`map` of uneven calls", "/s", 0),
    "large_array": ("200 MB there and back", "s", 2),
}


def main():
    contenders = (LOCAL, TLS, JOURNAL, EXECUTOR, POOL)
    turns = in_rotation({name: functools.partial(take_turn, name, *COLUMNS) for name in contenders})
    rows = [
        [name, *(spread([run[key] for run in runs], *form) for key, (_, *form) in COLUMNS.items())]
        for name, runs in turns.items()
    ]
    print_table("Python calls", ["", *(title for title, *_ in COLUMNS.values())], rows)
