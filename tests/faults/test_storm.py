"""Jobs of every kind on real hosts in network namespaces, through a storm of random faults.

JOBMESH_CHAOS=full strikes 100 faults with the default patience, and JOBMESH_CHAOS=long 1,000 with a short one.
"""

import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from jobmesh.controller.client import embed
from jobmesh.protocols.messages import requests
from tests.faults.storm_jobs import Jobs
from tests.support.namespaces import as_root
from tests.support.network import HUB, Network
from tests.support.processes import command_line, is_alive, lines, needs, wait_until

FORM = os.environ.get("JOBMESH_CHAOS", "short")
FAULTS, PATIENCE, JOB_SIZE = {"short": (18, 3, 40), "full": (100, 7, 200), "long": (1000, 3, 200)}[FORM]
HOSTS = ["n1", "n2", "n3", "n4"]
KINDS = ["kill", "stop", "partition", "slow link", "kill controller", "partition", "kill", "slow link"]
KINDS += ["stop controller"]
PORT = 7810


@pytest.fixture
def network(monkeypatch):
    needs("ip", "nft", "tc")
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin:/sbin")
    network = Network(HOSTS)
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
        for host in (*HOSTS, HUB):
            self.start(host)

    def start(self, host):
        prefix, addresses = self.network.inside(host), self.network.addresses
        if host == HUB:
            options = ["--listen", f"tcp:{PORT}", "-S", ",".join(f"agent://{addresses[name]}" for name in HOSTS[:2])]
            options += [] if FORM == "full" else ["--node-timeout", str(PATIENCE)]
            self.daemons[host] = self.mesh.controller(*options, prefix=prefix)
        elif host in HOSTS[:2]:
            self.daemons[host] = self.mesh.agent(host, "--listen", "tcp:7811", slots=6, prefix=prefix)
        else:
            self.daemons[host] = self.mesh.agent(host, join=addresses[HUB], slots=6, prefix=prefix)

    def strike(self):
        kind = KINDS[self.struck.total() % len(KINDS)]
        healthy = [host for host in self.daemons if host not in self.repairs]
        if not (candidates := [host for host in healthy if (host == HUB) == ("controller" in kind)]):
            return
        host = self.random.choice(candidates)
        daemon, seconds = self.daemons[host], PATIENCE * self.random.choice([0.1, 0.4, 0.9, 1.1, 1.5])
        if kind.startswith("kill"):
            daemon.kill()
            self.repairs[host] = time.monotonic() + seconds / 2, lambda: self.start(host)
        elif kind.startswith("stop"):
            daemon.signal(signal.SIGSTOP)
            self.repairs[host] = time.monotonic() + seconds, lambda: daemon.signal(signal.SIGCONT)
        elif kind == "slow link":
            self.network.throttle(host, self.random.choice(["128kbit", "1mbit"]))
            self.repairs[host] = time.monotonic() + seconds, lambda: self.network.throttle(host, None)
        else:
            self.network.partition(host, self.random.choice([["input"], ["output"], ["input", "output"]]))
            self.repairs[host] = time.monotonic() + seconds, lambda: self.network.heal(host)
        self.struck[kind] += 1

    def repair(self):
        for host, (when, mend) in list(self.repairs.items()):
            if time.monotonic() >= when:
                del self.repairs[host]
                mend()

    def rage(self, is_spoilt):
        """Paced by the recorder, so that every fault meets running tasks."""
        with open("recorder") as recorder:
            beats = 0
            while (self.struck.total() < FAULTS and not is_spoilt()) or self.repairs:
                self.repair()
                beats += len(recorder.readlines())
                if beats >= 60 and self.struck.total() < FAULTS and not is_spoilt():
                    self.strike()
                    beats = 0
                time.sleep(0.02)


def check_recorder(names, given_up):
    """Returns the attempts of each task, with their processes."""
    attempts = defaultdict(list)
    for name, number, pid in map(str.split, lines("recorder")):
        earlier = attempts[name]
        if earlier and earlier[-1] == (number, pid):
            continue
        assert (number, pid) not in earlier, f"attempt {number} of {name} ran beside its successor"
        assert number == "-" or not earlier or int(number) > int(earlier[-1][0]), f"{name} ran twice as one attempt"
        earlier.append((number, pid))
    assert {name for name in attempts if name.partition("-")[0] not in given_up} == names
    return attempts.values()


@pytest.mark.timeout(300 if FORM == "short" else 7200)
@as_root
def test_no_task_is_lost_repeated_or_overlapped(network, mesh, tmp_path):
    (tmp_path / "recorder").touch()
    os.mkfifo("silence")
    storm = Storm(mesh, network, seed=int(os.environ.get("JOBMESH_CHAOS_SEED", "1")))
    jobs = Jobs(tmp_path, network.inside(HUB), f"127.0.0.1:{PORT}", JOB_SIZE)
    calm = threading.Event()

    def run_until_calm(kind):
        names = set()
        for round in count():
            names |= jobs.run(kind, round)
            if calm.is_set() and names:
                return names

    with ThreadPoolExecutor(len(jobs.kinds)) as pool:
        users = [pool.submit(run_until_calm, kind) for kind in jobs.kinds]
        try:
            storm.rage(is_spoilt=lambda: any(user.done() for user in users))
        finally:
            calm.set()
        names = set().union(*(user.result() for user in users))

    attempts = check_recorder(names, jobs.given_up)
    pids = [int(pid) for earlier in attempts for _, pid in earlier]
    assert len(pids) > len(attempts), "no task was hit"
    with embed.connect("home") as client:
        wait_until(
            lambda: [(node["state"], node["busy"]) for node in client.ask(requests.ListNodes())] == [("up", 0)] * 4
        )
    wait_until(lambda: not [pid for pid in pids if is_alive(pid) and f"{tmp_path}/beat" in command_line(pid)])
    print(f"{len(attempts)} tasks, {len(pids) - len(attempts)} reruns, jobs given up: {sorted(jobs.given_up)}")
    print(f"faults: {dict(storm.struck)}")
