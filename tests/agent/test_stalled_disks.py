"""An agent's reactor never waits for a disk, so a stalled home or TMPDIR stops no heartbeat."""

import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from jobmesh import Cluster
from tests.agent.test_pb import connect, finish, shell  # noqa: F401
from tests.support import recipes
from tests.support.batch import shim, states, submit
from tests.support.namespaces import as_root
from tests.support.processes import jobmesh, lines, missing, needs, peak_memory, wait_until

MANY_BYTES = 150_000_000

# Lists what the main thread does to files, /proc apart, once the file `watch` is there.
WATCHER = """
import os, stat, sys, threading, traceback
if "agent" in sys.orig_argv:
    log = os.open("touched", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    switch, access, fstat, readlink = os.path.abspath("watch"), os.access, os.fstat, os.readlink
    noting = False

    def is_on_disk(target):
        if isinstance(target, int):
            return stat.S_ISREG(fstat(target).st_mode) and "memfd:" not in readlink(f"/proc/self/fd/{target}")
        return not os.fsdecode(target).startswith("/proc")

    def note(what, target):
        global noting
        if threading.current_thread() is threading.main_thread() and not noting:
            noting = True
            if access(switch, os.F_OK) and is_on_disk(target):
                os.write(log, f"{what} {target}\\n{''.join(traceback.format_stack(limit=8))}".encode())
            noting = False

    def watched(name, function):
        return lambda target, *rest, **named: note(name, target) or function(target, *rest, **named)

    for name in ("stat", "lstat", "statvfs", "access", "pread", "pwrite", "close"):
        setattr(os, name, watched(name, getattr(os, name)))
    events = {"open", "import", *(f"os.{name}" for name in "listdir scandir mkdir rmdir remove rename symlink".split())}
    sys.addaudithook(lambda event, arguments: event in events and note(event, arguments[0]))
"""


@pytest.fixture
def watched_agent(mesh):
    recipes.write("site/sitecustomize.py", WATCHER)
    agent = mesh.agent(env={**os.environ, "PYTHONPATH": os.path.abspath("site")})
    agent.logged("offers")
    Path("watch").touch()
    yield agent
    os.unlink("watch")
    assert Path("touched").read_text() == ""


def flood(size):
    return f"touch waiting; until test -e go; do sleep 0.02; done; head -c {size} /dev/zero; touch flooded"


def test_the_reactor_touches_no_file_for_calls_commands_and_their_data(watched_agent, proxy, tmp_path):
    link, data = proxy(watched_agent.port), os.urandom(3_000_000)
    Path("in").write_bytes(data)
    with Cluster(link.url, setup="export GREETING=hello", node_timeout=60) as cluster:
        assert cluster.submit(lambda data: (os.environ["GREETING"], data), data).result() == ("hello", data)
        assert cluster.spawn(["cat"], stdin=data).result().stdout == data
        assert cluster.spawn("cp in out", cwd=tmp_path / "node", inputs="in", outputs="out").wait() == 0
        process = cluster.spawn(flood(5_000_000))
        wait_until(lambda: os.path.exists("waiting"))
        link.cut(refuse=True)  # Without a link, the output goes to the disk.
        Path("go").touch()
        wait_until(lambda: os.path.exists("flooded"))
        link.restore()
        assert process.result().stdout == bytes(5_000_000)
    assert Path("out").read_bytes() == data and not os.path.exists("node")


def test_the_reactor_touches_no_file_for_a_jobs_programs_and_scripts(watched_agent):
    jobmesh("up", "-S", watched_agent.url)
    submit("-W", "-o", "out", "--wrap", "srun echo ours")
    assert lines("out") == ["ours"]
    script = recipes.recipe_script(
        f"""
        job = ComputeJob("a", {recipes.node_script("self.outputs['said'] = 'script'")!r})
        print(self._schedule_jobs([job])[0].results["said"])
        """
    )
    assert recipes.run(script, "--controller", "home")[0] == "script\n"


async def test_the_reactor_touches_no_file_for_output_that_a_pb_client_has_yet_to_read(watched_agent, connect):  # noqa: F811
    process = await shell(await connect(watched_agent), "head -c 5000000 /dev/zero")
    assert await finish(process) == (0, bytes(5_000_000), b"")


@contextmanager
def stalling_mount():
    """`mount` shows `disk`. Yields the server, which answers nothing while it is stopped."""
    needs("bindfs")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        missing("FUSE")
    for name in ("disk", "mount"):
        os.mkdir(name)
    server = subprocess.Popen(["bindfs", "-f", "--no-allow-other", "disk", "mount"])
    try:
        wait_until(lambda: os.path.ismount("mount"))
        yield server
    finally:
        server.send_signal(signal.SIGCONT)
        server.terminate()
        server.wait()


@as_root
def test_other_tasks_go_on_while_tmpdir_and_a_working_directory_stall(mesh, proxy, tmp_path):
    with stalling_mount() as server:
        agent = mesh.agent(slots=5, env={**os.environ, "TMPDIR": str(tmp_path / "mount")})
        link = proxy(agent.port)
        with (
            Cluster(link.url, node_timeout=120) as talker,
            Cluster(agent.url) as sender,
            Cluster(agent.url, cwd=tmp_path / "mount/missing/..") as caller,
            Cluster(agent.url, node_timeout=3) as bystander,
        ):
            flooding = talker.spawn(flood(MANY_BYTES))
            wait_until(lambda: os.path.exists("waiting"))
            os.mkdir("disk/missing")
            server.send_signal(signal.SIGSTOP)
            try:
                link.cut(refuse=True)
                Path("go").touch()
                counting = sender.spawn(["wc", "-c"], stdin=bytes(MANY_BYTES))
                calling = caller.submit(os.getcwd)
                # It outlasts its patience, and so would be suspended for good if the heartbeats stopped.
                assert bystander.spawn("sleep 5; echo $JOBMESH_ATTEMPT").result(60).stdout == b"1\n"
                assert not (os.path.exists("flooded") or counting.done() or calling.done())
                assert peak_memory(agent.pid) < MANY_BYTES * 2 / 3
            finally:
                server.send_signal(signal.SIGCONT)
                link.restore()
            assert len(flooding.result(120).stdout) == MANY_BYTES == int(counting.result(120).stdout)
            assert calling.result(60) == str(tmp_path / "mount")
        agent.stop()


# A job's programs are not found until a signal has come for it.
SIGNAL_FIRST = """
import sys, threading
if "agent" in sys.orig_argv:
    from jobmesh.agent.runtime.command_runner import CommandBuilder, CommandRunner
    signalled, find, signal = threading.Event(), CommandBuilder.find_programs, CommandRunner.signal
    CommandBuilder.find_programs = lambda builder: signalled.wait() and find(builder)
    CommandRunner.signal = lambda *arguments: signal(*arguments) or signalled.set()
"""


def test_a_signal_is_kept_for_a_job_that_waits_for_the_disk(mesh):
    recipes.write("site/sitecustomize.py", SIGNAL_FIRST)
    jobmesh("up", "-S", mesh.agent(env={**os.environ, "PYTHONPATH": os.path.abspath("site")}).url)
    job = submit("--wrap", "exec sleep 600")
    wait_until(lambda: states(job) == {job: "RUNNING"})
    shim("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: states(job) == {job: "FAILED"})


# Only the first worker finds no room for its folder.
FULL_ONCE = """
import errno, sys
if "agent" in sys.orig_argv:
    from jobmesh.agent.runtime.worker_launcher import WorkerLauncher
    def fail(*arguments, find=WorkerLauncher.find_command):
        WorkerLauncher.find_command = find
        raise OSError(errno.ENOSPC, "no room")
    WorkerLauncher.find_command = fail
"""


def test_a_worker_that_gets_no_folder_fails_its_call_and_benches_no_node(mesh):
    recipes.write("site/sitecustomize.py", FULL_ONCE)
    with Cluster(mesh.agent(env={**os.environ, "PYTHONPATH": os.path.abspath("site")}).url) as cluster:
        assert "its node cannot start it: no room" in str(cluster.submit(abs, -1).exception(60))
        assert cluster.submit(abs, -2).result(60) == 2
