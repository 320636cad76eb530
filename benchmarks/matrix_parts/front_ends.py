"""Gives `Work` to each front end. Each function here prepares the current directory, and returns a `Trial`."""

import os
import pickle
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.matrix_parts.links import SLOTS, STANDING

STDOUT, STDERR = "stdout", "stderr"
PROGRAM = Path(__file__).with_name("program.py")
RECIPE = Path(__file__).with_name("recipe.py")
NODE_SCRIPT = """\
import sys
from jobmesh.recipes import NodeTask

class Echo(NodeTask):
    def run(self, number):
        print(number)

sys.exit(Echo(*sys.argv[1:4]).run_with_stored_arguments())
"""


class Trial(NamedTuple):
    command: str  # for bash; only this is measured
    expected: Counter
    lines: Callable  # gives the lines that the command has left
    env: dict | None = None


def printed():
    return lines_of([STDOUT])


def written():
    return lines_of(entry.path for entry in os.scandir("out"))


def lines_of(paths):
    for path in paths:
        with open(path, "rb") as file:
            yield from file


def logged():
    """What a recipe's jobs printed. `echo` also shows the two words that a recipe adds after the job's number."""
    for line in lines_of([STDERR]):
        if said := re.search(rb" INFO .*?\[[^]]+\] ", line):
            yield line[said.end() :].replace(b" jobmesh 3\n", b"\n")


def order_for(link, **fields):
    """Leaves a Python program its instructions, as plain values: it must not pay for importing the benchmarks."""
    Path("order").write_bytes(pickle.dumps({"node": None if link.name == STANDING else link.node, **fields}))


def program(name, link, **fields):
    order_for(link, **fields)
    return f"python {shlex.quote(str(PROGRAM))} {name}"


def run(work, link):
    passed = "".join(f" --env {name}" for name in work.env or ())
    command = f"seq 0 {work.count - 1} | jobmesh run {link.options} --workdir $PWD{passed} {shlex.join(work.argv)}"
    return Trial(command, work.expected_lines(), printed, work.env)


def submit(work, link):
    link.start_controller()
    os.mkdir("out")
    Path("job.sh").write_text(f"#!/bin/sh\nexec {shlex.join(work.argv)} ${{1:-$SLURM_ARRAY_TASK_ID}}\n")
    command = f"jobmesh submit --wait --array 0-{work.count - 1} -o out/%a job.sh"
    if work.needs:
        jobs = [
            [f"-c{cpus}", f"--mem={memory}M", f"--nice={priority}", "-o", f"out/{number}", "job.sh", str(number)]
            for number, (cpus, memory, priority) in enumerate(work.needs)
        ]
        command = program("submit_each", link, jobs=jobs)
    return Trial(command, work.expected_lines(), written, work.env)


def execute(work, link):
    link.start_controller()
    command = f"seq 0 {work.count - 1} | xargs -P{SLOTS} -n1 jobmesh exec {shlex.join(work.argv)}"
    return Trial(command, work.expected_lines(), printed, work.env)


def build(rules, link, expected, env=None):
    Path("mario.ini").write_text(rules)
    return Trial(f"jobmesh make {link.options}", expected, written, env)


def each_of(pattern, count):
    """A MarioFile's expression for so many names."""
    return f"${{['{pattern}' % n for n in range({count})]}}"


def make(work, link):
    rule = f"\n    {shlex.join(work.argv)} ${{MATCH.group(1)}} > ${{TARGET}}\n"
    sections = [
        f"[task{number}]\nRESOURCES_cpus = {cpus}\npriority = {priority}\nout/({number}):{rule}"
        for number, (cpus, _, priority) in enumerate(work.needs or ())
    ]
    rules = "".join(sections) or f"[task]\nout/(.*):{rule}"
    return build(f"DEFAULT: {each_of('out/%d', work.count)}\n{rules}", link, work.expected_lines(), work.env)


def recipe_command(link, **fields):
    order_for(link, **fields)
    return f"python {shlex.quote(str(RECIPE))} {link.options}"


def recipe(work, link):
    command = recipe_command(link, steps=0, **work._asdict())
    if work.env:
        Path("env.sh").write_text("".join(f"export {name}={value}\n" for name, value in work.env.items()))
        command += ' --setup ". $PWD/env.sh"'
    return Trial(command, work.expected_lines(), logged)


def recipe_with_node_script(work, link):
    Path("node.py").write_text(NODE_SCRIPT)
    return recipe(work._replace(argv=["python", "node.py"]), link)


def from_python(name):
    return lambda work, link: Trial(program(name, link, **work._asdict()), work.expected_lines(), printed)
