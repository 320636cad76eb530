"""The controller's end of its links to agents: it passes their messages to the core, and the core's to them."""

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import NoReturn

from twisted.logger import Logger

from jobmesh.controller.core.model import Node, NodeSource
from jobmesh.controller.nodes.blob_sender import BlobSender
from jobmesh.controller.nodes.certificates import certificate_warning
from jobmesh.controller.nodes.connectors import NodeContext
from jobmesh.controller.nodes.node_permissions import NodePermissions
from jobmesh.controller.nodes.orphan_reaper import OrphanReaper
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Beat, Facts, Fetch, Prepare, Release, Signal, Stop, TimeLimit
from jobmesh.protocols.messages.codec import BadMessage, Message
from jobmesh.protocols.messages.tasks import Profile
from jobmesh.protocols.net.link import PROTOCOL_VERSION, Link
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS
from jobmesh.protocols.system.signals import linux_number

_log = Logger(namespace="jobmesh.controller")


class AgentLinks:
    """What all the links share."""

    def __init__(self, context: NodeContext, request_flush: Callable[[], object]) -> None:
        settings = context.settings
        self.reactor, self.core, self.store = context.reactor, context.core, context.store
        self.unsent: dict[AgentLink, None] = {}
        self.blob_reader, self._note_thread = context.new_thread("blobs"), context.new_thread("notes")
        self.request_flush, self._on_node_used = request_flush, settings.on_node_used
        self._orphan_reaper = None if context.home else OrphanReaper(settings.identity, settings.ssh)
        self._noted: set[Hashable] = set()
        self._unwritten_notes = 0
        self._told_of_age: set[str] = set()  # agents, by boot

    def refuse_outdated(self, link: Link, facts: Facts) -> NoReturn:
        """An agent that has dialled logs the error. One that was dialled is told once, and not at each redial."""
        if link.dialling and facts.boot not in self._told_of_age:
            self._told_of_age.add(facts.boot)
            link.log_at_peer("this agent is too old for its controller: upgrade and restart it")
        raise JobmeshError(f"its agent, of jobmesh {facts.version}, is too old: upgrade and restart it")

    def note_use(self, node: Node, prepare: Prepare) -> None:
        """Whoever clears up after an embedded controller's death must know of a node before it has tasks."""
        source = node.source
        if self._orphan_reaper and source and not prepare.profile.movable:
            self._note_once(source, partial(self._orphan_reaper.note, source))
        if self._on_node_used:
            place = (source.spelling, source.reach) if source else (node.name, "joined")
            self._note_once(place, partial(self._on_node_used, *place))

    def _note_once(self, key: Hashable, write: Callable[[], object]) -> None:
        def written(_: object) -> None:
            self._unwritten_notes -= 1
            self.request_flush()

        if key not in self._noted:
            self._noted.add(key)
            self._unwritten_notes += 1
            self._note_thread.run(write, written)

    def close(self, closed: Callable[[], object]) -> None:
        if self._orphan_reaper and self._noted:
            self._note_thread.run(self._orphan_reaper.close, lambda _: closed())
        else:
            closed()
        self._note_thread.close()
        self.blob_reader.close()

    def send_after_commit(self) -> None:
        """Called at the end of each turn. An agent hears of nothing that a crash could make the controller forget."""
        if not self.unsent or self._unwritten_notes:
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
        self.send_ahead, self.drop = link.send_ahead, link.drop
        self._messages: list[Message] = []
        self._held: list[Message] = []  # received, and waiting until the store has looked for room for output
        self._blobs = BlobSender(link, links.blob_reader)
        # An agent from before an upgrade cannot read the tasks of today, but those that it holds must not be lost.
        self._is_outdated = link.version < PROTOCOL_VERSION
        known = self._core.nodes_by_boot.get(facts.boot)
        if self._is_outdated and (known is None or known.left):
            links.refuse_outdated(link, facts)
        self.node: Node = self._core.greeted(self, facts, source, links.reactor.seconds())
        self._wind_down_if_outdated()
        self._permissions = NodePermissions(self.node)
        link.last_word = facts.last_word
        has_new_certificate = link.certified_until not in (None, self.node.link.certified_until)
        clock_offset, unknown_fields = facts.clock - time.time(), link.peer.unknown_fields(Profile)
        self._core.describe_link(self.node, clock_offset, link.certified_until, unknown_fields)
        if has_new_certificate and (warning := certificate_warning(self.node)):
            self._core.announce(warning)
        if source is None:
            link.silence_limit = 6  # The agent gives up first, and dials again.
        _log.info("Linked to {name}", name=self.node.name)

    def send(self, message: Message) -> None:
        if type(message) is Prepare:
            self._links.note_use(self.node, message)
            for fetch in self._permissions.admit(message):
                self._blobs.send(self._links.store.blob(*fetch))
        elif type(message) is Release and message.blob is None:
            self._permissions.release(message.job)
        elif type(message) is TimeLimit and not self._link.peer.supports(TimeLimit):
            message = Stop(message.tasks, STOP_GRACE_SECONDS)
        elif type(message) is Signal and self._is_outdated and isinstance(message.name, str):
            message = message._replace(name=linux_number(message.name))
        self._messages.append(message)
        self._links.unsent[self] = None

    def take(self) -> tuple[Link, list[Message]]:
        if self.node.peer is self:
            self._core.confirm(self.node)
        messages, self._messages = self._messages, []
        return self._link, messages

    def received(self, messages: list[Message]) -> None:
        store, was_waiting = self._links.store, bool(self._held)
        if not (was_waiting or store.must_wait_for_room(messages)):
            self._serve(messages)
            return
        # Beats travel ahead of the stream, and must not wait for a disk.
        self._held += [message for message in messages if type(message) is not Beat]
        if not was_waiting:
            store.in_turn(partial(self._release, len(self._held)))
            self._links.request_flush()
        self._serve([message for message in messages if type(message) is Beat])

    def _release(self, count: int) -> None:
        """Serves so many of the held messages. The rest have come since, and may have to wait again."""
        held, self._held = self._held, []
        try:
            self._serve(held[:count])
            self.received(held[count:])
        except (BadMessage, JobmeshError) as error:
            self._link.refuse(str(error))

    def _serve(self, messages: list[Message]) -> None:
        links, node = self._links, self.node
        now = links.reactor.seconds()
        for message in messages:
            if node.peer is not self:
                return
            if not self._permissions.allows(message):
                continue
            if type(message) is not Fetch:
                self._core.received(node, message, now)
            elif message.job in self._core.jobs:
                self._blobs.send(links.store.blob(*message))

    def heartbeat(self) -> None:
        if self.node.peer is self:
            self._core.heard_from(self.node, self._link.heard_at)
            self._wind_down_if_outdated()

    def _wind_down_if_outdated(self) -> None:
        """An agent that the controller has started exits when dismissed, and is started anew."""
        if self._is_outdated:
            self._core.wind_down(self.node, "its agent was from before an upgrade")

    def lost(self, link: Link) -> None:
        _log.info("Lost the link to {name}: {reason}", name=self.node.name, reason=link.reason)
        self._release(len(self._held))  # An agent that has left will not send its last results again.
        if self.node.peer is self:
            self._core.unlinked(self.node, link.reason, link.heard_last_word)
