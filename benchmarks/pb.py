"""The Perspective Broker interface, beside Cluster.spawn on the same agent."""

import os
import time

from twisted.internet import defer, task, threads
from twisted.spread import pb

from benchmarks.support.common import RUNS, agent, print_table, rotated, speedup, spread, workplace
from examples import pb_client
from jobmesh import Cluster

COMMANDS, MEGABYTES = 1000, 100
FLOOD = ["head", "-c", str(MEGABYTES * 10**6), "/dev/zero"]


class Counter(pb.Referenceable):
    def __init__(self):
        self.size, self.ended = 0, defer.Deferred()

    def remote_output(self, stdout, stderr):
        self.size += len(stdout)

    def remote_ended(self, code):
        self.ended.callback(self.size)


def succeed(processes):
    assert not any(process.wait() for process in processes)


async def measure(reactor, url):
    options = pb_client.tls_options(f"{os.environ['JOBMESH_HOME']}/client.pem")
    root = await pb_client.connect(reactor, "127.0.0.1", int(url.rpartition(":")[2]), options)

    async def run():
        assert await (await root.callRemote("spawn", ["true"])).callRemote("wait") == 0

    async def many():
        await defer.gatherResults([defer.ensureDeferred(run()) for _ in range(COMMANDS)])

    async def in_turn():
        for _ in range(COMMANDS // 10):
            await run()

    async def flood():
        await root.callRemote("spawn", FLOOD, observer=(counter := Counter()))
        assert await counter.ended == MEGABYTES * 10**6

    rows = []
    with Cluster(url) as cluster:
        cluster.nodes()
        for title, ours, peer in [
            (
                f"{COMMANDS} commands at once",
                many,
                lambda: succeed([cluster.spawn(["true"]) for _ in range(COMMANDS)]),
            ),
            (
                f"{COMMANDS // 10} commands in turn",
                in_turn,
                lambda: succeed(cluster.spawn(["true"]) for _ in range(COMMANDS // 10)),
            ),
            (f"{MEGABYTES} MB of output", flood, lambda: succeed([cluster.spawn(FLOOD)])),
        ]:
            seconds = {"pb": [], "cluster": []}
            for name in (name for turn in range(RUNS) for name in rotated(seconds, turn)):
                began = time.perf_counter()
                await (ours() if name == "pb" else threads.deferToThread(peer))
                seconds[name].append(time.perf_counter() - began)
            rows.append([title, *map(spread, seconds.values()), f"{speedup(seconds, 'cluster', 'pb'):.1f}x"])
    print_table("Perspective Broker", ["Work", "PB", "`Cluster.spawn`", "PB's cost"], rows)


def main():
    with workplace(), agent() as remote:
        try:
            task.react(measure, [remote.url])
        except SystemExit as leaving:
            if leaving.code:
                raise
