"""The kernel's limits on a command and on an agent: reached without harm, and named when they are passed."""

import fcntl
import os
import resource
import subprocess

import pytest

from jobmesh import Cluster
from jobmesh.agent.keeper.bulk_io import Overflow
from jobmesh.agent.keeper.shell import shell_command
from jobmesh.frontend.grouped_output import Grouper, overflow_folder
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import OVERFLOW, STDOUT
from tests.support.processes import jobmesh

ARG_MAX, STRING_BYTES = os.sysconf("SC_ARG_MAX"), 32 * os.sysconf("SC_PAGE_SIZE")


def test_one_argument_or_variable_on_both_sides_of_its_limit():
    fits, too_long = "x" * (STRING_BYTES - 1), "x" * STRING_BYTES
    with Cluster(slots=1) as cluster:
        assert cluster.spawn(["printf", "%s", fits]).result().stdout == fits.encode()
        for args in (["/bin/true", "a", too_long], f"/bin/true a {too_long}"):
            assert f"argument 2 has {STRING_BYTES:,} bytes" in cluster.spawn(args).result().reason
        assert cluster.spawn(["true"], env={"BIG": fits[4:]}).wait() == 0
        assert f"BIG has {STRING_BYTES:,} bytes" in cluster.spawn(["true"], env={"BIG": fits[3:]}).result().reason


@pytest.mark.skipif(ARG_MAX > 2**22, reason="needs the usual limit on the stack, from which ARG_MAX follows")
def test_a_command_with_its_environment_on_both_sides_of_arg_max():
    def run(size):
        env = {f"V{number}": "x" * 10_000 for number in range(size // 20_000)}
        return cluster.spawn(["true", *["x" * 10_000] * (size // 20_000)], env=env).result()

    with Cluster(slots=1) as cluster:
        assert run(ARG_MAX - 40_000).returncode == 0
        assert f"past this node's ARG_MAX of {ARG_MAX:,}" in run(ARG_MAX + 20_000).reason


@pytest.mark.parametrize("shell", [b"/bin/sh", b"/bin/bash"])
def test_shell_text_in_pieces_does_what_it_would_whole(shell):
    line = 'echo "$# $0" \'a  é\' \\"\ncat <<E\n$((1 + 2))\nE\nf() { return 7; }; f'.encode()
    whole = subprocess.run([shell, "-c", line], capture_output=True)
    for longest in (1, 5, 20):
        cut = subprocess.run(shell_command((shell,), line, longest), capture_output=True)
        assert (cut.returncode, cut.stdout, cut.stderr) == (7, whole.stdout, b"")


def limit_descriptors(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_more_slots_than_the_soft_limit_on_descriptors_which_tasks_keep(mesh):
    agent = mesh.agent(slots=80, preexec_fn=limit_descriptors(64, 1024))
    os.mkfifo("gate")
    all_at_once = "exec 3<> gate; echo >> here; test $(wc -l < here) -lt 80 || seq 200 >&3; read x <&3; ulimit -n; :"
    assert jobmesh("run", "-S", agent.url, all_at_once, input="x\n" * 80).stdout == "64\n" * 80


def test_more_slots_than_the_hard_limit_allows_fail_no_task():
    done = jobmesh("run", "-j", "100", "sleep 0.2; echo", input="x\n" * 100, preexec_fn=limit_descriptors(200, 200))
    assert done.stdout == "x\n" * 100
    assert done.stderr == "jobmesh: local runs only 50 tasks at once: raise `ulimit -Hn` (200) there\n"


def test_a_task_that_the_agent_cannot_start_fails_with_the_reason(mesh):
    agent = mesh.agent()
    with Cluster(agent.url) as cluster:
        cluster.nodes()
        before = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (3, before[1]))
        assert "its node cannot start it: Too many open files" in cluster.spawn("true").result(30).reason
        resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, before)
        assert cluster.spawn("true").wait(30) == 0


def test_long_output_goes_to_a_file_that_takes_no_splice():
    reading, writing = os.pipe()
    grouper = Grouper()
    with overflow_folder() as folder:
        overflow = Overflow(folder, reading)
        fcntl.fcntl(overflow._file, fcntl.F_SETFL, os.O_APPEND)  # The kernel refuses that as such a file system would.
        os.write(writing, b"put")
        overflow.take(reading)
        overflow.close()
        grouper.add(Output(1, 1, 1, STDOUT, 0, b"out"))
        grouper.add(Output(1, 1, 1, OVERFLOW, 0, overflow.key))
    os.close(reading)
    os.close(writing)
    assert list(grouper.take(1)) == [(STDOUT, b"out"), (STDOUT, b"put")]
