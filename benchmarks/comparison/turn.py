"""One pool's turn, in its own virtualenv: `turn ADAPTER WORKLOAD...` leaves the figures in figures.json."""

import os
import sys

from benchmarks.comparison import workloads
from benchmarks.comparison.adapters import ADAPTERS


def measure(adapter, *names):
    if names[0] in ("frozen", "killed", "daemon_killed", "left"):
        from benchmarks.comparison import node_failure

        return {name: getattr(node_failure, name)(ADAPTERS[adapter](apart=True)) for name in names}
    pool = ADAPTERS[adapter]()
    if names != ("cold_call",) and hasattr(pool, "submit"):
        workloads.warm_up(pool)
    return {name: getattr(workloads, name)(pool) for name in names}


if __name__ == "__main__":
    status = 1
    try:
        figures = measure(*sys.argv[1:])
        import json

        with open("figures.json", "w") as file:
            json.dump(figures, file)
        status = 0
    except Exception:
        sys.excepthook(*sys.exc_info())
    # A pool that has lost a node may never shut down. Its processes end with the pid namespace.
    os._exit(status)
