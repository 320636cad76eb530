"""CPUs, memory, GPUs, counters and priorities, from submission to the history."""

import os
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import pytest

from jobmesh import Cluster
from tests.support.batch import GATE, shim, states, submit
from tests.support.daemons import ask
from tests.support.processes import jobmesh, lines, wait_until


def recorder(name, amount=1):
    """Notes how much of something the task takes, and gives back."""
    return f"echo {amount} >> {name}; sleep 0.2; echo -{amount} >> {name}"


def most_at_once(name):
    return max(accumulate(map(int, lines(name))))


def together(*jobs):
    """Runs the held jobs."""
    jobmesh("release", *jobs)
    jobmesh("wait", *jobs)


def test_cpus_and_memory_are_never_overbooked():
    jobmesh("up", "-S", "4/:")
    third = ask("nodes")[0]["memory"] // 3 >> 20
    together(*(submit("-H", "-a", "1-4", f"-c{n}", "--wrap", recorder("cpus", n)) for n in (1, 3)))
    submit("-W", "-a", "1-6", f"--mem={third + 10}", "--wrap", recorder("memory"))
    assert (most_at_once("cpus"), most_at_once("memory")) == (4, 2)


def test_a_task_past_its_memory_is_killed_alone_and_usage_is_recorded():
    jobmesh("up", "-S", "2/:")
    Path("use.py").write_text(
        "import os, time\n"
        "held = b'x' * (int(os.environ['SLURM_ARRAY_TASK_ID']) << 20)\n"
        "while time.process_time() < 0.3: pass\n"
        "while not os.path.exists('go'): time.sleep(0.05)\n"
    )
    job = submit("-a", "40,200", "--mem", "100", "--wrap", f"{sys.executable} use.py; true")
    wait_until(lambda: states(job) == {"1_40": "RUNNING", "1_200": "OUT_OF_MEMORY"}, 60)
    Path("go").touch()
    assert jobmesh("wait", job, status=None).returncode
    modest, greedy = ask("show", job)["tasks"]
    assert "of its 100 MiB" in greedy["why"] and modest["state"] == "succeeded"
    (used,) = modest["attempts"]
    assert 40 << 20 < used["peak_memory"] < 100 << 20 and 0.3 <= used["cpu_seconds"] <= used["seconds"]
    assert shim("sacct", "-nPX", "-j", "1_40", "-o", "MaxRSS,ReqMem") == f"{used['peak_memory'] >> 10}K|100M\n"


def test_gpus_are_found_and_handed_to_one_task_at_a_time(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    jobmesh("up", "-S", "4/:")
    work = "g=$CUDA_VISIBLE_DEVICES; mkdir $g && echo $g >> seen && sleep 0.1 && rmdir $g"
    submit("-W", "-a", "1-6", "--gres", "gpu", "--wrap", work)
    assert len(lines("seen")) == 6 and set(lines("seen")) == {"2", "5"}


def test_counters_of_a_node_and_of_the_mesh(mesh, monkeypatch):
    a, b = mesh.agent("a", "--resource", "tape=2", slots=4), mesh.agent("b", slots=4)
    jobmesh("up", "-S", f"{a.url},{b.url}")
    monkeypatch.setenv("JOBMESH_LICENSES", "solver:3")
    submit("-W", "-a", "1-6", "--gres", "tape:1", "-o", "on-%N", "--wrap", recorder("tape"))
    together(*(submit("-H", "-a", "1-4", "-w", node, "-L", "solver", "--wrap", recorder("solver")) for node in "ab"))
    assert (most_at_once("tape"), most_at_once("solver")) == (2, 3) and not os.path.exists("on-b")
    assert "there are 3 in all" in jobmesh("submit", "-L", "solver:4", "--wrap", "true", status=255).stderr


def test_priorities_order_the_queue():
    jobmesh("up", "-S", "1/:")
    submit("--wrap", GATE)
    options = {"last": ["--nice"], "second": [], "third": [], "first": ["--nice=-5"]}
    jobs = [submit(*nice, "--wrap", f"echo {name} >> order") for name, nice in options.items()]
    Path("go").touch()
    jobmesh("wait", *jobs)
    assert lines("order") == ["first", "second", "third", "last"]


def test_a_wide_job_is_not_starved_by_narrow_ones_behind_it():
    """Left to themselves, the narrow ones would keep both slots busy, and never end at the same moment."""
    jobmesh("up", "-S", "2/:")
    submit("--wrap", GATE)
    wide = submit("-c2", "--wrap", "echo wide >> order")
    work = "echo narrow >> order; sleep 0.0$((SLURM_ARRAY_TASK_ID % 7 + 3))"
    narrow = submit("-a", "1-1000000", "-o", "none", "--wrap", work)
    Path("go").touch()
    jobmesh("wait", wide)
    wait_until(lambda: len(lines("order")) > 5)
    assert lines("order")[0] == "wide"
    submit("-W", "-c2", "--nice=-1", "--wrap", "true", timeout=60)
    assert ask("show", narrow, "--limit", "1")["waiting"] > 990_000


SCAN = """
import mmap, sys, time
with open(sys.argv[1], "rb") as file:
    size = 300 << 20
    pages = {
        "read": lambda: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ),
        "copy": lambda: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY),
        "share": lambda: mmap.mmap(-1, size),
    }[sys.argv[2]]()
for at in range(0, size, mmap.PAGESIZE):
    byte = pages[at]
    if sys.argv[2] != "read":
        pages[at] = byte
time.sleep(1 if sys.argv[2] == "read" else 600)
"""


@pytest.mark.parametrize("use", ["read", "copy", "share"])
def test_the_memory_limit_counts_only_what_cannot_be_reclaimed(use):
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:  # /tmp may be in memory
        file.truncate(300 << 20)
        done = jobmesh("run", "--memory", "150M", "-q", sys.executable, "-c", SCAN, file.name, ":::", use, status=None)
    assert (done.returncode, "of its 150 MiB" in done.stderr) == ((0, False) if use == "read" else (1, True))


SEEN = "echo ${CUDA_VISIBLE_DEVICES-all}/${ROCR_VISIBLE_DEVICES-all}"


@pytest.mark.parametrize("callers", [None, "0", "0,1"])
def test_no_task_sees_a_gpu_that_its_agent_was_not_given(monkeypatch, callers):
    jobmesh("up", "-S", "2/:", env={**os.environ, "CUDA_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "3"})
    if callers:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", callers)
    seen = "" if callers == "0" else "1"
    assert jobmesh("run", "--controller", "home", ":::", SEEN).stdout == f"{seen}/3\n"
    assert jobmesh("exec", "--gpus", "1", "sh", "-c", SEEN).stdout == "1/3\n"
    with Cluster.connect() as cluster:
        assert cluster.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(60) == seen
        assert cluster.spawn(SEEN, env={"CUDA_VISIBLE_DEVICES": "0, 1,2"}).result(60).stdout == b"1/3\n"


def test_a_batch_job_sees_only_the_gpus_that_it_asks_for(mesh, monkeypatch):
    jobmesh("up", "-S", mesh.agent("a", "--resource", "gpus=2").url)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    Path("job.sh").write_text(f"#!/bin/sh\n{SEEN}\nsrun --export=NONE sh -c '{SEEN}'\n")
    submit("-W", "-o", "zero", "job.sh")
    submit("-W", "-o", "one", "--gpus", "1", "job.sh")
    assert (lines("zero"), lines("one")) == (["/", "/"], ["0/all", "0/all"])
    assert jobmesh("exec", "sh", "-c", SEEN).stdout == "/\n"


def test_an_agent_does_not_offer_more_gpus_than_it_was_given(mesh):
    agent = mesh.agent("a", "--resource", "gpus=2", env={**os.environ, "CUDA_VISIBLE_DEVICES": "1"})
    assert agent.process.wait(30) and "CUDA_VISIBLE_DEVICES gives this agent only 1" in agent.log
