"""Inputs that any front end can be given. Each is a function from a size to `Work`."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

TASKS_PER_SHAPE = 200
VARIABLE_BYTES = 10_000
WORD = "ninechars"
LINE_BYTES = 1000
SLOW_EVERY, SLOW_SECONDS = 50, 0.2


class Work(NamedTuple):
    """Task N runs `argv` with N added, and prints N. As a call, it is `function(*arguments, N)` of program.py."""

    count: int
    argv: list
    function: str = "echo"
    arguments: tuple = ()
    env: dict | None = None
    needs: list | None = None  # for each task: cpus, memory in MiB, and priority
    flood: tuple = ()  # in place of N, the one task prints this line so many times

    def expected_lines(self):
        return Counter(dict([self.flood]) if self.flood else (b"%d\n" % number for number in range(self.count)))


def script(text):
    Path("task.sh").write_text(f"{text}\n")
    return ["/bin/sh", str(Path("task.sh").absolute())]


def short_tasks(count):
    return Work(count, ["/bin/echo"])


def large_environment(size):
    env = {f"LARGE{number}": "x" * VARIABLE_BYTES for number in range(max(1, size // VARIABLE_BYTES))}
    lengths = "+".join(f"${{#{name}}}" for name in env)
    total = len(env) * VARIABLE_BYTES
    argv = script(f"test $(({lengths})) = {total} && echo $1")
    return Work(TASKS_PER_SHAPE, argv, "echo_if_inherited", (total,), env)


def long_commands(size):
    words = [WORD] * (size // len(f"{WORD} "))
    return Work(TASKS_PER_SHAPE, [*script(f"shift {len(words)}; echo $1"), *words], "echo_last", tuple(words))


def much_output(size):
    text, lines = "y" * (LINE_BYTES - 1), max(1, size // LINE_BYTES)
    flood = (f"{text}\n".encode(), lines)
    return Work(1, script(f"yes {text} | head -c {lines * LINE_BYTES}"), "repeat", flood, flood=flood)


def mixed_resources(count):
    """No two tasks ask for the same, so nothing that is kept for each kind of request can be shared."""
    needs = [(1 + (number % 5 == 0), 200 + number, number * 7 % count) for number in range(count)]
    return Work(count, ["/bin/echo"], needs=needs)


def skewed_times(count):
    argv = script(f"test $(($1 % {SLOW_EVERY})) = {SLOW_EVERY - 1} && sleep {SLOW_SECONDS}; echo $1")
    return Work(count, argv, "echo_or_dawdle", (SLOW_EVERY, SLOW_SECONDS))
