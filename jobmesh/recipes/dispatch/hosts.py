"""Turns the hosts that jobs name into nodes.

The nodes that the user named are one cluster. This machine and the hosts reached by ssh are another, so that
a recipe never adds nodes to a standing controller.
"""

import argparse
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple

from jobmesh.frontend.arguments import is_standing
from jobmesh.frontend.futures.options import TaskOptions, word
from jobmesh.protocols.errors import JobmeshError, NoNodeReached
from jobmesh.protocols.messages.tasks import Command
from jobmesh.protocols.messages.views import NodeView

if TYPE_CHECKING:
    from jobmesh.frontend.futures.job import MeshJob

_THIS_MACHINE = ":"
_NOT_REACHED = ("connecting", "unreachable")


class RecipeOptions(argparse.Namespace):
    """These values also stand in for an option that the recipe has taken over for an input of its own."""

    nodes: list[str] = []  # noqa: RUF012
    controller = ""
    node_timeout: float | None = None
    setup = ""
    workdir: str | None = None
    no_requeue = False
    dashboard: int | None = None  # its port
    debug = False


class Destination(NamedTuple):
    cluster: "MeshJob"
    node: str | None  # None for any
    slots: int  # the most that one job can have there; 0 if that is not known
    workdir: str | None


_Located = tuple[str | None, Destination | str]  # a host, with its destination or the reason why it has none


class Hosts:
    def __init__(self, options: RecipeOptions, warn: Callable[..., object], all_local: bool = False) -> None:
        self.options, self._warn, self._all_local = options, warn, all_local
        self._standing = is_standing(options)
        self._named: MeshJob | None = None  # the nodes of -S, or a standing controller
        self._direct: MeshJob | None = None  # this machine, and the hosts reached by ssh
        self._added: set[str] = set()

    def spelling(self, host: str | None) -> str:
        """How to reach a host that is none of the named nodes."""
        if host is None or host.lower() in ("localhost", "local", _THIS_MACHINE) or self._all_local:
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

    def _open(self, controller: str | None, nodes: Sequence[str]) -> "MeshJob":
        from jobmesh.frontend.futures.job import MeshJob, MeshSettings

        options = self.options
        port = None if self._named or self._direct else options.dashboard  # One port can show only the first cluster.
        return MeshJob(MeshSettings(controller, nodes, None, options.node_timeout, word(options.setup), port))

    def _destination(self, cluster: "MeshJob", host: str | None, node: NodeView) -> Destination | str:
        if node["state"] == "unreachable":
            return _unreachable(host, node["reason"])
        return Destination(cluster, host and node["name"], node["slots"], self.workdir(host))

    def _find_among_named(self, pending: dict[str | None, None]) -> Iterator[_Located]:
        """Takes out of `pending` the hosts that it finds."""
        if self._named is None:
            self._named = self._open(self.options.controller if self._standing else None, self.options.nodes)
        cluster = self._named
        if None in pending:
            del pending[None]
            yield None, Destination(cluster, None, 0, self.workdir(None))
        while pending:
            nodes = cluster.nodes()
            reached = _by_label([node for node in nodes if node["state"] not in _NOT_REACHED])
            if not self._standing and _THIS_MACHINE in reached:
                reached.setdefault("localhost", reached[_THIS_MACHINE])
            failed = [node for node in nodes if node["state"] == "unreachable" and not _has_unknown_name(node)]
            for host in list(filter(None, pending)):
                failures = (node for node in failed if host in (node["name"], node["address"]))
                if node := reached.get(host) or reached.get(host.lower()) or next(failures, None):
                    del pending[host]
                    yield host, self._destination(cluster, host, node)
            if here := [host for host in pending if self.spelling(host) == _THIS_MACHINE]:
                yield from self._reach(here)
                for local_host in here:
                    del pending[local_host]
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
                if nodes[spelling]["state"] != "connecting":
                    del spellings[host]
                    yield host, self._destination(self._direct, host, nodes[spelling])

    def close(self) -> None:
        clusters = self._named, self._direct
        self._named, self._direct, self._added = None, None, set()
        for cluster in filter(None, clusters):
            cluster.shutdown()


def _unreachable(host: str | None, reason: str) -> str:
    return f"cannot reach {host or 'this machine'}: {reason}"


def _by_label(nodes: list[NodeView]) -> dict[str, NodeView]:
    labels = {node["name"].lower(): node for node in nodes} | {node["address"]: node for node in nodes}
    return labels | {node["name"]: node for node in nodes}


def _has_unknown_name(node: NodeView) -> bool:
    """Only an agent that we dial has a name that its address does not tell."""
    return node["address"].startswith("agent://")


def _wait_for_any(cluster: "MeshJob", addresses: list[str]) -> None:
    """A command for a node waits until that node is up, and says why meanwhile."""
    with cluster.group("wait for nodes") as group:
        probes = [group.spawn(Command([b"true"], cwd=b"~"), TaskOptions(nodes=(address,))) for address in addresses]
        try:
            done = futures.wait(probes, return_when=futures.FIRST_COMPLETED).done.pop().result()
        finally:
            for probe in probes:
                probe.kill()
    if not done.node:
        raise JobmeshError(done.reason)
