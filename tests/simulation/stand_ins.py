"""What takes the place of threads, clocks, chance and child processes while a seed runs. All the rest is real."""

import contextlib
import os
import random
import resource
import time
from collections import deque
from functools import partial

from jobmesh.agent import daemon
from jobmesh.agent.resources import machine
from jobmesh.controller import daemon as service
from jobmesh.controller.client import client
from jobmesh.controller.core.model import Node
from jobmesh.controller.nodes import agent_links, node_list
from jobmesh.controller.storage import database_store, disk_room, journal
from jobmesh.protocols.net import link
from jobmesh.protocols.system.work_thread import WorkThread
from tests.simulation.controllers import HostConnector
from tests.simulation.keepers import Runtime

EPOCH = 1e9


class SlowThread(WorkThread):
    """Its work takes time, and is lost in a crash."""

    def __init__(self, world, name, call_on_reactor):
        super().__init__(name, call_on_reactor)
        self._process, self._name = world.process, name
        self._pending = deque()
        self._free_at = 0.0

    def do(self, work):
        process, world = self._process, self._process.world
        self._pending.append(work)
        seconds = process.site.disk_seconds() if self._name == "database" else world.random.choice([0.0, 0.001])
        self._free_at = max(self._free_at, world.now) + seconds
        world.at(self._free_at, process.call, self._do_next)

    def _do_next(self):
        if self._pending:
            self._pending.popleft()()

    def join(self, seconds):
        while self._pending:
            self._do_next()


class StrictLog:
    """The daemons survive a fault of their own, and a refused message. Here either fails the seed."""

    def failure(self, *_, **__):
        raise

    def warn(self, text, **fields):
        raise AssertionError(text.format(**fields))

    def info(self, *_, **__):
        pass

    error = info


class Inert:
    def __init__(self, *_):
        pass

    def __getattr__(self, name):
        return lambda *_, **__: None


@contextlib.contextmanager
def standing_in(world):
    replacements = [
        (time, "time", lambda: EPOCH + world.now),
        (time, "monotonic", lambda: world.process.seconds()),
        (os, "urandom", random.Random(world.random.random()).randbytes),
        (os, "fsync", lambda descriptor: None),
        (resource, "setrlimit", lambda *_: None),
        (machine, "gpu_ids", lambda: world.process.host.gpus),
        (machine, "usable_memory", lambda: world.process.host.memory),
        (daemon, "snapshot_processes", lambda: world.process.host.snapshot_processes()),
        (daemon, "ProcessRuntime", Runtime),
        (service, "WorkThread", partial(SlowThread, world)),
        (disk_room, "free_bytes", lambda folder: 2**40),
        (disk_room, "try_writing", lambda folder, wanted: (wanted, "")),
        (journal, "AHEAD_BYTES", 4096),
        (node_list, "make_connector", HostConnector),
        (agent_links, "OrphanReaper", Inert),
        (client, "UNREAD_BYTES", 4096),
        (Node, "__hash__", lambda node: node.facts.pid),  # Sets of nodes must have the same order in each replay.
        *((module, "_log", StrictLog()) for module in (daemon, database_store, journal, service, link)),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    try:
        for replacement in replacements:
            setattr(*replacement)
        yield
    finally:
        for original in originals:
            setattr(*original)
