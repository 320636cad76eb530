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

from benchmarks.common import ROOT, print_table, shell, wait_until, workplace
from jobmesh.controller import embed
from jobmesh.protocols.tasks import Command, JobSpec, Profile

PORT_FILE = "home/controller.lock"


def cpu_seconds(pid):
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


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


@contextlib.contextmanager
def simulated_agents(client, port, count, slots):
    command = [sys.executable, "-m", "benchmarks.simulated_agents", str(port), str(count), str(slots)]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(lambda: time.sleep(0.3) or sum(n["state"] == "up" for n in client.ask("nodes")) == count, 120)
            yield
        finally:
            process.kill()


def submit(client, count, seconds=0.0, held=True):
    job = client.open(JobSpec(held=held), follow=False)
    profile = job.define(Profile())
    for number in range(1, count + 1):
        job.add(number, profile, Command(b"sleep %g # data/sample-%d.csv" % (seconds, number)).pack())
        if number % 20_000 == 0:
            job.wait_until_stored()
    job.seal()
    id = job.wait_until_stored()
    client.ask("hold", job=id, held=False)
    return id


def cpu_per_task(nodes, slots, tasks, seconds):
    """Returns the controller's CPU per task, its CPU per idle node and second, and the oldest heartbeat seen."""
    with controller() as (pid, port, client), simulated_agents(client, port, nodes, slots):
        before = cpu_seconds(pid)
        time.sleep(3)
        idle = (cpu_seconds(pid) - before) / 3
        before, began, oldest = cpu_seconds(pid), time.perf_counter(), 0.0
        job = submit(client, tasks, seconds)
        while client.ask("jobs")[0]["ended"] is None:
            time.sleep(2)
            oldest = max(oldest, *(node["heartbeat_age"] for node in client.ask("nodes")))
        busy = cpu_seconds(pid) - before - idle * (time.perf_counter() - began)
        assert client.ask("wait", job=job)["succeeded"] == tasks
        assert "Lost the link" not in Path("controller.log").read_text()
    return busy / tasks, idle / nodes, oldest


def memory_per_task(tasks):
    with controller() as (pid, _, client):
        before = resident_bytes(pid)
        submit(client, tasks)
        assert json.loads(shell("jobmesh jobs --json"))[0]["waiting"] == tasks
        return (resident_bytes(pid) - before) / tasks


def main():
    rows = []
    for nodes, slots, tasks, seconds in ((4, 64, 200_000, 0.0), (1000, 64, 200_000, 3.0)):
        task, node, oldest = cpu_per_task(nodes, slots, tasks, seconds)
        mesh = f"{nodes:,} nodes of {slots} slots, {tasks:,} tasks of {seconds:g} s"
        rows.append([mesh, f"{task * 1e6:.0f} µs", f"{node * 1e6:.0f} µs/s", f"{oldest:.1f} s"])
    print_table(
        "The controller's CPU, with TLS and the journal", ["", "Per task", "Per idle node", "Oldest beat"], rows
    )
    print(f"\nMemory per queued task, with a million queued: {memory_per_task(1_000_000):.0f} bytes")
