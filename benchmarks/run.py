"""`jobmesh run` beside GNU parallel: --pipe, large output, options that add work, and a million lines."""

import subprocess
import time
from pathlib import Path

from benchmarks.support.common import print_table, shell, side_by_side, sized, speedup, spread, workplace
from benchmarks.support.usage import MIB, proportional_bytes, tree

TEXT_BYTES, INPUT_LINES = sized((5 * 10**8, 10**6), (10**6, 20_000))

# In each line, P stands for the program.
LINES = {
    "--pipe, 500 MB in 1M blocks": "P --pipe wc -l <text",
    "--pipe, 500 MB in 20M blocks": "P --pipe --block 20M wc -l <text",
    "--pipe -k cat, 500 MB": "P --pipe -k cat <text",
    "--pipe -N 100, 500 blocks": "seq 50000 | P --pipe -N 100 wc -l",
    "grouped output, 4 tasks of 250 MB": "P head -c 250000000 ::: text text text text",
    "grouped output, 500 tasks of 1 MB": "seq 500 | P -k -N0 head -c 1000000 text",
    "--tag, 4 tasks of 25 MB": "P --tag head -c 25000000 ::: text text text text",
    "--line-buffer, 4 tasks of 125 MB": "P --lb head -c 125000000 ::: text text text text",
    "-k --tag --joblog, 1,000 tasks": "seq 1000 | P -k --tag --joblog log /bin/echo",
    "-X, 200,000 values": "seq 200000 | P -X /bin/echo",
}


def compare(titles):
    line = b"".join(b"%d some words of text, as a log or a table would have them\n" % n for n in range(10**5))
    with open("text", "wb") as file:
        for _ in range(-(-TEXT_BYTES // len(line))):
            file.write(line)
    rows = []
    for title in titles:
        programs = {"ours": "jobmesh run -j2", "peer": "PARALLEL_SHELL=/bin/sh parallel -j2"}
        commands = {
            name: f"set -o pipefail; {LINES[title].replace('P ', f'{p} ')} | wc -c" for name, p in programs.items()
        }
        sizes = set()
        seconds = side_by_side({name: lambda c=c, s=sizes: s.add(shell(c)) for name, c in commands.items()})
        assert len(sizes) == 1, f"the outputs differ in size: {sizes}"
        ratio = f"{speedup(seconds, 'ours', 'peer'):.2f}x"
        rows.append((title, spread(seconds["ours"], digits=2), spread(seconds["peer"], digits=2), ratio))
    print_table("jobmesh run on two slots", ("Work", "jobmesh run", "GNU parallel", "Speed"), rows)


def peak_memory(options, until=lambda: False):
    """The PSS of all of the run's processes, sampled ten times a second. `until` interrupts it."""
    command = ["jobmesh", "run", "-j2", "-k", "--bar", "--joblog", "log", *options, "/bin/true", "::::", "million"]
    peak = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not until():
            peak = max(peak, proportional_bytes(tree(process.pid)))
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == (143 if until() else 0)
    return f"{int(shell('wc -l <log')) - 1:,}", f"{peak / MIB:.0f} MiB"


def million():
    shell(f"seq -f 'data/sample-%07.0f.txt' {INPUT_LINES} >million")
    rows = [("25 lines a task", *peak_memory(["-n", "25"]))]
    shell(": >log")
    rows.append(
        ("a task a line, interrupted", *peak_memory([], lambda: Path("log").stat().st_size > 7.5 * INPUT_LINES))
    )
    shell("sed -i 1q log")
    done = INPUT_LINES * 995 // 1000
    shell(rf"""head -{done} million | awk '{{print NR "\t:\t0\t0\t0\t0\t0\t0\t/bin/true " $0}}' >>log""")
    rows.append((f"a task a line, resumed after {done:,}", *peak_memory(["--resume"])))
    print_table(f"{INPUT_LINES:,} lines of input", ("Run", "Rows in the log", "Peak memory, all processes"), rows)


def main():
    with workplace():
        compare(LINES)
        million()
