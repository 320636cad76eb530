"""`jobmesh exec`, and srun inside a job."""

import fcntl
import os
import random
import signal
import struct
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.batch import GATE, states, submit
from tests.support.daemons import ask
from tests.support.docs import example
from tests.support.processes import BIN, is_alive, jobmesh, lines, start_jobmesh, wait_until

SLEEPER = "echo $$ >> pids; exec sleep 100"


@pytest.fixture(autouse=True)
def no_real_slurm(monkeypatch):
    """Were an installed srun called by mistake, it would look for its cluster in the DNS."""
    monkeypatch.setenv("SLURM_CONF", os.devnull)


@pytest.mark.parametrize("tasks", [1, 2])
def test_bytes_stream_through_unchanged(tasks):
    jobmesh("up", "-S", "2/:")
    data = random.Random(1).randbytes(3_000_000)
    done = jobmesh("exec", f"-n{tasks}", "sh", "-c", "exec cat >&$((SLURM_PROCID + 1))", input=data, text=False)
    assert (done.stdout, done.stderr) == (data, data * (tasks - 1))


def test_it_converses_and_ends_without_waiting_for_more_input():
    with start_jobmesh("exec", "sh", "-c", 'read a; echo "<$a>"; read b; exit $b', stdin=subprocess.PIPE) as talk:
        print("hello", file=talk.stdin, flush=True)
        assert talk.stdout.readline() == "<hello>\n"
        print("4", file=talk.stdin, flush=True)
        assert talk.wait(60) == 4


def test_failures_are_named():
    assert "cannot run no-such-program" in jobmesh("exec", "no-such-program", status=127).stderr
    assert "cannot run no-such-program" in jobmesh("exec", "-l", "no-such-program", status=127).stderr
    with open("/dev/full", "w") as full:
        assert "cannot write to stdout" in jobmesh("exec", "yes", stdout=full, status=255).stderr
    with start_jobmesh("exec", "yes") as endless:
        endless.stdout.close()
        assert endless.wait(60) == 141 and endless.stderr.read() == ""
    wait_until(lambda: all(job["ended"] for job in ask("jobs")))


def test_ctrl_c_while_it_waits_and_while_it_runs():
    jobmesh("up", "-S", "2/:")
    detached = submit("--wrap", GATE)
    running = start_jobmesh("exec", "sh", "-c", f"trap '' TERM; echo kept; {SLEEPER}")
    wait_until(lambda: lines("pids"))
    waiting = start_jobmesh("exec", "touch", "ran")
    assert "is queued: waiting for a free slot" in waiting.stderr.readline()
    for process, output in ((waiting, ""), (running, "kept\n")):
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=30) == (output, "") and process.returncode == 130
    wait_until(lambda: not is_alive(int(lines("pids")[0])))
    Path("go").touch()
    jobmesh("wait", detached)
    assert not os.path.exists("ran")


def test_a_killed_client_takes_its_command_with_it():
    with start_jobmesh("exec", "sh", "-c", SLEEPER) as process:
        wait_until(lambda: lines("pids"))
        process.kill()
    wait_until(lambda: not is_alive(int(lines("pids")[0])), 60)


def test_parents_that_fill_every_slot_still_run_their_steps_even_in_a_drain():
    jobmesh("up", "-S", "2/:")
    steps = f"srun echo a & srun srun echo b & {BIN}/jobmesh exec echo c & wait"
    job = submit("-a", "1-2", "-o", "%a", input=f"#!/bin/bash -l\ntouch up$SLURM_ARRAY_TASK_ID; {GATE}\n{steps}")
    wait_until(lambda: os.path.exists("up1") and os.path.exists("up2"))
    jobmesh("nodes", "drain", "local")
    Path("go").touch()
    jobmesh("wait", job)
    assert sorted(lines("1")[-3:]) == sorted(lines("2")[-3:]) == ["a", "b", "c"]
    assert len(ask("jobs")) == 1


def test_cancelling_a_job_ends_its_steps():
    jobmesh("up", "-S", "2/:")
    job = submit("-n2", "--wrap", f"srun sh -c 'trap \"\" TERM; {SLEEPER}'")
    wait_until(lambda: len(lines("pids")) == 2)
    jobmesh("cancel", job)
    jobmesh("wait", job, status=None)
    assert not any(is_alive(int(pid)) for pid in lines("pids")) and states(job) == {job: "CANCELLED"}


def test_steps_share_out_the_jobs_cpus_and_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    jobmesh("up", "-S", "3/:")
    script = """#!/bin/bash
        for i in 1 2 3; do srun -n1 -c2 sh -c 'mkdir alone && sleep 0.1 && rmdir alone && echo alone' & done; wait
        use='g=gpus/$CUDA_VISIBLE_DEVICES; mkdir $g && sleep 0.1 && rmdir $g && echo own'
        for i in 1 2 3; do srun -n1 -G1 sh -c "$use" & done; wait
        srun -n2 --gpus-per-task=1 -l printenv CUDA_VISIBLE_DEVICES | sort
        srun -n2 -K sh -c '[ $SLURM_PROCID = 1 ] && exit 1; exec sleep 100' 2>/dev/null; echo $?
        srun -n1 -l sh -c 'setsid sh -c ">away; sleep 300" & until [ -e away ]; do :; done; printf early'
        srun -G3 true"""
    os.mkdir("gpus")
    submit("-W", "-n3", "-G2", "-o", "out", input=script, status=1)
    refusal = "srun: the step asks for 3 GPUs, and its job has 2"
    assert lines("out") == [*["alone"] * 3, *["own"] * 3, "0: 2", "1: 5", "137", "0: early", refusal]


def test_scripts_steps_and_stdin_reach_a_node_that_has_no_jobmesh(sshd):
    sshd.host()
    jobmesh("up", "-S", "2/host1")
    submit("-W", "-n2", "--export=NONE", "-o", "out", "--wrap", "srun printenv SLURMD_NODENAME")
    assert lines("out") == ["host1", "host1"]
    assert jobmesh("exec", "tr", "a-z", "A-Z", input="far").stdout == "FAR"


def test_a_shell_on_a_terminal_as_the_manual_starts_it():
    jobmesh("up", "-S", "2/:")
    keyboard, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 31, 99, 0, 0))
    before, seen = termios.tcgetattr(terminal), bytearray()
    os.set_blocking(keyboard, False)

    def shows(text):
        with suppress(BlockingIOError):
            seen.extend(os.read(keyboard, 4096))
        return text in seen

    def answer(keys, text):
        os.write(keyboard, keys)
        wait_until(lambda: shows(text))

    line = example("docs/batch.md", "sh", "--pty")
    ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(["setsid", "--ctty", "sh", "-c", line], env={**os.environ, "HOME": "."}, **ends) as shell:
        wait_until(lambda: termios.tcgetattr(terminal) != before)
        answer(b"echo $(stty size) $SLURM_CPUS_ON_NODE\r", b"31 99 2")
        answer(b"srun sh -c 'echo $((1 + 2))rd; read word; echo \"<$word>\"; sleep 100'\r", b"3rd")
        answer(b"typed\r", b"<typed>")
        answer(b"\x03", b"Interrupt")
        answer(b"sleep 100 & exit 7\r", b"exit")
        assert shell.wait(60) == 7
    assert termios.tcgetattr(terminal) == before
    os.close(keyboard)
    os.close(terminal)
