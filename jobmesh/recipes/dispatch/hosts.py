"""Turns the hosts that jobs name into nodes.

The nodes that the user named are one cluster. This machine and the hosts reached by ssh are another, so that
a recipe never adds nodes to a standing controller.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple

from jobmesh.controller.client.embed import parse_nodes
from jobmesh.protocols.errors import JobmeshError, NoNodeReached
from jobmesh.protocols.messages.tasks import Command

if TYPE_CHECKING:
    from jobmesh.frontend.futures.job import MeshJob
    from jobmesh.protocols.messages.views import NodeView

_THIS_MACHINE = ":"
_NOT_REACHED = ("connecting", "unreachable")


class MeshOptions(NamedTuple):
    nodes: Sequence[str] = ()
    controller: str = ""
    node_timeout: float | None = None
    setup: str = ""
    workdir: str | None = None
    requeue: bool = True
    dashboard: int | None = None  # its port


class Destination(NamedTuple):
    cluster: "MeshJob"
    node: str | None  # None for any
    slots: int  # the most that one job can have there; 0 if that is not known
    workdir: str | None


_Located = tuple[str | None, Destination | str]  # a host, with its destination or the reason why it has none


class Hosts:
    def __init__(self, options: MeshOptions, warn: Callable[..., object]) -> None:
        self.options, self._warn = options, warn
        self.all_local = False
        self._standing = bool(options.controller or (os.environ.get("JOBMESH_CONTROLLER") and not options.nodes))
        self._named: MeshJob | None = None  # the nodes of -S, or a standing controller
        self._direct: MeshJob | None = None  # this machine, and the hosts reached by ssh
        self._added: set[str] = set()
        parse_nodes(options.nodes)
        if self._standing and (options.nodes or options.node_timeout):
            option = "-S" if options.nodes else "--node-timeout"
            raise JobmeshError(f"a standing controller has its own nodes: give {option} to `jobmesh up`")

    def spelling(self, host: str | None) -> str:
        """How to reach a host that is none of the named nodes."""
        if host is None or host.lower() in ("localhost", "local", _THIS_MACHINE) or self.all_local:
            return _THIS_MACHINE
        return host

    def workdir(self, host: str | None) -> str | None:
        return self.options.workdir

    def locate(self, hosts: Collection[str | None]) -> Iterator[_Located]:
        """Yields each host as soon as its destination is known."""
        pending = dict.fromkeys(hosts)
        if self._standing or self.options.nodes:
            yield from self._find_among_named(pending)
        if pending:
            yield from self._reach(list(pending))

    def _named_cluster(self) -> "MeshJob":
        if self._named is None:
            self._named = self._open(self.options.controller if self._standing else None, self.options.nodes)
        return self._named

    def _open(self, controller: str | None, nodes: Sequence[str]) -> "MeshJob":
        from jobmesh.frontend.futures.job import MeshJob, MeshSettings
        from jobmesh.frontend.futures.options import word

        options = self.options
        port = None if self._named or self._direct else options.dashboard  # One port can show only the first cluster.
        return MeshJob(MeshSettings(controller, nodes, None, options.node_timeout, word(options.setup), port))

    def _find_among_named(self, pending: dict[str | None, None]) -> Iterator[_Located]:
        """Takes out of `pending` the hosts that it finds."""
        cluster = self._named_cluster()
        if None in pending:
            del pending[None]
            yield None, Destination(cluster, None, 0, self.workdir(None))
        while pending:
            nodes = cluster.nodes()
            named = _by_label([node for node in nodes if node["state"] not in _NOT_REACHED])
            if not self._standing and _THIS_MACHINE in named:
                named.setdefault("localhost", named[_THIS_MACHINE])
            for host in [host for host in pending if host and (host in named or host.lower() in named)]:
                node = named.get(host) or named[host.lower()]
                del pending[host]
                yield host, Destination(cluster, node["name"], node["slots"], self.workdir(host))
            for node in [node for node in nodes if node["state"] == "unreachable" and not _has_unknown_name(node)]:
                for host in [host for host in pending if host in (node["name"], node["address"])]:
                    del pending[host]
                    yield host, _unreachable(host, node["reason"])
            if here := [host for host in pending if self.spelling(host) == _THIS_MACHINE]:
                yield from self._reach(here)
                for reached in here:
                    del pending[reached]
            silent = [node["address"] for node in nodes if node["state"] in _NOT_REACHED and _has_unknown_name(node)]
            if self._standing or not silent or not pending:
                return
            self._warn("%s may be %s, so its jobs wait until that answers", next(iter(pending)), " or ".join(silent))
            _wait_for_any(cluster, silent)

    def _reach(self, hosts: list[str | None]) -> Iterator[_Located]:
        spellings: dict[str | None, str] = {}
        for host in hosts:
            if re.fullmatch(r"[\w.@:%+-]+", host or ":"):
                spellings[host] = self.spelling(host)
            else:
                yield host, f"{host!r} is neither a node nor a host's name"
        new = [spelling for spelling in dict.fromkeys(spellings.values()) if spelling not in self._added]
        if self._direct is None:
            if not new:
                return
            self._direct = self._open(None, new)
        elif new:
            self._direct.add_nodes(new)
        self._added.update(new)
        while spellings:
            try:
                nodes = {node["address"]: node for node in self._direct.nodes()}
            except JobmeshError as error:
                # A cluster ends if it reaches none of its nodes. Later jobs get a new one.
                self._direct.shutdown()
                self._direct, self._added = None, set()
                reasons = error.reasons if isinstance(error, NoNodeReached) else {}
                for host, spelling in spellings.items():
                    yield host, _unreachable(host, reasons.get(spelling, str(error)))
                return
            for host, spelling in list(spellings.items()):
                if (node := nodes[spelling])["state"] == "connecting":
                    continue
                del spellings[host]
                if node["state"] == "unreachable":
                    yield host, _unreachable(host, node["reason"])
                else:
                    yield host, Destination(self._direct, host and node["name"], node["slots"], self.workdir(host))

    def close(self) -> None:
        clusters = self._named, self._direct
        self._named, self._direct, self._added = None, None, set()
        for cluster in filter(None, clusters):
            cluster.shutdown()


def _unreachable(host: str | None, reason: str) -> str:
    return f"cannot reach {host or 'this machine'}: {reason}"


def _by_label(nodes: list["NodeView"]) -> dict[str, "NodeView"]:
    labels = {node["name"].lower(): node for node in nodes} | {node["address"]: node for node in nodes}
    return labels | {node["name"]: node for node in nodes}


def _has_unknown_name(node: "NodeView") -> bool:
    """Only an agent that we dial has a name that its address does not tell."""
    return node["address"].startswith("agent://")


def _wait_for_any(cluster: "MeshJob", addresses: list[str]) -> None:
    """A command for a node waits until that node is up, and says why meanwhile."""
    from jobmesh.frontend.futures.options import TaskOptions

    with cluster.group("wait for nodes") as group:
        probes = [group.spawn(Command([b"true"], cwd=b"~"), TaskOptions(nodes=(address,))) for address in addresses]
        try:
            done = futures.wait(probes, return_when=futures.FIRST_COMPLETED).done.pop().result()
        finally:
            for probe in probes:
                probe.kill()
    if not done.node:
        raise JobmeshError(done.reason)
