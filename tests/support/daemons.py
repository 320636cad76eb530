"""Real `twistd` agents and controllers on loopback."""

import json
import os
import re
import signal
import subprocess

from tests.support.processes import BIN, free_port, jobmesh, kill, wait_until


class Daemon:
    def __init__(self, log, arguments, prefix=(), bin=BIN, **options):
        self.log_path = log
        with open(log, "wb") as output:
            self.process = subprocess.Popen(
                [*prefix, bin / "twistd", "-n", "--pidfile=", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def logged(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(found, 60, f"{pattern} in {self.log_path}")

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process.poll() is None:
            kill(self.pid, signal.SIGCONT)
            self.process.terminate()
            try:
                self.process.wait(20)
            except subprocess.TimeoutExpired:
                self.kill()
                raise


class Agent(Daemon):
    @property
    def port(self):
        return int(self.logged(r"offers \d+ slots on \S+:(\d+)")[1])

    @property
    def url(self):
        return f"agent://127.0.0.1:{self.port}"


class Mesh:
    """Starts daemons with the test's credentials, and stops them afterwards."""

    def __init__(self, folder):
        self.folder = folder
        self.daemons = []

    def _start(self, kind, name, arguments, **options):
        self.daemons.append(kind(self.folder / f"{name}-{len(self.daemons)}.log", arguments, **options))
        return self.daemons[-1]

    def agent(self, name="a", *arguments, slots=2, port=0, join=None, **options):
        """Returns at once. Reading its `url` waits until it listens."""
        where = ["--join", join] if join else ["--listen", f"tcp:{port}:interface=127.0.0.1"]
        return self._start(Agent, name, ["agent", "--name", name, "--slots", str(slots), *where, *arguments], **options)

    def controller(self, *arguments, **options):
        """Returns when it answers."""
        controller = self._start(Daemon, "controller", ["controller", *arguments], **options)
        controller.logged("The controller is serving")
        return controller

    def listening_controller(self, *arguments):
        """Returns its port."""
        port = free_port()
        self.controller("--listen", f"tcp:{port}:interface=127.0.0.1", *arguments)
        return port

    def stop(self):
        for daemon in reversed(self.daemons):
            daemon.stop()
        for daemon in self.daemons:
            assert "Traceback" not in daemon.log, daemon.log


def ask(*arguments):
    """What a listing command prints with --json."""
    return json.loads(jobmesh(*map(str, arguments), "--json").stdout)


def detach(*arguments, **options):
    return jobmesh("run", "--detach", *arguments, **options).stdout.strip()
