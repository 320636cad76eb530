"""The same scripts on a real Slurm and on jobmesh."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from difflib import unified_diff
from pathlib import Path

import pytest

from tests.support.processes import jobmesh, wait_until
from tests.support.slurm import Slurm

PRELUDE, *_parts = re.split(r"^### (.*)\n", Path(__file__).with_name("slurm_cases.sh").read_text(), flags=re.MULTILINE)
CASES = dict(zip(_parts[::2], _parts[1::2], strict=True))
IN_PARTITION = ["env", "SBATCH_PARTITION=short", "SLURM_PARTITION=short"]  # which is the default of the real one


def observe(case, folder, prefix, path):
    """What the case prints, and the files that it leaves. Messages on stderr are each program's own."""
    folder.mkdir(parents=True)
    command = [*prefix, "timeout", "150", "bash", "-c", PRELUDE + case]
    env = {**os.environ, "PATH": path, "LC_ALL": "C", "PWD": str(folder)}
    done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and done.returncode != 124, (case, done)
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "job.sh")
    return done.stdout + "".join(f"{path.relative_to(folder)}: {path.read_text()}\n" for path in files)


@pytest.fixture
def slurm():
    with Slurm(cpus=4, gpus=2) as started:
        yield started


def test_scripts_leave_the_same_files_variables_and_statuses(slurm, mesh, tmp_path):
    agent = mesh.agent("localhost", slots=4, env={**os.environ, "CUDA_VISIBLE_DEVICES": "0,1"})
    jobmesh("up", "-S", f"@short/{agent.url}")
    jobmesh("shims", "shims")
    path = os.environ["PATH"]
    with ThreadPoolExecutor(len(CASES)) as waiting, ThreadPoolExecutor(2) as working:
        runs = {
            name: (
                waiting.submit(observe, case, tmp_path / "slurm" / name, slurm.prefix, path),
                working.submit(observe, case, tmp_path / "ours" / name, IN_PARTITION, f"{tmp_path}/shims:{path}"),
            )
            for name, case in CASES.items()
        }
    real, ours = ({name: pair[side].result() for name, pair in runs.items()} for side in (0, 1))
    assert len(CASES) >= 25
    faults = []
    for name, case in CASES.items():
        expected = re.findall("^#= (.*)", case, re.MULTILINE)
        if not (expected and all(text in real[name] for text in expected)):
            faults.append(f"{name}: Slurm did not give {expected}, but\n{real[name]}")
        faults += unified_diff(real[name].split("\n"), ours[name].split("\n"), f"{name} on Slurm", "ours", lineterm="")
    assert not faults, "\n".join(faults)


def test_what_slurm_does_where_the_manual_says_that_we_differ(slurm, tmp_path):
    def submit(*options):
        return slurm.run("sbatch", "--parsable", *options, "--wrap", "true").stdout.strip()

    def state(job):
        return slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T %r").stdout.strip()

    assert "DOS line breaks" in slurm.run("sbatch", input="#!/bin/sh\r\ntrue\r\n", status=1).stderr
    slurm.run("sbatch", input="\ufeff#!/bin/sh\ntrue\n", status=1)
    slurm.run("sbatch", "--array=1001", "--wrap", "true", status=1)
    assert slurm.run("srun", "-D", "/no/such/folder", "pwd").stdout == "/tmp\n"
    slurm.run("srun", "no-such-program", status=2)
    unknown = submit("-d", "afterok:999")
    wait_until(lambda: state(unknown).startswith("COMPLETED"))
    unlogged = submit("-o", "logs/out")
    waiting = submit("-d", f"afterok:{unlogged}")
    wait_until(lambda: state(waiting) == "PENDING DependencyNeverSatisfied")
    assert state(unlogged).startswith("FAILED") and not (tmp_path / "logs").exists()
    assert re.search(r"KillWait += 30 sec", slurm.run("scontrol", "show", "config").stdout)
