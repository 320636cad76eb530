"""The lock that gives JOBMESH_HOME to one standing controller: taking it, finding its holder, and starting one."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import time

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import connect_unix, make_home
from jobmesh.protocols.system.startup import module_command

SOCKET, LOCK, LOG = "controller.sock", "controller.lock", "controller.log"
ALREADY_RUNS = 3  # the exit status of a controller that finds the lock taken


class HomeInUse(JobmeshError):
    """Another controller has the lock."""


def _holder(folder: str) -> dict[str, object]:
    """The controller that last took the lock, unless it left in order."""
    try:
        with open(os.path.join(folder, LOCK)) as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _remote_holder(folder: str) -> str:
    """What to do about a holder on another host, if there is one."""
    holder = _holder(folder)
    host = holder.get("host", socket.gethostname())
    if host == socket.gethostname():
        return ""
    way = f"use --controller {host}:{holder['port']}" if holder.get("port") else "log in there"
    return (
        f"the controller for {folder} runs on {host}: {way}. "
        f"If that host is gone for good, delete {os.path.join(folder, LOCK)}"
    )


def claim(folder: str) -> int:
    """Returns a descriptor that holds the lock for as long as it is open."""
    make_home(folder)
    # Not every shared file system passes locks between hosts, so another host's record counts as its lock.
    if advice := _remote_holder(folder):
        raise HomeInUse(advice)
    try:
        lock = os.open(os.path.join(folder, LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise JobmeshError(f"cannot use {folder} as JOBMESH_HOME: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        holder = _holder(folder)
        pid = f" (process {holder['pid']})" if "pid" in holder else ""
        raise HomeInUse(f"a controller runs on {folder} already{pid}") from None
    except OSError as error:
        os.close(lock)
        raise JobmeshError(
            f"cannot lock a file in {folder} ({error.strerror}): set JOBMESH_HOME to a local disk"
        ) from None
    return lock


def record_holder(lock: int, port: int | None) -> None:
    record = {"format": 1, "host": socket.gethostname(), "pid": os.getpid(), "port": port}
    os.pwrite(lock, json.dumps(record).encode().ljust(512), 0)


def runs(folder: str) -> bool:
    if advice := _remote_holder(folder):
        raise JobmeshError(advice)
    try:
        with open(os.path.join(folder, LOCK)) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass  # Whatever is wrong with the folder, `claim` says it.
    return False


def reach(folder: str) -> socket.socket:
    try:
        return connect_unix(os.path.join(folder, SOCKET))
    except (FileNotFoundError, ConnectionRefusedError):
        absent = f"no controller runs on {folder}: start one with `jobmesh up`"
        raise JobmeshError(_remote_holder(folder) or absent) from None
    except OSError as error:
        raise JobmeshError(f"cannot reach the controller in {folder}: {error.strerror or error}") from None


def _answers(folder: str) -> bool:
    try:
        reach(folder).close()
    except JobmeshError:
        return False
    return True


def start(folder: str, options: dict[str, object] | None) -> bool:
    """Starts a controller in the background. Options that are left out are the last one's. False if one runs."""
    deadline = time.monotonic() + 60
    while not _answers(folder):
        # One that holds the lock and does not answer is starting or stopping at this moment.
        if not runs(folder) and _launch(folder, options or {}):
            return True
        if time.monotonic() > deadline:
            raise JobmeshError(f"a controller holds {folder} and does not answer: see {os.path.join(folder, LOG)}")
        time.sleep(0.02)
    return False


def _launch(folder: str, options: dict[str, object]) -> bool:
    """False if another has taken the lock first."""
    process = subprocess.Popen(
        [*module_command("jobmesh.controller.standing_main"), folder, json.dumps(options)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdout is not None
    with process.stdout:
        said = process.stdout.read().decode(errors="replace")
    if said.splitlines()[-1:] == ["ready"]:
        process.returncode = 0  # It is not ours to wait for.
        print(said.removesuffix("ready\n"), end="", file=sys.stderr, flush=True)
        return True
    if process.wait() == ALREADY_RUNS:
        return False
    raise JobmeshError(said.strip() or f"the controller did not start: see {os.path.join(folder, LOG)}")
