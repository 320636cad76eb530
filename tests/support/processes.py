"""Running the product's commands, and waiting on what they do."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parents[2]
MARK = "JOBMESH_TEST_MARK"  # in the environment of every process that a test starts


def needs(*programs):
    """Skips the test if a program is missing. In CI that is a failure."""
    for program in programs:
        if not shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
            missing(program)


def missing(what):
    (pytest.fail if os.environ.get("JOBMESH_TEST_NO_SKIPS") else pytest.skip)(f"needs {what}")


def wait_until(condition, seconds=30, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {seconds} s, still waiting for {what or condition}"
        time.sleep(0.01)
    return value


def jobmesh(*arguments, status=0, timeout=120, **options):
    """Runs the command to its end. `status=None` accepts any. Output is text unless `text=False`."""
    options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run([BIN / "jobmesh", *arguments], timeout=timeout, **options)
    assert "Traceback" not in os.fsdecode(done.stderr or ""), done.stderr
    assert status in (None, done.returncode), f"status {done.returncode}: {done.stderr}"
    return done


def start_jobmesh(*arguments, **options):
    """In a process group of its own, as a shell would start it."""
    options = {
        "text": True,
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        **options,
    }
    return subprocess.Popen([BIN / "jobmesh", *arguments], start_new_session=True, **options)


def process_state(pid):
    """The letter that `ps` shows, or None if the process is gone."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (OSError, IndexError):
        return None
    return None if state in "ZX" else state


def is_alive(pid):
    return process_state(pid) is not None


def marked_processes(mark):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if f"{MARK}={mark}\0".encode() in (entry / "environ").read_bytes() and int(entry.name) != os.getpid():
                found.append(int(entry.name))
        except OSError:
            pass
    return [pid for pid in found if is_alive(pid)]


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        return ""


def kill(pid, number=signal.SIGKILL):
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def lines(path):
    """None yet, if the file is missing."""
    return Path(path).read_text().splitlines() if os.path.exists(path) else []
