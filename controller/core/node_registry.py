"""The nodes: who is there, who has gone silent, and who is no longer expected.

A node's attempts may be replaced on two grounds alone. Either there is proof that they are dead, or
every lease that the node could hold has run out, so that its keepers have suspended them.
"""

from jobmesh.controller.core.agent_reports import AgentReports
from jobmesh.controller.core.leases import Leases
from jobmesh.controller.core.model import Departure, Node, NodeSource, Peer, Recalls
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.states import AWAY, FORGOTTEN, LOST, NODE_TRANSITIONS, SILENT, UP, NodeEvent
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message

MOST_ROUND_TRIP_SECONDS = 0.5  # a longer one was a stall
TICK_SECONDS = 1.0


class NodeRegistry:
    def __init__(
        self,
        scheduler: Scheduler,
        identity: str,
        standing: bool,
        open_ended: bool,
        max_nodes: int,
        node_timeout: float | None,
    ) -> None:
        self._scheduler, self._recorder = scheduler, scheduler.recorder
        self._identity, self._standing, self._max_nodes = identity, standing, max_nodes
        self.open_ended = open_ended  # nodes other than the listed ones may yet come
        self.leases = Leases(self._recorder, standing, node_timeout)
        self.reports = AgentReports(scheduler)
        self.sources: dict[str, NodeSource] = {}
        self.by_boot = scheduler.nodes_by_boot
        self.by_name: dict[str, Node] = {}
        self.drained: set[str] = set()
        self.changed = False  # in a way that may alter whether any node could run some task
        self.wake_at = 0.0
        self._tick_at: float | None = None

    def _move(self, node: Node, event: NodeEvent) -> None:
        """Every change of a node's state, with all that follows from it whatever its cause."""
        node.state = NODE_TRANSITIONS[node.state, event]
        self.changed = True
        if event == "reconcile":
            self._scheduler.placer.offer(node)
        elif event != "engage":
            self._scheduler.placer.reconsider(node)
            node.link.prepared.clear()
            node.link.report_to_confirm = 0
            recalls, node.recalls = node.recalls, Recalls()
            for answer in filter(None, [*recalls.asked.values(), *recalls.queued.values()]):
                answer(False)
        if event in ("expire", "die"):
            node.lease.grants.clear()
            if node.session:
                self._recorder.node_changed(node)

    # Sources.

    def add_source(self, source: NodeSource, name: str = "") -> None:
        """A `name` replaces the one that it would give its node."""
        source.name = name or source.name
        self.sources[source.spelling] = source
        self.changed = True
        if source.departing:
            source.departing = False
            for node in self._scheduler.nodes:
                if node.source is source and not node.dismissal:
                    self.drain(node.name, False)

    def remove_source(self, source: NodeSource) -> None:
        del self.sources[source.spelling]
        source.departing, source.parted = True, False
        self.changed = True

    def source_changed(self, source: NodeSource, status: str) -> None:
        """For a source that makes nodes: its status is new, or its `shortfall` may answer differently."""
        source.status = status
        self.changed = True

    def unreachable(self, source: NodeSource, reason: str) -> bool:
        """Returns whether that leaves no hope of any node, in which case it is for the caller to tell."""
        others = (other for other in self.sources.values() if other is not source)
        is_last_hope = not (source.greeted or source.departing or self.open_ended) and all(
            other.problem and not other.greeted for other in others
        )
        if reason != source.problem and not is_last_hope:
            self.changed = True
            if not (source.departing or (source.greeted and source.problem)):
                self._scheduler.notify(None, f"cannot reach {source.spelling}: {reason}")
        source.problem = reason
        return is_last_hope

    # Nodes that come.

    def greeted(self, peer: Peer, facts: m.Facts, source: NodeSource | None, now: float) -> Node:
        """Raises JobmeshError to refuse the agent."""
        name = source.name if source and source.name else facts.name
        if known := self.by_boot.get(facts.boot):
            known.heard = now
            if known.source is source:
                name = known.name
            elif known.peer is not None or known.name != name:
                raise JobmeshError(f"it is the node {known.name}, which is in the mesh already")
            if peer_before := known.peer:
                self.unlinked(known, "it has dialled again", dead=False)  # which may forget it
                peer_before.drop("it has dialled again")
        namesake = self.by_name.get(name)
        if namesake is not None and namesake.peer is not None:
            raise JobmeshError(f"a live node is named {name} already: give each agent a --name of its own")
        if namesake is None and len(self.by_name) >= self._max_nodes:
            self._make_room()
        node = self.by_boot.setdefault(facts.boot, Node(name, facts, source))
        node.describe(facts, source)
        node.slots = source.slots(facts.slots) if source else facts.slots
        if facts.lifetime is not None:
            node.ends_at = now + facts.lifetime
            self._scheduler.queue.tell_apart(["timeout"], self._scheduler.jobs.values())
        if namesake is None:
            node.first_slot = self._next_slot()
        elif namesake is not node:
            node.first_slot = namesake.first_slot if node.slots <= namesake.slots else self._next_slot()
            self._supersede(namesake, facts)
        if source is not None:
            source.greeted = True
            source.parted = source.answer_due = False
        node.departure = None
        node.removed, node.dismissal = False, ""
        node.draining = name in self.drained or (source is not None and source.departing)
        self.by_name[name] = node
        node.peer = peer
        self._engage(node, "engage")
        return node

    def _supersede(self, node: Node, successor: m.Facts) -> None:
        self.retire(node)
        if node.tasks and successor.shows_death_of(node.facts):
            self.unlinked(node, "its agent has died", dead=True)
            self._scheduler.notify(None, f"lost {node.name}: {node.problem}")
        else:
            self._review(node)

    def _make_room(self) -> None:
        gone = [node for node in self.by_name.values() if node.state is LOST and not (node.source or node.tasks)]
        if not gone:
            raise JobmeshError(f"the controller has {self._max_nodes} nodes, which is its limit")
        self._forget(min(gone, key=lambda node: node.heard))

    def _next_slot(self) -> int:
        return max((node.first_slot + node.slots for node in self.by_name.values()), default=0)

    def recount_slots(self) -> None:
        for node in self.by_name.values():
            if node.source and (slots := node.source.slots(node.facts.slots)) != node.slots:
                if slots > node.slots and node.first_slot + node.slots < self._next_slot():
                    node.first_slot = self._next_slot()
                node.slots = slots
                if node.up:
                    self._engage(node, "resize")

    def _engage(self, node: Node, event: NodeEvent) -> None:
        assert node.peer is not None
        self._move(node, event)
        reach = node.source.reach if node.source else "agent"
        node.peer.send(m.Engage(self._identity, self._standing, node.name, node.slots, node.first_slot, reach))

    def _reconcile(self, node: Node, inventory: m.Inventory, now: float) -> None:
        assert node.peer is not None
        jobs, kept = self._scheduler.jobs, self.reports.reconcile(node, inventory, now)
        self._move(node, "reconcile")
        node.session, node.problem = inventory.session, ""
        self._recorder.node_changed(node)
        node.peer.send(m.Resume(kept, inventory.stamp, self.leases.resume(node, inventory.stamp, now)))
        for key, task in node.tasks.items():
            if task.stop_request:
                node.peer.send(m.Stop([key], task.stop_request.grace))
        for job in inventory.jobs:
            if job in jobs:
                jobs[job].nodes.add(node)
            else:
                node.peer.send(m.Release(job, None))
        if node.announced_lost or (node.source and node.source.problem):
            self._scheduler.notify(None, f"{node.name} is up")
        if node.source:
            node.source.problem = ""
        node.announced_lost = False

    # Messages.

    def received(self, node: Node, message: Message, now: float) -> None:
        node.heard = now
        if type(message) is m.Beat:
            if node.state is UP:
                node.link.round_trip = min(message.round_trip, MOST_ROUND_TRIP_SECONDS)
                self.leases.answer_beat(node, message, now)
            elif node.state is SILENT:
                self._engage(node, "engage")
        elif type(message) is m.Inventory:
            self._reconcile(node, message, now)
        elif type(message) is m.Leaving:
            peer = node.peer
            assert peer is not None
            for task in filter(None, map(node.tasks.get, message.killed)):
                self.reports.started(node, [task], now)
            self.unlinked(node, node.dismissal or "its agent was stopped", dead=True, in_order=True)
            peer.drop("its agent was stopped")
        elif node.state is UP:
            self.reports.received(node, message, now)

    def heard_from(self, node: Node, when: float) -> None:
        """Any bytes count: on a link that has just slowed down, beats queue behind what was sent before."""
        if node.up:
            node.lease.deadline = max(node.lease.deadline, when + node.lease.patience - TICK_SECONDS)

    # Nodes that go.

    def drain(self, name: str, draining: bool) -> None:
        self.changed = True
        if draining:
            self.drained.add(name)
        else:
            self.drained.discard(name)
            self._scheduler.benching.pardon(name, self._scheduler.jobs.values())
        if node := self.by_name.get(name):
            self._scheduler.placer.set_draining(node, draining)
            if draining:
                node.recall(node.unstarted_tasks())

    def dismiss(self, node: Node, reason: str, come_back: bool) -> None:
        assert node.peer is not None
        node.dismissal = reason
        self._scheduler.placer.set_draining(node, True)
        node.peer.send(m.Dismiss(reason, come_back))

    def remove(self, name: str) -> None:
        """The user's word ends an extended lease, and the wait for a node that joined. The caller tells the node."""
        if node := self.by_name.get(name):
            if node.source is None and node.state is AWAY and not node.lease.extended:
                raise JobmeshError(f"{name} joined by itself, and cannot be told while its link is down: drain it")
            self._end_extension(node)
            if node.source is None:
                node.removed = True
                self._review(node)
        self.drained.discard(name)

    def retire(self, node: Node) -> None:
        """It is not expected back, and is forgotten once it holds nothing."""
        if not node.superseded:
            node.departure = Departure.SUPERSEDED
            self._recorder.node_changed(node)

    def unlinked(self, node: Node, reason: str, dead: bool, in_order: bool = False) -> None:
        """`dead` is for proof that none of the node's processes is left, and `in_order` for an agent that said so."""
        was_up = node.up
        node.peer, node.problem = None, reason
        self._move(node, "die" if dead else "unlink")
        if dead:
            self._settle_death(node, was_up, in_order)
        else:
            self.leases.link_closed(node)
        self.wake_at = min(self.wake_at, node.lease.deadline)
        self._review(node)

    def _settle_death(self, node: Node, was_up: bool, in_order: bool) -> None:
        if node.source is not None:
            node.source.parted = True
        self.leases.end_extension(node)
        if not node.superseded:
            node.departure = Departure.LEFT if in_order else None
        reason, started = f"{node.name} was lost ({node.problem})", len(node.running)
        if started:
            node.problem += f"; {started} of its tasks had started"
        for task in reversed(list(node.tasks.values())):
            # An agent that leaves in order has named all that it started.
            if in_order and was_up and not task.running:
                self._scheduler.take_back(task)
            else:
                self._scheduler.lose(task, reason, blame=not in_order)
        if self._scheduler.jobs and was_up and (started or not node.draining):
            self._scheduler.notify(None, f"lost {node.name}: {node.problem}")
        node.announced_lost = True

    def _review(self, node: Node) -> None:
        """Gives up on a node that will not return, and forgets it once it holds nothing."""
        if node.peer is not None or node.state is FORGOTTEN:
            return
        if node.expired and (node.superseded or node.removed):
            fate = "was replaced by a new one" if node.superseded else "was removed from the mesh"
            for task in list(node.tasks.values()):
                if node.removed or not task.family.movable:
                    self._scheduler.lose(task, f"the agent on {node.name} {fate}", blame=False)
        unwanted = node.superseded or (node.expired and not self._is_expected(node))
        if unwanted and not node.tasks:
            self._forget(node)

    def _is_expected(self, node: Node) -> bool:
        """Whether a node that is gone stays in the list. So does a group: the last of its nodes stands for it."""
        if node.source is not None:
            return self.sources.get(node.source.spelling) is node.source
        if node.removed:
            return False
        if not node.left:
            return True
        others = [other for other in self.by_name.values() if other is not node]
        return any(all(f"@{group}" not in other.labels for other in others) for group in node.groups)

    def _forget(self, node: Node) -> None:
        self._move(node, "forget")
        del self.by_boot[node.facts.boot]
        if self.by_name.get(node.name) is node:
            del self.by_name[node.name]
        self._recorder.node_removed(node)

    # Time.

    def tick(self, now: float) -> None:
        """Called at `wake_at`."""
        due = now if self._tick_at is None else self._tick_at
        whole_tick, stalled = now >= due, now - due > TICK_SECONDS / 2
        if whole_tick:
            due = now + TICK_SECONDS
            self._scheduler.benching.tell()
        self.wake_at = self._tick_at = due
        for node in list(self._scheduler.nodes):
            if (stalled or self._scheduler.pause) and not node.expired:
                # The silence was ours: its beats may be waiting to be read, or our `Engage` to be stored.
                node.lease.deadline = max(node.lease.deadline, now + self.leases.least_patience)
            self._check_lease(node, now)
            if whole_tick and node.up:
                self.reports.confirm(node)
                if not (node.link.progressed or stalled):
                    node.recall(self._scheduler.placer.stuck(node))
                node.link.progressed = False

    def _check_lease(self, node: Node, now: float) -> None:
        if self.leases.is_extension_over(node, self.by_name.get(node.name), now):
            self._end_extension(node)
        if node.expired:
            self._review(node)
        elif now < node.lease.deadline:
            self.wake_at = min(self.wake_at, node.lease.deadline)
        elif node.state is AWAY and node.source is not None and node.source.answer_due:
            pass  # If its keepers were killed too, nothing suspends its tasks. The new agent will end them.
        elif node.session:
            self._lose_patience(node)
        elif node.state is AWAY:
            self._move(node, "expire")

    def _lose_patience(self, node: Node) -> None:
        self._move(node, "expire")
        node.problem = node.problem or "it has gone silent"
        if node.tasks:
            node.announced_lost = True
            fate = "may move" if any(task.suspendable for task in node.tasks.values()) else "wait for it"
            silence = f"no word from {node.name} for {node.lease.patience:.0f} s ({node.problem})"
            self._scheduler.notify(None, f"{silence}: its tasks {fate}")
        self._displace_tasks(node)
        self._review(node)

    def _end_extension(self, node: Node) -> None:
        self.leases.end_extension(node)
        if node.expired:
            self._displace_tasks(node)

    def _displace_tasks(self, node: Node) -> None:
        for task in reversed(list(node.tasks.values())):
            self._scheduler.displace(task)
