"""`jobmesh run` beside GNU parallel: --pipe, large output, options that add work, and a million lines."""

import subprocess
import time
from pathlib import Path

from benchmarks.common import print_table, shell, side_by_side, speedup, spread, workplace

# In each line, P stands for the program.
LINES = {
    "--pipe, 1 GB in 1M blocks": "P --pipe wc -l <text",
    "--pipe, 1 GB in 20M blocks": "P --pipe --block 20M wc -l <text",
    "--pipe -k cat, 1 GB": "P --pipe -k cat <text",
    "--pipe -N 100, 2,000 blocks": "seq 200000 | P --pipe -N 100 wc -l",
    "grouped output, 4 tasks of 500 MB": "P head -c 500000000 ::: text text text text",
    "grouped output, 1,000 tasks of 1 MB": "seq 1000 | P -k -N0 head -c 1000000 text",
    "--tag, 4 tasks of 50 MB": "P --tag head -c 50000000 ::: text text text text",
    "--line-buffer, 4 tasks of 250 MB": "P --lb head -c 250000000 ::: text text text text",
    "-k --tag --joblog, 2,000 tasks": "seq 2000 | P -k --tag --joblog log /bin/echo",
    "-X, 200,000 values": "seq 200000 | P -X /bin/echo",
}


def compare(titles):
    line = b"".join(b"%d some words of text, as a log or a table would have them\n" % n for n in range(10**5))
    with open("text", "wb") as file:
        for _ in range(-(-(10**9) // len(line))):
            file.write(line)
    rows = []
    for title in titles:
        programs = {"ours": "jobmesh run -j2", "peer": "parallel -j2"}
        commands = {
            name: f"set -o pipefail; {LINES[title].replace('P ', f'{p} ')} | wc -c" for name, p in programs.items()
        }
        sizes = set()
        seconds = side_by_side({name: lambda c=c, s=sizes: s.add(shell(c)) for name, c in commands.items()})
        assert len(sizes) == 1, f"the outputs differ in size: {sizes}"
        ratio = f"{speedup(seconds, 'ours', 'peer'):.2f}x"
        rows.append((title, spread(seconds["ours"], digits=2), spread(seconds["peer"], digits=2), ratio))
    print_table("jobmesh run on two slots", ("Work", "jobmesh run", "GNU parallel", "Speed"), rows)


def tree(pid):
    try:
        children = [
            int(word)
            for task in Path(f"/proc/{pid}/task").iterdir()
            for word in (task / "children").read_text().split()
        ]
    except OSError:
        return []
    return [pid, *(descendant for child in children for descendant in tree(child))]


def proportional_bytes(pid):
    try:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return 0


def million(options=("-k", "--joblog", "log", "--bar")):
    """One task a line. The memory is the PSS of all of our processes, sampled four times a second."""
    shell("seq -f 'data/sample-%07.0f.txt' 1000000 >million")
    began, peak = time.perf_counter(), 0
    command = ["jobmesh", "run", "-j2", *options, "/bin/true", "::::", "million"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, sum(map(proportional_bytes, tree(process.pid))))
            time.sleep(0.25)
    assert process.returncode == 0 and shell("wc -l <log").strip() == "1000001"
    row = (" ".join(options), f"{time.perf_counter() - began:.0f} s", f"{peak / 2**20:.0f} MiB")
    print_table("A million lines, each a task", ("Options", "Time", "Peak memory, all processes"), [row])


def main():
    with workplace():
        compare(LINES)
        million()
