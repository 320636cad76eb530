"""The ways from a front end to its one node."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.common import agent, shell, wait_until
from tests.support.sshd import Sshd, make_keys

SLOTS = 2
LINKS = LOCAL, TLS, SSH, STANDING = "local", "TLS", "ssh", "standing controller"


class Link(NamedTuple):
    name: str
    node: str

    @property
    def options(self):
        return "--controller home" if self.name == STANDING else f"-S {self.node}"

    def start_controller(self):
        shell(f"jobmesh up -S {self.node} 2>&1")
        wait_until(lambda: [node["state"] for node in json.loads(shell("jobmesh nodes --json"))] == ["up"])


@contextlib.contextmanager
def opened(name, ssh_cache):
    """Starts what a user would have running already. The caller ends whatever is left."""
    if name == TLS:
        with agent(slots=SLOTS) as remote:
            yield Link(name, remote.url)
    elif name == SSH:
        (folder := Path("site").absolute()).mkdir()
        site = Sshd(folder, make_keys(folder), ssh_cache)
        os.environ["PATH"] = f"{site.bin}:{os.environ['PATH']}"
        site.host("host1")
        if not ssh_cache.exists():  # Only the first login ever sends the agent.
            shell("jobmesh run -S host1 true ::: 1")
        yield Link(name, f"{SLOTS}/host1")
    else:
        link = Link(name, f"{SLOTS}/:")
        if name == STANDING:
            link.start_controller()
        yield link
