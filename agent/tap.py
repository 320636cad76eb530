"""`twistd agent`."""

import os
import socket
from functools import partial
from typing import ClassVar

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.logger import Logger, globalLogPublisher

from jobmesh.agent.daemon import Agent, stop_at_broken_invariant, stop_at_fault
from jobmesh.agent.pb.broker import AgentBroker
from jobmesh.agent.resources import machine
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net import credentials, tls
from jobmesh.protocols.net.addresses import (
    AGENT_PORT,
    CONTROLLER_PORT,
    Address,
    home,
    listen_tcp,
    parse_address,
    parse_listen,
)
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.redial import Redialler
from jobmesh.protocols.net.sockets import Acceptor
from jobmesh.protocols.net.tls_layer import Protocols
from jobmesh.protocols.quantities import parse_integer
from jobmesh.protocols.system import logind
from jobmesh.protocols.system.startup import restore_locale
from jobmesh.protocols.system.twistd import PluginOptions, host_reactor, refuse

PB_ALPN = b"jobmesh-pb"
_log = Logger(namespace="jobmesh.agent")


class Options(PluginOptions):
    plugin = "agent"
    examples = ("--slots 8 --resource gpus=2", "--join head:7810 --credentials agent.pem")
    longdesc = "Runs tasks on this machine for any controller that holds the mesh's client.pem."
    optParameters: ClassVar = [
        ["listen", None, None, f"Where to listen: tcp:PORT[:interface=ADDRESS]. [default: tcp:{AGENT_PORT}]"],
        ["join", None, None, f"Dial the controller at HOST[:{CONTROLLER_PORT}], and open no port."],
        ["slots", None, None, "How many CPUs to offer. [default: all that this process may use]"],
        ["name", None, None, "This node's name. [default: its short host name]"],
        ["credentials", None, None, "The mesh's agent.pem. [default: the one in JOBMESH_HOME]"],
    ]

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self["resource"], self["group"] = [], []

    def opt_resource(self, value: str) -> None:
        """Something that tasks may ask for, as NAME=COUNT. May be repeated."""
        self["resource"].append(value)

    def opt_group(self, value: str) -> None:
        """A group that this node belongs to. May be repeated."""
        self["group"].append(value)


def _count(text: str, option: str, least: int) -> int:
    return parse_integer(text, f"{option} needs a whole number of at least {least}, not {text!r}", least)


class AgentService(Service):
    def __init__(self, options: Options) -> None:
        self._reactor = host_reactor()
        name = options["name"] or ""
        if name.startswith("@") or not name.isprintable() or set(name) & set(" ,") or len(name) > 255:
            raise JobmeshError(f"--name {name!r} must be one word, with no comma and no leading @")
        slots = _count(options["slots"], "--slots", 1) if options["slots"] is not None else None
        pairs = [text.partition("=") for text in options["resource"]]
        resources = {key: _count(count, f"--resource {key}=COUNT", 0) for key, _, count in pairs}
        machine.offered_gpus(resources.get("gpus"))  # before twistd forks, in case it refuses
        self._new_agent = partial(Agent, name=name, slots=slots, resources=resources, groups=options["group"])
        self._credentials = credentials.load(options["credentials"] or os.path.join(home(), "agent.pem"), "agent")
        self._controller = parse_address(options["join"], CONTROLLER_PORT) if options["join"] else None
        self._listener: socket.socket | None = None
        # Bound before twistd forks, so that a port in use fails the command that the user typed.
        if options["listen"] or not self._controller:
            self._listener = listen_tcp(parse_listen(options["listen"] or str(AGENT_PORT)))
        self._acceptor: Acceptor | None = None
        self._redialler: Redialler | None = None
        logind.warn("this agent", "twistd agent ...")

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        restore_locale()
        self._reactor.callWhenRunning(globalLogPublisher.addObserver, stop_at_broken_invariant)  # behind the log's own
        self._agent = agent = self._new_agent(self._reactor, ForkServerHandle())
        if self._listener is not None:
            protocols: Protocols = {tls.AMP_ALPN: agent.new_link, PB_ALPN: partial(AgentBroker, agent)}
            self._acceptor = tls.serve(
                self._reactor, self._listener, self._credentials, ["client"], protocols, stop_at_fault
            )
            address = Address(*self._listener.getsockname()[:2])
            _log.info("{f.name} offers {f.slots} slots on {address}", f=agent.facts, address=str(address))
        if self._controller is not None:
            self._join(self._controller)

    def _join(self, controller: Address) -> None:
        dialler = tls.Dialler(self._reactor, self._credentials)
        last_reason = ""

        def ended(link: Link) -> None:
            nonlocal last_reason
            if link.reason != last_reason:
                _log.warn("No link to {controller}: {reason}", controller=str(controller), reason=link.reason)
            last_reason = link.reason
            if link.dismissed and not redialler.stopped:
                redialler.stop()
                if self._listener is None:
                    self._reactor.stop()

        new_link, connect = partial(self._agent.new_link, dialling=True), partial(dialler.dial, controller, "client")
        redialler = self._redialler = Redialler(self._reactor, new_link, connect, ended)
        _log.info("{f.name} offers {f.slots} slots to {controller}", f=self._agent.facts, controller=str(controller))
        redialler.dial()

    def stopService(self) -> Deferred[None]:
        super().stopService()  # type: ignore[no-untyped-call]
        if self._acceptor:
            self._acceptor.close()
        if self._redialler:
            self._redialler.stop()
        stopped: Deferred[None] = Deferred()
        self._agent.stop(lambda: stopped.callback(None))
        return stopped


def makeService(options: Options) -> AgentService:
    try:
        return AgentService(options)
    except JobmeshError as error:
        refuse("agent", error)
