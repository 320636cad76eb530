"""Batch scripts beside a tuned real Slurm, and the cost of a huge array."""

import contextlib
import functools
import os
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.support.common import (
    agent,
    controller_pid,
    in_rotation,
    print_table,
    shell,
    side_by_side,
    sized,
    speedup,
    spread,
    wait_until,
    workplace,
)
from tests.support.processes import peak_memory
from tests.support.slurm import Slurm

SLURM_TASKS, OUR_TASKS = sized((200, 2500), (10, 50))
SCRIPTS = {
    "`#!/bin/bash`, `echo` and `cat`": '#!/bin/bash\n#SBATCH -t 5\necho "$SLURM_ARRAY_TASK_ID" | cat\n',
    "`#!/bin/sh`, `true`, with `--mem 100`": "#!/bin/sh\n#SBATCH --mem 100\ntrue\n",
}


@contextlib.contextmanager
def standing_queue():
    """A workplace with a controller, its journal, and a two-slot agent over TLS."""
    with workplace(), agent(slots=2) as node:
        shell(f"jobmesh up -S {node.url}")
        yield


def rate(tasks, run):
    """Tasks a second, from before the submission to the end. Each leaves a log in a new folder."""
    folder = f"logs{time.monotonic_ns()}"
    os.mkdir(folder)
    began = time.perf_counter()
    run([f"--array=1-{tasks}", "-o", f"{folder}/%a", "job.sh"])
    seconds = time.perf_counter() - began
    assert len(os.listdir(folder)) == tasks
    return tasks / seconds


def array_rates(slurm, script):
    """The rates of Slurm, of jobmesh and of xargs."""
    slurm_jobs = []

    def real(arguments):
        """`sbatch --wait` looks only every few seconds, which would count against Slurm."""
        job = slurm.run("sbatch", "--parsable", *arguments).stdout.strip()
        slurm_jobs.append(job)
        last = Path(arguments[2].replace("%a", str(SLURM_TASKS)))
        wait_until(last.exists, 600)
        wait_until(lambda: not slurm.run("squeue", "-h", "-j", job).stdout)

    def ours(arguments):
        subprocess.run(["jobmesh", "submit", "-Q", "--wait", *arguments], check=True)

    def bare(arguments):
        """What the processes alone cost, with no queue."""
        for_each = f"seq {OUR_TASKS} | xargs -P2 -n1 ./job.sh"
        shell(f"set -e; {for_each} > /dev/null; cd {os.path.dirname(arguments[2])}; seq {OUR_TASKS} | xargs touch")

    Path("job.sh").write_text(script)
    os.chmod("job.sh", 0o755)
    counts = {real: SLURM_TASKS, ours: OUR_TASKS, bare: OUR_TASKS}
    rates = in_rotation({run: functools.partial(rate, count, run) for run, count in counts.items()})
    states = slurm.run("squeue", "-h", "--array", "--states=all", "-o", "%T", "-j", ",".join(slurm_jobs)).stdout
    assert states.split() == ["COMPLETED"] * SLURM_TASKS * len(slurm_jobs)
    return list(rates.values())


def arrays(slurm):
    rows = []
    for name, script in SCRIPTS.items():
        rates = array_rates(slurm, script)
        ratio = statistics.median(rates[1]) / statistics.median(rates[0])
        rows.append([name, *(spread(values, "/s", 0) for values in rates), f"{ratio:.1f}x"])
    headings = ["Script", "Slurm, tuned", "jobmesh", "xargs, with no queue", "jobmesh to Slurm"]
    print_table("An array of short scripts", headings, rows)


def single_commands(slurm):
    prefix = " ".join(slurm.prefix)
    timed = "start=$(date +%s%N); for i in $(seq 20); do srun true; done; echo $(($(date +%s%N) - start))"
    Path("steps.sh").write_text(f"#!/bin/sh\n#SBATCH -o steps.out\n{timed}\n")
    step = []
    for submit in (f"{prefix} sbatch", "jobmesh submit"):
        shell(f"{submit} --wait steps.sh")
        step.append(f"{int(Path('steps.out').read_text()) / 20e9:.3f} s")
    seconds = side_by_side(
        {
            "sbatch": f"{prefix} sbatch -H --wrap true",
            "submit": "jobmesh submit -H --wrap true",
        },
        runs=5,
    )
    rows = [
        ["Submit one job", spread(seconds["sbatch"]), spread(seconds["submit"])],
        ["`srun true` inside a job, mean of 20", *step],
    ]
    print_table("One command", ["", "Slurm, tuned", "jobmesh"], rows)


def huge_array():
    submit = "jobmesh submit -H -o none --wrap true -a 1-"
    accepted = side_by_side({"ten": f"{submit}10", "million": f"{submit}1000000"}, runs=5)
    idle = side_by_side({"jobs": "jobmesh jobs"}, runs=5)["jobs"]
    shell("jobmesh submit -o none --wrap true -a 1-1000000")
    busy = side_by_side({"jobs": "jobmesh jobs", "squeue": "jobmesh shims --call squeue"}, runs=10)
    rows = [
        ["Accept 10 tasks", spread(accepted["ten"])],
        ["Accept 1,000,000 tasks", f"{spread(accepted['million'])}, {speedup(accepted, 'ten', 'million'):.2f}x"],
        ["`jobmesh jobs`, with five such arrays held", spread(idle)],
        ["`jobmesh jobs`, while a sixth runs", spread(busy["jobs"])],
        ["`squeue`, while it runs", spread(busy["squeue"])],
        ["The controller's peak memory", f"{peak_memory(controller_pid()) / 2**20:.0f} MiB"],
    ]
    print_table("A million tasks", ["", "jobmesh"], rows)


def main():
    with standing_queue():
        with Slurm(cpus=2) as slurm:
            arrays(slurm)
            single_commands(slurm)
        huge_array()
        shell("jobmesh down --kill")
