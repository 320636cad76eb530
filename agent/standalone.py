"""An agent as a process of its own, without twistd."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.protocols.system.startup import import_twisted, restore_locale

if TYPE_CHECKING:
    from jobmesh.agent.daemon import Agent
    from jobmesh.protocols.net.link import Link

FIRST_LINK_SECONDS = 30.0


def leave() -> None:
    if "jobmesh.agent.staging.stage" in sys.modules:  # It must not leave users' files half cleaned up.
        from jobmesh.agent.staging.job_staging import threads

        threads.shutdown()
    os._exit(0)  # The keepers see to the tasks.


def start_agent(on_signal: Callable[[], object], **settings: object) -> "Agent":
    """Makes this process an agent. The caller runs its reactor, and `on_signal` is to stop it."""
    restore_locale()
    fork_server = ForkServerHandle()
    os.chdir("/")
    import_twisted()
    from twisted.logger import LogLevel, formatEventAsClassicLogText, globalLogBeginner

    from jobmesh.agent.daemon import Agent, stop_at_broken_invariant
    from jobmesh.protocols.net.reactors import private_reactor

    def log(event: dict[str, object]) -> None:
        if event["log_level"] in (LogLevel.error, LogLevel.critical):
            print(formatEventAsClassicLogText(event), file=sys.stderr, flush=True)

    globalLogBeginner.beginLoggingTo([log, stop_at_broken_invariant], redirectStandardIO=False)  # type: ignore[list-item]
    reactor = private_reactor()
    agent = Agent(reactor, fork_server, **settings)  # type: ignore[arg-type]
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: reactor.callFromThread(on_signal))
    return agent


def serve(
    listener: socket.socket,
    is_own: Callable[[socket.socket], bool],
    on_ready: Callable[[], object] = lambda: None,
    on_exit: Callable[[], object] = lambda: None,
) -> None:
    """Never returns. The process ends when it has nothing to hold for its controller.

    A connection may send `L`, and be the link. Or it may send `D` with the two descriptors that the link is to use:
    it is answered with one byte, and held open as long as that link.
    """

    def stopped() -> None:
        listener.close()
        on_exit()
        leave()

    agent = start_agent(lambda: agent.stop(stopped), elastic=True)
    from jobmesh.agent.daemon import stop_at_fault
    from jobmesh.protocols.net.sockets import Acceptor
    from jobmesh.protocols.net.transport import start_plain

    links: set[Link] = set()
    leave_when_idle = partial(agent.when_idle, stopped)

    def ended(link: "Link") -> None:
        links.remove(link)
        if not links:
            leave_when_idle()

    def accepted(connection: socket.socket) -> None:
        kind, descriptors = b"", list[int]()
        with suppress(OSError):  # If the descriptors came, their link will end by itself.
            if is_own(connection):
                connection.settimeout(1.0)  # The byte is sent along with the connection.
                kind, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
            if kind == b"D":
                connection.send(b"D")
        if kind not in (b"L", b"D"):
            connection.close()
            return
        link = agent.new_link()
        links.add(link)
        link.on_end += [lambda _: connection.close(), ended]
        start_plain(agent.reactor, link, *(descriptors or [connection.detach()]))

    agent.on_session = leave_when_idle
    agent.reactor.callLater(FIRST_LINK_SECONDS, leave_when_idle)
    Acceptor(agent.reactor, listener, accepted, stop_at_fault)
    on_ready()
    agent.reactor.run(installSignalHandlers=False)
