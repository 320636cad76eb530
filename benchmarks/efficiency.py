"""How busy the slots are kept: with short tasks, over a slow link, and with run times that differ widely.

The tasks sleep, so that the figures show scheduling and not this machine's CPUs. A slot counts as busy from a
task's start to its end, as its keeper measures them.
"""

import contextlib
import functools
import heapq
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.support.common import ROOT, agent, in_rotation, print_table, spread, timed, workplace
from jobmesh.controller.client import embed
from jobmesh.protocols.messages import client_messages, requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile

LENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
SECONDS_PER_POINT = 4


def run(nodes, lengths):
    """Returns the seconds from submission to the last result, and each task's own, on a mesh that is up."""
    with embed.embed(embed.Settings(embed.parse_nodes(nodes))) as client:
        client.ask(requests.ListNodes(settled=120))
        job, seconds, began = client.open(JobSpec()), {}, time.perf_counter()
        profile = job.define(Profile(cwd=b"/"))
        for number, length in enumerate(lengths):
            job.add(number, profile, Command([b"/bin/sleep", b"%f" % length]).pack())
        job.seal()
        for event in client.events():
            if isinstance(event, client_messages.Ended):
                assert all(result.succeeded and result.attempts == 1 for result in event.results)
                seconds.update((result.task, result.seconds) for result in event.results)
            elif isinstance(event, client_messages.Finished):
                return time.perf_counter() - began, [seconds[number] for number in range(len(lengths))]


def busy_share(nodes, slots, length):
    elapsed, own = run(nodes, [length] * (slots * max(4, int(SECONDS_PER_POINT / (length + 0.001)))))
    return sum(own) / slots / elapsed


def greedy(lengths, slots):
    """How long the tasks take if each in turn goes to the first slot that is free."""
    ends = [0.0] * slots
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


@contextlib.contextmanager
def delayed(url, round_trip):
    command = [sys.executable, "-m", "benchmarks.support.delay_line", url.rpartition(":")[2], str(round_trip / 2)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as line:
        try:
            yield f"agent://127.0.0.1:{line.stdout.readline().strip()}"
        finally:
            line.kill()


def short_tasks():
    with agent() as node, delayed(node.url, 0.05) as far:
        links = {"On loopback": node.url, "With a 50 ms round trip": far}
        shares = {name: {length: busy_share(url, 2, length) for length in LENGTHS} for name, url in links.items()}
    rows = []
    for name, busy in shares.items():
        enough = [f"{n * 1000:g} ms" for n in LENGTHS if all(busy[longer] >= 0.9 for longer in LENGTHS if longer >= n)]
        rows.append([name, *(f"{share:.0%}" for share in busy.values()), enough[0] if enough else "none of these"])
    headings = ["", *(f"{n * 1000:g} ms" for n in LENGTHS), "Shortest at 90%"]
    print_table("The share of two slots that is busy, by task length", headings, rows)


def skew():
    chance = random.Random(10)
    workloads = {
        "2,000 of 2 ms, then 8 of 2 s": [0.002] * 2000 + [2.0] * 8,
        "1,500 of 5 ms, one in a hundred of 1 s": [1.0 if chance.random() < 0.01 else 0.005 for _ in range(1500)],
        "600 with Pareto lengths": [min(3.0, 0.01 * chance.paretovariate(1.1)) for _ in range(600)],
    }
    rows = []
    with agent("a") as a, agent("b") as b:
        for name, lengths in workloads.items():
            Path("lengths").write_text("".join(f"{length:f}\n" for length in lengths))
            ours = functools.partial(run, [a.url, b.url], lengths)
            runs = in_rotation({"ours": ours, "xargs": lambda: timed("xargs -P4 -n1 /bin/sleep < lengths")})
            elapsed = [seconds for seconds, _ in runs["ours"]]
            others = runs["xargs"], [greedy(own, 4) for _, own in runs["ours"]]
            against = [f"{spread(other, digits=2)}, {median(elapsed) / median(other) - 1:+.1%}" for other in others]
            rows.append([name, spread(elapsed, digits=2), *against])
    headings = ["", "jobmesh", "`xargs -P4`, and ours against it", "Greedy at no cost, and ours against it"]
    print_table("Skewed run times on two nodes of two slots", headings, rows)


def main():
    with workplace():
        short_tasks()
        skew()
