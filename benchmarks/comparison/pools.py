"""The rows in which Python pools take part."""

import contextlib
import functools
import time

from benchmarks.comparison.launcher import started, take_turn
from benchmarks.comparison.rows import EXECUTOR, JOURNAL, LOCAL, POOL, TLS, is_ours
from benchmarks.support import virtualenvs
from benchmarks.support.common import RUNS, in_rotation, rotated, sized

OURS, DISTRIBUTED = (LOCAL, TLS, JOURNAL), ("Dask", "Ray", "Parsl")
COMMANDS = ("commands", "command_trip")
CALLS = (*COMMANDS, "call_trip", "submit")
SPEED_WORKLOADS = {
    **dict.fromkeys(OURS, (*CALLS, "map_items")),
    EXECUTOR: (*CALLS, "map_items", "map_chunks"),
    POOL: ("map_items", "map_chunks"),
    "Dask": (*CALLS, "map_items", "map_chunks"),
    "Ray": (*CALLS, "map_chunks"),
    "Parsl": CALLS,
    "HyperQueue": COMMANDS,
}


def record(figures, contender, found):
    for workload, value in found.items():
        if workload == "commands" and is_ours(contender):
            figures.add(workload, f"{contender}, `spawn`", value)
        elif workload in ("map_items", "map_chunks"):
            figures.add("map", contender + ", in chunks" * (workload == "map_chunks"), value)
        else:
            figures.add(workload, contender, value)


def turns(figures, workloads):
    """For each contender, a function that takes one turn and records it."""

    def turn(contender):
        record(figures, contender, take_turn(contender, *workloads[contender]))

    return {contender: functools.partial(turn, contender) for contender in workloads}


def speed_turns(figures):
    workloads = dict(SPEED_WORKLOADS)
    if not virtualenvs.is_installed("hyperqueue"):
        for row in workloads.pop("HyperQueue"):
            figures.left_out[row]["HyperQueue"] = "pip found no build for this machine"
    return turns(figures, workloads)


def cold_calls(figures):
    in_rotation(turns(figures, dict.fromkeys((*OURS, EXECUTOR, *DISTRIBUTED), ("cold_call",))), sized(5, 1))


def memory(figures):
    """On new pools, since one that has worked has freed memory to use again."""
    in_rotation(turns(figures, dict.fromkeys((*OURS, EXECUTOR, *DISTRIBUTED), ("idle_memory", "queued_memory"))))


def node_failures(figures):
    """Each trial has the machine to itself until just after its signal, and then waits beside the later ones."""
    trials = [(peer, "frozen") for peer in DISTRIBUTED]  # Once is enough for a timer that outlasts the cap.
    for failure in ("killed", "daemon_killed"):
        trials += [(name, failure) for turn in range(RUNS) for name in rotated((TLS, JOURNAL, *DISTRIBUTED), turn)]
    trials += [(name, "left") for name in (*DISTRIBUTED, TLS, JOURNAL)]
    trials += [(name, "frozen") for turn in range(RUNS) for name in rotated((TLS, JOURNAL), turn)]
    with contextlib.ExitStack() as stack:
        waiting = []
        for contender, failure in trials:
            turn = stack.enter_context(started(contender, failure, apart=True))
            turn.wait_for_file("signalled")
            time.sleep(0.5)
            waiting.append((contender, turn))
        for contender, turn in waiting:
            record(figures, contender, turn.figures())
    for row in ("frozen", "killed", "daemon_killed", "left"):
        figures.left_out[row]["HyperQueue"] = "its package on PyPI has no separate worker"
