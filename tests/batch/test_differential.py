"""The same scripts on a real Slurm and on jobmesh."""

import os
import re
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from difflib import unified_diff
from pathlib import Path

import pytest

from jobmesh.batch.shims.sacct_fields import FIELDS
from tests.support.processes import jobmesh, wait_until
from tests.support.slurm import TUNED, Slurm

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


LIMITED = r"""
    export SHOW='for limit in s n c t f u; do ulimit -S$limit; done | xargs; ulimit -Ht; nice'
    ulimit -Ss 4000 -Sn 300 -Sc 7 -Sf unlimited -Su 5000; ulimit -t 999
    for option in --propagate=ALL "" --propagate --propagate=NONE --propagate=RLIMIT_STACK,CORE; do
        nice -n 5 sbatch -Q -o "job$option" $option --wrap 'bash -c "$SHOW"'
    done
    nice -n 3 srun bash -c "$SHOW"
    srun --propagate=NOFILE bash -c "$SHOW"
    sbatch --propagate=MEMORY --wrap true || echo refused
    sbatch -QW -o steps --wrap 'ulimit -Sn 200; srun bash -c "$SHOW"; srun --propagate=STACK bash -c "$SHOW"'
    while [ -n "$(squeue -h)" ]; do sleep 0.2; done
"""


def test_a_job_gets_its_submitters_limits_and_niceness(mesh, tmp_path):
    def as_slurmd_does():
        for kind in (resource.RLIMIT_CORE, resource.RLIMIT_NOFILE):
            resource.setrlimit(kind, (resource.getrlimit(kind)[1],) * 2)

    jobmesh("up", "-S", f"@short/{mesh.agent('localhost', slots=4, preexec_fn=as_slurmd_does).url}")
    jobmesh("shims", "shims")
    path = os.environ["PATH"]
    with Slurm(cpus=4, settings=(*TUNED, "PropagatePrioProcess=1")) as slurm, ThreadPoolExecutor() as beside:
        real = beside.submit(observe, LIMITED, tmp_path / "slurm", slurm.prefix, path)
        ours = observe(LIMITED, tmp_path / "ours", IN_PARTITION, f"{tmp_path}/shims:{path}")
        assert ours.splitlines() == real.result().splitlines()
    assert "job: 4000 300 7 999 unlimited 5000\n" in ours and "steps: 4000 200 7" in ours


ACCOUNTED = r"""
    sbatch -Q -o /dev/null -J ok --mem 100 -t 5 -c 2 --comment hi --wrap true
    sbatch -Q -o /dev/null -J bad --mem 2G -a 1-2 --wrap 'exit 3'
    sbatch -Q -o /dev/null -J signalled --mem 1 --wrap 'kill -USR1 $$'
    sbatch -Q -o /dev/null -J stopped --mem 1 --wrap 'touch started; exec sleep 100'
    until [ -e started ]; do sleep 0.1; done; scancel -n stopped
    srun -J direct --mem 1 true
    until [ "$(sacct -nP -o End | grep -c T)" = 12 ]; do sleep 0.5; done
    fields=JobID,JobName,User,State,ExitCode,DerivedExitCode,Reason,NodeList,NTasks,NCPUS,ReqMem,Timelimit,TimelimitRaw
    sacct -P -o $fields,Comment,Partition,NNodes | sed 's/^[0-9]*/ID/' | sort
    sacct -b -j 1; sacct -b -j 1.batch; sacct -b -j 999; sacct -np -j 1 -o ReqMem --units G
    sacct -nX -j 1 -o ReqTRES%40
    sacct -j 999 -o "$(our_fields)"
    SACCT_FORMAT=jobname%-9,exit sacct -X -s F -S 01/01 -E now+1hour | sort
    SLURM_TIME_FORMAT=%Y sacct -nXP -j 1 -o Submit,Start,End
    sacct -X -b -S 2020-01-01T00:00 -E 2020-01-02
"""


def test_sacct_prints_what_slurms_does(mesh, tmp_path):
    jobmesh("up", "-S", f"@short/{mesh.agent('localhost', slots=4).url}")
    jobmesh("shims", "shims")
    case = ACCOUNTED.replace("$(our_fields)", ",".join(field.name for field in FIELDS))
    path = os.environ["PATH"]
    with Slurm(cpus=4, accounting=True) as slurm, ThreadPoolExecutor() as beside:
        real = beside.submit(observe, case, tmp_path / "slurm", slurm.prefix, path)
        ours = observe(case, tmp_path / "ours", IN_PARTITION, f"{tmp_path}/shims:{path}")
        assert ours.splitlines() == real.result().splitlines()
    assert "|stopped|" in ours and "|CANCELLED by " in ours
