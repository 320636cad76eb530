"""A client whose system numbers its signals differently."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jobmesh.protocols.system.signals import describe_signal, linux_number, parse_signal
from tests.support.processes import jobmesh, lines, wait_until

# As on macOS, where 30 and 31 are USR1 and USR2, 10 is BUS, and there are no real-time signals.
AS_ON_MACOS = """
import enum, signal, sys
numbers = {**signal.Signals.__members__, "SIGUSR1": 30, "SIGUSR2": 31, "SIGBUS": 10, "SIGSYS": 12}
for name in ("SIGPWR", "SIGRTMIN", "SIGRTMAX"):
    del numbers[name], vars(signal)[name]
signal.Signals = enum.IntEnum("Signals", {name: int(number) for name, number in numbers.items()})
vars(signal).update(signal.Signals.__members__)
from jobmesh.cli import main
main()
"""
TRAPS = """#!/bin/bash
for name in USR1 USR2 PWR SYS; do trap "echo $name >> got" $name; done
until test -e go; do sleep 0.05; done
"""


def on_macos(*arguments):
    subprocess.run([sys.executable, "-c", AS_ON_MACOS, *arguments], check=True, stdin=subprocess.DEVNULL)


def test_a_task_gets_the_signal_that_the_client_meant():
    jobmesh("up", "-S", "1/:")
    Path("job.sh").write_text(TRAPS)
    on_macos("submit", "-t", "1", "--signal", "B:USR1@55", "job.sh")
    wait_until(lambda: lines("got"))
    for count, spelling in enumerate(["USR2", "30"], 2):
        on_macos("shims", "--call", "scancel", "--batch", "--signal", spelling, "1")
        wait_until(lambda count=count: len(lines("got")) == count)
    Path("go").touch()
    assert lines("got") == ["USR1", "USR2", "USR1"]


def test_names_and_numbers_are_those_of_the_shell():
    listed = subprocess.check_output(
        ["bash", "-c", "for n in {1..31} {34..49}; do echo $n $(kill -l $n); done"], text=True
    )
    for number, name in map(str.split, listed.splitlines()):
        assert linux_number(parse_signal(name.lower())) == linux_number(parse_signal(number)) == int(number)
    assert describe_signal(signal.SIGUSR1) == f"signal 10 ({signal.strsignal(10)})"
    assert describe_signal(40) == "signal 40"


@pytest.mark.parametrize("text", ["0", "65", "INFO", "SIG", "RTMIN+31", "_IGN"])
def test_a_signal_that_no_node_has_is_refused(text):
    with pytest.raises(ValueError, match="there is no signal"):
        parse_signal(text)
