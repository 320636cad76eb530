"""The agent in a Slurm job that a controller has asked for. The job ends when this process does.

Its one argument is a folder that holds `agent.pem`, and in `address` where the controller listens.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from jobmesh.agent.resources import slurm_grant
from jobmesh.agent.standalone import leave, start_agent
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import CONTROLLER_PORT, Address, parse_address
from jobmesh.protocols.system.gpus import GPU_VARIABLES
from jobmesh.protocols.system.startup import import_twisted

if TYPE_CHECKING:
    from twisted.python.failure import Failure

    from jobmesh.agent.daemon import Agent
    from jobmesh.protocols.net.link import Link

JOIN_SECONDS = 30.0
LAST_SECONDS = 5.0  # of the allocation, which no task's time limit may count on


def main() -> None:
    folder = sys.argv[1]
    # Without cgroups the host's GPUs are in view, granted or not.
    if os.environ.keys().isdisjoint(GPU_VARIABLES):
        os.environ.update(dict.fromkeys(GPU_VARIABLES, ""))
    job = os.environ["SLURM_JOB_ID"]
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    import_twisted()  # first, so that the time left is not out of date by it
    began, seconds = time.monotonic(), _seconds_left(job)

    def stop() -> None:
        if seconds is not None and _has_outlasted(agent, began, seconds):
            leave()  # As if killed, so that the task is blamed, and does not use up allocations for ever.
        agent.stop(leave)

    lifetime = None if seconds is None else seconds - LAST_SECONDS
    agent = start_agent(stop, name=f"{host}-{job}", slots=slurm_grant.cpus(), elastic=True, lifetime=lifetime)
    try:
        _join(agent, folder)
    except JobmeshError as error:
        _fail(str(error))
    agent.reactor.run(installSignalHandlers=False)


def _seconds_left(job: str) -> float | None:
    end = os.environ.get("SLURM_JOB_END_TIME", "")  # since Slurm 23.02
    query = ["squeue", "--noheader", f"--jobs={job}", "--format=%e"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    env["SLURM_TIME_FORMAT"] = "%s"
    with suppress(OSError, subprocess.TimeoutExpired):
        end = end or subprocess.run(query, env=env, capture_output=True, text=True, timeout=20).stdout.strip()
    return int(end) - time.time() if end.isdecimal() else None


def _has_outlasted(agent: "Agent", began: float, seconds: float) -> bool:
    """Whether the time is up, and a task has had nearly all of it."""
    now = time.monotonic()
    first_start = now - agent.core.supervisor.longest_run(now)
    return now >= began + seconds - LAST_SECONDS and first_start - began < seconds / 10


def _join(agent: "Agent", folder: str) -> None:
    from jobmesh.agent.jobs.node_job import defer_to, disk_thread
    from jobmesh.protocols.net import credentials, tls
    from jobmesh.protocols.net.redial import Redialler

    dialler = tls.Dialler(agent.reactor, credentials.load(os.path.join(folder, "agent.pem"), "agent"))
    address = ""
    reason = "no answer"

    def read_address() -> Address:
        """Anew for each link, since a restart of the controller changes the port."""
        nonlocal address
        with suppress(OSError), open(os.path.join(folder, "address")) as file:
            address = file.read().strip() or address
        return parse_address(address, CONTROLLER_PORT)

    def connect(link: "Link") -> None:
        read = defer_to(disk_thread(agent.reactor).do, agent.reactor, read_address)
        read.addCallback(dialler.dial, "client", link).addErrback(no_address, link)

    def no_address(failure: "Failure", link: "Link") -> None:
        with link.catching_faults():
            failure.trap(JobmeshError, UnicodeError)
            link.ended(failure.getErrorMessage())

    def ended(link: "Link") -> None:
        nonlocal reason
        reason = link.reason

    def give_up() -> None:
        if agent.on_idle is None:
            _fail(f"cannot reach the controller at {address}: {reason}; name another address of its host with listen=")

    agent.on_session = lambda: agent.when_idle(leave)
    agent.reactor.callLater(JOIN_SECONDS, give_up)
    Redialler(agent.reactor, partial(agent.new_link, dialling=True), connect, ended).dial()


def _fail(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)
