"""What all commands have in common, and those that look after a mesh."""

import datetime
import json
import subprocess

import pytest

import jobmesh as package
from jobmesh.cli import COMMANDS
from jobmesh.protocols import credentials
from tests.support.processes import jobmesh, needs


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_a_mistyped_option(command):
    assert f"jobmesh {command}" in jobmesh(command, "--help").stdout
    refused = jobmesh(command, "--no-such-option", status=None)
    assert refused.returncode and refused.stderr.count("\n") == 1 and not refused.stdout


def test_version_and_unknown_commands():
    assert jobmesh("--version").stdout == f"jobmesh {package.__version__}\n"
    assert "no command 'rnu'" in jobmesh("rnu", status=255).stderr


@pytest.mark.parametrize(
    ("words", "offered"), [("jobmesh fo", "forget"), ("jobmesh logs --f", "--follow"), ("jobmesh nodes d", "drain")]
)
def test_completion(words, offered):
    typed = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}"
    script = f'eval "$(jobmesh completion bash)"; {typed}; _jobmesh; echo $COMPREPLY'
    assert subprocess.check_output(["bash", "-c", script], text=True) == f"{offered}\n"


def test_credentials_warn_before_they_expire_and_can_be_renewed_one_by_one(mesh, home):
    authority = credentials.load(str(home / "authority.pem"), "authority")
    for role in ("client", "agent"):
        (home / f"{role}.pem").write_bytes(credentials.issue(role, authority, datetime.timedelta(days=9.5)).to_pem())
    old = mesh.agent("old")
    warned = jobmesh("run", "-S", old.url, "true", ":::", "a").stderr
    assert "client.pem expires in 9 days" in warned and "old's certificate expires in 9 days" in warned
    jobmesh("init", "--renew")
    assert "client.pem" not in jobmesh("run", "-S", old.url, "true", ":::", "a").stderr
    assert jobmesh("run", "-S", mesh.agent("new").url, "true", ":::", "a").stderr == ""


def test_check_names_what_is_wrong_with_each_node(mesh):
    needs("faketime")
    good = mesh.agent("good")
    library = subprocess.check_output(["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True).strip()
    late = mesh.agent("late", prefix=["env", f"LD_PRELOAD={library}", "FAKETIME=-1h", "FAKETIME_DONT_FAKE_MONOTONIC=1"])
    assert "none" in jobmesh("nodes", "check", "-S", f":,{good.url}").stdout
    done = jobmesh("nodes", "check", "--json", "-S", f"{good.url},{late.url},agent://127.0.0.1:1", status=1)
    found = {node["name"]: node for node in json.loads(done.stdout)}
    assert found["good"]["problems"] == [] and found["good"]["version"] == package.__version__
    assert abs(found["late"]["clock"] + 3600) < 30 and "its clock says" in found["late"]["problems"][0]
    assert found["agent://127.0.0.1:1"]["problems"] == ["Connection refused"]
