"""Trivial node jobs, beside starting as many interpreters with xargs."""

import os
import statistics
from pathlib import Path

from benchmarks.support.common import RUNS, agent, print_table, side_by_side, sized, speedup, spread, workplace

SLOTS = 2
FEW, MANY = sized((200, 1000), (10, 20))
NODE = """\
import sys
from jobmesh.recipes import NodeTask

class Double(NodeTask):
    def run(self, number, talk):
        if talk:
            self.logger.info("doubling %d", number)
        self.outputs["double"] = 2 * number

sys.exit(Double(*sys.argv[1:4]).run_with_stored_arguments())
"""
RECIPE = """\
import sys
from jobmesh.recipes import BaseRecipe, ComputeJob, RemoteCommandRecipeMixIn

class Many(BaseRecipe, RemoteCommandRecipeMixIn):
    def go(self):
        super().go()
        host, count, talk = self.inputs["args"]
        jobs = [ComputeJob(host, "python node.py", [number, talk == "log"]) for number in range(int(count))]
        self._schedule_jobs(jobs)
        return int([job.results["double"] for job in jobs] != list(range(0, 2 * int(count), 2)))

sys.exit(Many().main())
"""


def main():
    rows = []
    with workplace(), agent("a", SLOTS) as remote:
        Path("node.py").write_text(NODE)
        Path("recipe.py").write_text(RECIPE)
        for count, talk, code in [(FEW, "quiet", "pass"), (FEW, "log", "import logging"), (MANY, "quiet", "pass")]:
            contenders = {
                "xargs": f"seq {count} | xargs -n1 -P{SLOTS} python -c '{code}'",
                "this machine": f"python recipe.py -S {SLOTS}/: localhost {count} {talk} 2>{os.devnull}",
                "an agent, over TLS": f"python recipe.py -S {remote.url} a {count} {talk} 2>{os.devnull}",
            }
            seconds = side_by_side(contenders, runs=RUNS if count == FEW else 1)
            jobs = f"{count}{' that log' * (talk == 'log')}"
            peer = f"`{code}`: {statistics.median(seconds['xargs']):.2f} s"
            for where in list(contenders)[1:]:
                ratio = f"{1 / speedup(seconds, where, 'xargs'):.2f}x"
                rows.append([jobs, where, spread(seconds[where], digits=2), peer, ratio])
    print_table("Node jobs", ["Jobs", "On", "The recipe, start to exit", "`xargs python -c`", "Cost"], rows)
