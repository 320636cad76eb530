"""What a standing controller remembers of nodes that are away, and what they do while it is."""

import os
import signal
import sqlite3
from pathlib import Path

import pytest

from jobmesh.protocols.messages.codec import pack, unpack
from tests.controller.test_standing import kill_controller, states
from tests.faults.test_faults import ANNOUNCE, UNTIL_GO, go, started
from tests.support.daemons import ask, detach
from tests.support.processes import free_port, is_alive, jobmesh, lines, process_state, wait_until

# It counts twenty times a second, for as long as it is not suspended.
COUNT = f"{ANNOUNCE}; until test -e go; do echo >> count; sleep 0.05; done; echo $JOBMESH_ATTEMPT"


def node_states():
    return {node["name"]: node["state"] for node in ask("nodes")}


def up_and_listening(*arguments):
    port = free_port()
    jobmesh("up", "--listen", f"tcp:{port}:interface=127.0.0.1", *arguments)
    return f"127.0.0.1:{port}"


def runs_on_for(seconds):
    wanted = len(lines("count")) + 20 * seconds
    wait_until(lambda: len(lines("count")) >= wanted, what="the task to run on")


@pytest.mark.parametrize("joins", [False, True])
def test_a_group_is_remembered_while_its_agent_is_away(mesh, joins):
    port = free_port()
    where = {"join": up_and_listening()} if joins else {"port": port}
    agent = mesh.agent("g", "--group", "gpu", **where)
    if not joins:
        jobmesh("up", "-S", f":,{agent.url}")
    wait_until(lambda: node_states() == {"local": "up", "g": "up"})
    agent.stop()
    jobmesh("down")
    jobmesh("up")
    submitted = jobmesh("submit", "--parsable", "-p", "gpu", "-o", "%N.out", "--wrap", "true")
    assert "no effect" not in submitted.stderr
    wait_until(lambda: "(g is " in ask("jobs")[0]["why"])
    mesh.agent("g", "--group", "gpu", **where)
    jobmesh("wait", submitted.stdout.strip())
    assert [path.name for path in Path().glob("*.out")] == ["g.out"]


def test_a_mesh_that_has_groups_refuses_an_unknown_one():
    jobmesh("up", "-S", "@big/:")
    for command in ("submit -p gpu --wrap true", "exec -p big,gpu true", "run --detach -S @gpu true ::: a"):
        assert "there is no group gpu: the mesh has big" in jobmesh(*command.split(), status=255).stderr
    assert ask("jobs") == []
    assert jobmesh("exec", "-p", "all", "echo", "a").stdout == "a\n"


def test_a_killed_agent_that_had_joined_stays_listed_until_it_is_removed(mesh):
    address = f"127.0.0.1:{mesh.listening_controller('--node-timeout', '3')}"
    killed, stopped = mesh.agent("killed", join=address), mesh.agent("stopped", join=address)
    wait_until(lambda: node_states() == {"killed": "up", "stopped": "up"})
    stopped.stop()
    job = detach(f"{ANNOUNCE}; sleep", ":::", "600")
    wait_until(lambda: states(job) == ["running"])
    killed.kill()
    for restart in (False, True):
        if restart:
            jobmesh("down")
            jobmesh("up")
        wait_until(lambda: node_states() == {"killed": "lost"})
        assert ask("nodes")[0]["reason"] == "its agent was killed; 1 of its tasks had started"
        assert "killed is lost: its agent was killed" in ask("jobs")[0]["why"]
    done = jobmesh("run", "--controller", "home", "--nonall", "true", status=None)
    assert done.returncode and "nothing runs on killed: its agent was killed" in done.stderr
    jobmesh("nodes", "remove", "killed")
    assert ask("nodes") == []


def test_tasks_run_on_after_down_and_stay_until_their_node_answers(mesh, proxy):
    link = proxy(mesh.agent("a").port)
    jobmesh("up", "-S", link.url, "--node-timeout", "3")
    job = detach(f"{COUNT}; :", ":::", "x")
    wait_until(lambda: states(job) == ["running"])
    assert "1 running task goes on" in jobmesh("down").stderr
    link.cut(refuse=True)
    runs_on_for(3)
    jobmesh("up", "-S", f"{link.url},:")
    assert states(job) == ["unknown"]
    wait_until(lambda: node_states() == {"a": "lost", "local": "up"})
    runs_on_for(1)
    assert states(job) == ["unknown"] and "stays until the node answers" in ask("jobs")[0]["why"]
    link.restore()
    wait_until(lambda: states(job) == ["running"])
    # It has an ordinary lease again, and moves like any other.
    runs_on_for(2)
    link.cut(refuse=True)
    (_, pid), (second, _) = started(2)
    assert (process_state(pid), second) == ("T", "local")
    link.restore()
    go()
    assert jobmesh("logs", "-f", job).stdout == "2\n"


def test_down_names_a_node_that_it_could_not_tell(mesh, proxy):
    link = proxy(mesh.agent("a").port)
    jobmesh("up", "-S", link.url)
    job = detach("sleep", ":::", "600")
    wait_until(lambda: states(job) == ["running"])
    link.cut(refuse=True)
    wait_until(lambda: node_states() != {"a": "up"})
    (said,) = jobmesh("down").stderr.splitlines()
    assert "a cannot be told to run on" in said


def age_the_lifts(home):
    with sqlite3.connect(home / "journal.db") as database:
        for boot, record in database.execute("SELECT * FROM nodes").fetchall():
            *before, until, problem, left = unpack(record)
            aged = pack((*before, until - 25 * 3600, problem, left))
            database.execute("UPDATE nodes SET record = ? WHERE boot = ?", [aged, boot])
    database.close()


@pytest.mark.parametrize("end", ["it is removed", "a day has passed"])
def test_what_ends_the_wait_for_a_node_that_ran_on(mesh, home, end):
    agent = mesh.agent("a")
    url = agent.url
    jobmesh("up", "-S", url, "--node-timeout", "3")
    job = detach(f"{ANNOUNCE}; {UNTIL_GO}; echo $JOBMESH_ATTEMPT; :", ":::", "x")
    wait_until(lambda: states(job) == ["running"])
    jobmesh("down")
    agent.kill()
    wait_until(lambda: not is_alive(started(1)[0][1]))
    go()
    if end == "a day has passed":
        age_the_lifts(home)
    jobmesh("up", "-S", f"{url},:")
    if end == "it is removed":
        jobmesh("nodes", "remove", "a")
    assert jobmesh("logs", "-f", job, timeout=30).stdout == "2\n"


def test_tasks_on_the_controllers_own_machine_run_on_after_down():
    jobmesh("up", "--node-timeout", "3")
    job = detach(f"{COUNT}; :", ":::", "x")
    wait_until(lambda: states(job) == ["running"])
    jobmesh("down")
    runs_on_for(3)
    go()
    jobmesh("up")
    assert jobmesh("logs", "-f", job).stdout == "1\n"


def test_after_a_crash_too_and_then_they_do_not_move_from_a_frozen_agent(mesh, home):
    jobmesh("up", "--node-timeout", "3")
    job = detach(f"{COUNT}; :", ":::", "x")
    wait_until(lambda: states(job) == ["running"])
    agent = ask("nodes")[0]["pid"]
    kill_controller(home)
    runs_on_for(3)
    os.kill(agent, signal.SIGSTOP)
    try:
        jobmesh("up", "-S", f":,{mesh.agent('a').url}")
        wait_until(lambda: node_states() == {"local": "lost", "a": "up"})
        runs_on_for(1)
        assert states(job) == ["unknown"] and len(lines("started")) == 1
    finally:
        os.kill(agent, signal.SIGCONT)
    go()
    assert jobmesh("logs", "-f", job).stdout == "1\n"
