import gc
import os
import shutil
import signal
import subprocess
import time
import uuid

import pytest
from twisted.logger import formatEvent, globalLogPublisher

from jobmesh.protocols.net.credentials import create_mesh
from tests.support.daemons import Mesh
from tests.support.processes import BIN, MARK, command_line, jobmesh, kill, marked_processes, needs
from tests.support.proxy import Proxy
from tests.support.sshd import sshd  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def signals_as_in_a_terminal():
    """Under `nohup` or a script's `&` these are ignored, and every process that a test starts would ignore them too."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, tmp_path, monkeypatch):
    """Each test has a JOBMESH_HOME and a directory of its own, and may leave no process and no logged failure."""
    folder, mark = tmp_path_factory.mktemp("home"), uuid.uuid4().hex
    monkeypatch.setenv("JOBMESH_HOME", str(folder))
    monkeypatch.setenv(MARK, mark)
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    for name in ("JOBMESH_CONTROLLER", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    environment, failures = dict(os.environ), []

    def observe(event):
        if failure := event.get("log_failure") or event.get("failure"):  # The reactor logs through the old API.
            failures.append(f"{formatEvent(event)}\n{failure.getTraceback()}")

    globalLogPublisher.addObserver(observe)
    yield folder
    gc.collect(1)
    globalLogPublisher.removeObserver(observe)
    if (folder / "controller.sock").exists():
        jobmesh("down", "--kill", status=None, env=environment, cwd="/")
    deadline = time.monotonic() + 15
    while (left := marked_processes(mark)) and time.monotonic() < deadline:
        time.sleep(0.01)
    described = [command_line(pid) for pid in left]
    for pid in left:
        kill(pid)
    assert not described, "processes were left running"
    assert not failures, failures[0]
    for log in folder.glob("*.log"):
        assert "Traceback" not in log.read_text(errors="replace"), log.read_text(errors="replace")


@pytest.fixture(scope="session")
def shared_credentials(tmp_path_factory):
    return create_mesh(str(tmp_path_factory.mktemp("credentials")))


@pytest.fixture
def mesh(home, shared_credentials, tmp_path_factory):
    for path in shared_credentials:
        shutil.copy(path, home)
    mesh = Mesh(tmp_path_factory.mktemp("logs"))
    yield mesh
    mesh.stop()


@pytest.fixture
def proxy():
    """Makes proxies to ports."""
    proxies = []
    yield lambda port: proxies.append(Proxy(port)) or proxies[-1]
    for made in proxies:
        made.close()


@pytest.fixture
def faketime():
    """The variables under which a process obeys libfaketime's settings, for the wall clock only.

    The wrapper stays up to own the shared memory. Or else each process makes its own, named by pid, and leaves it.
    """
    needs("faketime")
    names = ["LD_PRELOAD", "FAKETIME_SHARED"]
    command = ["faketime", "-m", "now", "sh", "-c", f"printenv {' '.join(names)}; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as wrapper:
        variables = {name: wrapper.stdout.readline().strip() for name in names}
        assert all(variables.values()), "faketime has failed"
        yield {**variables, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
