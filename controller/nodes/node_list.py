"""The nodes that the user has listed, each with its connector, and the changes that users make to that list."""

import os
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import TYPE_CHECKING

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import NodeSource
from jobmesh.controller.nodes import removed_nodes
from jobmesh.controller.nodes.connectors import (
    AgentConnector,
    ChildConnector,
    Connector,
    ConnectorContext,
    DetachedConnector,
)
from jobmesh.controller.nodes.local_agent import Child
from jobmesh.controller.settings import LOCAL_NAME, NodeSpec, Settings, check_node_count, count_slots
from jobmesh.controller.storage.store import Store
from jobmesh.controller.work_thread import Failed, NewThread
from jobmesh.protocols.errors import JobmeshError, NoNodeReached, NotFound
from jobmesh.protocols.net.addresses import home
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Reactor

if TYPE_CHECKING:
    from jobmesh.protocols.net.credentials import Credentials
    from jobmesh.protocols.net.tls import Dialler


def make_connector(context: ConnectorContext, spec: NodeSpec, started: Child | None = None) -> Connector:
    """The imports are late so that a mesh loads only the kinds of connector that it uses."""
    if spec.reach == "agent":
        return AgentConnector(context, spec)
    if spec.reach == "ssh":
        from jobmesh.controller.nodes.ssh.connector import SshConnector

        return SshConnector(context, spec)
    if spec.reach == "slurm":
        from jobmesh.controller.nodes.slurm.connector import SlurmConnector

        return SlurmConnector(context, spec)
    if context.home is None:
        return ChildConnector(context, spec, started)
    if spec.spelling != ":":
        raise JobmeshError(f"{spec.text}: a standing controller has one node on its own machine, `:`")
    return DetachedConnector(context, spec, context.home)


class NodeList:
    """It is its connectors' `ConnectorContext`."""

    def __init__(
        self,
        reactor: Reactor,
        settings: Settings,
        home: str | None,
        core: ControllerCore,
        store: Store,
        new_thread: NewThread,
        new_link: Callable[[NodeSource, bool], Link],
        give_up: Callable[[JobmeshError], object],
    ) -> None:
        self.reactor, self.settings, self.home, self.core = reactor, settings, home, core
        self.new_thread, self.new_link, self.thread = new_thread, new_link, new_thread("connectors")
        self._store, self._give_up = store, give_up
        self.connectors: dict[str, Connector] = {}
        self.added: set[str] = set()  # by `jobmesh nodes add`, and so kept whatever -S says next time
        self.removed = removed_nodes.RemovedNodes(core)
        self._credentials: Credentials | None = None
        self._dialler: Dialler | None = None

    # What users ask for.

    def add_nodes(self, specs: Sequence[NodeSpec], then: Callable[[], object], failed: Failed) -> None:
        def add_all(made: list[Connector]) -> None:
            for connector in made:
                spelling = connector.spec.spelling
                if spelling in self.connectors:  # by another request, meanwhile
                    connector.stop()
                else:
                    self._list_new(connector).start()
            self.added |= {spec.spelling for spec in specs}
            self.save()
            then()

        for spec in specs:
            node = self.core.nodes_by_name.get(spec.spelling)
            is_new_login = spec.reach == "ssh" and spec.spelling not in self.connectors
            if is_new_login and node and node.up and (node.source is None or node.source.spelling in self.connectors):
                raise JobmeshError(f"{node.name} is in the mesh already; `jobmesh nodes resume` undoes a drain")
        check_node_count(len({*self.connectors, *(spec.spelling for spec in specs)}))
        for spec in specs:
            if connector := self.removed.recall(spec.spelling):
                self._list(connector)
        new = [spec for spec in specs if spec.spelling not in self.connectors]
        self.thread.run(lambda: [make_connector(self, spec) for spec in new], add_all, failed)

    def remove_nodes(self, labels: Sequence[str]) -> None:
        """Their tasks move at once."""
        for name in [label if label in self.connectors else self._node_name(label) for label in labels]:
            node = self.core.nodes_by_name.get(name)
            spelling = node.source.spelling if node and node.source else name
            self.core.remove_node(name)
            if spelling in self.connectors:
                self.remove(spelling)
            elif node is not None:
                self.core.dismiss(node, removed_nodes.REASON)
        self.save()

    def drain_nodes(self, labels: Sequence[str], draining: bool) -> None:
        for name in [self._node_name(label) for label in labels]:
            self.core.drain(name, draining)
        self.save()

    def set_slots(self, rule: str) -> None:
        """Changes `Settings.slots`. Running tasks go on."""
        count_slots(rule, 1)
        self.settings = self.settings._replace(slots=rule)
        self.core.recount_slots()

    def certified_until(self) -> float | None:
        """When the controller's certificate expires, if it uses one."""
        if self.settings.listen or any(connector.spec.reach == "agent" for connector in self.connectors.values()):
            return self.credentials().certificate.not_valid_after_utc.timestamp()
        return None

    def _node_name(self, label: str) -> str:
        for node in self.core.nodes_by_name.values():
            if label in node.labels and not label.startswith("@"):
                return node.name
        if label not in self.core.drained:
            raise NotFound(f"there is no node {label}; `jobmesh nodes` lists them")
        return label

    # Single entries.

    def add(self, spec: NodeSpec, started: Child | None = None) -> Connector:
        """For the start, since it blocks. Raises JobmeshError if it can never be reached. The caller starts it."""
        return self._list_new(make_connector(self, spec, started))

    def _list_new(self, connector: Connector) -> Connector:
        source = connector.source
        if source.reach == "ssh":  # A host that is listed in more than one way gets a number.
            taken = {LOCAL_NAME, *(other.name for other in self.core.sources.values())}
            names = chain([source.name], (f"{source.name}-{number}" for number in count(2)))
            return self._list(connector, next(name for name in names if name not in taken))
        return self._list(connector)

    def _list(self, connector: Connector, name: str = "") -> Connector:
        self.connectors[connector.spec.spelling] = connector
        self.core.add_source(connector.source, name)
        return connector

    def remove(self, spelling: str, let_finish: bool = False) -> None:
        connector = self.connectors.pop(spelling)
        source = connector.source
        self.core.remove_source(source)
        self.removed.add(connector, let_finish, self.reactor.seconds())
        is_known = source.greeted or any(node.source is source for node in self.core.nodes)
        if source.shortfall is not None or not (is_known or let_finish):
            connector.stop()  # Dialling would only make new nodes.

    def save(self) -> None:
        entries = [(connector.spec.text, spelling in self.added) for spelling, connector in self.connectors.items()]
        self._store.save_setting("nodes", entries)
        self._store.save_setting("drained", sorted(self.core.drained))

    def stop(self) -> None:
        for connector in (*self.connectors.values(), *self.removed.connectors.values()):
            connector.stop()

    # What connectors ask for.

    def unreachable(self, source: NodeSource, reason: str) -> None:
        if self.core.unreachable(source, reason):
            self._give_up(NoNodeReached({other.spelling: other.problem for other in self.core.sources.values()}))

    def credentials(self) -> "Credentials":
        """Blocks the first time, which is when a listener or a connector is made."""
        from jobmesh.protocols.net.credentials import load

        self._credentials = self._credentials or load(os.path.join(self.home or home(), "client.pem"), "client")
        return self._credentials

    def dialler(self) -> "Dialler":
        from jobmesh.protocols.net.tls import Dialler

        self._dialler = self._dialler or Dialler(self.reactor, self.credentials())
        return self._dialler
