"""The rows in which whole command lines are timed, start-up included."""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

from benchmarks import batch, ssh
from benchmarks.comparison.pools import speed_turns
from benchmarks.comparison.rows import JOURNAL, LOCAL, PARALLEL, SHARED, TLS
from benchmarks.support.common import agent, in_rotation, shell, side_by_side, sized, timed, workplace
from tests.support.slurm import Slurm

TASKS = sized(10_000, 200)
# It starts a shell for each task, and dash starts soonest. Ungrouped output needs no files.
TUNED_PARALLEL = "PARALLEL_SHELL=/bin/sh parallel --will-cite --ungroup"
MAKEFILE = "TASKS := $(shell cat)\n.PHONY: all $(TASKS)\nall: $(TASKS)\n$(TASKS):\n\t@$(RUN) $@\n"
# Timed from inside Slurm's namespace, so that entering it does not count.
MEDIAN_MILLISECONDS = """
import statistics, subprocess, sys, timeit
trip = lambda: subprocess.run(sys.argv[1:], stdin=subprocess.DEVNULL, check=True)
print(1000 * statistics.median(timeit.repeat(trip, number=1, repeat=9)))
"""


@contextlib.contextmanager
def our_options():
    """In a workplace, the options that choose each form of jobmesh, on two slots."""
    with workplace(), agent() as node, agent("b") as journalled:
        shell(f"jobmesh up -S {journalled.url}")
        yield {LOCAL: "-j2", TLS: f"-S {node.url}", JOURNAL: "--controller home"}


def rate_turns(figures, row, lines):
    """Each line is a count, and a command that runs PROGRAM on each line of its input.

    `/bin/true` leaves only its status to check, so each is first seen to run `/bin/echo` once for each value.
    """

    def turn(name, count, line):
        figures.add(row, name, count / timed(f"seq {count} | {line.replace('PROGRAM', '/bin/true')}"))

    for name, (_, line) in lines.items():
        printed = shell(f"seq 6 | {line.replace('PROGRAM', '/bin/echo')}")
        assert sorted(printed.splitlines()) == list("123456"), f"{name} printed {printed!r}"
    return {f"{name} ({row})": functools.partial(turn, name, *line) for name, line in lines.items()}


def throughput(figures):
    """The pools take their turns in the same rotation, since they share the row of `/bin/true`."""
    with our_options() as options:
        Path("Makefile").write_text(MAKEFILE)
        lines = {
            **{name: (TASKS, f"jobmesh run {option} PROGRAM") for name, option in options.items()},
            "xargs": (TASKS, "xargs -P2 -n1 PROGRAM"),
            "GNU make": (TASKS, "make --no-builtin-rules -s -j2 RUN=PROGRAM"),
            PARALLEL: (TASKS // 10, f"{TUNED_PARALLEL} -j2 PROGRAM"),
        }
        in_rotation(rate_turns(figures, "commands", lines) | speed_turns(figures))


def cold_commands(figures):
    def echo(line):
        assert shell(f"{line} echo ::: a") == "a\n"

    with our_options() as options:
        lines = {name: f"jobmesh run {option}" for name, option in options.items()} | {PARALLEL: TUNED_PARALLEL}
        works = {name: functools.partial(echo, line) for name, line in lines.items()}
        figures.add_all("cold_command", side_by_side(works, sized(15, 1)))


def over_ssh(figures):
    with ssh.one_host() as (_, shared):
        shell("jobmesh up -S 2/host1")
        lines = {
            LOCAL: (TASKS, "jobmesh run -S 2/host1 PROGRAM"),
            JOURNAL: (TASKS, "jobmesh run --controller home PROGRAM"),
            PARALLEL: (sized(60, 6), f"{TUNED_PARALLEL} -S 2/host1 PROGRAM"),
            SHARED: (sized(300, 6), f"{TUNED_PARALLEL} --ssh '{shared}' -S 2/host1 PROGRAM"),
        }
        in_rotation(rate_turns(figures, "ssh", lines))


def beside_slurm(figures):
    def trip(*command, prefix=()):
        return lambda: float(subprocess.check_output([*prefix, sys.executable, "-c", MEDIAN_MILLISECONDS, *command]))

    with batch.standing_queue(), Slurm(cpus=2) as slurm:
        rates = batch.array_rates(slurm, "#!/bin/sh\ntrue\n")
        figures.add_all("array", dict(zip(("Slurm", JOURNAL, "xargs, with no queue"), rates, strict=True)))
        trips = {
            "`srun`": trip("srun", "--quiet", "/bin/true", prefix=slurm.prefix),
            f"{JOURNAL}, `exec`": trip("jobmesh", "exec", "/bin/true"),
        }
        figures.add_all("command_trip", in_rotation(trips))
