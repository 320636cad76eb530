"""The agent's Twisted shell: joins the core to links, timers and the runtime."""

import os
import resource
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakSet

from twisted.logger import LogEvent, Logger

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.core import AgentCore
from jobmesh.agent.core.model import ControllerSession, Family
from jobmesh.agent.resources import machine
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.runtime import ProcessRuntime
from jobmesh.agent.runtime.stray_processes import snapshot_processes
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Dismiss, Engage, Facts
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.net.link import Link, Listener
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.release import __version__
from jobmesh.protocols.system.startup import python_tag

STOP_SECONDS = 3.0  # for handing in results before an orderly exit
LANES_SHARE_OF_DESCRIPTORS = 0.75  # The rest is for links, spools and staging.
_log = Logger(namespace="jobmesh.agent")


def _token() -> str:
    return os.urandom(16).hex()


def stop_at_fault(error: Exception) -> None:
    """Tasks would wait for ever behind a healthy heartbeat. After the exit their keepers kill them, and they move."""
    _log.failure("The agent has failed, and stops")
    os._exit(1)


def stop_at_broken_invariant(event: LogEvent) -> None:
    """A log observer. Twisted logs what a timer, a reader or a callback raises, and would go on."""
    failure = event.get("log_failure") or event.get("failure")  # The reactor still logs through Twisted's old API.
    if failure is not None and failure.check(AssertionError):
        os._exit(1)


class Agent:
    def __init__(
        self,
        reactor: Reactor,
        fork_server: ForkServerHandle,
        *,
        name: str = "",
        slots: int | None = None,
        resources: Mapping[str, int] | None = None,
        groups: Sequence[str] = (),
        elastic: bool = False,
        lifetime: float | None = None,
    ) -> None:
        """An `elastic` agent was started by one controller, and has as many slots as that one says."""
        self.reactor, self.fork_server, self.elastic = reactor, fork_server, elastic
        self.stopping = False
        self.on_idle: Callable[[], object] | None = None  # See `when_idle`.
        self.on_session: Callable[[], object] = lambda: None
        gpus = machine.offered_gpus((resources or {}).get("gpus"))
        resources = {**({"gpus": len(gpus)} if gpus else {}), **(resources or {})}
        host = socket.gethostname()
        self.facts = Facts(
            name or host.partition(".")[0],
            _token(),
            slots or machine.usable_cpus(),
            machine.usable_memory(),
            tuple(resources.items()),
            python_tag(),
            host,
            os.getpid(),
            tuple(groups),
            snapshot=snapshot_processes(),
        )
        self._expiry = None if lifetime is None else reactor.seconds() + lifetime
        self._alarm, self._flusher = Alarm(reactor, self._flush), Alarm(reactor, self._flush)
        # The fork server has started, so tasks keep the user's own limit.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        descriptors = most * LANES_SHARE_OF_DESCRIPTORS
        self.capacity = Capacity(
            self.facts.slots, self.facts.memory, resources, gpus, descriptors, self._tell_of_ulimit
        )
        self.core = AgentCore(self.capacity, partial(ProcessRuntime, reactor, fork_server), _token, self._flusher.soon)
        self._told: WeakSet[ControllerSession] = WeakSet()

    def _tell_of_ulimit(self, family: Family, lanes: int) -> None:
        if family.session not in self._told:
            self._told.add(family.session)
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            text = f"{family.session.name} runs only {lanes} tasks at once: raise `ulimit -Hn` ({most}) there"
            self.core.supervisor.warn(family, text)

    def when_idle(self, callback: Callable[[], object]) -> None:
        """It is called whenever the agent is left with no session, unless the agent has such a callback already."""
        self.on_idle = self.on_idle or callback
        self._flusher.soon()

    def _flush(self) -> None:
        try:
            self.core.flush(self.reactor.seconds())
        except Exception as error:
            stop_at_fault(error)
        self._alarm.at(self.core.supervisor.wake_at)
        if self.on_idle and not self.core.sessions:
            self.on_idle()

    def new_link(self, *, dialling: bool = False) -> Link:
        last_word = _token().encode()

        def welcome(link: Link, role: str, greeting: object) -> Listener:
            if role != "controller":
                article = "an" if role == "agent" else "a"
                raise JobmeshError(f"it is an agent, and takes no orders from {article} {role}")
            if self.stopping:
                raise JobmeshError("it is stopping")
            return _ControllerLink(self, link, last_word)

        lifetime = None if self._expiry is None else self._expiry - self.reactor.seconds()
        facts = self.facts._replace(last_word=last_word, lifetime=lifetime, version=__version__, clock=time.time())
        return Link(self.reactor, "agent", facts, welcome, dialling=dialling, on_fault=stop_at_fault)

    def stop(self, stopped: Callable[[], object]) -> None:
        """Kills all tasks, and tells each controller so."""
        self.stopping = True

        def finish() -> None:
            self.on_idle = None
            if timer.active():
                timer.cancel()
            self._alarm.cancel()
            stopped()

        timer = self.reactor.callLater(STOP_SECONDS, finish)
        self.on_idle = finish
        self._flusher.soon()
        for session in self.core.sessions.values():
            self.core.end(session)


class _ControllerLink:
    def __init__(self, agent: Agent, link: Link, last_word: bytes) -> None:
        self._agent, self._link, self._last_word = agent, link, last_word
        self._session: ControllerSession | None = None
        agent.fork_server.add_link(last_word, link.descriptor)

    def _current(self) -> ControllerSession | None:
        """None once the session has closed, or has gone on to another link."""
        return self._session if self._session and self._session.peer is self._link else None

    def received(self, messages: list[Message]) -> None:
        agent = self._agent
        now = agent.reactor.seconds()
        for message in messages:
            if type(message) is Engage:
                if agent.elastic:
                    agent.core.resize(message.slots)
                self._session = agent.core.engage(self._link, message, now)
                agent.on_session()
                if agent.stopping:
                    agent.core.end(self._session)
                continue
            if type(message) is Dismiss:
                self._link.reason = message.reason or "its controller dismissed it"
                self._link.dismissed = not message.come_back
            if session := self._current():
                agent.core.received(session, message, now)
            elif type(message) is Dismiss:
                agent.on_session()
                self._link.close()

    def heartbeat(self) -> Message | None:
        session = self._current()
        return self._agent.core.beat(session, self._agent.reactor.seconds()) if session else None

    def lost(self, link: Link) -> None:
        self._agent.fork_server.remove_link(self._last_word)
        if session := self._current():
            self._agent.core.unlinked(session, not link.dropped, self._agent.reactor.seconds())
