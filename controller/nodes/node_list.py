"""The nodes that the user has listed, each with its connector, and the changes that users make to that list."""

from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import NamedTuple

from jobmesh.controller.nodes.connectors import (
    AgentConnector,
    ChildConnector,
    Connector,
    DetachedConnector,
    NodeContext,
)
from jobmesh.controller.nodes.local_agent import Child
from jobmesh.controller.settings import LOCAL_NAME, NodeSpec, check_node_count, count_slots
from jobmesh.protocols.errors import JobmeshError, NotFound
from jobmesh.protocols.system.work_thread import Failed

GIVE_UP_SECONDS = 3600.0  # on a removed node that cannot be reached and holds no current attempt
_REMOVED = "it was removed from the mesh"


class _Removal(NamedTuple):
    let_finish: bool  # its running tasks
    give_up_at: float


def make_connector(context: NodeContext, spec: NodeSpec, started: Child | None = None) -> Connector:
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
    def __init__(self, context: NodeContext) -> None:
        self.context, self._core = context, context.core
        self.connectors: dict[str, Connector] = {}
        self.added: set[str] = set()  # by `jobmesh nodes add`, and so kept whatever -S says next time
        # Nodes that are no longer wanted are still dialled until they have been told so, or their tasks would linger.
        self.removed: dict[Connector, _Removal] = {}
        self._is_stopped = False

    # What users ask for.

    def add_nodes(self, specs: Sequence[NodeSpec], then: Callable[[], object], failed: Failed) -> None:
        spellings = {spec.spelling for spec in specs}

        def add_all(made: list[Connector]) -> None:
            for connector in made:
                if connector.spec.spelling in self.connectors:  # by another request, meanwhile
                    connector.stop()
                elif self._is_stopped:  # The next controller starts it.
                    self._list(connector).stop()
                else:
                    self._list(connector).start()
            self.added |= spellings
            self.save()
            then()

        for spec in specs:
            node = self._core.nodes_by_name.get(spec.spelling)
            is_new_login = spec.reach == "ssh" and spec.spelling not in self.connectors
            if is_new_login and node and node.up and (node.source is None or node.source.spelling in self.connectors):
                raise JobmeshError(f"{node.name} is in the mesh already; `jobmesh nodes resume` undoes a drain")
        check_node_count(len(spellings | self.connectors.keys()))
        for connector in list(self.removed):
            if connector.spec.spelling in spellings and not connector.is_stopped:
                del self.removed[connector]
                self._list(connector)
        new = [spec for spec in specs if spec.spelling not in self.connectors]
        self.context.thread.run(lambda: [make_connector(self.context, spec) for spec in new], add_all, failed)

    def remove_nodes(self, labels: Sequence[str]) -> None:
        """Their tasks move at once."""
        for name in [label if label in self.connectors else self._node_name(label) for label in labels]:
            node = self._core.nodes_by_name.get(name)
            spelling = node.source.spelling if node and node.source else name
            self._core.remove_node(name)
            if spelling in self.connectors:
                self.remove(spelling)
            elif node is not None:
                self._core.dismiss(node, _REMOVED)
        self.save()

    def drain_nodes(self, labels: Sequence[str], draining: bool) -> None:
        for name in [self._node_name(label) for label in labels]:
            self._core.drain(name, draining)
        self.save()

    def set_slots(self, rule: str) -> None:
        """Changes `Settings.slots`. Running tasks go on."""
        count_slots(rule, 1)
        self.context.settings = self.context.settings._replace(slots=rule)
        self._core.recount_slots()

    def certified_until(self) -> float | None:
        """When the controller's certificate expires, if it uses one."""
        dials = any(connector.spec.reach == "agent" for connector in self.connectors.values())
        if dials or self.context.settings.listen:
            return self.context.credentials.certificate.not_valid_after_utc.timestamp()
        return None

    def _node_name(self, label: str) -> str:
        for node in self._core.nodes_by_name.values():
            if label in node.labels and not label.startswith("@"):
                return node.name
        if label not in self._core.drained:
            raise NotFound(f"there is no node {label}; `jobmesh nodes` lists them")
        return label

    # Single entries.

    def add(self, spec: NodeSpec, started: Child | None = None) -> Connector:
        """For the start, since it blocks. Raises JobmeshError if it can never be reached. The caller starts it."""
        return self._list(make_connector(self.context, spec, started))

    def _list(self, connector: Connector) -> Connector:
        source, name = connector.source, ""
        if source.reach == "ssh" and not source.departing:  # A host that is listed in more than one way gets a number.
            taken = {LOCAL_NAME, *(other.name for other in self._core.sources.values())}
            names = chain([source.name], (f"{source.name}-{number}" for number in count(2)))
            name = next(name for name in names if name not in taken)
        self.connectors[source.spelling] = connector
        self._core.add_source(source, name)
        return connector

    def remove(self, spelling: str, let_finish: bool = False) -> None:
        connector = self.connectors.pop(spelling)
        source = connector.source
        self._core.remove_source(source)
        self.removed[connector] = _Removal(let_finish, self.context.reactor.seconds() + GIVE_UP_SECONDS)
        is_known = source.greeted or any(node.source is source for node in self._core.nodes)
        if source.shortfall is not None or not (is_known or let_finish):
            connector.stop()  # Dialling would only make new nodes.

    def dismiss_removed(self, now: float) -> None:
        for connector, (let_finish, give_up_at) in list(self.removed.items()):
            nodes = [node for node in self._core.nodes if node.source is connector.source]
            for node in nodes:
                if node.up and not (let_finish and node.tasks):
                    self._core.dismiss(node, _REMOVED)
            held = any(node.tasks or node.peer for node in nodes)
            if not held and (connector.source.parted or now >= give_up_at):
                connector.stop()
                del self.removed[connector]

    def save(self) -> None:
        entries = [(connector.spec.text, spelling in self.added) for spelling, connector in self.connectors.items()]
        self.context.store.save_setting("nodes", entries)
        self.context.store.save_setting("drained", sorted(self._core.drained))

    def stop(self) -> None:
        self._is_stopped = True
        for connector in (*self.connectors.values(), *self.removed):
            connector.stop()
