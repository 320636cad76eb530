"""The ways to reach an agent. Each entry of the node list has a connector, which keeps a link to it up."""

import os
import subprocess
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Family, NodeSource
from jobmesh.controller.nodes.local_agent import Child, start_agent, start_child
from jobmesh.controller.settings import LOCAL_NAME, NodeSpec, Settings, count_slots
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import AGENT_PORT, connect_unix, parse_address
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.sockets import MAX_BACKOFF_SECONDS, Backoff
from jobmesh.protocols.net.transport import start_plain

if TYPE_CHECKING:
    from jobmesh.protocols.net.tls import Dialler


class ConnectorContext(Protocol):
    """What a connector needs of its controller."""

    reactor: Reactor
    settings: Settings
    home: str | None  # of a standing controller
    core: ControllerCore
    new_link: Callable[[NodeSource, bool], Link]  # given the source, and whether this side dials

    def unreachable(self, source: NodeSource, reason: str) -> None: ...

    def dialler(self) -> "Dialler": ...


class Connector:
    most_backoff = MAX_BACKOFF_SECONDS
    owns_agent = True  # so that the agent has as many slots as the user asks for

    def __init__(
        self,
        context: ConnectorContext,
        spec: NodeSpec,
        name: str = "",
        shortfall: Callable[[Family], str] | None = None,
    ) -> None:
        """Raises JobmeshError if the node can never be reached."""
        self.context, self.spec = context, spec
        self.source = NodeSource(spec.spelling, spec.reach, name, spec.groups, self._count_slots, shortfall)
        self._restarts_agent = spec.reach in ("local", "ssh")
        context.core.expect_answer(self.source, self._restarts_agent)
        self._backoff = Backoff(context.reactor, self.start, self.most_backoff)

    def connect(self, link: Link) -> None:
        """Puts the link on a connection, or sets its reason and calls its `ended`. May raise JobmeshError."""
        raise NotImplementedError

    def wait_until_gone(self) -> None:
        """Called off the reactor's thread, after the controller has closed, to collect child processes."""

    def start(self) -> None:
        link = self.context.new_link(self.source, True)
        link.on_end.append(self._ended)
        try:
            self.connect(link)
        except (JobmeshError, OSError) as error:
            link.reason = str(error)
            link.ended()

    def stop(self) -> None:
        self._backoff.stop()
        self.context.core.expect_answer(self.source, False)

    @property
    def is_stopped(self) -> bool:
        return self._backoff.stopped

    def _ended(self, link: Link) -> None:
        if not self._backoff.stopped:
            self._backoff.retry(link.listener is not None)
            if link.listener is not None:  # A link that the far side has closed may mean a killed agent.
                self.context.core.expect_answer(self.source, self._restarts_agent and not link.dropped)
            elif link.reason:
                self.context.core.expect_answer(self.source, False)
                self.context.unreachable(self.source, link.reason)

    def _count_slots(self, offered: int) -> int:
        slots = self.spec.slots or count_slots(self.context.settings.slots, offered)
        return slots if self.owns_agent else min(slots, offered)


class ChildConnector(Connector):
    """An agent on this machine that dies with the controller."""

    def __init__(self, context: ConnectorContext, spec: NodeSpec, started: Child | None) -> None:
        super().__init__(context, spec, spec.spelling.partition("://")[2] or LOCAL_NAME)
        self._started = started
        self._processes: list[subprocess.Popen[bytes]] = []

    def connect(self, link: Link) -> None:
        process, connection = self._started or start_child(self.context.settings.held_open)
        self._started = None
        self._processes = [process, *(earlier for earlier in self._processes if earlier.poll() is None)]
        link.silence_limit = None  # Its link cannot be dialled again, and does not fail by itself.
        link.hello_limit = 120
        start_plain(self.context.reactor, link, connection.detach())

    def wait_until_gone(self) -> None:
        for process in self._processes:
            process.kill()  # It has been dismissed, or does not answer. Its keepers see to any task.
            process.wait()


class DetachedConnector(Connector):
    """An agent on this machine that outlives a standing controller."""

    def __init__(self, context: ConnectorContext, spec: NodeSpec, folder: str) -> None:
        super().__init__(context, spec, LOCAL_NAME)
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self, link: Link) -> None:
        path = os.path.join(self._folder, "agent.sock")
        log_path = os.path.join(self._folder, "agent.log")
        try:
            connection = connect_unix(path)
            connection.sendall(b"L")
        except (FileNotFoundError, ConnectionError):
            if self._process is None or self._process.poll() is not None:
                if self._process is not None and self._process.returncode > 0:
                    link.reason = f"its agent failed: see {log_path}"
                with open(log_path, "ab") as log:
                    self._process = start_agent(path, log=log)
            link.ended()
        else:
            link.silence_limit = None  # The agent takes a closed link for our end, and lets its tasks run on.
            start_plain(self.context.reactor, link, connection.detach())

    def stop(self) -> None:
        super().stop()
        if self._process is not None and not self.source.greeted:
            self._process.kill()  # It is still starting, and would wait for a controller in vain.


class AgentConnector(Connector):
    owns_agent = False

    def __init__(self, context: ConnectorContext, spec: NodeSpec) -> None:
        super().__init__(context, spec)
        self._address = parse_address(spec.spelling.removeprefix("agent://"), AGENT_PORT)
        self._dialler = context.dialler()

    def connect(self, link: Link) -> None:
        self._dialler.dial(self._address, "agent", link)
