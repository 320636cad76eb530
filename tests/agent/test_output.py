"""Output and input of any content and size arrive whole, or fail with the cause."""

import hashlib
import os
import resource
import subprocess
import sys
import time

import pytest

from jobmesh import Cluster, JobmeshError
from tests.support.processes import jobmesh, peak_memory, start_jobmesh, wait_until

BINARY = """
import os, time
for stream in (1, 2):
    os.write(stream, bytes(range(256)) + b"\\xe2\\x82")
    time.sleep(0.05)
    os.write(stream, b"\\xac and no newline")
"""


@pytest.fixture(params=["local", "tls", "standing"])
def where(request, mesh):
    if request.param == "standing":
        jobmesh("up")
        return ["--controller", "home"]
    return ["-S", mesh.agent().url] if request.param == "tls" else []


def test_binary_output_and_names(where, tmp_path):
    (tmp_path / "emit.py").write_text(BINARY)
    direct = subprocess.run([sys.executable, "emit.py"], capture_output=True)
    done = jobmesh("run", *where, sys.executable, ":::", "emit.py", text=False)
    assert (done.stdout, done.stderr) == (direct.stdout, direct.stderr)
    assert jobmesh("run", *where, "printf %s", ":::", b"\xff\xfe 'x", text=False).stdout == b"\xff\xfe 'x"


def test_writing_to_dev_stdout_loses_nothing():
    assert jobmesh("run", "echo {}; echo b > /dev/stdout; echo c > /dev/stdout", ":::", "a").stdout == "a\nb\nc\n"


def test_outputs_never_mix(where):
    done = jobmesh("run", *where, "-k", "yes {} | head -n 400000", ":::", *"abcdef")
    assert done.stdout == "".join(f"{letter}\n" * 400000 for letter in "abcdef")


@pytest.mark.parametrize("size", [65535, 65536, 1_000_000, 200_000_000])
def test_sizes_around_the_limit_of_an_amp_value(mesh, size):
    data = os.urandom(min(size, 1_000_000)) * max(1, size // 1_000_000)
    text = "x" * size
    with Cluster(mesh.agent().url) as cluster:
        assert cluster.spawn(["cat"], stdin=data).result().stdout == data
        for args, env in (
            (["printf", "%s", text], {}),
            (["printenv", "-0", "BIG"], {"BIG": text}),
            (f"printf %s {text}", {}),
        ):
            if size > 10**8:
                with pytest.raises(JobmeshError, match="ARG_MAX"):
                    cluster.spawn(args, env=env)
            elif size > 10**5 and not isinstance(args, str):
                assert "ARG_MAX" in cluster.spawn(args, env=env).result().reason
            else:
                assert cluster.spawn(args, env=env).result().stdout.rstrip(b"\0") == text.encode()
        assert [node.state for node in cluster.nodes()] == ["up"]


def test_gigabytes_into_a_reader_that_pauses(mesh):
    """The pause is ten times the patience."""
    agent = mesh.agent(slots=1)
    task = "touch started{}; head -c 1000000000 /dev/zero; echo $JOBMESH_ATTEMPT >&2"
    run = start_jobmesh("run", "--node-timeout", "3", "-S", agent.url, task, ":::", "1", "2", "3", text=False)
    size = len(run.stdout.read(1))
    time.sleep(30)
    while size < 2_900_000_000:
        size += len(run.stdout.read(2**20))
    peaks = peak_memory(run.pid), peak_memory(agent.pid)
    rest, errors = run.stdout.read(), run.communicate()[1]
    assert (run.returncode, size + len(rest), errors) == (0, 3_000_000_000, b"1\n1\n1\n")
    assert max(peaks) < 200 * 2**20


def test_output_resumes_at_the_byte_where_it_stopped(mesh, proxy):
    link = proxy(mesh.agent().port)
    sizes = iter(range(700_001, 10**9, 99_991))
    link.cut_after = lambda: next(sizes)
    done = jobmesh("run", "-S", link.url, "echo $JOBMESH_ATTEMPT; seq", ":::", "1000000", text=False)
    wanted = b"1\n" + subprocess.run(["seq", "1000000"], capture_output=True).stdout
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(wanted).digest() and link.connections > 5


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))


def test_a_full_spool_on_the_node_fails_the_task(mesh, proxy, tmp_path):
    link = proxy(mesh.agent("a", preexec_fn=limit_file_size, env={**os.environ, "TMPDIR": str(tmp_path)}).port)
    task = "echo $$ > pid; until test -e go; do sleep 0.05; done; head -c 9000000 /dev/zero; :"
    run = start_jobmesh("run", "--node-timeout", "30", "-S", link.url, task, ":::", "x")
    pid = wait_until(lambda: os.path.exists("pid") and (tmp_path / "pid").read_text().strip())
    link.cut(refuse=True)  # While there is a link, the node holds the task up and needs no disk.
    (tmp_path / "go").touch()
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    link.restore()
    errors = run.communicate()[1]
    assert run.returncode == 1 and f"{tmp_path} on a" in errors and "TMPDIR" in errors


def test_a_full_spool_at_the_client_is_an_error(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    capped = {"preexec_fn": limit_file_size, "env": environment}
    done = jobmesh("run", "head /dev/zero >&2 -c", ":::", "9000000", status=255, **capped)
    assert f"{tmp_path} on {os.uname().nodename}" in done.stderr and "TMPDIR" in done.stderr
    done = jobmesh("run", "head /dev/zero -c", ":::", "9000000", status=1, **capped)  # The keeper writes this itself.
    assert f"on local: cannot keep output in {tmp_path}" in done.stderr and "TMPDIR" in done.stderr


def test_a_failed_write_is_an_error():
    with open("/dev/full", "w") as full:
        assert "No space left" in jobmesh("run", "echo", ":::", "a", stdout=full, status=255).stderr


def test_a_task_that_widens_its_pipe_and_leaves_at_once_loses_nothing():
    burst = "import fcntl, os; fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 2**20); os.write(2, bytes(2**20)); os._exit(0)"
    # The keeper is held up meanwhile, so that all of it is still in the pipe when the task has gone.
    hold = "kill -STOP $PPID; (while test -e /proc/$$/fd/2; do sleep 0.01; done; kill -CONT $PPID) 2>&- &"
    with Cluster() as cluster:
        assert len(cluster.spawn(f"{hold} exec {sys.executable} -c '{burst}'").result().stderr) == 2**20
