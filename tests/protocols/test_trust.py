"""Only the mesh's own client certificate gives orders."""

import datetime
import os
import shutil
import socket
import ssl
import stat
import subprocess

import pytest
from twisted.internet import reactor
from twisted.internet.defer import Deferred

from jobmesh.protocols.net import credentials, link, tls
from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.link import Link
from tests.support.processes import BIN, jobmesh

EXPIRED = datetime.timedelta(days=-1)


def test_init_makes_private_files_and_never_overwrites_them(home):
    jobmesh("init")
    before = {path.name: path.read_bytes() for path in home.iterdir()}
    assert sorted(before) == ["agent.pem", "authority.pem", "client.pem"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.iterdir()} == {0o600}
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    (home / "authority.pem").unlink()
    del before["authority.pem"]
    assert "never overwritten" in jobmesh("init", status=255).stderr
    assert {path.name: path.read_bytes() for path in home.iterdir()} == before


def forge(home, kind, role):
    """Credentials that the mesh must refuse, in the place of `role`'s."""
    authority = credentials.load(str(home / "authority.pem"), "authority")
    return {
        "foreign": lambda: credentials.issue(role, credentials.issue("authority")),
        "expired": lambda: credentials.issue(role, authority, EXPIRED),
        "other role": lambda: credentials.issue("agent" if role == "client" else "client", authority),
        "authority": lambda: authority,
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("none", "jobmesh init"),
        ("foreign", "another mesh"),
        ("expired", "expired"),
        ("other role", "holds the agent's certificate"),
        ("cut short", "does not hold a key"),
    ],
)
def test_a_run_with_bad_credentials_names_the_cause(mesh, home, kind, cause):
    url, path = mesh.agent().url, home / "client.pem"
    if kind == "none":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:400] if kind == "cut short" else forge(home, kind, "client").to_pem())
    assert cause in jobmesh("run", "-S", url, "touch", ":::", "ran", status=255).stderr
    assert not os.path.exists("ran")


async def greet(port, held):
    """Says Hello as a controller, past the checks that our own commands make on their credentials."""
    ended = Deferred()

    def welcome(link, role, greeting):
        link.drop("welcomed")

    ours = Link(reactor, "controller", "someone", welcome, dialling=True)
    ours.on_end.append(ended.callback)
    tls.Dialler(reactor, held).dial(Address("127.0.0.1", port), "agent", ours)
    return (await ended.addTimeout(30, reactor)).reason


@pytest.mark.parametrize(
    ("kind", "logged"),
    [
        ("foreign", "another mesh"),
        ("expired", "expired"),
        ("other role", "holds the agent's certificate"),
        ("authority", "holds the authority's certificate"),
    ],
)
async def test_the_agent_itself_refuses(mesh, home, kind, logged):
    agent, good = mesh.agent(), credentials.load(str(home / "client.pem"), "client")
    assert await greet(agent.port, good) == "welcomed"
    assert await greet(agent.port, forge(home, kind, "client")._replace(authority=good.authority)) != "welcomed"
    agent.logged(f"Refused a connection from 127.0.0.1: .*{logged}")


def test_no_certificate_and_plain_text_get_nowhere(mesh):
    agent = mesh.agent()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["jobmesh-amp"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", agent.port))) as connection:  # noqa: SIM117
        with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
            connection.recv(1)
    agent.logged("it gave no certificate")
    with socket.create_connection(("127.0.0.1", agent.port)) as connection:
        connection.sendall(b"\0\x08_command\0\x05Hello\0\0")
        agent.logged("does not speak TLS")


async def test_another_protocol_version_is_refused_by_name(mesh, home, monkeypatch):
    monkeypatch.setattr(link, "OLDEST_VERSION", 99)
    monkeypatch.setattr(link, "PROTOCOL_VERSION", 99)
    reason = await greet(mesh.agent().port, credentials.load(str(home / "client.pem"), "client"))
    assert "version 2 of the protocol, and this side 99" in reason


def test_an_agents_certificate_cannot_submit_to_a_controller(mesh, home):
    port = mesh.listening_controller()
    program = f"""
from jobmesh.protocols.net import credentials
load = credentials.load
credentials.load = lambda path, role: load({str(home / "agent.pem")!r}, "agent")
import jobmesh
jobmesh.Cluster.connect("127.0.0.1:{port}")
"""
    done = subprocess.run([BIN / "python", "-c", program], capture_output=True, text=True)
    assert "the client holds the wrong certificate: agent.pem" in done.stderr


def test_credentials_saved_on_windows_still_work(mesh, home):
    for name in ("client.pem", "agent.pem"):
        (home / name).write_bytes(b"\xef\xbb\xbf" + (home / name).read_bytes().replace(b"\n", b"\r\n"))
    assert jobmesh("run", "-S", mesh.agent().url, "echo", ":::", "a").stdout == "a\n"


def test_a_node_needs_agent_pem_alone(mesh, home, tmp_path):
    shutil.copy(home / "agent.pem", "copied.pem")
    agent = mesh.agent("a", "--credentials", "copied.pem", env={**os.environ, "JOBMESH_HOME": str(tmp_path / "none")})
    assert jobmesh("run", "-S", agent.url, "echo", ":::", "a").stdout == "a\n"
