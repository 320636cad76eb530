"""The controller's end of its links to agents: it passes their messages to the core, and the core's to them."""

import time
from collections.abc import Callable

from twisted.logger import Logger

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Node, NodeSource
from jobmesh.controller.core.wait_reasons import certificate_warning
from jobmesh.controller.nodes import outdated_agents
from jobmesh.controller.nodes.node_permissions import NodePermissions
from jobmesh.controller.nodes.orphan_reaper import OrphanReaper
from jobmesh.controller.storage.store import Store
from jobmesh.protocols.messages.agent_messages import Facts, Fetch, Prepare, Release, Stop, TimeLimit
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import STOP_GRACE_SECONDS, Profile
from jobmesh.protocols.net.link import PROTOCOL_VERSION, Link

_log = Logger(namespace="jobmesh.controller")


class AgentLinks:
    """What all the links share."""

    def __init__(
        self,
        core: ControllerCore,
        store: Store,
        now: Callable[[], float],
        orphan_reaper: OrphanReaper | None,
        on_node_used: Callable[[str, str], object] | None,
    ) -> None:
        self.core, self.store, self.now = core, store, now
        self.orphan_reaper, self.on_node_used = orphan_reaper, on_node_used
        self.unsent: dict[AgentLink, None] = {}

    def send_after_commit(self) -> None:
        """Called at the end of each turn. An agent hears of nothing that a crash could make the controller forget."""
        if not self.unsent:
            return
        batches = [peer.take() for peer in list(self.unsent)]
        self.unsent.clear()

        def send() -> None:
            for link, messages in batches:
                link.send(messages)

        self.store.after_commit(send)


class AgentLink:
    def __init__(self, links: AgentLinks, link: Link, facts: Facts, source: NodeSource | None) -> None:
        self._links, self._link, self._core = links, link, links.core
        self._messages: list[Message] = []
        self._is_outdated = link.version < PROTOCOL_VERSION
        if self._is_outdated:
            outdated_agents.check_greeting(self._core, facts)
        self.node: Node = self._core.greeted(self, facts, source, links.now())
        if self._is_outdated:
            outdated_agents.wind_down(self._core, self.node)
        self._permissions = NodePermissions(self.node)
        link.last_word = facts.last_word
        has_new_certificate = link.certified_until not in (None, self.node.certified_until)
        self._core.describe_link(self.node, facts.clock - time.time(), link.certified_until)
        if has_new_certificate and (warning := certificate_warning(self.node)):
            self._core.announce(warning)
        if source is None:
            link.silence_limit = 6  # The agent gives up first, and dials again.
        _log.info("Linked to {name}", name=self.node.name)

    def send(self, message: Message) -> None:
        if type(message) is Prepare:
            self._before_tasks(message)
        elif type(message) is Release and message.blob is None:
            self._permissions.release(message.job)
        elif type(message) is TimeLimit and self._is_outdated:
            message = Stop(message.tasks, STOP_GRACE_SECONDS)
        self._messages.append(message)
        self._links.unsent[self] = None

    def _before_tasks(self, prepare: Prepare) -> None:
        links, source = self._links, self.node.source
        if links.orphan_reaper and source and not Profile(*prepare.profile).movable:
            links.orphan_reaper.note(source)
        if links.on_node_used and source:
            links.on_node_used(source.spelling, source.reach)
        elif links.on_node_used:
            links.on_node_used(self.node.name, "joined")
        for fetch in self._permissions.admit(prepare):
            self._link.send_lazily(links.store.blob(*fetch))

    def take(self) -> tuple[Link, list[Message]]:
        if self.node.peer is self:
            self._core.confirm(self.node)
        messages, self._messages = self._messages, []
        return self._link, messages

    def send_ahead(self, message: Message) -> None:
        self._link.send_ahead(message)

    def drop(self, reason: str) -> None:
        self._link.drop(reason)

    def received(self, messages: list[Message]) -> None:
        links, node = self._links, self.node
        now = links.now()
        for message in messages:
            if node.peer is not self:
                return
            if not self._permissions.allows(message):
                continue
            if type(message) is not Fetch:
                self._core.received(node, message, now)
            elif message.job in self._core.jobs:
                self._link.send_lazily(links.store.blob(*message))

    def pulse(self) -> None:
        if self.node.peer is self:
            self._core.heard_from(self.node, self._link.heard_at)
            if self._is_outdated:
                outdated_agents.wind_down(self._core, self.node)

    def lost(self, link: Link) -> None:
        _log.info("Lost the link to {name}: {reason}", name=self.node.name, reason=link.reason)
        if self.node.peer is self:
            self._core.unlinked(self.node, link.reason, link.heard_last_word, self._links.now())
