"""The controller's Twisted shell: joins the core to links, timers and a store."""

import os
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from twisted.logger import Logger

from jobmesh.controller.api.client_sessions import ClientSessions
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Node, Source
from jobmesh.controller.core.wait_reasons import certificate_warning
from jobmesh.controller.nodes import outdated_agents
from jobmesh.controller.nodes.connectors import Connector, make_connector
from jobmesh.controller.nodes.local_agent import Child
from jobmesh.controller.nodes.node_permissions import NodePermissions
from jobmesh.controller.nodes.orphan_reaper import OrphanReaper
from jobmesh.controller.nodes.removed_nodes import RemovedNodes
from jobmesh.controller.settings import MAX_NODES, NodeSpec, Settings
from jobmesh.controller.storage.store import Store, Transient
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Facts, Fetch, Prepare, Release, Stop, TimeLimit
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import STOP_GRACE_SECONDS, Profile
from jobmesh.protocols.net.addresses import home
from jobmesh.protocols.net.link import PROTOCOL_VERSION, Link, Listener
from jobmesh.protocols.net.reactors import Alarm, Reactor

if TYPE_CHECKING:
    from jobmesh.controller.dashboard import Dashboard
    from jobmesh.controller.storage.journal import Journal
    from jobmesh.protocols.net.credentials import Credentials
    from jobmesh.protocols.net.tls import Dialler

CLOSE_SECONDS = 2.0
LIFT_SECONDS = 5.0  # A lifted lease is confirmed by the node's next beat.
_log = Logger(namespace="jobmesh.controller")


class Controller:
    def __init__(
        self,
        reactor: Reactor,
        settings: Settings,
        journal: "Journal | None" = None,
        *,
        identity: str = "",
        home: str | None = None,
        store: Store | None = None,
    ) -> None:
        """A controller with a `home` is a standing one, and has a journal."""
        self.reactor, self.settings, self.journal, self.home = reactor, settings, journal, home
        self.store: Store = journal or store or Transient()
        self.dashboard: Dashboard | None = None
        self.identity = identity or os.urandom(16).hex()
        self.connectors: dict[str, Connector] = {}
        self.added_nodes: set[str] = set()  # by `jobmesh nodes add`, and so kept whatever -S says next time
        self.links: dict[Link, None] = {}
        self.closing = False
        self.on_failure: Callable[[str], object] = lambda reason: None  # nothing more will run
        self.on_stop_request: Callable[[bool], object] | None = None
        self.clients = ClientSessions(self)
        self.removed_nodes = RemovedNodes(self)
        self.core = ControllerCore(
            self.store,
            self.clients.notify,
            self.identity,
            standing=home is not None,
            node_timeout=settings.node_timeout,
        )
        self.core.open_ended |= settings.open_ended
        self.orphan_reaper = OrphanReaper(self.identity, settings.ssh)
        self.scheduler, self.registry = self.core.scheduler, self.core.registry
        self.scheduler.on_finished += [self.clients.finished, self.store.finished]
        self.after_flush: list[Callable[[], object]] = []
        self.unsent: dict[_AgentLink, None] = {}
        self._alarm, self._flusher = Alarm(reactor, self._flush), Alarm(reactor, self._flush)
        self._credentials: Credentials | None = None
        self._dialler: Dialler | None = None
        _make_room_for(MAX_NODES if home or settings.listen else len(settings.nodes))
        if journal is not None:
            journal.start(reactor, self.act, self.clients.tell_of_journal)

    def act(self) -> float:
        """Call this before the core. It returns the time, and has the core flushed at the end of the turn."""
        self._flusher.soon()
        return self.reactor.seconds()  # type: ignore[no-any-return]

    def _flush(self) -> None:
        try:
            if not self.closing:
                self.core.flush(self.reactor.seconds())
                if self.removed_nodes.connectors:
                    self.removed_nodes.review(self.reactor.seconds())
                self._alarm.at(self.core.wake_at)
            else:
                self.scheduler.publish_results()
            if self.unsent:
                batches = [peer.take() for peer in list(self.unsent)]
                self.unsent.clear()
                self.store.after_commit(lambda: _send_all(batches))
            self.store.commit()
            while self.after_flush:
                self.after_flush.pop(0)()
        except Exception as error:
            # Its state can no longer be trusted. The agents keep their attempts for the next controller.
            _log.failure("The controller has failed")
            self.on_failure(f"the controller has failed: {error!r}")

    # Nodes.

    def add_node(self, spec: NodeSpec, started: Child | None = None) -> Connector:
        """Raises JobmeshError if it can never be reached. The caller starts the connector."""
        return self._list(make_connector(self, spec, started))

    def _list(self, connector: Connector) -> Connector:
        self.connectors[connector.spec.spelling] = connector
        self.registry.sources[connector.spec.spelling] = connector.source
        self.scheduler.version += 1
        return connector

    def start_node(self, spec: NodeSpec) -> None:
        if connector := self.removed_nodes.recall(spec.spelling):
            self._list(connector)
            for node in self.scheduler.nodes:
                if node.source is connector.source and not node.dismissal:
                    self.registry.drain(node.name, False)
        elif spec.spelling not in self.connectors:
            self.add_node(spec).start()

    def remove_node(self, spelling: str, let_finish: bool = False) -> None:
        connector = self.connectors.pop(spelling)
        del self.registry.sources[spelling]
        self.removed_nodes.add(connector, let_finish)
        is_known = connector.source.greeted or any(node.source is connector.source for node in self.scheduler.nodes)
        if connector.source.shortfall is not None or not (is_known or let_finish):
            connector.stop()  # Dialling would only make new nodes.
        self.scheduler.version += 1

    def save_nodes(self) -> None:
        assert self.journal is not None
        entries = [(c.spec.text, spelling in self.added_nodes) for spelling, c in self.connectors.items()]
        self.journal.save_setting("nodes", entries)
        self.journal.save_setting("drained", sorted(self.registry.drained))

    def unreachable(self, source: Source, reason: str) -> None:
        self.act()
        sources = self.registry.sources.values()
        others_failed = all(other.problem and not other.greeted for other in sources if other is not source)
        if others_failed and not (source.greeted or source.departing or self.core.open_ended):
            source.problem = reason
            self.on_failure(
                "no node could be reached:" + "".join(f"\n  {other.spelling}: {other.problem}" for other in sources)
            )
        else:
            self.registry.unreachable(source, reason)

    def credentials(self) -> "Credentials":
        from jobmesh.protocols.net.credentials import load

        self._credentials = self._credentials or load(os.path.join(self.home or home(), "client.pem"), "client")
        return self._credentials

    def dialler(self) -> "Dialler":
        from jobmesh.protocols.net.tls import Dialler

        self._dialler = self._dialler or Dialler(self.reactor, self.credentials())
        return self._dialler

    def new_link(self, source: Source | None = None, *, dialling: bool = False) -> Link:
        def welcome(link: Link, role: str, greeting: Any) -> Listener:
            if self.closing:
                raise JobmeshError("the controller is stopping")
            listener: Listener
            if role == "agent":
                listener = _AgentLink(self, link, Facts(*greeting), source)
            elif role == "client" and not dialling:
                listener = self.clients.welcome(link)
            else:
                raise JobmeshError(f"it is a controller, and has no use for a {role}")
            self.links[link] = None
            link.on_end.append(self.links.pop)
            return listener

        return Link(self.reactor, "controller", self.identity, welcome, dialling=dialling)

    def close(self, closed: Callable[[], object], keep_work: bool = False) -> None:
        """Dismisses the agents. With `keep_work`, those that hold attempts run them on, for the next controller."""
        self.closing = True
        self._alarm.cancel()
        if self.dashboard is not None:
            self.dashboard.close()
        self.act()
        for connector in (*self.connectors.values(), *self.removed_nodes.connectors.values()):
            connector.stop()
        leaving: set[Link] = set()

        def left(link: Link) -> None:
            leaving.discard(link)
            if not leaving and timer.active():
                timer.reset(0)

        def hang_up() -> None:
            for link in list(self.links):
                link.close()
            self.orphan_reaper.close()
            closed()

        def after_last_commit() -> None:
            self.act()
            self.store.in_turn(hang_up)

        seconds = 0.0
        for link in self.links:
            if not isinstance(peer := link.listener, _AgentLink):
                continue
            if not (keep_work and peer.node.tasks):
                # A standing controller may be back, so an agent that joined it goes on dialling.
                self.registry.dismiss(peer.node, "the controller was stopped", come_back=self.home is not None)
                seconds = max(seconds, CLOSE_SECONDS)
            elif peer.node.up and not self.registry.lifts.lifts_itself(peer.node):
                self.registry.lifts.lift(peer.node, partial(left, link))
                seconds = LIFT_SECONDS
            else:
                continue
            leaving.add(link)
            link.on_end.append(left)
        timer: Any = self.reactor.callLater(seconds, after_last_commit)


def _make_room_for(nodes: int) -> None:
    """Raises the limit on descriptors no further than need be, since local tasks inherit it."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < (needed := 4 * nodes + 128):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if most < 0 else min(needed, most), most))


def _send_all(batches: list[tuple[Link, list[Message]]]) -> None:
    for link, messages in batches:
        link.send(messages)


class _AgentLink:
    def __init__(self, controller: Controller, link: Link, facts: Facts, source: Source | None) -> None:
        self._controller, self._link = controller, link
        self._messages: list[Message] = []
        self._is_outdated = link.version < PROTOCOL_VERSION
        if self._is_outdated:
            outdated_agents.check_greeting(controller.registry, facts)
        self.node: Node = controller.registry.greeted(self, facts, source, controller.act())
        self.node.draining |= self._is_outdated
        self._permissions = NodePermissions(self.node)
        link.last_word = facts.last_word
        self.node.clock_offset = facts.clock - time.time()
        if link.certified_until is not None and link.certified_until != self.node.certified_until:
            self.node.certified_until = link.certified_until
            if warning := certificate_warning(self.node):
                controller.clients.notify(None, warning)
        if source is None:
            link.silence_limit = 6  # The agent gives up first, and dials again.
        _log.info("Linked to {name}", name=self.node.name)

    def send(self, message: Message) -> None:
        if type(message) is Prepare:
            if self._controller.home is None and not Profile(*message.profile).movable:
                self._controller.orphan_reaper.note(self.node.source)
            if on_node_used := self._controller.settings.on_node_used:
                source = self.node.source
                on_node_used(*((source.spelling, source.reach) if source else (self.node.name, "joined")))
            for fetch in self._permissions.admit(message):
                self._link.send_lazily(self._controller.store.blob(*fetch))
        elif type(message) is Release and message.blob is None:
            self._permissions.release(message.job)
        if type(message) is TimeLimit and self._is_outdated:
            message = Stop(message.tasks, STOP_GRACE_SECONDS)
        self._messages.append(message)
        self._controller.unsent[self] = None

    def take(self) -> tuple[Link, list[Message]]:
        if self.node.peer is self:
            self._controller.registry.confirm(self.node)
        messages, self._messages = self._messages, []
        return self._link, messages

    def send_ahead(self, message: Message) -> None:
        self._link.send_ahead(message)

    def drop(self, reason: str) -> None:
        self._link.drop(reason)

    def received(self, messages: list[Message]) -> None:
        controller, node = self._controller, self.node
        now = controller.act()
        for message in messages:
            if node.peer is not self:
                return
            if not self._permissions.allows(message):
                continue
            if type(message) is not Fetch:
                controller.registry.received(node, message, now)
            elif message.job in controller.scheduler.jobs:
                self._link.send_lazily(controller.store.blob(*message))

    def pulse(self) -> None:
        if self.node.peer is self:
            self._controller.registry.heard_from(self.node, self._link.heard_at)
            if self._is_outdated:
                self._controller.act()
                outdated_agents.wind_down(self._controller.registry, self.node)

    def lost(self, link: Link) -> None:
        _log.info("Lost the link to {name}: {reason}", name=self.node.name, reason=link.reason)
        if self.node.peer is self:
            self._controller.registry.unlinked(self.node, link.reason, link.heard_last_word, self._controller.act())
