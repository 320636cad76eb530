"""Runs sbatch, squeue and scancel for one `slurm://` entry, and keeps the folder that its agents read.

The folder is in JOBMESH_HOME, which the compute nodes must share. Its credentials are made for this entry
alone, and reach an agent only as a file.
"""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from typing import NamedTuple

from jobmesh.controller.nodes.slurm.spelling import AllocationSpec
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net import credentials
from jobmesh.protocols.net.addresses import Address, listen_tcp, make_home, parse_address
from jobmesh.protocols.system.gpus import GPU_VARIABLES
from jobmesh.protocols.system.startup import module_command

COMMAND_SECONDS = 120
# Those of a job that the controller itself runs in, and those that would change what the commands do.
_DROPPED = ("SLURM_", "SLURMD_", "SQUEUE_", "SCANCEL_", "SBATCH_ARRAY", "SBATCH_WAIT", *GPU_VARIABLES)
_KEPT = ("SLURM_CONF", "SLURM_JWT")
# Not PartitionNodeLimit, which may only mean that nodes are down or drained.
_HOPELESS = r"Partition(Config|TimeLimit)|BadConstraints|(QOS|Assoc)Max\w+PerJob(Limit)?"
# `read` returns when the controller says so, or is killed.
_GUARD = 'read -r _; scancel --name="$1" --user="$2"; rm -rf "$3"'


class SqueueJob(NamedTuple):
    """A job as squeue lists it."""

    state: str
    partitions: str
    reason: str

    @property
    def is_hopeless(self) -> bool:
        """Whether Slurm has taken a job that it will not start unless the site changes its rules.

        Of several partitions Slurm gives the reason of only one, and another may yet start the job.
        """
        return self.state == "PENDING" and "," not in self.partitions and bool(re.fullmatch(_HOPELESS, self.reason))


class Slurm:
    """Its methods block, and raise JobmeshError with Slurm's own message."""

    def __init__(self, spec: AllocationSpec, home: str, tag: str, standing: bool) -> None:
        self._spec, self._home, self._standing = spec, home, standing
        self._name, self._user = f"jobmesh-{tag}", str(os.getuid())
        self._folder = os.path.join(home, "slurm", tag)
        self._env = {k: v for k, v in os.environ.items() if k.startswith(_KEPT) or not k.startswith(_DROPPED)}
        # squeue and scancel know only the first of these, which sbatch prefers too.
        if clusters := os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS"):
            self._env["SLURM_CLUSTERS"] = clusters
        self._clusters: dict[str, str] = {}  # that sbatch has chosen, by job
        self._guard: subprocess.Popen[bytes] | None = None

    def set_up(self, address: str) -> credentials.Credentials:
        """Returns the controller's credentials, which a standing one keeps for the agents that outlive it."""
        make_home(self._home)
        try:
            if not self._standing and self._guard is None:
                self._guard = self._detach(["sh", "-c", _GUARD, "sh", self._name, self._user, self._folder])
            os.makedirs(self._folder, 0o700, exist_ok=True)
            self._write("address", f"{address}\n".encode())
            if os.path.exists(kept := os.path.join(self._folder, "client.pem")):
                return credentials.load(kept, "client")
            authority = credentials.issue("authority")
            ours = credentials.issue("client", authority)
            self._write("agent.pem", credentials.issue("agent", authority).to_pem())
            if self._standing:
                self._write("client.pem", ours.to_pem())
        except OSError as error:
            raise JobmeshError(f"cannot write in {self._folder}: {error.strerror}") from None
        return ours

    def _write(self, name: str, data: bytes) -> None:
        path = os.path.join(self._folder, name)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.rename(f"{path}.new", path)

    def submit(self) -> str:
        """Returns the job's id."""
        command = [self._spec.python or sys.executable, *module_command("jobmesh.agent.slurm_job")[1:]]
        ours = ["--parsable", "--nodes=1", "--ntasks=1", "--no-requeue", f"--job-name={self._name}"]
        ours += [f"--chdir={self._folder}", "--output=%j.log", "--error=%j.log"]
        script = f"#!/bin/sh\nexec {shlex.join([*command, self._folder])}\n"
        said = self._run("sbatch", *self._spec.options, *ours, script=script)
        # A site's filter may print first.
        id, _, cluster = map(str.strip, (said.strip().splitlines() or [""])[-1].partition(";"))
        if not id.isdecimal():
            raise JobmeshError(f"sbatch gave no job id: {_brief(said) or 'nothing'}")
        if cluster and "SLURM_CLUSTERS" in self._env:
            self._clusters[id] = cluster
        return id

    def jobs(self) -> dict[str, SqueueJob]:
        """Ours, by id, with those that have lately ended."""
        ours = [f"--name={self._name}", f"--user={self._user}"]
        said = self._run("squeue", "--noheader", "--all", "--states=all", "--format=%i|%T|%P|%r", *ours)
        rows = [line.strip().split("|", 3) for line in said.splitlines()]
        return {row[0]: SqueueJob(*row[1:]) for row in rows if len(row) == 4}

    def cancel(self, id: str) -> None:
        """By its name too, since each of several clusters may have a job of that number."""
        chosen = [f"--clusters={self._clusters[id]}"] if id in self._clusters else []
        self._run("scancel", *chosen, f"--name={self._name}", f"--user={self._user}", id)

    def take_log(self, id: str) -> str | None:
        """The last that a job which has ended printed. None if it left no log."""
        path = os.path.join(self._folder, f"{id}.log")
        try:
            with open(path, errors="replace") as log:
                text = log.read()
            if "Traceback" not in text:
                os.unlink(path)
        except OSError:
            return None
        return _brief(text)

    def withdraw_pending(self) -> None:
        """Does not wait for Slurm."""
        with contextlib.suppress(OSError):  # The next controller finds them, and gives them back.
            self._detach(["scancel", "--state=PENDING", f"--name={self._name}", f"--user={self._user}"])

    def close(self) -> None:
        """Ends all the jobs of an embedded controller, and removes their folder."""
        if self._guard is not None:
            try:
                self._guard.communicate(b"\n", timeout=5)
            except subprocess.TimeoutExpired:
                pass  # Slurm is slow, and the guard goes on without us.

    def _detach(self, command: list[str]) -> "subprocess.Popen[bytes]":
        quiet = subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=self._env, cwd="/", start_new_session=True
        )

    def _run(self, *command: str, script: str = "") -> str:
        # sbatch holds the guard's pipe too, so that no job is submitted after the guard has cancelled them.
        held = [self._guard.stdin.fileno()] if self._guard and self._guard.stdin and script else []
        try:
            done = subprocess.run(
                command,
                input=os.fsencode(script),
                capture_output=True,
                env=self._env,
                cwd="/",
                timeout=COMMAND_SECONDS,
                start_new_session=True,
                pass_fds=held,
            )
        except subprocess.TimeoutExpired:
            raise JobmeshError(f"{command[0]} gave no answer in {COMMAND_SECONDS} s") from None
        except OSError as error:
            raise JobmeshError(f"cannot run {command[0]}: {error.strerror}") from None
        if done.returncode:
            raise JobmeshError(_brief(os.fsdecode(done.stderr)) or f"{command[0]} ended with status {done.returncode}")
        return os.fsdecode(done.stdout)


def require_commands() -> None:
    for command in ("sbatch", "squeue", "scancel"):
        if not shutil.which(command):
            raise JobmeshError(f"slurm:// nodes need {command}, which is not on the PATH")


def listen(where: str) -> tuple[socket.socket, str]:
    """The socket, and the address for the agents to dial."""
    host, port = parse_address(where or socket.gethostname(), 0)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise JobmeshError(f"cannot look up {host}: name an address for Slurm's nodes to dial with listen=") from None
    ip = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    if not where and ip.startswith("127.") and host != "localhost":
        ip = "0.0.0.0"  # Debian's /etc/hosts has a host's name so, and the other nodes know it by another address.
    listener = listen_tcp(Address(ip, port))
    return listener, str(Address(socket.gethostname() if ip in ("0.0.0.0", "::") else ip, listener.getsockname()[1]))


def _brief(text: str) -> str:
    return "; ".join([line.strip() for line in text.splitlines() if line.strip()][-4:])[-1000:]
