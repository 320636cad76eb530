"""Real agents, links and controllers that fail in the middle of a job."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from jobmesh import Cluster
from tests.support.daemons import ask, detach
from tests.support.processes import is_alive, jobmesh, lines, process_state, start_jobmesh, wait_until

UNTIL_GO = "until test -e go; do sleep 0.05; done"
ANNOUNCE = "echo $JOBMESH_NODE $$ >> started"
KILL_THE_AGENT = "kill -9 $(cut -d' ' -f4 /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/stat); sleep 600"


def go():
    Path("go").touch()


def started(count):
    """The node and pid of each attempt so far."""
    wait_until(lambda: len(lines("started")) >= count, what=f"{count} starts")
    return [(node, int(pid)) for node, pid in map(str.split, lines("started"))]


def test_output_is_whole_and_once_after_an_agent_is_killed(mesh):
    a, b = mesh.agent("a"), mesh.agent("b")
    task = f"echo begin {{}}; {ANNOUNCE}; {UNTIL_GO}; echo end {{}}"
    run = start_jobmesh("run", "-k", "-S", f"{a.url},{b.url}", task, ":::", *map(str, range(30)))
    pids = [pid for node, pid in started(4) if node == "a"]
    a.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    go()
    output, errors = run.communicate(timeout=30)
    assert (run.returncode, output) == (0, "".join(f"begin {n}\nend {n}\n" for n in range(30)))
    assert "lost a: its agent was killed" in errors


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_agent_that_dies_is_not_waited_for_and_is_redialled(mesh, number):
    first = mesh.agent("a")
    with Cluster(first.url, node_timeout=600) as cluster:
        process = cluster.spawn(f"{ANNOUNCE}; echo $JOBMESH_ATTEMPT; {UNTIL_GO}")
        started(1)
        wait_until(process.read)
        port = first.port
        first.signal(number)
        first.process.wait()
        go()
        mesh.agent("a", port=port)
        assert process.result(60)[:5] == (0, b"2\n", b"", "a", 2) and process.restarts == 1


def test_a_killed_local_agent_is_replaced():
    with Cluster(node_timeout=600) as cluster:
        assert cluster.spawn(f"test $JOBMESH_ATTEMPT = 2 || {{ {KILL_THE_AGENT}; }}").result(60).attempts == 2


def test_a_frozen_agents_task_is_suspended_before_it_moves_and_never_wakes(mesh):
    agents = {name: mesh.agent(name, slots=1) for name in "ab"}
    with Cluster([agent.url for agent in agents.values()], node_timeout=3) as cluster:
        cluster.nodes()
        process = cluster.spawn(
            f"trap 'touch cleaned' TERM EXIT CONT; {ANNOUNCE}; echo $JOBMESH_NODE; {UNTIL_GO}; trap - EXIT"
        )
        ((node, pid),) = started(1)
        agents[node].signal(signal.SIGSTOP)
        other = started(2)[1][0]
        assert process_state(pid) == "T" and other != node
        agents[node].signal(signal.SIGCONT)
        wait_until(lambda: not is_alive(pid))
        go()
        assert process.result()[:5] == (0, f"{other}\n".encode(), b"", other, 2)
        assert not os.path.exists("cleaned")


def test_with_nowhere_to_move_a_suspended_task_resumes_and_its_time_limit_has_paused(mesh, proxy):
    link = proxy(mesh.agent().port)
    with Cluster(link.url, node_timeout=3) as cluster:
        process = cluster.spawn(f"{ANNOUNCE}; {UNTIL_GO}; sleep 0.3", timeout=7)
        ((_, pid),) = started(1)
        began = time.monotonic()
        link.stall()
        wait_until(lambda: process_state(pid) == "T" and cluster.nodes()[0].state == "lost")
        wait_until(lambda: time.monotonic() > began + 8)
        go()
        link.restore()
        assert process.result()[:5] == (0, b"", b"", "a", 1)


def test_a_task_that_outlasts_every_timeout_runs_once(mesh):
    with Cluster([mesh.agent(name).url for name in "ab"], node_timeout=2.5) as cluster:
        assert cluster.spawn(f"{ANNOUNCE}; sleep 25").result().attempts == 1
    assert len(lines("started")) == 1


def test_a_no_requeue_task_is_never_suspended_or_moved(mesh, proxy):
    link = proxy(mesh.agent("a").port)
    jobmesh("up", "-S", link.url, "--node-timeout", "3")
    job = detach("--no-requeue", f"{ANNOUNCE}; {UNTIL_GO}; touch ended; echo", ":::", "kept")
    started(1)
    link.stall()
    jobmesh("nodes", "add", ":")
    wait_until(lambda: ask("show", job)["tasks"][0]["state"] == "unknown")
    assert "must not run twice" in ask("show", job)["tasks"][0]["why"]
    go()
    wait_until(lambda: os.path.exists("ended"))
    link.restore()
    jobmesh("wait", job)
    assert jobmesh("logs", job).stdout == "kept\n" and len(lines("started")) == 1


def test_a_no_requeue_task_ends_as_lost_with_its_node(mesh):
    agent = mesh.agent("a")
    run = start_jobmesh("run", "--no-requeue", "-S", agent.url, f"{ANNOUNCE}; sleep", ":::", "600")
    started(1)
    agent.kill()
    assert "must not run twice" in run.communicate(timeout=30)[1] and run.returncode == 1


@pytest.mark.parametrize("reach", ["agent", "ssh"])
def test_a_killed_runs_no_requeue_tasks_are_ended_by_its_orphan_reaper(mesh, request, reach):
    node = mesh.agent("a").url if reach == "agent" else request.getfixturevalue("sshd").host() and "host1"
    run = start_jobmesh("run", "--no-requeue", "--wd", os.getcwd(), "-S", node, f"{ANNOUNCE}; sleep", ":::", "600")
    ((_, pid),) = started(1)
    run.kill()
    run.communicate(timeout=30)
    wait_until(lambda: not is_alive(int(pid)))


def test_a_failed_rerun_says_that_it_was_one(mesh):
    agents = {name: mesh.agent(name) for name in "ab"}
    nodes = ",".join(agent.url for agent in agents.values())
    run = start_jobmesh("run", "-S", nodes, f"mkdir out && {ANNOUNCE} && sleep", ":::", "600")
    agents[started(1)[0][0]].kill()
    assert "this was a rerun" in run.communicate(timeout=30)[1] and run.returncode == 1


def test_cuts_and_a_controller_restart_start_nothing_twice(mesh, proxy):
    links = [proxy(mesh.agent(name).port) for name in "ab"]
    chance = random.Random(19)
    for link in links:
        link.cut_after = lambda: chance.randint(6000, 9000)  # A handshake takes about 5,000 of these bytes.
    arguments = "-S", ",".join(link.url for link in links), "--node-timeout", "60"
    controller = mesh.controller(*arguments)
    blocker = detach(f"{ANNOUNCE}; sleep", ":::", "600")
    ((node, pid),) = started(1)
    job = detach("echo {} >> recorder; sleep 0.02; echo {}", ":::", *map(str, range(200)))
    wait_until(lambda: len(lines("recorder")) > 60, 60)
    controller.kill()
    away = links["ab".index(node)]
    away.cut(refuse=True)
    mesh.controller(*arguments)
    jobmesh("cancel", blocker)
    assert is_alive(pid)
    away.restore()
    jobmesh("wait", job)
    jobmesh("wait", blocker, status=1)
    assert not is_alive(pid)
    assert sorted(map(int, lines("recorder"))) == list(range(200))
    assert jobmesh("logs", job).stdout.split() == list(map(str, range(200)))
    assert [(node["busy"], node["parked"]) for node in ask("nodes")] == [(0, 0), (0, 0)]
    assert sum(link.connections for link in links) > 10


def test_only_the_task_that_kills_its_agents_is_blamed(mesh):
    address, names = f"127.0.0.1:{mesh.listening_controller()}", (f"n{number}" for number in itertools.count())
    agents = [mesh.agent(next(names), join=address) for _ in range(2)]

    def replace_the_dead():
        agents[:] = [a if a.process.poll() is None else mesh.agent(next(names), join=address) for a in agents]

    job = detach(f"{ANNOUNCE}; sleep 0.1; test {{}} != 50 || {{ {KILL_THE_AGENT}; }}", ":::", *map(str, range(101)))
    for count in range(10, 85, 15):
        wait_until(lambda count=count: replace_the_dead() or len(lines("started")) >= count, 90)
        agents[count % 2].kill()
    wait_until(lambda: replace_the_dead() or ask("jobs")[0]["ended"], 120)
    view = ask("show", job, "--failed")
    (bad,) = view["tasks"]
    assert (view["succeeded"], bad["task"], bad["state"]) == (100, 51, "lost")
    assert "went down 3 times" in bad["why"] and bad["attempts"][-1]["node"] in bad["why"]


def test_retries_prefer_another_node_and_a_bad_node_is_benched(mesh):
    jobmesh("up", "-S", ",".join(mesh.agent(name).url for name in ("good", "bad")))
    task = f"echo $JOBMESH_NODE >> ran; test $JOBMESH_NODE = good || exit; test {{}} != 99 || {UNTIL_GO}"
    job = detach("--retries", "2", task, ":::", *map(str, range(100)))
    benched = wait_until(lambda: [node for node in ask("nodes") if node["state"] == "benched"])
    assert benched[0]["name"] == "bad" and "failed" in benched[0]["reason"]
    go()
    jobmesh("wait", job)
    assert Counter(lines("ran"))["good"] == 100


def test_a_node_that_fails_everything_does_not_eat_the_queue(mesh, caplog):
    with Cluster([mesh.agent(name).url for name in ("good", "bad")]) as cluster:
        cluster.nodes()
        processes = [cluster.spawn(f"test $JOBMESH_NODE = good || exit; {UNTIL_GO}") for _ in range(200)]
        wait_until(lambda: "bad gets no more of this job's tasks" in caplog.text)
        go()
        assert sum(process.wait() != 0 for process in processes) <= 10


def test_tasks_that_fail_everywhere_bench_nobody(mesh):
    with Cluster([mesh.agent(name).url for name in ("quick", "slow")]) as cluster:
        cluster.nodes()
        processes = [cluster.spawn("test $JOBMESH_NODE = quick || sleep 0.3; false") for _ in range(200)]
        assert Counter(process.result().node for process in processes)["quick"] > 100


def test_steps_of_the_wall_clock_change_nothing(faketime, mesh, tmp_path):
    offset = tmp_path / "offset"

    def step(to):
        (tmp_path / "next").write_text(to)
        (tmp_path / "next").rename(offset)

    step("+0")
    faked = {**os.environ, **faketime, "FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1"}
    controller = mesh.controller("-S", mesh.agent(env=faked).url, env=faked)
    short = detach("--timeout", "13", "env -i sleep", ":::", "600")
    look = "date +%s >> clock; env -i sleep 5; until test -e stepped$n; do env -i sleep 0.05; done"
    long = detach("--timeout", "60", f"{ANNOUNCE}; for n in 1 2 3 4; do {look}; done; :", ":::", "x")
    for count, to in enumerate(["+1h", "-1h", "+0", "+0"], 1):
        wait_until(lambda count=count: len(lines("clock")) >= count)
        step(to)
        (tmp_path / f"stepped{count}").touch()
    jobmesh("wait", long, short, status=1)
    clock = list(map(int, lines("clock")))
    assert clock[1] - clock[0] > 3500 and clock[2] - clock[0] < -3500
    (finished,), (stopped,) = (ask("show", job)["tasks"][0]["attempts"] for job in (long, short))
    assert finished["state"] == "succeeded" and 20 <= finished["seconds"] < 30
    assert stopped["state"] == "timed out" and 12 <= stopped["seconds"] < 18
    assert "Lost the link" not in controller.log


def test_a_benched_node_still_gets_what_no_other_can_run(mesh, caplog):
    with Cluster([mesh.agent(name).url for name in ("good", "bad")]) as cluster:
        cluster.nodes()
        processes = [cluster.spawn(f"test $JOBMESH_NODE = good || exit; {UNTIL_GO}") for _ in range(20)]
        wait_until(lambda: "bad gets no more" in caplog.text)
        assert cluster.spawn("true", node="bad").wait(30) == 0
        go()
        assert all(process.result().attempts == 1 for process in processes)
