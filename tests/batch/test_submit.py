"""`jobmesh submit` and the shims, where they go beyond what the real Slurm is compared with."""

import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from jobmesh.controller.client import embed
from jobmesh.protocols.messages import requests
from tests.support.batch import GATE, shim, states, submit
from tests.support.daemons import ask
from tests.support.docs import example
from tests.support.processes import ROOT, is_alive, jobmesh, lines, missing, needs, peak_memory, wait_until


def bash(text):
    return subprocess.run(["bash", "-e", "-c", text], check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_pi_example_as_the_manual_runs_it():
    shutil.copytree(ROOT / "examples/pi", ".", dirs_exist_ok=True)
    bash(example("docs/batch.md", "sh", "map_step.sh"))
    words = Path("pi.txt").read_text().split()
    assert float(words[3].rstrip(",")) == pytest.approx(3.1416, abs=0.01) and words[5] == "64"
    assert lines("f.log") == lines("estimates/1.txt") != []


def test_the_manuals_steps_and_shims(monkeypatch):
    jobmesh("up", "-S", "2/:")
    Path("steps.sh").write_text(example("docs/batch.md", "sh", "#SBATCH --ntasks"))
    submit("--wait", "steps.sh")
    assert sorted(lines("slurm-1.out")) == ["a", "b", "c", "rank 0", "rank 1"]
    monkeypatch.setenv("HOME", os.getcwd())
    assert bash(example("docs/batch.md", "sh", "jobmesh shims")).splitlines() == ["2|FAILED|3:0"]


def test_it_is_kinder_than_slurm():
    script = b"\xef\xbb\xbf#!/bin/sh\r\n#SBATCH -o new/folder/%x.log -A a -p gpu --qos=q\r\necho hi\r\n#SBATCH -n 9\r\n"
    done = jobmesh("submit", "-W", input=script, text=False)
    assert Path("new/folder/sbatch.log").read_bytes() == b"hi\n"
    assert done.stdout == b"Submitted batch job 1\n"
    late, site = done.stderr.decode().splitlines()
    assert "line 4" in late and site.endswith("no effect here: --account, --qos, --partition")
    never = jobmesh("submit", "-W", "-d", "afternotok:1", "--wrap", "touch ran", status=1)
    assert "its dependency can never hold: it waited for job 1 to fail" in never.stderr
    assert shim("sacct", "-nPj2", "-o", "State,Reason") == "CANCELLED|DependencyNeverSatisfied\n"
    assert not os.path.exists("ran")


def test_what_could_never_run_is_refused_and_leaves_no_job():
    jobmesh("up", "-S", "2/:")
    with open("huge.sh", "w") as huge:
        huge.truncate(2**34)
    for options, message in {
        "-N 2": "2 nodes at once",
        "-w a,b": "2 nodes at once",
        "-n 3": "no node has 3 CPUs: the most is 2",
        "--mem 900T": "MiB of memory",
        "--gres fpga:1": "no node has 1 fpga",
        "-w elsewhere": "no node is named elsewhere",
        "-x local": "once local is excluded",
        "-D missing": "missing: there is no such directory",
        "-d afterok:77": "there is no job 77",
        "-o ~/logs/out": "neither ~ nor $NAME is expanded",
        "huge.sh": "larger than the limit of 16 MiB",
        "-a 0-10000000": "past the limit of 10,000,000",
    }.items():
        refusal = jobmesh("submit", *options.split(), input="#!/bin/sh\n", status=255).stderr
        assert message in refusal and refusal.count("\n") == 1
    assert ask("jobs") == []


def test_a_job_that_cannot_start_says_why():
    os.mkdir("gone")
    job = submit("--hold", "-D", "gone", "--wrap", "touch ran")
    os.rmdir("gone")
    jobmesh("release", job)
    assert jobmesh("wait", job, status=None).returncode
    assert "cannot start in" in ask("show", job)["tasks"][0]["why"]
    assert "cannot run /no/shell" in jobmesh("submit", "-W", input="#!/no/shell\n", status=1).stderr
    assert not list(Path().rglob("ran"))


def test_the_time_limit_with_its_warnings():
    jobmesh("up", "-S", "3/:")
    Path("loop.sh").write_text(
        'trap "echo $1 warned" USR1; trap "echo $1 stopped; exit" TERM; while :; do sleep 9 & wait; done'
    )
    timed = ["-t", "0:01", "--wrap"]
    jobs = [
        submit("--signal=B:USR1@55", "-o", "script", *timed, "exec bash loop.sh script"),
        submit("--signal=USR1@55", "-o", "step", "-e", "none", *timed, "exec srun bash loop.sh step"),
    ]
    assert "its time limit" in jobmesh("submit", "-W", *timed, "sleep 200", status=1).stderr
    jobmesh("wait", *jobs, status=None)
    assert [lines(name) for name in ("script", "step")] == [[f"{n} warned", f"{n} stopped"] for n in ("script", "step")]
    assert shim("sacct", "-nPX", "-o", "State,Timelimit").split() == ["TIMEOUT|00:01:00"] * 3


def test_a_job_begins_no_sooner_than_it_is_told():
    distant = submit("--begin", "tomorrow", "--wrap", "true")
    soon = ask("show", submit("-W", "--begin", "now+2", "--wrap", "true"))
    assert soon["started"] - soon["submitted"] > 0.5
    assert shim("squeue", "-ho", "%i %r") == f"{distant} BeginTime\n"


def test_what_a_script_leaves_behind_is_swept_and_a_job_within_a_job_starts_afresh():
    inner = "env | grep -e SLURM_ARRAY -e SLURM_MEM -e ^PATH="
    submit(
        "-W",
        "-a",
        "5",
        "--mem",
        "1G",
        "--wrap",
        f"setsid sleep 100 & echo $! > pid; jobmesh submit -o in --wrap '{inner}'",
    )
    assert not is_alive(int(lines("pid")[0]))
    jobmesh("wait", "2")
    ((own_programs, _, path),) = [line.partition(":") for line in lines("in")]
    assert own_programs.startswith("PATH=") and path == os.environ["PATH"]


def test_a_wait_inside_a_job_says_why_its_job_is_queued():
    job = submit("-o", "out", "--wrap", "jobmesh submit --wait --hold -o none --wrap true")
    wait_until(lambda: "jobmesh: job 2 is queued: the job is held" in lines("out"))
    jobmesh("cancel", job)
    jobmesh("wait", "2", status=None)
    assert states("2") == {"2": "CANCELLED"}


def test_partitions_node_lists_and_requeueing(mesh):
    a, b = mesh.agent("a"), mesh.agent("b")
    jobmesh("up", "-S", f"@fast/{a.url},{b.url}")
    for options, node in (("-p fast", "a"), ("-w b", "b"), ("-x b", "a")):
        done = jobmesh("submit", "-W", "-a", "1-4", "-o", "%N.%A.%a", *options.split(), "--wrap", "true")
        assert not done.stderr and len(list(Path().glob(f"{node}.{done.stdout.split()[-1]}.*"))) == 4
    assert shim("sinfo", "-ho", "%P %D %t %N").splitlines() == ["all* 2 idle a,b", "fast 1 idle a"]
    jobmesh("nodes", "drain", "b")
    work = "echo $SLURMD_NODENAME >> $SLURM_JOB_NAME; [ $SLURMD_NODENAME = b ] || sleep 100"
    jobs = [submit("-J", "moved", "--wrap", work), submit("-J", "once", "--no-requeue", "--wrap", work)]
    wait_until(lambda: lines("moved") and lines("once"))
    jobmesh("nodes", "resume", "b")
    a.kill()
    jobmesh("wait", *jobs, status=None)
    assert (lines("moved"), lines("once")) == (["a", "b"], ["a"])
    assert states(*jobs) == {jobs[0]: "COMPLETED", jobs[1]: "NODE_FAIL"}


def test_a_huge_array_stays_small_and_can_be_listed_and_cancelled_in_part():
    jobmesh("up", "-S", "2/:")
    job = submit(
        "-a", "1-10000000%1", "-o", "none", "--wrap", f"[ $SLURM_ARRAY_TASK_ID = 1 ] || {{ touch started; {GATE}; }}"
    )
    wait_until(lambda: os.path.exists("started"))
    shim("scancel", f"{job}_[4-5]", "100000007")
    wait_until(lambda: "RUNNING" in states(job).values())
    assert shim("squeue", "-ho", "%i %t %r").splitlines() == ["1_[3,6,8-10000000%1] PD JobArrayTaskLimit", "1_2 R None"]
    assert shim("squeue", "-hrj", "1_[5-8]", "-o", "%i %A").splitlines() == ["1_6 100000006", "1_8 100000008"]
    shim("scancel", f"{job}_[2000-9000000]")
    jobmesh("down")
    assert shim("squeue", "-ht", "PD", "-o", "%K") == "3,6,8-1999,9000001-10000000%1\n"
    shim("scancel", "-t", "PENDING", job)
    assert shim("squeue", "-ho", "%i") == "1_2\n"
    shim("scancel", job)
    jobmesh("wait", job, status=None)
    found = states(job)
    assert found.pop("1_1") == "COMPLETED" and set(found.values()) == {"CANCELLED"} and len(found) < 12
    with embed.connect() as client:
        assert peak_memory(client.ask(requests.GetInfo())["pid"]) < 150 * 2**20


def test_sacct_as_programs_call_it():
    job = submit("-J", "a long\nname", "--wckey=tool", "--wrap", "kill -USR1 $$")
    jobmesh("wait", job, status=None)
    assert shim("sacct", "-o", "JobID,State,NodeList", "--parsable2", "-j", job, "-j", "99").splitlines() == [
        "JobID|State|NodeList",
        "1|FAILED|local",
        "1.batch|CANCELLED|local",
    ]
    assert shim("sacct", "-X", "--format=jobidraw%-3,jobname,exit,wckey%5", "-S", "now-1hour").splitlines() == [
        "Job    JobName ExitCode WCKey ",
        "--- ---------- -------- ----- ",
        "1   a long?na+     0:10  tool ",
    ]
    assert shim("sacct", "-n", "--name", "other") == shim("sacct", "-ns", "CD") == ""
    assert "ClusterName             = jobmesh" in shim("scontrol", "show", "config")
    assert "JobState=FAILED" in shim("scontrol", "show", "job", job)


def test_shims_call_jobmesh_from_anywhere_and_replace_nothing_else():
    jobmesh("shims", "my shims")
    jobmesh("shims", "my shims")
    Path("argparse.py").write_text("raise SystemExit(9)")
    Path("mario.ini").write_text("made:\n    touch ${TARGET}\n")
    assert (
        bash('PATH="$PWD/my shims:/usr/bin:/bin"; parallel -k echo ::: a b; mario made >/dev/null; ls made')
        == "a\nb\nmade\n"
    )
    os.mkdir("bin")
    Path("bin/sbatch").write_text("the real one")
    assert "not a shim" in jobmesh("shims", "bin", status=255).stderr
    assert os.listdir("bin") == ["sbatch"] and lines("bin/sbatch") == ["the real one"]


def test_a_job_is_told_of_the_limits_that_its_agent_cannot_grant(mesh):
    """The agent's user namespace takes away root's right to raise them."""
    needs("unshare", "prlimit")
    if subprocess.run(["unshare", "--user", "true"], capture_output=True).returncode:
        missing("user namespaces")
    meek = ["prlimit", "--nofile=200:400", "--nice=0", "nice", "-n", "7", "unshare", "--map-current-user"]
    jobmesh("up", "-S", mesh.agent(prefix=meek).url)
    own = os.nice(0)
    asking = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))}
    done = jobmesh(
        "exec", "sh", "-c", "ulimit -n; nice; ls /proc/self/fd | xargs; grep Sig[IB] /proc/self/status", **asking
    )
    limit, niceness, descriptors, *masks = done.stdout.splitlines()
    assert (limit, niceness, descriptors) == ("400", str(min(19, own + 7)), "0 1 2 3")
    assert [int(mask.split()[1], 16) & ~0x180000000 for mask in masks] == [0, 0]
    assert "RLIMIT_NOFILE at 400, and not its submitter's 500" in done.stderr
    assert (f"and not its submitter's {own}:" in done.stderr) == (own < 19)
    assert "no such program" in jobmesh("exec", "no-such-program", status=127, **asking).stderr
    assert "Permission denied" in jobmesh("exec", "/etc/passwd", status=126, **asking).stderr
