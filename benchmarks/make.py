"""`jobmesh make` beside GNU make on several kinds of rule, and how it grows. On two slots."""

import functools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support.common import RUNS, in_rotation, print_table, sized, speedup, spread, timed, workplace

GNU_MAKE = "make --no-builtin-rules -s -j2"
COPY = "cp {source} {target}"
REDIRECT = "cat {source} > {target}"
SCRIPT = "cat {source} | wc -c > {target}"  # needs a shell, which is bash for us and sh for GNU make
ECHO = "echo x > {target}"
JOBMESH = "import sys; from jobmesh.cli import main; sys.exit(main())"
# Every template seems to hold Mako's own syntax. Text with no `$` or `%` in it is still taken as it is.
ALWAYS_MAKO = "import re; from jobmesh.make.mariofile import templates; templates._MAKO_SYNTAX = re.compile(''); "


def describe(folder, count, command):
    """One pattern rule in each tool's language, which makes out/N from in/N. Ninja has no patterns."""
    (folder / "in").mkdir()
    for number in range(count):
        (folder / f"in/{number}").write_text(f"{number}\n")
    (folder / "mario.ini").write_text(
        f"DEFAULT: ${{['out/%d' % n for n in range({count})]}}\n[copy]\nout/(.*): in/\\1\n"
        f"    {command.format(source='${SOURCES}', target='${TARGET}')}\n"
    )
    (folder / "Makefile").write_text(
        f"all: {' '.join(f'out/{n}' for n in range(count))}\n"
        f"out/%: in/%\n\t{command.format(source='$<', target='$@')}\n"
    )
    (folder / "Snakefile").write_text(
        f"rule all:\n  input: expand('out/{{n}}', n=range({count}))\n"
        "rule copy:\n  input: 'in/{n}'\n  output: 'out/{n}'\n"
        f"  shell: '{command.format(source='{input}', target='{output}')}'\n"
    )
    edges = "".join(f"build out/{n}: copy in/{n}\n" for n in range(count))
    (folder / "build.ninja").write_text(
        f"rule copy\n  command = {command.format(source='$in', target='$out')}\n{edges}"
    )


def describe_each(folder, count, command):
    """A rule for each target."""
    targets = [f"out/{number}" for number in range(count)]
    rules = [f"{target}:\n\t{command.format(target=target)}\n" for target in targets]
    sections = [f"[rule{number}]\n{rule}" for number, rule in enumerate(rules)]
    (folder / "mario.ini").write_text(f"DEFAULT: {' '.join(targets)}\n{''.join(sections)}")
    (folder / "Makefile").write_text(f"all: {' '.join(targets)}\n{''.join(rules)}")


def new_project(write, count, command):
    """A folder for each build, since ext4 is slow to make files where it has just deleted many."""
    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "out").mkdir()
    write(folder, count, command)
    return folder


def check_targets(folder, count, command):
    for number in range(count):
        expected = {SCRIPT: len(str(number)) + 1, ECHO: "x"}.get(command, number)
        assert (folder / f"out/{number}").read_text() == f"{expected}\n"


def checked_build(folder, line, count, command):
    seconds = timed(f"cd {folder} && {line}")
    check_targets(folder, count, command)
    return seconds


def small_rules(count):
    def build(line, write, command):
        return checked_build(new_project(write, count, command), line, count, command)

    lines = {"ours": "jobmesh make --workers 2 >/dev/null 2>&1", "peer": GNU_MAKE}
    rows = []
    for kind in ((describe, REDIRECT), (describe, SCRIPT), (describe_each, ECHO)):
        seconds = in_rotation({name: functools.partial(build, line, *kind) for name, line in lines.items()})
        written = "One pattern" if kind[0] is describe else "A rule for each target"
        command = kind[1].format(source="IN", target="OUT").replace("|", r"\|")
        cost = f"{speedup(seconds, 'peer', 'ours'):.2f}x"
        rows.append([f"{written}: `{command}`", *map(spread, seconds.values()), cost])
    print_table(f"{count:,} rules", ["", "jobmesh", "GNU make", "Our cost"], rows)


def measured(folder):
    """The seconds and MiB of one build's main process, which holds the plan and the controller."""
    began = time.perf_counter()
    process = subprocess.Popen(["jobmesh", "make", "--workers", "2"], cwd=folder, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def growth(counts):
    rows = []
    for count in counts:
        folder = new_project(describe, count, COPY)
        build = measured(folder)
        check_targets(folder, count, COPY)
        again = [statistics.median(column) for column in zip(*(measured(folder) for _ in range(RUNS)), strict=True)]
        rows.append((f"{count:,}", *(f"{seconds:.2f} s, {memory:.0f} MiB" for seconds, memory in (build, again))))
    print_table("Growth", ["Targets", "Build", "Nothing to do"], rows)


def cpu_seconds(program, folder):
    """Of one build, with the children that it waits for."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", program, "make", "-j2"], cwd=folder, stderr=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def templates(count):
    """What it saves to render plain expressions without Mako."""

    def write_each(folder, count, command):
        rules = [f"[rule{n}]\nout/{n}:\n\techo {n} > ${{TARGET}}\n" for n in range(count)]
        (folder / "mario.ini").write_text(f"DEFAULT: {' '.join(f'out/{n}' for n in range(count))}\n{''.join(rules)}")

    small, large = new_project(describe, 10, COPY), new_project(write_each, count, "")
    for folder in (small, large):
        cpu_seconds(JOBMESH, folder)
    cases = {
        "One pattern, 10 targets to make": lambda program: cpu_seconds(program, new_project(describe, 10, COPY)),
        "The same, with nothing to do": lambda program: cpu_seconds(program, small),
        f"{count:,} rules with a command each, nothing to do": lambda program: cpu_seconds(program, large),
    }
    programs, rows = {"ours": JOBMESH, "mako": ALWAYS_MAKO + JOBMESH}, []
    for case, build in cases.items():
        seconds = in_rotation({name: functools.partial(build, text) for name, text in programs.items()}, 3 * RUNS)
        rows.append([case, *map(spread, seconds.values()), f"{speedup(seconds, 'ours', 'mako'):.2f}x"])
    print_table("Templates, in CPU time", ["", "jobmesh", "With Mako for every template", "Mako's cost"], rows)


def main():
    with workplace():
        small_rules(sized(3000, 50))
        growth(sized((10_000, 100_000), (50, 500)))
        templates(sized(500, 20))
