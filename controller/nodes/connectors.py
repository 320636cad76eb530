"""The ways to reach an agent. Each entry of the node list has a connector, which keeps a link to it up."""

import contextlib
import hashlib
import os
import socket
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Family, NodeSource
from jobmesh.controller.nodes.local_agent import Child, start_agent, start_child
from jobmesh.controller.settings import LOCAL_NAME, NodeSpec, Settings, count_slots
from jobmesh.controller.storage.store import Store
from jobmesh.protocols.errors import JobmeshError, NoNodeReached, OnFault
from jobmesh.protocols.net.addresses import AGENT_PORT, connect_unix, home, parse_address
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.redial import Redialler
from jobmesh.protocols.net.transport import start_plain
from jobmesh.protocols.system.work_thread import NewThread

if TYPE_CHECKING:
    from jobmesh.protocols.net.credentials import Credentials
    from jobmesh.protocols.net.tls import Dialler

_T = TypeVar("_T")


@dataclass
class NodeContext:
    """What the node list, its connectors and the links to agents have of their controller."""

    reactor: Reactor
    settings: Settings
    home: str | None  # of a standing controller
    core: ControllerCore
    store: Store
    new_thread: NewThread
    new_link: Callable[[NodeSource, bool], Link]  # given the source, and whether this side dials
    give_up: Callable[[JobmeshError], object]
    on_fault: OnFault

    def __post_init__(self) -> None:
        self.thread = self.new_thread("connectors")  # for the brief things that may block, such as starting a process

    @cached_property
    def credentials(self) -> "Credentials":
        """Blocks the first time, which is when a listener or a connector is made."""
        from jobmesh.protocols.net.credentials import load

        return load(os.path.join(self.home or home(), "client.pem"), "client")

    @cached_property
    def dialler(self) -> "Dialler":
        from jobmesh.protocols.net.tls import Dialler

        return Dialler(self.reactor, self.credentials)


class Connector:
    owns_agent = True  # so that the agent has as many slots as the user asks for

    def __init__(
        self, context: NodeContext, spec: NodeSpec, name: str = "", shortfall: Callable[[Family], str] | None = None
    ) -> None:
        """May block, and any thread may call it. Raises JobmeshError if the node can never be reached."""
        self.context, self.spec = context, spec
        self.source = NodeSource(spec.spelling, spec.reach, name, spec.groups, self._count_slots, shortfall)
        self._restarts_agent = spec.reach in ("local", "ssh")
        context.core.expect_answer(self.source, self._restarts_agent)
        self.last_cause = ""  # as a code, why its last link ended
        new_link = partial(context.new_link, self.source, True)
        self._redialler = Redialler(context.reactor, new_link, self.connect, self._ended)

    def connect(self, link: Link) -> None:
        """Puts the link on a connection, or calls its `ended` with the reason."""
        raise NotImplementedError

    def wait_until_gone(self) -> None:
        """Called off the reactor's thread, after the controller has closed, to collect child processes."""

    def start(self) -> None:
        self._redialler.dial()

    def stop(self) -> None:
        self._redialler.stop()
        self.context.core.expect_answer(self.source, False)

    @property
    def is_stopped(self) -> bool:
        return self._redialler.stopped

    @property
    def nothing_listens(self) -> bool:
        return bool(self.source.problem) and self.last_cause == "connection refused"

    @property
    def key(self) -> str:
        """The same for each controller of this identity, which so finds what the last one has started."""
        return hashlib.sha256(os.fsencode(f"{self.context.settings.identity} {self.spec.spelling}")).hexdigest()

    def _prepare(self, link: Link, work: Callable[[], _T], then: Callable[[_T], object]) -> None:
        """For the part of `connect` that may block. If that fails, the link ends."""
        self.context.thread.run(work, then, lambda error: link.ended(str(error)))

    def _unreachable(self, reason: str) -> None:
        core = self.context.core
        if core.unreachable(self.source, reason):
            self.context.give_up(NoNodeReached({source.spelling: source.problem for source in core.sources.values()}))

    def _ended(self, link: Link) -> None:
        self.last_cause = link.cause
        if self.is_stopped:
            return
        if link.listener is not None:  # A link that the far side has closed may mean a killed agent.
            self.context.core.expect_answer(self.source, self._restarts_agent and not link.dropped)
        elif link.reason:
            self.context.core.expect_answer(self.source, False)
            self._unreachable(link.reason)

    def _count_slots(self, offered: int) -> int:
        slots = self.spec.slots or count_slots(self.context.settings.slots, offered)
        return slots if self.owns_agent else min(slots, offered)


class ChildConnector(Connector):
    """An agent on this machine that dies with the controller."""

    def __init__(self, context: NodeContext, spec: NodeSpec, started: Child | None) -> None:
        super().__init__(context, spec, spec.spelling.partition("://")[2] or LOCAL_NAME)
        self._started = started
        self._processes: list[subprocess.Popen[bytes]] = []

    def connect(self, link: Link) -> None:
        link.silence_limit = None  # Its link cannot be dialled again, and does not fail by itself.
        link.hello_limit = 120
        self._prepare(link, self._start_agent, partial(start_plain, self.context.reactor, link))

    def _start_agent(self) -> int:
        process, connection = self._started or start_child(self.context.settings.held_open)
        self._started = None
        self._processes = [process, *(earlier for earlier in self._processes if earlier.poll() is None)]
        return connection.detach()

    def wait_until_gone(self) -> None:
        for process in self._processes:
            process.kill()  # It has been dismissed, or does not answer. Its keepers see to any task.
            process.wait()


class DetachedConnector(Connector):
    """An agent on this machine that outlives a standing controller."""

    def __init__(self, context: NodeContext, spec: NodeSpec, folder: str) -> None:
        super().__init__(context, spec, LOCAL_NAME)
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self, link: Link) -> None:
        def reached(connection: socket.socket | None) -> None:
            if connection is None:
                link.ended()
            else:
                start_plain(self.context.reactor, link, connection.detach())

        link.silence_limit = None  # The agent takes a closed link for our end, and lets its tasks run on.
        self._prepare(link, self._reach_or_start, reached)

    def _reach_or_start(self) -> socket.socket | None:
        path, log_path = os.path.join(self._folder, "agent.sock"), os.path.join(self._folder, "agent.log")
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            connection = connect_unix(path)
            connection.sendall(b"L")
            return connection
        last = self._process
        if last is None or last.poll() is not None:
            with open(log_path, "ab") as log:
                self._process = start_agent(path, log=log)
            if last is not None and last.returncode > 0:
                raise JobmeshError(f"its agent failed: see {log_path}")
        return None

    def stop(self) -> None:
        super().stop()
        self.context.thread.do(self._kill_if_starting)

    def _kill_if_starting(self) -> None:
        if self._process is not None and not self.source.greeted:
            self._process.kill()  # It would wait for a controller in vain.


class AgentConnector(Connector):
    owns_agent = False

    def __init__(self, context: NodeContext, spec: NodeSpec) -> None:
        super().__init__(context, spec)
        self._address = parse_address(spec.spelling.removeprefix("agent://"), AGENT_PORT)
        self._dialler = context.dialler

    def connect(self, link: Link) -> None:
        self._dialler.dial(self._address, "agent", link)
