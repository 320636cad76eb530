"""`slurm://` nodes on a real Slurm, and agents that find themselves inside an allocation."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobmesh import Cluster, JobmeshError
from jobmesh.agent.resources import slurm_grant
from jobmesh.controller.nodes.slurm import commands as slurm_commands
from jobmesh.controller.nodes.slurm.spelling import parse_allocation
from jobmesh.protocols.slurm_values import hosts
from tests.support.docs import example
from tests.support.processes import BIN, is_alive, lines, wait_until
from tests.support.programs import write
from tests.support.slurm import TUNED, Slurm

GATED = "echo {} $SLURM_JOB_ID $$ >> recorder; until [ -e go ]; do sleep 0.05; done; echo {}"


@pytest.fixture(scope="module")
def cluster_site():
    # linuxproc signals every process of a job, as the cgroups of real sites do.
    with Slurm(cpus=4, gpus=2, settings=(*TUNED, "ProctrackType=proctrack/linuxproc")) as site:
        yield site


@pytest.fixture
def slurm(cluster_site, home):
    yield cluster_site
    wait_until(lambda: not cluster_site.jobs(), 30, "the allocations to be given back")


def run(slurm, *arguments, **options):
    done = slurm.run(BIN / "jobmesh", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def start(slurm, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*slurm.prefix, BIN / "jobmesh", *arguments], text=True, start_new_session=True, **pipes)


def started(count):
    return wait_until(lambda: len(found := lines("recorder")) >= count and [line.split() for line in found], 60)


def test_allocations_follow_the_work_and_no_key_is_shown(slurm, home):
    process = start(slurm, "run", "-k", "-S", "slurm://short?nodes=9&cpus=2&time=5", GATED, ":::", *"abc")
    ids = {id for _, id, _ in started(3)}
    assert ids == set(slurm.jobs()) and len(ids) == 2
    (key,) = home.glob("slurm/*/agent.pem")
    assert key.stat().st_mode & 0o077 == 0
    shown = slurm.run("scontrol", "write", "batch_script", min(ids), "-").stdout
    shown += slurm.run("scontrol", "show", "job").stdout + slurm.run("ps", "-eww", "-o", "args").stdout
    shown += Path(f"/proc/{started(1)[0][2]}/environ").read_text()
    assert "jobmesh.agent.slurm_job" in shown and key.read_text().splitlines()[2] not in shown
    Path("go").touch()
    assert process.communicate(timeout=60) == ("a\nb\nc\n", "")
    assert list(home.glob("slurm/*")) == []


def test_no_spare_allocation_is_asked_for_while_one_is_slow_to_join(slurm, tmp_path):
    write(
        "slow/sitecustomize.py",
        f"""
        import sys, time
        if "jobmesh.agent.slurm_job" in " ".join(sys.orig_argv):
            from jobmesh.agent.core.core import AgentCore
            open("{tmp_path}/slowed", "a").write("joined\\n")
            AgentCore.engage = lambda *arguments, engage=AgentCore.engage: time.sleep(2.5) or engage(*arguments)
        """,
    )
    first = int(slurm.run("sbatch", "--parsable", "-o", os.devnull, "--wrap", "true").stdout)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "slow")}
    assert run(slurm, "run", "-S", "slurm://?nodes=9", "echo", ":::", "a", env=env).stdout == "a\n"
    assert int(slurm.run("sbatch", "--parsable", "-o", os.devnull, "--wrap", "true").stdout) == first + 2
    assert lines("slowed") == ["joined"]


def test_a_cancelled_allocation_is_replaced_and_its_tasks_are_not_blamed(slurm):
    process = start(slurm, "run", "-k", "-S", "slurm://short?cpus=2", GATED, ":::", *"abc")
    for round in (1, 2, 3):
        rows = started(2 * round)[-2:]
        slurm.run("scancel", rows[0][1])
        wait_until(lambda rows=rows: not any(is_alive(int(pid)) for _, _, pid in rows))
    assert len({id for _, id, _ in started(8)}) == 4
    Path("go").touch()
    assert (process.communicate(timeout=60)[0], process.returncode) == ("a\nb\nc\n", 0)


def test_an_idle_allocation_is_given_back_and_another_comes_with_new_work(slurm):
    process = start(slurm, "run", "-S", "slurm://?idle=1", "echo {} $SLURM_JOB_ID >> recorder")
    for count in (1, 2):
        process.stdin.write("x\n")
        process.stdin.flush()
        started(count)
        wait_until(lambda: not slurm.jobs())
    assert process.communicate(timeout=60) == ("", "")
    assert len(set(lines("recorder"))) == 2


def test_a_node_has_exactly_what_was_granted(slurm):
    script = """if True:
        import json, jobmesh, sys
        for spelling in sys.argv[1:]:
            with jobmesh.Cluster(spelling) as cluster:
                seen = cluster.spawn("echo $CUDA_VISIBLE_DEVICES").result().stdout.split()
                (node,) = cluster.nodes()
                print(json.dumps([node.slots, node.memory >> 20, node.resources, len(seen)]))
    """
    spellings = ["slurm://short?cpus=3&gpus=1&mem=300M", "slurm://?mem-per-cpu=200"]
    outer = {**os.environ, "CUDA_VISIBLE_DEVICES": "7", "SLURM_MEM_PER_NODE": "1", "SBATCH_ARRAY_INX": "1-3"}
    printed = slurm.run(sys.executable, "-c", script, *spellings, env=outer).stdout
    assert list(map(json.loads, printed.splitlines())) == [[3, 300, {"gpus": 1}, 1], [1, 200, {}, 0]]


def ending_in(seconds):
    """Slurm's shortest limit is a minute. From 23.02 on it names the end in this variable, which the agent believes."""
    return f"export=ALL%2CSLURM_JOB_END_TIME={int(time.time()) + seconds}"


def test_the_user_hears_that_an_allocation_has_expired(slurm):
    process = start(slurm, "run", "-S", f"slurm://?{ending_in(0)}", GATED, ":::", "a")
    ((_, job, _),) = started(1)
    slurm.run("scancel", job)
    started(2)
    Path("go").touch()
    output, notices = process.communicate(timeout=60)
    assert output == "a\n" and f"Slurm's job {job}, which was localhost-{job}, has used up its time" in notices


def test_other_hosts_can_reach_a_controller_whose_name_stands_for_loopback(slurm):
    script = """if True:
        import jobmesh, socket, subprocess
        socket.gethostname = lambda: "127.0.1.1"
        with jobmesh.Cluster("slurm://"):
            print(subprocess.getoutput("ss -Hltnp | grep python"))
    """
    assert slurm.run(sys.executable, "-c", script).stdout.split()[3].startswith("0.0.0.0:")


def test_no_task_starts_that_would_outlast_its_allocation(slurm):
    refused = run(slurm, "run", "--timeout", "2m", "-S", "slurm://?time=1", "echo", ":::", "a", status=1)
    assert "an allocation has 50 s for tasks, and the time limit is 120 s" in refused.stderr
    # Once the first has run, too little is left of that allocation for the second.
    line = "sleep {}; echo $SLURM_JOB_ID"
    done = run(slurm, "run", "--timeout", "45", "-S", "slurm://?time=1", line, ":::", "11", "0")
    assert len(set(done.stdout.split())) == 2


@pytest.mark.parametrize(
    ("spelling", "words"),
    [
        ("slurm://nowhere", "invalid partition specified: nowhere"),
        ("slurm://short?colour=red", "unrecognized option '--colour=red'"),
        ("slurm://short?mem=1T", "Memory specification can not be satisfied"),
        ("slurm://short?cpus=99", "would never start such a job (PartitionConfig)"),
        ("slurm://short?python=/no/python", "/no/python: not found"),
    ],
)
def test_a_refusal_is_shown_in_slurms_words(slurm, spelling, words):
    assert words in run(slurm, "run", "-S", spelling, "echo", ":::", "a", status=255).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_running_and_pending_jobs_go_with_their_controller(slurm, home, number):
    process = start(slurm, "run", "-S", "slurm://short?nodes=2&cpus=3", GATED, ":::", *"abcdef")
    started(3)
    wait_until(lambda: sorted(slurm.jobs().values()) == ["PENDING", "RUNNING"])
    os.killpg(process.pid, number)
    process.communicate(timeout=60)
    wait_until(lambda: not slurm.jobs() and not list(home.glob("slurm/*")))


def test_a_wait_in_slurms_queue_is_explained(slurm):
    process = start(slurm, "run", "-S", "slurm://short?hold", "echo", ":::", "a")
    assert "is pending (JobHeldUser)" in process.stderr.readline()
    slurm.run("scontrol", "release", *slurm.jobs())
    assert process.communicate(timeout=60)[0] == "a\n"


def test_a_standing_controller_adopts_its_allocation_after_a_crash(slurm, mesh):
    arguments = ["-S", "slurm://short?cpus=2"]
    controller = mesh.controller(*arguments, prefix=slurm.prefix)
    assert [node["state"] for node in json.loads(run(slurm, "nodes", "--json").stdout)] == ["on demand"]
    process = start(slurm, "run", "-k", "--controller", "home", GATED, ":::", *"abc")
    started(2)
    controller.kill()
    controller = mesh.controller(*arguments, prefix=slurm.prefix)
    Path("go").touch()
    assert process.communicate(timeout=60)[0] == "a\nb\nc\n"
    assert len(started(3)) == 3 and {id for _, id, _ in started(3)} == set(slurm.jobs())
    controller.stop()


def test_the_manuals_example_runs(slurm):
    Path("data").mkdir()
    Path("data/a").touch()
    Path("fit").write_text('#!/bin/sh\necho "$1 in $SLURM_JOB_PARTITION"')
    Path("fit").chmod(0o755)
    assert slurm.run("bash", "-c", example("docs/slurm-nodes.md", "sh", "./fit")).stdout == "data/a in short\n"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5", 300), ("2:30", 180), ("1:00:00", 3600), ("1-2", 93600), ("0-2:30", 9000), ("0", None), ("2h", 7200)],
)
def test_times_are_read_as_slurm_reads_them(text, seconds):
    assert parse_allocation(f"slurm://?time={text}").seconds == seconds


@pytest.mark.parametrize(
    "query", ["nodes=0", "cpus=many", "nodes=1001", "idle=soon", "time=soon", "arr=1-3", "wrap=true", "=1", "qos=a%00"]
)
def test_a_bad_setting_is_refused_by_name(query):
    with pytest.raises(JobmeshError, match=r"slurm://short\?"):
        Cluster(f"slurm://short?{query}")


MOCK_JOB = {"SLURM_JOB_CPUS_PER_NODE": "2(x3),1", "SLURM_JOB_NODELIST": "n[01-03,07]", "CUDA_VISIBLE_DEVICES": "2,5"}


def test_host_lists_and_cpu_counts_expand(monkeypatch):
    assert hosts("a,r[1-2]n[09-10]-ib") == ["a", "r1n09-ib", "r1n10-ib", "r2n09-ib", "r2n10-ib"]
    for name, value in MOCK_JOB.items():
        monkeypatch.setenv(name, value)
    counts = []
    for host in ("n01", "n02", "n03", "n07", "n04"):
        monkeypatch.setenv("SLURMD_NODENAME", host)
        counts.append(slurm_grant.cpus())
    assert counts == [2, 2, 2, 1, None]


@pytest.mark.parametrize(("host", "granted"), [("n02", 2), ("n07", 1)])
def test_an_agent_inside_an_allocation_uses_only_its_share(mesh, host, granted):
    pinned = sorted(os.sched_getaffinity(0))[:2]
    prefix = ["taskset", "-c", ",".join(map(str, pinned)), "env", f"SLURMD_NODENAME={host}"]
    prefix += [f"{name}={value}" for name, value in MOCK_JOB.items()]
    controller = mesh.controller("-S", ":", prefix=prefix)
    with Cluster.connect() as cluster:
        assert [(node.slots, node.resources) for node in cluster.nodes()] == [(min(granted, len(pinned)), {"gpus": 2})]
        line = 'g=$CUDA_VISIBLE_DEVICES; mkdir "gpu$g" && sleep 0.05 && rmdir "gpu$g" && echo "$g"'
        results = [
            process.result() for process in [cluster.options(resources={"gpus": 1}).spawn(line) for _ in range(8)]
        ]
    assert all(result.returncode == 0 and result.stdout in (b"2\n", b"5\n") for result in results)
    controller.stop()


def test_empty_chatty_and_failed_replies_of_slurms_commands(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    commands = slurm_commands.Slurm(parse_allocation("slurm://"), str(tmp_path), "tag", standing=True)

    def replying(script):
        for name in ("sbatch", "squeue"):
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return commands

    assert replying("echo 'sbatch: welcome'; echo '12;cluster'; echo").submit() == "12"
    assert replying("true").jobs() == {}
    listed = replying(
        r"printf 'CLUSTER: a\n 7|PENDING|short|QOSMaxWallDurationPerJobLimit\n8|PENDING|short|a|\377\n'"
    ).jobs()
    assert {id: job.is_hopeless for id, job in listed.items()} == {"7": True, "8": False}
    for script, words in (("true", "no job id: nothing"), ("exit 3", "status 3"), ("echo down >&2; exit 1", "down")):
        with pytest.raises(JobmeshError, match=words):
            replying(script).submit()
