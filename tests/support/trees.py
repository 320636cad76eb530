"""A task whose processes try every way to outlive it."""

from pathlib import Path

from tests.support.processes import lines, wait_until

STUBBORN = """#!/bin/bash
echo $$ >> pids
sleep 600 & echo $! >> pids
(trap '' TERM; bash -c 'echo $$ >> pids; while :; do sleep 0.1; done' & wait) &
(setsid bash -c 'echo $$ >> pids; exec sleep 600' &)
wait
"""


def stubborn_task():
    Path("stubborn").write_text(STUBBORN)
    Path("stubborn").chmod(0o755)
    return "./stubborn"


def stubborn_pids(tasks=1):
    wait_until(lambda: len(lines("pids")) >= 4 * tasks)
    return [int(pid) for pid in lines("pids")[: 4 * tasks]]
