"""`twistd controller`."""

from typing import ClassVar

from twisted.application.service import Service
from twisted.internet.defer import Deferred

from jobmesh.controller.standing import StandingController
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import CONTROLLER_PORT, home, parse_port
from jobmesh.protocols.quantities import parse_node_timeout
from jobmesh.protocols.system.twistd import PluginOptions, host_reactor, refuse


class Options(PluginOptions):
    plugin = "controller"
    examples = ("--listen tcp:7810", "-S :,agent://a --dashboard 7812")
    longdesc = "Keeps a queue in JOBMESH_HOME. Its nodes are those that are named, and those that join."
    optParameters: ClassVar = [
        ["listen", None, None, f"Take agents and clients over TLS, as in tcp:{CONTROLLER_PORT}."],
        ["dashboard", None, None, "Serve the dashboard on this port of 127.0.0.1; 0 picks a free one."],
        ["node-timeout", None, None, "The silence after which a node's tasks may move, as in 30 or 2m."],
    ]

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self["nodes"] = []

    def opt_nodes(self, value: str) -> None:
        """Nodes to use, separated by commas. May be repeated."""
        self["nodes"].append(value)

    opt_S = opt_nodes


class ControllerService(Service):
    def __init__(self, options: Options) -> None:
        self._reactor = host_reactor()
        timeout = parse_node_timeout(options["node-timeout"]) if options["node-timeout"] else None
        port = None if options["dashboard"] is None else parse_port(options["dashboard"])
        listen = options["listen"] or ""
        self._standing = StandingController(
            home(), {"nodes": options["nodes"], "listen": listen, "node_timeout": timeout, "dashboard": port}
        )
        self._standing.prepare_to_fork()

    def startService(self) -> None:
        try:
            self._standing.start(self._reactor, self._reactor.stop)
        except JobmeshError as error:
            refuse("controller", error)
        super().startService()  # type: ignore[no-untyped-call]

    def stopService(self) -> Deferred[None]:
        super().stopService()  # type: ignore[no-untyped-call]
        stopped: Deferred[None] = Deferred()
        self._standing.stop(lambda: stopped.callback(None))
        return stopped


def makeService(options: Options) -> ControllerService:
    try:
        return ControllerService(options)
    except JobmeshError as error:
        refuse("controller", error)
