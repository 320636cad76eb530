"""However a dial or a handshake goes wrong, its link ends, and a fault of our own is handed on."""

import socket
import threading

import pytest
from twisted.internet import reactor
from twisted.internet.defer import Deferred, DeferredQueue
from twisted.internet.task import Clock

from jobmesh.protocols.net import credentials, sockets, tls, tls_layer
from jobmesh.protocols.net.addresses import Address
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.redial import Redialler

AUTHORITY = credentials.issue("authority")
PLANTED = KeyError("planted")


def raising(error):
    def call(*_, **__):
        raise error

    return call


async def dial(port):
    """The link once it has ended, and the faults that it has handed on."""
    ended, faults = Deferred(), []
    link = Link(reactor, "controller", "", None, dialling=True, on_fault=faults.append)
    link.on_end.append(lambda _: reactor.callLater(0, ended.callback, None))
    tls.Dialler(reactor, credentials.issue("client", AUTHORITY)).dial(Address("127.0.0.1", port), "agent", link)
    await ended.addTimeout(30, reactor)
    return link, faults


@pytest.fixture
def server():
    """Its port, and a queue of its faults. It fails to make a protocol for a peer that it has let in."""
    listener, faults = socket.create_server(("127.0.0.1", 0)), DeferredQueue()
    own = credentials.issue("agent", AUTHORITY)
    acceptor = tls.serve(reactor, listener, own, ["client"], {tls.AMP_ALPN: raising(PLANTED)}, faults.put)
    yield listener.getsockname()[1], faults
    acceptor.close()


async def test_a_port_that_refuses_or_never_answers(monkeypatch):
    monkeypatch.setattr(sockets, "CONNECT_SECONDS", 0.2)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        link, faults = await dial(listener.getsockname()[1])
        assert (link.reason, link.cause, faults) == ("Connection refused", "connection refused", [])
        listener.listen(0)
        with socket.create_connection(listener.getsockname()):  # It fills the backlog.
            link, faults = await dial(listener.getsockname()[1])
        assert (link.reason, link.cause, faults) == ("Connection timed out", "", [])


@pytest.mark.parametrize(
    ("owner", "name", "error", "reason"),
    [
        (socket, "getaddrinfo", socket.gaierror(-2, "No such name"), "cannot look up 127.0.0.1: No such name"),
        (threading.Thread, "start", RuntimeError("can't start new thread"), "can't start new thread"),
    ],
)
async def test_what_the_system_refuses_is_no_fault(server, monkeypatch, owner, name, error, reason):
    monkeypatch.setattr(owner, name, raising(error))
    link, faults = await dial(server[0])
    assert (link.reason, faults) == (reason, [])


@pytest.mark.parametrize(("owner", "name"), [(socket, "create_connection"), (tls, "TlsLayer"), (tls_layer, "role_of")])
async def test_a_fault_before_there_is_a_link_ends_the_dial(server, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, raising(PLANTED))
    link, faults = await dial(server[0])
    assert faults == [PLANTED] and link.reason == "this side has failed: KeyError('planted')"


@pytest.mark.parametrize("in_handshake", [False, True])
async def test_a_server_hands_on_its_fault(server, monkeypatch, in_handshake):
    port, faults = server
    if not in_handshake:
        monkeypatch.setattr(tls, "TlsLayer", raising(PLANTED))
    await dial(port)
    assert await faults.get().addTimeout(30, reactor) is PLANTED


def test_a_fault_in_a_redial_is_handed_on():
    clock, ended, faults = Clock(), [], []
    link = Link(clock, "controller", "", None, dialling=True, on_fault=faults.append)
    Redialler(clock, lambda: link, raising(PLANTED), ended.append).dial()
    assert ended == [link] and faults == [PLANTED]
