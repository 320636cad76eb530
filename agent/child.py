"""An agent that a controller starts for itself, and that serves no other.

With no argument it talks on the socket that is its stdin, and dies with that socket. Given a path, it
outlives its links and takes new ones on the Unix socket there. A connection may send `D` with the two
descriptors that the link is to use, and is then held open as long as that link; or `L`, and be the link.
"""

import os
import signal
import socket
import sys
from typing import TYPE_CHECKING

from jobmesh.agent.nursery_handle import NurseryHandle
from jobmesh.protocols.addresses import listen_unix
from jobmesh.protocols.startup import import_twisted

if TYPE_CHECKING:
    from jobmesh.agent.daemon import Agent

FIRST_LINK_SECONDS = 30.0


def main() -> None:
    nursery = NurseryHandle()
    path = sys.argv[1] if len(sys.argv) > 1 else None
    listener = listen_unix(path) if path else None
    os.chdir("/")
    import_twisted()
    from twisted.logger import LogLevel, formatEventAsClassicLogText, globalLogBeginner

    from jobmesh.agent.daemon import Agent
    from jobmesh.protocols.reactors import private_reactor

    def log(event: dict[str, object]) -> None:
        if event["log_level"] in (LogLevel.error, LogLevel.critical):
            print(formatEventAsClassicLogText(event), file=sys.stderr, flush=True)

    globalLogBeginner.beginLoggingTo([log], redirectStandardIO=False)  # type: ignore[list-item]
    reactor = private_reactor()
    agent = Agent(reactor, nursery, elastic=True)

    def leave() -> None:
        if path:
            os.unlink(path)
        os._exit(0)  # The keepers see to the tasks.

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: reactor.callFromThread(agent.stop, leave))
    if listener is None:
        from jobmesh.protocols.wire import start_plain

        link = agent.new_link()
        link.on_end.append(lambda _: leave())
        start_plain(reactor, link, 0)
    else:
        _serve(agent, listener)

        def leave_when_idle() -> None:
            agent.on_idle = agent.on_idle or leave
            agent.act()

        agent.on_session = leave_when_idle
        reactor.callLater(FIRST_LINK_SECONDS, leave_when_idle)
    reactor.run(installSignalHandlers=False)


def _serve(agent: "Agent", listener: socket.socket) -> None:
    from jobmesh.protocols.sockets import Acceptor
    from jobmesh.protocols.wire import start_plain

    def accepted(connection: socket.socket) -> None:
        try:
            connection.settimeout(1.0)  # The byte is sent along with the connection, by a process of this user.
            kind, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
        except OSError:
            kind = b""
        link = agent.new_link()
        if kind == b"L":
            start_plain(agent.reactor, link, connection.detach())
        elif kind == b"D":
            link.on_end.append(lambda _: connection.close())
            start_plain(agent.reactor, link, *descriptors)
        else:
            connection.close()

    Acceptor(agent.reactor, listener, accepted)
