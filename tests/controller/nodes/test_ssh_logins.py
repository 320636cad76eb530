"""Logins under the settings that people and sites have: shared connections, passwords, jump hosts and logind."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemons import ask
from tests.support.processes import jobmesh, lines, start_jobmesh, wait_until

GATED = "echo $$ >> {0}/recorder; until [ -e {0}/go ]; do sleep 0.05; done; echo done"
PASSWORDS = "PasswordAuthentication yes\nPubkeyAuthentication no"


@pytest.fixture
def configured(sshd, tmp_path_factory):
    """Makes an ssh command whose settings go before those of `sshd`, as they are at each login."""
    folder = tmp_path_factory.mktemp("ssh")

    def command(settings):
        (folder / "config").write_text(f"{settings}\nMatch all\nControlPath {folder}/%n\nInclude {sshd.config}\n")
        return f"/usr/bin/ssh -F {folder}/config"

    yield command
    for socket in [path for path in folder.iterdir() if path.is_socket()]:
        subprocess.run(["ssh", "-S", socket, "-O", "exit", "host1"], capture_output=True)


@pytest.mark.parametrize("frozen", ["host1", "jump"])
def test_a_frozen_master_connection_is_gone_around(sshd, proxy, configured, tmp_path, frozen):
    hosts = {name: sshd.host(name) for name in ("host1", "jump")}
    between = proxy(hosts[frozen].port)
    sshd.route(frozen, between.port)
    ssh = configured("ControlMaster auto\nControlPersist 60\nHost host1\n" + "ProxyJump jump" * (frozen == "jump"))
    run = start_jobmesh("run", "--node-timeout", "60", "-S", f"{ssh} host1", ":::", GATED.format(tmp_path))
    try:
        wait_until(lambda: lines("recorder"))
        sshd.route(frozen, hosts[frozen].port)
        between.stall()
        Path("go").touch()
        wait_until(lambda: run.poll() is not None, 45, "the run to end")
    finally:
        between.restore()
        output = run.communicate(timeout=60)[0]
    assert (output, len(lines("recorder"))) == ("done\n", 1)


def test_a_master_that_is_the_only_way_in_is_kept_and_used_again(sshd, proxy, configured, tmp_path):
    host, locked = sshd.host(), sshd.host("locked", settings=PASSWORDS)
    between = proxy(host.port)
    sshd.route("host1", between.port)
    ssh = configured("")
    subprocess.run([*ssh.split(), "-fNM", "host1"], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    sshd.route("host1", locked.port)
    run = start_jobmesh("run", "--node-timeout", "60", "-S", f"{ssh} host1", ":::", GATED.format(tmp_path))
    try:
        wait_until(lambda: lines("recorder"))
        between.stall()
        wait_until(lambda: "authenticating user" in locked.log.read_text())
    finally:
        between.restore()
        Path("go").touch()
    assert (run.communicate(timeout=60)[0], len(lines("recorder"))) == ("done\n", 1)
    assert locked.log.read_text().count("authenticating user") == 1


@pytest.mark.parametrize("jumps", ["", "ProxyJump locked", "ProxyJump locked,jump"])
def test_no_password_is_sent(sshd, configured, jumps):
    locked = sshd.host("locked", settings=PASSWORDS)
    ssh = configured(f"Host host1\n{jumps}")
    told = jobmesh("run", "-S", f"{ssh} {'host1' if jumps else 'locked'}", ":::", "true", status=255).stderr
    assert "Permission denied" in told and "use a key or ssh-agent" in told
    wait_until(lambda: "authenticating user" in locked.log.read_text())
    assert "Failed" not in locked.log.read_text()


def test_a_user_may_still_have_a_program_answer(sshd, configured):
    locked = sshd.host("locked", settings=PASSWORDS)
    env = {**os.environ, "SSH_ASKPASS": "/bin/echo", "SSH_ASKPASS_REQUIRE": "force"}
    ssh = configured("NumberOfPasswordPrompts 1")
    jobmesh("run", "-S", f"{ssh} -o BatchMode=no locked", ":::", "true", status=255, env=env)
    assert "Failed password" in locked.log.read_text()


def logind(is_on="true", only="0", excluded='1 "daemon"', in_session=True):
    """The environment of a login, with a `busctl` that answers as that of systemd 252 does."""
    Path("bin").mkdir(exist_ok=True)
    Path("bin/busctl").write_text(
        f"#!/bin/sh\n[ $1 = call ] && exit {int(not in_session)}\n"
        f"printf '%s\\n' 'b {is_on}' 'as {only}' 'as {excluded}'\n"
    )
    Path("bin/busctl").chmod(0o755)
    return {"XDG_SESSION_ID": "7", "PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("settings", "kills"),
    [
        ({}, True),
        ({"is_on": "false"}, False),
        ({"is_on": "false", "only": '2 "ann" "USER"'}, True),
        ({"only": '1 "ann"'}, False),
        ({"excluded": '1 "USER"'}, False),
        ({"excluded": "0"}, os.getuid() != 0),
        ({"in_session": False}, False),
    ],
)
def test_logind_is_read_by_its_own_rules(monkeypatch, settings, kills):
    from jobmesh.protocols.system.logind import kills_at_logout

    variables = logind(**settings)
    user = subprocess.check_output(["id", "-un"], text=True).strip()
    Path("bin/busctl").write_text(Path("bin/busctl").read_text().replace("USER", user))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert kills_at_logout() == kills


def test_a_daemon_that_logind_will_kill_says_so(mesh):
    env = {**os.environ, **logind()}
    assert "the controller will end when you log out" in jobmesh("up", env=env).stderr
    mesh.agent(env=env).logged("this agent will end when you log out.*KillUserProcesses")


def test_a_host_whose_logind_will_kill_the_agent_is_named(sshd):
    sshd.host(**{**logind(), "PATH": f"{os.getcwd()}/bin:/usr/bin:/bin"})
    warning = "the tasks on host1 will be killed if its ssh connection ends"
    assert jobmesh("run", "-S", "host1", ":::", "true", "true").stderr.count(warning) == 1
    jobmesh("up", "-S", "host1")
    wait_until(lambda: ask("nodes")[0]["state"] == "up")
    assert warning in jobmesh("up").stderr
    assert jobmesh("run", "--controller", "home", ":::", "true").stderr.count(warning) == 1
