"""What the benchmarks share. Every figure is taken beside its peer's, in one run."""

import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[2]
QUICK = bool(os.environ.get("JOBMESH_BENCH_QUICK"))
RUNS = 1 if QUICK else 3


@contextlib.contextmanager
def workplace():
    """A scratch directory to run in, with a JOBMESH_HOME and credentials of its own."""
    before, directory = dict(os.environ), os.getcwd()
    with tempfile.TemporaryDirectory(prefix="jobmesh-bench-") as folder:
        os.environ.update(JOBMESH_HOME=f"{folder}/home", PATH=f"{BIN}:{os.environ['PATH']}")
        for name in ("JOBMESH_CONTROLLER", "PYTHONDONTWRITEBYTECODE"):
            os.environ.pop(name, None)
        os.chdir(folder)
        try:
            shell("jobmesh init")
            yield Path(folder)
        finally:
            subprocess.run(["jobmesh", "down", "--kill"], capture_output=True)
            os.chdir(directory)
            os.environ.clear()
            os.environ.update(before)


def shell(command):
    """Returns its stdout. A failure ends the benchmark."""
    return subprocess.run(["bash", "-c", command], check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {condition}")
        time.sleep(0.002)
    return value


@contextlib.contextmanager
def agent(name="a", slots=2):
    """A `twistd agent` on loopback. The process has its address as `url`."""
    with tempfile.NamedTemporaryFile("r") as log:
        listen = ["--listen", "tcp:0:interface=127.0.0.1", "--name", name, "--slots", str(slots)]
        process = subprocess.Popen(["twistd", "-n", "--pidfile=", "-l", log.name, "agent", *listen])
        try:
            port = wait_until(lambda: re.search(r"slots on \S+:(\d+)", Path(log.name).read_text()))[1]
            process.url = f"agent://127.0.0.1:{port}"
            yield process
        finally:
            process.kill()
            process.wait()


def controller_pid():
    return json.loads(Path(os.environ["JOBMESH_HOME"], "controller.lock").read_text())["pid"]


def sized(full, quick):
    """The size of a workload: `quick` under --quick."""
    return quick if QUICK else full


def rotated(names, turn):
    """Another one goes first at each turn, so that none always meets a cold or a warm machine."""
    names = list(names)
    return names[turn % len(names) :] + names[: turn % len(names)]


def in_rotation(contenders, runs=RUNS):
    """Calls each function once in each run. Returns what each one returned."""
    results = {name: [] for name in contenders}
    for turn in range(runs):
        for name in rotated(contenders, turn):
            results[name].append(contenders[name]())
    return results


def timed(work):
    """The seconds that a shell command or a function takes."""
    began = time.perf_counter()
    work() if callable(work) else shell(work)
    return time.perf_counter() - began


def side_by_side(contenders, runs=RUNS):
    """Runs each shell command or function in rotation, `runs` times over. Returns each one's seconds."""
    return in_rotation({name: functools.partial(timed, work) for name, work in contenders.items()}, runs)


def spread(values, unit="s", digits=3):
    return f"{statistics.median(values):.{digits}f} {unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def speedup(seconds, ours, peer):
    return statistics.median(seconds[peer]) / statistics.median(seconds[ours])


def print_table(title, headings, rows):
    print(f"\n{title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
