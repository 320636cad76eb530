"""What one controller spends on a task, on a node, and on a queued task.

The simulated agents speak the real protocol over TLS from another process, and end each task at once or after a
set time. CPU times are the controller's own, from the kernel, so they hold on a busy machine too.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.support.common import ROOT, print_table, shell, wait_until, workplace
from benchmarks.support.usage import cpu_seconds
from jobmesh.controller.client import embed
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile

PORT_FILE = "home/controller.lock"
IDLE_SECONDS = 5


@contextlib.contextmanager
def controller():
    """A standing controller with no nodes. Gives its pid, its port and a client."""
    with workplace():
        listen = "--listen=tcp:0:interface=127.0.0.1"
        process = subprocess.Popen(["twistd", "-n", "--pidfile=", "-l", "controller.log", "controller", listen])
        try:
            record = json.loads(wait_until(lambda: os.path.exists(PORT_FILE) and Path(PORT_FILE).read_text()))
            with embed.connect("home") as client:
                yield process.pid, record["port"], client
        finally:
            process.kill()
            process.wait()


def simulated(port, count, slots):
    return [[sys.executable, "-m", "benchmarks.support.simulated_agents", str(port), str(count), str(slots)]]


def real(port, count, slots):
    options = ["--join", f"127.0.0.1:{port}", "--slots", str(slots)]
    log = f"{os.getcwd()}/agents.log"
    return [["twistd", "-n", "--pidfile=", "-l", log, "agent", "--name", f"n{n}", *options] for n in range(count)]


@contextlib.contextmanager
def agents(client, commands, count):
    processes = []
    try:
        for command in commands:
            processes.append(subprocess.Popen(command, cwd=ROOT))
        wait_until(
            lambda: time.sleep(0.3) or sum(n["state"] == "up" for n in client.ask(requests.ListNodes())) == count, 600
        )
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def submit(client, count, seconds=0.0):
    """Returns the id of the job, which is held."""
    job = client.open(JobSpec(held=True), follow=False)
    profile = job.define(Profile(cwd=b"/"))
    for number in range(1, count + 1):
        job.add(number, profile, Command([b"/bin/sleep", b"%g" % seconds], title=f"data/sample-{number}.csv").pack())
        if number % 20_000 == 0:
            job.wait_until_stored()
    job.seal()
    return job.wait_until_stored()


def measure(kind, nodes, slots, tasks, seconds):
    """Returns the table's row, and the controller's CPU seconds per task and per idle node and second."""
    with controller() as (pid, port, client), agents(client, kind(port, nodes, slots), nodes):
        time.sleep(2)
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(pid) - before) / IDLE_SECONDS
        before, began, oldest = cpu_seconds(pid), time.perf_counter(), 0.0
        job = submit(client, tasks, seconds)
        client.ask(requests.HoldJob(job, held=False))
        while (view := client.ask(requests.ListJobs())[0])["ended"] is None:
            time.sleep(1)
            asked = time.perf_counter()  # A slow answer means a stall, which every beat has waited out too.
            ages = [node["heartbeat_age"] for node in client.ask(requests.ListNodes())]
            oldest = max(oldest, *ages, time.perf_counter() - asked)
        per_task = (cpu_seconds(pid) - before - idle * (time.perf_counter() - began)) / tasks
        assert view["succeeded"] == tasks and "Lost the link" not in Path("controller.log").read_text()
    rate = tasks / (view["ended"] - view["started"])
    return (
        [
            f"{nodes:,} {kind.__name__} of {slots} slots",
            f"{tasks:,} of {seconds:g} s",
            f"{rate:,.0f} /s",
            f"{rate * seconds / nodes / slots:.0%}" if kind is real else "",
            f"{per_task * 1e6:.0f} µs",
            f"{idle / nodes * 1e6:.0f} µs/s",
            f"{oldest:.1f} s",
        ],
        per_task,
        idle / nodes,
    )


def memory_per_task(tasks):
    with controller() as (pid, _, client):
        before = psutil.Process(pid).memory_info().rss
        client.ask(requests.HoldJob(submit(client, tasks), held=False))
        assert json.loads(shell("jobmesh jobs --json"))[0]["waiting"] == tasks
        return (psutil.Process(pid).memory_info().rss - before) / tasks


MESHES = [
    (real, 1, 250, 5000, 1.0),
    (real, 100, 2, 4000, 1.0),
    (simulated, 4, 64, 500_000, 0.0),
    (simulated, 1000, 64, 128_000, 20.0),
    (simulated, 1000, 64, 1_000_000, 1.0),
]


def main():
    rows, per_task, per_node = zip(*(measure(*mesh) for mesh in MESHES), strict=True)
    headings = ["Agents", "Tasks", "Rate", "Slots busy", "CPU per task", "CPU per idle node", "Oldest beat"]
    print_table("One controller, with TLS and the journal", headings, rows)
    nodes, slots = MESHES[-1][1:3]
    rate = (1 - nodes * per_node[-1]) / per_task[-1]
    print(f"\nWith a million tasks queued, each takes {memory_per_task(1_000_000):.0f} bytes.")
    print(
        f"By the last row, one core serves {nodes:,} nodes and {rate:,.0f} tasks a second. That keeps "
        f"{nodes * slots:,} slots busy with tasks of {nodes * slots / rate:.1f} s."
    )
