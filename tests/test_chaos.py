"""A ledger job on real hosts in network namespaces, through a storm of random faults.

JOBMESH_CHAOS=full runs 10,000 tasks through 100 faults, with the default patience.
"""

import os
import random
import signal
import subprocess
import time
from collections import Counter

import pytest

from jobmesh.controller import embed
from tests.support.daemons import ask, detach
from tests.support.namespaces import as_root
from tests.support.processes import command_line, is_alive, jobmesh, lines, missing, needs, wait_until

FULL = os.environ.get("JOBMESH_CHAOS") == "full"
TASKS, FAULTS, PATIENCE = (10_000, 100, 7) if FULL else (500, 14, 3)
HOSTS = ["n1", "n2", "n3", "n4"]
CONTROLLER = "10.77.0.1"

# Every line is one atomic append, so the ledger's order is the order in which attempts ran.
TASK = """#!/bin/bash
beats=$(($1 % 100 ? 2 : 30))
while ((beats--)); do
    echo "$1 $JOBMESH_ATTEMPT $$" >> ledger
    read -t 0.1 <> silence
done
echo "task $1"
"""


class Network:
    """The controller's namespace holds a bridge, and each host's is plugged into it."""

    def __init__(self):
        self._prefix = f"jobmesh{os.getpid()}"
        self._made = []

    def inside(self, host):
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def run(self, host, script):
        subprocess.run([*self.inside(host), "sh", "-ec", script], check=True)

    def build(self):
        for host in ("hub", *HOSTS):
            if subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], capture_output=True).returncode:
                missing("the right to make network namespaces")
            self._made.append(host)
        self.run("hub", f"ip link add br0 type bridge; ip addr add {CONTROLLER}/24 dev br0; ip link set br0 up")
        for number, host in enumerate(HOSTS, 11):
            plug = f"ip link add {host} type veth peer name eth0 netns {self._prefix}-{host}"
            self.run("hub", f"{plug}; ip link set {host} master br0 up")
            self.run(host, f"ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up")

    def partition(self, host, hooks):
        chains = "".join(f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; }};" for hook in hooks)
        self.run(host, f"nft 'table ip cut {{ {chains} }}'")

    def heal(self, host):
        self.run(host, "nft flush ruleset")

    def remove(self):
        for host in self._made:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{host}"], check=True)


@pytest.fixture
def network(monkeypatch):
    needs("ip", "nft")
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin:/sbin")
    network = Network()
    try:
        network.build()
        yield network
    finally:
        network.remove()


class Storm:
    """Two hosts listen and two join, so that both sides get to redial."""

    def __init__(self, mesh, network, seed):
        self.mesh, self.network, self.random = mesh, network, random.Random(seed)
        self.daemons = {}
        self.repairs = {}  # by host: when, and how
        self.struck = Counter()
        for host in (*HOSTS, "hub"):
            self.start(host)

    def start(self, host):
        prefix = self.network.inside(host)
        if host == "hub":
            options = ["--listen", "tcp:7810", "-S", "agent://10.77.0.11,agent://10.77.0.12"]
            options += [] if FULL else ["--node-timeout", str(PATIENCE)]
            self.daemons[host] = self.mesh.controller(*options, prefix=prefix)
        elif host in HOSTS[:2]:
            self.daemons[host] = self.mesh.agent(host, "--listen", "tcp:7811", slots=4, prefix=prefix)
        else:
            self.daemons[host] = self.mesh.agent(host, join=CONTROLLER, slots=4, prefix=prefix)

    def strike(self):
        if not (healthy := [host for host in self.daemons if host not in self.repairs]):
            return
        kinds = ["kill", "stop", "partition", "kill controller", "partition", "stop controller", "kill"]
        kind = kinds[self.struck.total() % len(kinds)]
        if not (candidates := [host for host in healthy if (host == "hub") == ("controller" in kind)]):
            return
        host = self.random.choice(candidates)
        daemon, seconds = self.daemons[host], PATIENCE * self.random.choice([0.1, 0.4, 0.9, 1.1, 1.5])
        if kind.startswith("kill"):
            daemon.kill()
            self.repairs[host] = time.monotonic() + seconds / 2, lambda: self.start(host)
        elif kind.startswith("stop"):
            daemon.signal(signal.SIGSTOP)
            self.repairs[host] = time.monotonic() + seconds, lambda: daemon.signal(signal.SIGCONT)
        else:
            self.network.partition(host, self.random.choice([["input"], ["output"], ["input", "output"]]))
            self.repairs[host] = time.monotonic() + seconds, lambda: self.network.heal(host)
        self.struck[kind] += 1

    def repair(self):
        for host, (when, mend) in list(self.repairs.items()):
            if time.monotonic() >= when:
                del self.repairs[host]
                mend()


@pytest.mark.timeout(3600 if FULL else 300)
@as_root
def test_no_task_is_lost_repeated_or_overlapped(network, mesh, tmp_path):
    (tmp_path / "task").write_text(TASK)
    (tmp_path / "task").chmod(0o755)
    (tmp_path / "ledger").touch()
    os.mkfifo("silence")
    storm = Storm(mesh, network, seed=int(os.environ.get("JOBMESH_CHAOS_SEED", "1")))
    job = detach("./task", input="".join(f"{number}\n" for number in range(1, TASKS + 1)))
    begun = set()
    with open("ledger") as ledger:
        while storm.struck.total() < FAULTS or storm.repairs:
            begun.update(line.split()[0] for line in ledger.readlines())
            storm.repair()
            # Paced by the job, so that every fault meets running tasks.
            if FAULTS > storm.struck.total() < FAULTS * len(begun) / (0.7 * TASKS):
                assert len(begun) < TASKS, "the job ended before the storm"
                storm.strike()
            time.sleep(0.02)
    jobmesh("wait", job, timeout=3000)

    tasks = ask("show", job)["tasks"]
    assert [task["task"] for task in tasks] == list(range(1, TASKS + 1))
    assert all([attempt["state"] for attempt in task["attempts"]].count("succeeded") == 1 for task in tasks)
    assert jobmesh("logs", job).stdout == "".join(f"task {number}\n" for number in range(1, TASKS + 1))
    entries = [tuple(map(int, line.split())) for line in lines("ledger")]
    latest, pids = {}, {}
    for number, attempt, pid in entries:
        assert attempt >= latest.get(number, 0), f"attempt {attempt} of task {number} ran beside its successor"
        assert pids.setdefault((number, attempt), pid) == pid, f"attempt {attempt} of task {number} ran twice"
        latest[number] = attempt
    assert len(latest) == TASKS < len(pids)
    with embed.connect("home") as client:
        wait_until(lambda: [(node["state"], node["busy"]) for node in client.ask("nodes")] == [("up", 0)] * 4)
    wait_until(lambda: not [pid for pid in pids.values() if is_alive(pid) and "./task" in command_line(pid)])
    print(f"{TASKS} tasks, {len(pids) - TASKS} reruns, faults: {dict(storm.struck)}")
