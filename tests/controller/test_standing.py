"""The standing controller and the commands that use it."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from jobmesh import Cluster, JobmeshError
from jobmesh.controller.client import embed
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.client_messages import Ended, Finished
from jobmesh.protocols.messages.tasks import Command, JobSpec, Profile
from tests.faults.test_faults import ANNOUNCE, UNTIL_GO, go, started
from tests.support.daemons import ask, detach
from tests.support.processes import BIN, is_alive, jobmesh, kill, lines, start_jobmesh, wait_until


def kill_controller(home):
    pid = json.loads((home / "controller.lock").read_text())["pid"]
    kill(pid)
    wait_until(lambda: not is_alive(pid))


def states(job):
    return [task["state"] for task in ask("show", job)["tasks"]]


def test_a_detached_job_from_start_to_end(home):
    done = jobmesh("run", "--detach", "echo out {}; echo err {} >&2; test -e {}", ":::", ".", "b", "..", "d")
    assert (done.stdout, done.stderr) == ("1\n", "")
    assert "job 1: 2 succeeded, 2 failed" in jobmesh("wait", "1", status=2).stderr
    logs = jobmesh("logs", "1")
    assert (logs.stdout, logs.stderr) == ("out .\nout b\nout ..\nout d\n", "err .\nerr b\nerr ..\nerr d\n")
    assert jobmesh("logs", "1_2").stdout == "out b\n"
    assert jobmesh("jobs").stdout.splitlines()[1].split()[0] == "1" and "failed" in jobmesh("show", "1").stdout
    Path("b").touch()
    jobmesh("retry", "1")
    jobmesh("wait", "1", status=1)
    assert [len(task["attempts"]) for task in ask("show", 1)["tasks"]] == [1, 2, 1, 2]
    assert jobmesh("logs", "1").stdout == logs.stdout
    jobmesh("forget", "1")
    assert ask("jobs") == [] and not list((home / "jobs").iterdir())
    assert detach("true", ":::", "a") == "2"


def test_a_job_that_is_not_there():
    commands = ["show", "logs", "wait", "cancel", "retry", "forget"]
    for command in commands:
        assert "jobmesh up" in jobmesh(command, "7", status=255).stderr
        assert "seven" in jobmesh(command, "seven", status=255).stderr
    jobmesh("up")
    for command in commands:
        assert jobmesh(command, "7", status=255).stderr == "jobmesh: there is no job 7\n"


def test_cancel_a_task_and_then_the_job():
    jobmesh("up", "-S", "2/:")
    job = detach(f"{ANNOUNCE}; sleep", ":::", *["600"] * 5)
    pids = [pid for _, pid in started(2)]
    assert ask("show", job)["tasks"][4]["why"] == "waiting for a free slot"
    assert "cancel it first" in jobmesh("forget", job, status=255).stderr
    jobmesh("cancel", f"{job}_1", f"{job}_3")
    wait_until(lambda: states(job) == ["cancelled", "running", "cancelled", "running", "waiting"])
    jobmesh("cancel", job)
    jobmesh("wait", job, status=5)
    assert not any(map(is_alive, pids)) and len(lines("started")) == 3


def test_logs_names_the_file_of_a_batch_job():
    jobmesh("submit", "--wait", "-o", "%j.txt", "--wrap", "echo a")
    assert re.fullmatch(r"jobmesh: the output of task \d goes to .*\b1\.txt\n", jobmesh("logs", "1").stderr)


def test_logs_follow_in_task_order_and_announce_a_restart():
    task = f"echo {{}} $JOBMESH_ATTEMPT; test {{}} = b || {{ {UNTIL_GO}; test $JOBMESH_ATTEMPT = 2; }}"
    job = detach("--retries", "2", task, ":::", "a", "b")
    follow = start_jobmesh("logs", "-f", job)
    assert follow.stdout.readline() == "a 1\n"
    go()
    assert follow.stdout.read() == "a 2\nb 1\n"
    assert "task 1 was restarted" in follow.communicate()[1]


def test_a_killed_controller_adopts_its_tasks_and_its_clients_carry_on(home):
    jobmesh("up", "-S", "2/:")
    task = f"echo begin {{}}; {ANNOUNCE}; {UNTIL_GO}; echo end {{}}"
    run = start_jobmesh("run", "-k", task, ":::", *"abcdef", env={**os.environ, "JOBMESH_CONTROLLER": "home"})
    started(2)
    with Cluster.connect() as cluster:
        kill_controller(home)
        process = cluster.spawn("echo sent while it was down")
        go()
        jobmesh("up")
        assert process.result().stdout == b"sent while it was down\n"
    assert run.communicate(timeout=60)[0] == "".join(f"begin {n}\nend {n}\n" for n in "abcdef")
    assert len(lines("started")) == 6


def test_a_submission_that_is_sent_twice_is_stored_once(mesh, proxy):
    link = proxy(mesh.listening_controller("-S", ":"))
    sizes = iter(range(8000, 10**9, 173))
    link.cut_after = lambda: next(sizes)
    with Cluster.connect(f"127.0.0.1:{link.port}") as cluster:
        for number in range(100):
            assert cluster.spawn(f"echo {number} | tee -a recorder").result().stdout == b"%d\n" % number
    assert lines("recorder") == list(map(str, range(100))) and link.connections > 5
    assert [job["total"] for job in ask("jobs")] == [100]


def test_down_keeps_the_running_tasks_and_kill_does_not():
    job = detach(f"{ANNOUNCE}; {UNTIL_GO}; echo $JOBMESH_ATTEMPT", ":::", "x")
    ((_, pid),) = started(1)
    wait_until(lambda: states(job) == ["running"])
    assert "1 running task goes on" in jobmesh("down").stderr and is_alive(pid)
    jobmesh("up")
    wait_until(lambda: states(job) == ["running"])
    assert is_alive(pid)
    jobmesh("down", "--kill")
    assert not is_alive(pid)
    go()
    jobmesh("up")
    assert jobmesh("logs", "-f", job).stdout == "2 x\n"


def test_a_second_controller_is_refused(home):
    jobmesh("up")
    second = subprocess.run([BIN / "twistd", "-n", "--pidfile=", "controller"], capture_output=True, text=True)
    assert second.returncode == 1 and "runs on" in second.stderr and "already" in second.stderr
    assert "already" in jobmesh("up", "-S", "1/:", status=255).stderr
    assert [node["state"] for node in ask("nodes")] == ["up"]


def test_commands_that_race_to_start_the_controller_share_one():
    runs = [start_jobmesh("run", "--detach", "true", ":::", "a") for _ in range(4)]
    assert sorted(run.communicate()[0] for run in runs) == ["1\n", "2\n", "3\n", "4\n"]


def test_a_controller_on_another_host_is_named(home):
    (home / "controller.lock").write_text(json.dumps({"host": "login2", "pid": 1, "port": 7810}))
    for command in (["jobs"], ["up"], ["down"], ["run", "--detach", "true", ":::", "a"]):
        assert "--controller login2:7810" in jobmesh(*command, status=255).stderr


def test_a_home_with_a_very_long_path(tmp_path, monkeypatch):
    monkeypatch.setenv("JOBMESH_HOME", str(tmp_path / ("deep" * 40)))
    assert jobmesh("logs", "-f", detach("echo", ":::", "a")).stdout == "a\n"
    jobmesh("down")


def test_nodes_join_drain_resume_and_leave_in_the_middle_of_a_job(mesh):
    address = f"127.0.0.1:{mesh.listening_controller()}"
    submitted = jobmesh("run", "--detach", "--controller", address, f"{ANNOUNCE}; {UNTIL_GO}; :", ":::", *"abc")
    assert "the mesh has no nodes" in submitted.stderr and "the mesh has no nodes" in ask("jobs")[0]["why"]
    joined = mesh.agent("joined", join=address, slots=1)
    started(1)
    jobmesh("nodes", "add", mesh.agent("added", slots=1).url)
    assert [node for node, _ in started(2)] == ["joined", "added"]
    jobmesh("nodes", "drain", "added")
    jobmesh("nodes", "remove", "joined")
    assert joined.process.wait(30) == 0
    go()
    wait_until(lambda: [(node["name"], node["state"]) for node in ask("nodes")] == [("added", "drained")])
    assert "added is drained" in ask("jobs")[0]["why"]
    jobmesh("nodes", "resume", "added")
    jobmesh("wait", "1")
    assert "there is no node nobody" in jobmesh("nodes", "drain", "nobody", status=255).stderr


def test_joined_agents_and_node_changes_survive_a_restart(mesh):
    port = mesh.listening_controller()
    controller = mesh.daemons[-1]
    mesh.agent("joined", join=f"127.0.0.1:{port}")
    jobmesh("nodes", "add", mesh.agent("added").url)
    jobmesh("nodes", "drain", "added")
    wait_until(lambda: len(ask("nodes")) == 2)
    for number in (signal.SIGKILL, signal.SIGTERM):
        controller.signal(number)
        controller.process.wait()
        controller = mesh.controller("--listen", f"tcp:{port}:interface=127.0.0.1")
        wait_until(lambda: {n["name"]: n["state"] for n in ask("nodes")} == {"joined": "up", "added": "drained"})


def test_what_waits_says_so_unasked(mesh, caplog):
    assert "cannot reach agent://127.0.0.1:1: Connection refused" in jobmesh("up", "-S", "agent://127.0.0.1:1").stderr
    run = start_jobmesh("run", "--controller", "home", "echo", ":::", "a")
    assert "Connection refused" in run.stderr.readline()
    with Cluster.connect("home") as cluster:
        process = cluster.spawn("true", node="elsewhere")
        jobmesh("nodes", "add", ":")
        wait_until(lambda: "no node is named elsewhere" in caplog.text)
        assert process.cancel()
    assert run.communicate()[0] == "a\n"


def test_an_unreachable_node_is_named_and_the_others_work(mesh):
    line = "until test -s errors; do sleep 0.05; done; echo"
    done = subprocess.run(
        ["sh", "-c", 'exec jobmesh run -S :,agent://127.0.0.1:1 "$0" ::: a 2> errors', line],
        capture_output=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (0, b"a\n")
    assert lines("errors") == ["jobmesh: cannot reach agent://127.0.0.1:1: Connection refused"]


def test_connect_says_what_is_missing(mesh):
    with pytest.raises(JobmeshError, match="jobmesh up"):
        Cluster.connect()
    with pytest.raises(JobmeshError, match="Connection refused"):
        Cluster.connect("127.0.0.1:1")


def test_a_restart_between_a_clients_last_task_and_its_last_result(home):
    jobmesh("up")
    with embed.connect("home") as client:
        job = client.open(JobSpec())
        blobs = [job.put(b"x" * 100_000) for _ in range(3)]
        command = Command(f"{UNTIL_GO}; wc -c".encode(), stdin=blobs[2])
        job.add(1, job.define(Profile(cwd=os.getcwdb())), command.pack(), blobs[2:])
        job.seal()
        job.wait_until_stored()
        for blob in blobs[:2]:  # steps that follow the seal, one on each side of the restart
            assert (home / f"jobs/1.{blob}").exists()
            job.drop(blob)
            job.wait_until_stored()
            wait_until(lambda blob=blob: not (home / f"jobs/1.{blob}").exists())
            kill_controller(home)
            jobmesh("up")
        go()
        assert next(event for event in client.events() if isinstance(event, Finished)).succeeded == 1
    assert jobmesh("logs", "1").stdout == "100000\n"


def test_a_retry_whose_input_was_dropped_says_so():
    jobmesh("up")
    with embed.connect("home") as client:
        job = client.open(JobSpec())
        blob = job.put(b"input")
        job.add(1, job.define(Profile()), Command(b"false", stdin=blob).pack(), [blob])
        next(event for event in client.events() if isinstance(event, Ended))
        job.drop(blob)
        job.seal()
        client.ask(requests.WaitForJob(job.wait_until_stored()))
    jobmesh("retry", "1")
    jobmesh("wait", "1", status=None)
    assert "no longer stored" in ask("show", 1)["tasks"][0]["why"]


def test_a_shared_folder_is_not_made_a_home(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("JOBMESH_HOME", str(tmp_path))
    assert "not a folder of your own" in jobmesh("up", status=255).stderr
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777


def test_a_node_that_is_no_longer_listed_finishes_its_tasks_and_leaves(mesh):
    kept = detach("--no-requeue", f"{ANNOUNCE}; {UNTIL_GO}; echo", ":::", "kept")
    cancelled = detach(f"{ANNOUNCE}; sleep", ":::", "600")
    pids = [pid for _, pid in started(2)]
    jobmesh("down")
    jobmesh("up", "-S", mesh.agent("a").url)
    assert jobmesh("run", "--controller", "home", "echo $JOBMESH_NODE", ":::", "x").stdout == "a x\n"
    jobmesh("cancel", cancelled)
    jobmesh("wait", cancelled, status=1)
    go()
    assert jobmesh("logs", "-f", kept).stdout == "kept\n" and not any(map(is_alive, pids))
    wait_until(lambda: [node["name"] for node in ask("nodes")] == ["a"])


def test_a_node_that_is_removed_while_it_is_away_is_told_later(mesh, proxy):
    link = proxy(mesh.agent("a").port)
    jobmesh("up", "-S", link.url)
    job = detach("--no-requeue", f"{ANNOUNCE}; sleep", ":::", "600")
    ((_, pid),) = started(1)
    link.cut(refuse=True)
    jobmesh("nodes", "remove", "a")
    link.restore()
    jobmesh("wait", job, status=1)
    assert not is_alive(pid) and "removed from the mesh" in ask("show", job)["tasks"][0]["why"]
    assert ask("nodes") == []


def test_ctrl_c_says_when_it_could_not_cancel():
    jobmesh("up")
    run = start_jobmesh("run", "--controller", "home", f"{ANNOUNCE}; sleep", ":::", "600")
    started(1)
    jobmesh("down")
    run.send_signal(signal.SIGINT)
    assert "jobmesh cancel 1" in run.communicate()[1] and run.returncode == 130
    jobmesh("up")


def test_a_job_whose_client_dies_midway_ends_as_incomplete():
    jobmesh("up")
    run = start_jobmesh("run", "--controller", "home", "echo", stdin=subprocess.PIPE)
    print("a", file=run.stdin, flush=True)
    assert run.stdout.readline() == "a\n"
    run.kill()
    run.communicate()
    assert "has gone" in jobmesh("wait", "1", status=1).stderr
    assert "incomplete" in ask("jobs")[0]["why"]
    assert "no task 9" in jobmesh("cancel", "1_9", status=255).stderr
