"""Measures one cell, in a process and a directory of its own, so that nothing of it reaches the next."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.matrix_parts.front_ends import STDERR, STDOUT
from benchmarks.matrix_parts.links import opened
from benchmarks.support.usage import MIB, proportional_bytes
from jobmesh.agent.keeper.linux import become_subreaper
from jobmesh.agent.keeper.process_tree import descendants

SAMPLE_SECONDS = 0.02
SAMPLING_SHARE = 0.03  # of one CPU, except early on: the shortest run needs samples too
PREPARATION_SECONDS = 120


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


class Failure(NamedTuple):
    reason: str


def measure(prepare, link_name, workplace, limit_seconds):
    """`prepare` is given the link, and returns the `Trial`. Gives a `Cost` or a `Failure`."""
    folder = Path(tempfile.mkdtemp(dir=workplace))
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(sender, prepare, link_name, folder, limit_seconds))
    child.start()
    sender.close()
    try:
        return answers.recv()
    except EOFError:
        return Failure("the process that measured it has died")
    finally:
        child.join()
        _delete_large_files(folder)


def _answer(sender, prepare, link_name, folder, limit_seconds):
    become_subreaper(b"matrix")  # Detached controllers and agents then stay below us, to be measured and ended.
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(limit_seconds + PREPARATION_SECONDS)
    try:
        _move_in(folder)
        with opened(link_name, folder.parent / "ssh-cache") as link:
            trial = prepare(link)
            cost = _run(trial, limit_seconds)
        _check(trial)
        sender.send(cost)
    except Exception as error:
        traceback.print_exc()
        sender.send(Failure(f"{type(error).__name__}: {error}"))
    finally:
        signal.alarm(0)
        _end_descendants()


def _give_up(*_):
    raise TimeoutError("preparing or checking it took too long")


def _move_in(folder):
    shutil.copytree(os.environ["JOBMESH_HOME"], folder / "home")
    (folder / "tmp").mkdir()
    os.environ.update(JOBMESH_HOME=str(folder / "home"), TMPDIR=str(folder / "tmp"))
    os.chdir(folder)


def _run(trial, limit_seconds):
    Path("command.sh").write_text(f"set -o pipefail\n{trial.command}\n")
    env = {**os.environ, **(trial.env or {})}
    with open(STDOUT, "wb") as stdout, open(STDERR, "wb") as stderr:
        cpu_before, began, peak, pause = _cpu_seconds(), time.perf_counter(), 0, SAMPLE_SECONDS
        process = subprocess.Popen(
            ["bash", "command.sh"], stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env
        )
    with ThreadPoolExecutor(1) as waiter:
        ended = waiter.submit(lambda: (process.wait(), time.perf_counter()))
        try:
            while not wait([ended], pause).done:
                if time.perf_counter() - began > limit_seconds:
                    raise TimeoutError(f"not done in {limit_seconds} s")
                spent = time.thread_time()
                peak = max(peak, proportional_bytes(_descendants()))
                affordable = (time.thread_time() - spent) / SAMPLING_SHARE
                pause = max(SAMPLE_SECONDS, min(affordable, (time.perf_counter() - began) / 5))
        finally:
            process.kill()
    status, end = ended.result()
    if status:
        raise RuntimeError(f"status {status}: {_last_words()}")
    return Cost(end - began, _cpu_seconds() - cpu_before, peak)


def _last_words():
    with open(STDERR, "rb") as file:
        file.seek(max(0, os.path.getsize(STDERR) - 2000))
        text = file.read().decode(errors="replace").strip()
    print(text, file=sys.stderr)
    return text.rpartition("\n")[2][-200:]


def _check(trial):
    found = Counter(trial.lines())
    missing, extra = trial.expected - found, found - trial.expected
    if missing or extra:
        raise ValueError(f"{missing.total()} lines are missing, and {extra.total()} are wrong: {list(extra)[:1]!s:.80}")


def _descendants():
    """Not by psutil's search, which reads every process of the machine."""
    processes = []
    for pid in descendants():
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    return processes


def _cpu_seconds():
    """Of all our descendants, living or reaped."""
    total = sum(os.times()[2:4])
    for process in _descendants():
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _end_descendants():
    while processes := _descendants():
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.05)


def _delete_large_files(folder):
    """The small ones wait for the end: ext4 is slow to make files where it has just deleted many."""
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if os.lstat(path).st_size > MIB:
                os.unlink(path)
