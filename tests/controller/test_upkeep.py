"""Looking after a mesh: renewing credentials, checking nodes, changing options and upgrading."""

import datetime
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

import jobmesh as package
from jobmesh.protocols.net import credentials
from tests.support.daemons import ask, detach
from tests.support.dashboard import until_exists
from tests.support.processes import ROOT, free_port, jobmesh, wait_until


@pytest.fixture
def absent():
    """The address of an agent that does not run."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"agent://127.0.0.1:{held.getsockname()[1]}"


def test_credentials_warn_before_they_expire_and_can_be_renewed_one_by_one(mesh, home):
    authority = credentials.load(str(home / "authority.pem"), "authority")
    for role in ("client", "agent"):
        (home / f"{role}.pem").write_bytes(credentials.issue(role, authority, datetime.timedelta(days=9.5)).to_pem())
    old = mesh.agent("old")
    warned = jobmesh("run", "-S", old.url, "true", ":::", "a").stderr
    assert "client.pem expires in 9 days" in warned and "old's certificate expires in 9 days" in warned
    assert "client.pem expires in 9 days" in jobmesh("up", "-S", old.url).stderr
    jobmesh("init", "--renew")
    checked = json.loads(jobmesh("nodes", "check", "--json", status=1).stdout)
    assert [row["name"] for row in checked if "expires in 9 days" in row["problems"][0]] == ["(controller)", "old"]
    assert "client.pem" not in jobmesh("run", "-S", old.url, "true", ":::", "a").stderr
    assert jobmesh("run", "-S", mesh.agent("new").url, "true", ":::", "a").stderr == ""


def test_check_names_what_is_wrong_with_each_node(faketime, mesh, absent):
    good = mesh.agent("good")
    late = mesh.agent("late", env={**os.environ, **faketime, "FAKETIME": "-1h"})
    assert "none" in jobmesh("nodes", "check", ":", good.url).stdout
    done = jobmesh("nodes", "check", "--json", "-S", f"{good.url},{late.url},{absent}", status=1)
    found = {node["name"]: node for node in json.loads(done.stdout)}
    assert found["good"]["problems"] == [] and found["good"]["version"] == package.__version__
    assert abs(found["late"]["clock"] + 3600) < 30 and "its clock says" in found["late"]["problems"][0]
    assert found[absent]["problems"][0] == "Connection refused"


def test_check_reports_when_no_node_can_be_reached(mesh, absent):
    (row,) = json.loads(jobmesh("nodes", "--json", "-S", absent, "check", status=1).stdout)
    assert row["problems"] == ["Connection refused", "start `twistd agent` there, or mend the port"]


def test_check_says_what_to_do_about_another_meshs_agent(mesh, tmp_path):
    stranger = mesh.agent("a", "--credentials", credentials.create_mesh(str(tmp_path / "other"))[2])
    assert "another mesh; copy this mesh's agent.pem" in jobmesh("nodes", "check", stranger.url, status=1).stdout


def test_up_changes_only_the_options_that_it_is_given(mesh, absent):
    address = f"127.0.0.1:{(port := free_port())}"
    jobmesh("up", "-S", absent, "--listen", f"tcp:{port}:interface=127.0.0.1")
    jobmesh("down")
    jobmesh("up", "--node-timeout", "1m")
    assert [node["address"] for node in ask("nodes", "--controller", address)] == [absent]
    assert "the dashboard is at" in jobmesh("up", "--dashboard", "0").stderr
    jobmesh("down")
    jobmesh("up", "--reset")
    assert [node["address"] for node in ask("nodes")] == [":"]
    assert "Connection refused" in jobmesh("nodes", "--controller", address, status=255).stderr


def test_adding_a_node_that_is_there_or_one_too_many(mesh):
    jobmesh("up")
    assert "local is in the mesh already" in jobmesh("nodes", "add", "local", status=255).stderr
    many = [f"local://{number}" for number in range(1001)]
    for nodes in (many, many[1:]):
        assert "1001 nodes are named" in jobmesh("nodes", "add", *nodes, status=255).stderr
    assert len(ask("nodes")) == 1


def test_an_upgrade_keeps_the_running_tasks(tmp_path):
    shutil.copytree(ROOT / "jobmesh", "installed/jobmesh", ignore=shutil.ignore_patterns("static"))

    def installed(*arguments):
        command = [sys.executable, "-c", "from jobmesh.cli import main; main()", *arguments]
        return subprocess.run(command, cwd="installed", capture_output=True, text=True)

    assert installed("up").returncode == 0
    job = detach(f"{until_exists('go')}; echo $JOBMESH_ATTEMPT", ":::", "x")
    wait_until(lambda: ask("jobs")[0]["running"])
    source = tmp_path / "installed/jobmesh/protocols/release.py"
    source.write_text(source.read_text().replace(f'"{package.__version__}"', '"99.0"'))
    assert "`jobmesh down; jobmesh up` makes it 99.0" in installed("up").stderr
    rows = json.loads(installed("nodes", "check", "--json").stdout)
    assert [row["name"] for row in rows if "99.0" in row["problems"][0]] == ["(controller)", "local"]
    assert installed("down").returncode == installed("up").returncode == 0
    assert json.loads(installed("nodes", "check", "--json").stdout)[0]["problems"] == []
    open("go", "w").close()
    assert jobmesh("logs", "-f", job).stdout == "1 x\n"


def test_an_agent_of_an_older_protocol_finishes_its_tasks_and_gets_no_more(mesh, tmp_path):
    shutil.copytree(ROOT / "jobmesh", "older/jobmesh", ignore=shutil.ignore_patterns("static"))
    source = tmp_path / "older/jobmesh/protocols/net/link.py"
    # It greets as the first version did, and takes every peer for one of its own.
    text = source.read_text().replace('"newest": PROTOCOL_VERSION', '"newest": 1')
    source.write_text(text.replace("min(PROTOCOL_VERSION, newest or OLDEST_VERSION)", "PROTOCOL_VERSION"))
    older = {**os.environ, "PYTHONPATH": str(tmp_path / "older")}
    jobmesh("up", "-S", "2/:", env=older)
    held = detach(f"{until_exists('go')}; echo $JOBMESH_ATTEMPT", ":::", "x", env=older)
    wait_until(lambda: json.loads(jobmesh("jobs", "--json", env=older).stdout)[0]["running"])
    pid = json.loads(jobmesh("nodes", "--json", env=older).stdout)[0]["pid"]
    for command in (["up"], ["logs", "-f", held], ["run", "--controller", "home", "true", ":::", "x"]):
        (line,) = jobmesh(*command, status=255).stderr.splitlines()
        assert line.endswith("is from before an upgrade: restart it with `jobmesh down && jobmesh up`")
    jobmesh("down")
    agent = mesh.agent("a", env=older)
    jobmesh("up", "-S", f"2/:,{agent.url}")
    assert "there is no job 9" in jobmesh("show", "9", env=older, status=255).stderr
    later = detach("echo", ":::", "y")
    wait_until(lambda: [node["state"] for node in ask("nodes")] == ["draining", "unreachable"])
    assert "too old" in ask("nodes")[1]["reason"] and not ask("jobs")[1]["started"]
    open("go", "w").close()
    assert [jobmesh("logs", "-f", job).stdout for job in (held, later)] == ["1 x\n", "y\n"]
    assert ask("nodes")[0]["pid"] != pid
    assert agent.log.count("this agent is too old for its controller: upgrade and restart it") == 1


def test_a_home_that_starts_with_a_tilde(tmp_path):
    jobmesh("init", env={**os.environ, "HOME": str(tmp_path / "me"), "JOBMESH_HOME": "~/mesh"})
    assert os.listdir() == ["me"] and os.path.exists("me/mesh/agent.pem")
