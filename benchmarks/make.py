"""`jobmesh make` beside GNU make, mariobros and Snakemake, on two slots."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.common import peer_python, print_table, shell, side_by_side, speedup, spread, workplace

OURS = "jobmesh make"
COPY = "cp {source} {target}"  # which neither we nor GNU make need a shell for
REDIRECT = "cat {source} > {target}"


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


def commands(*names):
    lines = {OURS: "jobmesh make --workers 2", "GNU make": "make --no-builtin-rules -s -j2"}
    if "mariobros" in names:
        mario = peer_python("mariobros", "mariobros==0.4.4", "setuptools").with_name("mario")
        lines["mariobros"] = f"{mario} --local-scheduler --workers 2"
    if "Snakemake" in names:
        lines["Snakemake"] = f"{peer_python('snakemake', 'snakemake').with_name('snakemake')} --cores 2"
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
    for command in (COPY, REDIRECT):
        with workplace():
            describe(count, command)
            report(f"{count} rules: {command}", from_scratch(commands("GNU make"), count, 5))


def slow_peers(count=3000, peers=("mariobros", "Snakemake")):
    with workplace():
        describe(count, COPY)
        report(f"{count} rules: {COPY}", from_scratch(commands(*peers), count, 1))


def nothing_to_do(count=1000):
    with workplace():
        describe(count, COPY)
        lines = commands("GNU make", "mariobros", "Snakemake")
        shell(lines["Snakemake"])
        shell(lines[OURS] + " --force DEFAULT; rm -f out/.*.jobmesh-*")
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
    nothing_to_do()
    growth()
    slow_peers()
