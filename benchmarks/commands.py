"""Commands that need the shell, beside xargs, and what an idle agent costs."""

import time

from benchmarks.support.common import agent, print_table, shell, side_by_side, sized, speedup, spread, workplace
from benchmarks.support.usage import MIB, cpu_seconds, proportional_bytes, tree

TASKS = sized(5000, 100)
IDLE_SECONDS = sized(5, 0.5)


def through_the_shell():
    seconds = side_by_side(
        {
            "`xargs` and `bash -c`": f"seq {TASKS} | xargs -P2 -I{{}} bash -c '/bin/true {{}} > /dev/null'",
            "`jobmesh run`": f"seq {TASKS} | jobmesh run -j2 '/bin/true {{}} > /dev/null'",
        }
    )
    peer = next(iter(seconds))
    rows = [
        [name, spread([TASKS / value for value in values], "/s", 0), f"{speedup(seconds, name, peer):.2f}x"]
        for name, values in seconds.items()
    ]
    print_table(f"{TASKS:,} commands that need the shell", ["", "Rate", "Against xargs"], rows)


def idle_agent():
    def cpu():
        return sum(cpu_seconds(process.pid) for process in tree(node.pid))

    def row(state):
        time.sleep(1)
        before = cpu()
        time.sleep(IDLE_SECONDS)
        return [state, f"{proportional_bytes(tree(node.pid)) / MIB:.0f} MiB", f"{(cpu() - before) / IDLE_SECONDS:.3%}"]

    with agent() as node:
        shell(f"seq 1000 | jobmesh run -S {node.url} /bin/true")
        rows = [row("with no controller")]
        shell(f"jobmesh nodes add {node.url}")
        rows.append(row("linked to a controller"))
    print_table("An idle agent with its keepers, after 1,000 tasks", ["", "Memory (PSS)", "CPU"], rows)


def main():
    with workplace():
        through_the_shell()
        shell("jobmesh up -S 2/:")
        idle_agent()
