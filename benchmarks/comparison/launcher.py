"""Starts a pool's turn in namespaces and a folder of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.comparison.adapters import AGENT_PORTS
from benchmarks.comparison.rows import EXECUTOR, JOURNAL, LOCAL, POOL, TLS
from benchmarks.support import virtualenvs
from benchmarks.support.common import BIN, ROOT
from benchmarks.support.isolation import CONTAINED

OWN_ADAPTERS = {LOCAL: "local", TLS: "tls", JOURNAL: "journal", EXECUTOR: "executor", POOL: "pool"}
LONGEST_SECONDS = 300


def daemons(contender, apart):
    """The shell lines that start what is already up when this form of jobmesh is used."""
    if contender not in (TLS, JOURNAL):
        return []
    ports = AGENT_PORTS[: 1 + apart]
    lines = ["jobmesh init"]
    for port in ports:
        options = f"--listen tcp:{port}:interface=127.0.0.1 --name n{port} --slots {2 // len(ports)}"
        lines.append(f"twistd --pidfile= -l {port}.log agent {options}")
    if contender == JOURNAL:
        nodes = ",".join(f"agent://127.0.0.1:{port}" for port in ports)
        lines += [f"jobmesh up -S {nodes}", "jobmesh nodes"]
    return lines


class Turn:
    def __init__(self, contender, process, folder):
        self._contender, self._process, self._folder = contender, process, folder

    def wait_for_file(self, name):
        deadline = time.monotonic() + LONGEST_SECONDS
        while not (self._folder / name).exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.05)

    def figures(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process.wait(LONGEST_SECONDS) == 0:
                return json.loads((self._folder / "figures.json").read_text())
        raise self._failure()

    def _failure(self):
        return RuntimeError(f"{self._contender} failed or hung:\n{(self._folder / 'log').read_text()[-4000:]}")


@contextlib.contextmanager
def started(contender, *workloads, apart=False):
    adapter = OWN_ADAPTERS.get(contender, contender.lower())
    python = Path(sys.executable) if contender in OWN_ADAPTERS else virtualenvs.program(adapter)
    script = "\n".join([*daemons(contender, apart), 'LAUNCHED=$(date +%s.%N) exec "$@"'])
    command = [*CONTAINED, "sh", "-ec", script, "sh", python, "-m", "benchmarks.comparison.turn", adapter, *workloads]
    # A short name, since Ray keeps sockets deep inside it.
    with tempfile.TemporaryDirectory(prefix="jb", ignore_cleanup_errors=True) as folder:
        env = {k: v for k, v in os.environ.items() if k not in ("JOBMESH_CONTROLLER", "PYTHONDONTWRITEBYTECODE")}
        env.update(PATH=f"{python.parent}:{BIN}:{env['PATH']}", PYTHONPATH=str(ROOT))
        env.update(JOBMESH_HOME=f"{folder}/home", TMPDIR=folder, RAY_TMPDIR=folder)
        with open(f"{folder}/log", "w") as log:
            process = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield Turn(contender, process, Path(folder))
        finally:
            process.kill()
            process.wait()


def take_turn(contender, *workloads):
    """Returns the figure of each workload."""
    with started(contender, *workloads) as turn:
        return turn.figures()
