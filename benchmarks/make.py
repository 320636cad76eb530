"""`jobmesh make` beside GNU make, mariobros and Snakemake, on two slots."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.common import RUNS, print_table, side_by_side, speedup, spread, workplace
from benchmarks.virtualenvs import program

PEERS = ("mariobros", "snakemake")
OURS = "jobmesh make"
COPY = "cp {source} {target}"
REDIRECT = "cat {source} > {target}"
SCRIPT = "cat {source} | wc -c > {target}"  # needs a shell, which is bash for us and sh for GNU make
ECHO = "echo x > {target}"


def describe(count, command):
    """One pattern rule in each tool's language, which makes out/N from in/N."""
    Path("in").mkdir(exist_ok=True)
    for number in range(count):
        Path(f"in/{number}").write_text(f"{number}\n")
    Path("mario.ini").write_text(
        f"DEFAULT: ${{['out/%d' % n for n in range({count})]}}\n[copy]\nout/(.*): in/\\1\n"
        f"    {command.format(source='${SOURCES}', target='${TARGET}')}\n"
    )
    Path("Makefile").write_text(
        f"all: {' '.join(f'out/{n}' for n in range(count))}\n"
        f"out/%: in/%\n\t{command.format(source='$<', target='$@')}\n"
    )
    Path("Snakefile").write_text(
        f"rule all:\n  input: expand('out/{{n}}', n=range({count}))\n"
        "rule copy:\n  input: 'in/{n}'\n  output: 'out/{n}'\n"
        f"  shell: '{command.format(source='{input}', target='{output}')}'\n"
    )


def describe_each(count, command):
    """A rule for each target."""
    targets = [f"out/{number}" for number in range(count)]
    rules = [f"{target}:\n\t{command.format(target=target)}\n" for target in targets]
    sections = [f"[rule{number}]\n{rule}" for number, rule in enumerate(rules)]
    Path("mario.ini").write_text(f"DEFAULT: {' '.join(targets)}\n{''.join(sections)}")
    Path("Makefile").write_text(f"all: {' '.join(targets)}\n{''.join(rules)}")


def commands(*names):
    lines = {OURS: "jobmesh make --workers 2", "GNU make": "make --no-builtin-rules -s -j2"}
    if "mariobros" in names:
        mario = program("mariobros", "mario")
        lines["mariobros"] = f"{mario} --local-scheduler --workers 2"
    if "Snakemake" in names:
        lines["Snakemake"] = f"{program('snakemake', 'snakemake')} --cores 2"
    return {name: f"{lines[name]} >/dev/null 2>&1" for name in (OURS, *names)}


def clean():
    """Moved, not deleted: ext4 is slow to make files where it has just deleted many."""
    for folder in filter(os.path.exists, ("out", ".jobmesh", ".snakemake")):
        os.rename(folder, f"used-{time.monotonic_ns()}")
    os.mkdir("out")


def from_scratch(lines, count, runs):
    seconds = {name: [] for name in lines}
    for _ in range(runs):
        for name, line in lines.items():
            clean()
            seconds[name] += side_by_side({name: line}, 1)[name]
            assert len(os.listdir("out")) == count, name
    return seconds


def report(title, seconds):
    rows = [(name, spread(times), f"{1 / speedup(seconds, OURS, name):.3f}") for name, times in seconds.items()]
    print_table(title, ["", "time", "ours as a multiple"], rows)


def small_rules(count=3000):
    for write, command in ((describe, COPY), (describe, REDIRECT), (describe, SCRIPT), (describe_each, ECHO)):
        with workplace():
            write(count, command)
            kind = "one pattern" if write is describe else "written out"
            report(f"{count} rules, {kind}: {command}", from_scratch(commands("GNU make"), count, RUNS))


def peers(count=1000):
    """Each tool builds in a folder of its own, once, and then finds nothing to do."""
    with workplace():
        lines = commands("GNU make", "mariobros", "Snakemake")
        for number, name in enumerate(lines):
            os.makedirs(f"{number}/out")
            os.chdir(str(number))
            describe(count, COPY)
            os.chdir("..")
            lines[name] = f"cd {number} && {lines[name]}"
        report(f"{count} rules: {COPY}", side_by_side(lines, 1))
        assert all(len(os.listdir(f"{number}/out")) == count for number in range(len(lines)))
        report(f"{count} targets, nothing to do", side_by_side(lines, 5))


def measured():
    """The seconds and MiB of one build's main process, which holds the plan and the controller."""
    began = time.perf_counter()
    process = subprocess.Popen(["jobmesh", "make", "--workers", "2"], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def growth(counts=(10_000, 100_000)):
    rows = []
    for count in counts:
        with workplace():
            describe(count, COPY)
            build = measured()
            assert len(os.listdir("out")) == count
            again = [statistics.median(column) for column in zip(*(measured() for _ in range(3)), strict=True)]
            rows.append((count, *(f"{seconds:.2f} s, {memory:.0f} MiB" for seconds, memory in (build, again))))
    print_table("Growth", ["targets", "build", "nothing to do"], rows)


def main():
    small_rules()
    peers()
    growth()
