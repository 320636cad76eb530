"""The controller's reactor leaves the disk to other threads, so that a stalled home stops no heartbeat."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import ask, detach
from tests.support.processes import jobmesh, wait_until
from tests.support.programs import write

# In each controller, it notes the file operations of the reactor's thread, and holds up all while `stall` exists.
WATCHER = """
    import os, sys, threading, time, traceback
    FOLDER = os.path.dirname(os.path.dirname(__file__))
    inside = threading.local()

    def note(name, text):
        with open(os.path.join(FOLDER, name), "a") as file:
            file.write(text)

    def uses_disk(operation):
        if getattr(inside, "now", False) or "jobmesh.controller.daemon" not in sys.modules:
            return
        inside.now = True
        stack = [(frame.f_code.co_filename, frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
        if any("importlib" in path for path, _ in stack):
            pass
        elif any(name in ("runUntilCurrent", "doPoll") for _, name in stack):
            note("on-reactor", f"{operation} in {stack[1:6]}\\n")
        elif any(path.endswith("work_thread.py") for path, _ in stack):
            note("on-threads", f"{operation}\\n")
        while os.access(os.path.join(FOLDER, "stall"), os.F_OK):
            note("stalled", "")
            time.sleep(0.05)
        inside.now = False

    def watched(name, function):
        return lambda *arguments, **options: (uses_disk(name), function(*arguments, **options))[1]

    for name in ("pread", "pwrite", "fsync", "ftruncate", "stat", "lstat", "statvfs"):  # These have no audit event.
        setattr(os, name, watched(name, getattr(os, name)))
    EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "subprocess.Popen"}
    sys.addaudithook(lambda event, values: event in EVENTS and values[0] != os.devnull and uses_disk(event))
    """


@pytest.fixture
def watched(tmp_path):
    write("watcher/sitecustomize.py", WATCHER)
    return {**os.environ, "PYTHONPATH": str(tmp_path / "watcher")}


def check_operations(*expected):
    assert set(Path("on-threads").read_text().split()) >= set(expected)
    assert not os.path.exists("on-reactor"), Path("on-reactor").read_text()


def test_a_standing_controllers_reactor_touches_no_file(mesh, watched):
    jobmesh("up", "-S", "2/:", env=watched)
    write("script.sh", "#!/bin/sh\necho from a blob\nexit 1\n")
    failing = jobmesh("submit", "--parsable", "script.sh").stdout.strip()
    jobmesh("wait", failing, status=1)
    jobmesh("retry", failing)
    jobmesh("wait", failing, status=1)
    jobmesh("nodes", "add", mesh.agent().url, "false nowhere")
    assert len(jobmesh("run", "--controller", "home", "head /dev/zero -c", ":::", "3000000").stdout) == 3_000_000
    job = detach("echo", ":::", "a")
    assert jobmesh("logs", "-f", job).stdout == "a\n"
    assert "token" in jobmesh("dashboard").stdout
    jobmesh("forget", failing, job)
    check_operations("open", "pread", "pwrite", "fsync", "statvfs", "os.remove", "subprocess.Popen")


def test_an_embedded_controllers_reactor_touches_no_file(sshd, watched):
    sshd.host()
    write("input", "x" * 3_000_000)
    options = ["-S", "host1", "--no-requeue", "--joblog", "log", "--transfer", "--workdir", "..."]
    assert jobmesh("run", *options, "wc -c <", ":::", "input", env=watched).stdout == "3000000\n"
    program = """if True:
        import threading
        from jobmesh.controller.client import embed
        from jobmesh.protocols.messages.tasks import JobSpec
        with embed.embed(embed.Settings(embed.parse_nodes(":,local://other"))) as client:
            job = client.open(JobSpec())
            job.drop(job.put(bytes(3_000_000)))
            job.wait_until_stored()
        assert [thread.name for thread in threading.enumerate()] == ['MainThread', 'jobmesh-reactor']
        """
    subprocess.run([sys.executable, "-c", program], env=watched, check=True)
    check_operations("open", "pwrite", "subprocess.Popen")


def test_a_task_keeps_its_lease_while_the_controllers_disk_stalls(mesh, watched):
    jobmesh("up", "-S", mesh.agent().url, "--node-timeout", "7", env=watched)
    # It counts past the patience, which it could not do if it were suspended.
    counting = "for n in $(seq 90); do echo $n; sleep 0.1; done; touch counted"
    job = detach(f"touch stall; {counting}; : ", ":::", "x")
    try:
        wait_until(lambda: os.path.exists("stalled"))
        wait_until(lambda: os.path.exists("counted"), 60)
    finally:
        os.unlink("stall")
    assert jobmesh("logs", "-f", job).stdout.split() == [str(n) for n in range(1, 91)]
    assert len(ask("show", job)["tasks"][0]["attempts"]) == 1


def test_twistds_log_holds_up_nothing_and_loses_nothing(mesh, tmp_path):
    write(
        "slow/sitecustomize.py",
        """
        import os, time
        from twisted.logger import FileLogObserver
        write_event = FileLogObserver.__call__
        def stalling(observer, event):
            while os.path.exists("stall"):
                open("stalled", "w").close()
                time.sleep(0.05)
            write_event(observer, event)
        FileLogObserver.__call__ = stalling
        """,
    )
    controller = mesh.controller(env={**os.environ, "PYTHONPATH": str(tmp_path / "slow")})
    write("stall", "")
    try:
        jobmesh("nodes", "add", mesh.agent().url)
        wait_until(lambda: os.path.exists("stalled"))
        assert jobmesh("run", "--controller", "home", "echo", ":::", "a").stdout == "a\n"
    finally:
        os.unlink("stall")
    controller.stop()
    assert all(text in controller.log for text in ("Linked to", "Lost the link", "Server Shut Down"))
