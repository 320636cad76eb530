"""The nodes: who is there, who has gone silent, and what each holds when it comes back.

A node's attempts may be replaced on two grounds alone. Either there is proof that they are dead, or
every lease that the node could hold has run out, so that its keepers have suspended them.
"""

from collections.abc import Callable, Sequence
from math import nextafter

from jobmesh.controller.core.lifted_leases import Lifts
from jobmesh.controller.core.model import ASSIGNED, NEVER, RUNNING, Job, Node, NodeSource, Peer, Task, labels_of
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.settings import MAX_NODES
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import LEAST_PATIENCE_SECONDS, MOST_PATIENCE_SECONDS
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, RAISED, Result

MOST_ROUND_TRIP_SECONDS = 0.5  # a longer one was a stall
TICK_SECONDS = 1.0


class NodeRegistry:
    def __init__(
        self, scheduler: Scheduler, identity: str, standing: bool, open_ended: bool, node_timeout: float | None
    ) -> None:
        self._scheduler, self._recorder = scheduler, scheduler.recorder
        self._identity, self._standing, self._node_timeout = identity, standing, node_timeout
        self.open_ended = open_ended  # nodes other than the listed ones may yet come
        self.lifts = Lifts(self._recorder, standing)
        self.sources: dict[str, NodeSource] = {}
        self.by_boot: dict[str, Node] = {}
        self.by_name: dict[str, Node] = {}
        self.drained: set[str] = set()
        self.back_pressured = False  # a client is behind with its output, so agents are to keep theirs
        self.wake_at = 0.0
        self._tick_at: float | None = None
        self._handlers: dict[type, Callable[..., None]] = {
            m.Report: self._report,
            m.Output: self._output,
            m.Consumed: self._relay,
            m.JobOutput: lambda node, message, now: self._relay(node, message._replace(node=node.name), now),
        }

    # Links.

    def greeted(self, peer: Peer, facts: m.Facts, source: NodeSource | None, now: float) -> Node:
        """Raises JobmeshError to refuse the agent."""
        name = source.name if source and source.name else facts.name
        node = self.by_boot.get(facts.boot)
        name = node.name if node is not None and node.source is source else name
        namesake = self.by_name.get(name)
        if node is not None:
            node.heard = now
        if node is not None and node.peer is not None:
            if node.source is not source:
                raise JobmeshError(f"it is the node {node.name}, which is in the mesh already")
            peer_before = node.peer
            self.unlinked(node, "it has dialled again", dead=False, now=now)
            peer_before.drop("it has dialled again")
            node = self.by_boot.get(facts.boot)
        if namesake is not None and namesake is not node and namesake.peer is not None:
            raise JobmeshError(f"a live node is named {name} already: give each agent a --name of its own")
        if namesake is None and len(self.by_name) >= MAX_NODES:
            self._make_room()
        if node is None:
            node = self.enrol(Node(name, facts, source))
        elif node.name != name:
            raise JobmeshError(f"it is the node {node.name}, which is in the mesh already")
        node.facts, node.source, node.resources = facts, source, dict(facts.resources)
        node.slots = source.slots(facts.slots) if source else facts.slots
        node.labels = labels_of(name, facts, source)
        if facts.lifetime is not None:
            node.ends_at = now + facts.lifetime
            self._scheduler.queue.tell_time_limits_apart(self._scheduler.jobs.values())
        if namesake is not None and namesake is not node and self.by_name.get(name) is namesake:
            node.first_slot = namesake.first_slot if node.slots <= namesake.slots else self._next_slot()
            self._supersede(namesake, facts, now)
        elif namesake is None:
            node.first_slot = self._next_slot()
        if source is not None:
            source.greeted, source.parted, source.answer_due = True, False, False
        node.superseded = node.left = node.removed = False
        node.dismissal = ""
        node.draining = name in self.drained or (source is not None and source.departing)
        self.by_name[name] = node
        node.peer = peer
        self._engage(node)
        self._scheduler.version += 1
        return node

    def _supersede(self, node: Node, successor: m.Facts, now: float) -> None:
        node.superseded = True
        self._recorder.node_changed(node)
        if node.tasks and successor.shows_death_of(node.facts):
            self.unlinked(node, "its agent has died", dead=True, now=now)
            self._scheduler.notify(None, f"lost {node.name}: {node.problem}")
        else:
            self._review(node)

    def enrol(self, node: Node) -> Node:
        self.by_boot[node.facts.boot] = node
        self._scheduler.nodes[node] = None
        return node

    def _make_room(self) -> None:
        gone = [node for node in self.by_name.values() if node.expired and not (node.source or node.peer or node.tasks)]
        if not gone:
            raise JobmeshError(f"the controller has {MAX_NODES} nodes, which is its limit")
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
                    self._take_down(node)
                    self._engage(node)

    def _engage(self, node: Node) -> None:
        assert node.peer is not None
        node.engaging = True
        reach = node.source.reach if node.source else "agent"
        node.peer.send(m.Engage(self._identity, self._standing, node.name, node.slots, node.first_slot, reach))

    def unlinked(self, node: Node, reason: str, dead: bool, now: float, blame: bool = True) -> None:
        """`dead` is for proof that none of the node's processes is left."""
        was_up = node.up
        node.peer, node.engaging, node.problem = None, False, reason
        self._take_down(node)
        if dead:
            if node.source is not None:
                node.source.parted = True
            self._expire(node)
            self.lifts.end(node)
            lost = len(node.running)
            node.left = not blame
            node.problem += f"; {lost} of its tasks had started" if lost else ""
            for task in reversed(list(node.tasks.values())):
                # An agent that leaves in order has named all that it started.
                if task.state is ASSIGNED and not blame and was_up:
                    self._scheduler.take_back(task)
                else:
                    self._scheduler.lose(task, f"{node.name} was lost ({reason})", blame)
            if self._scheduler.jobs and was_up and (lost or not node.draining):
                self._scheduler.notify(None, f"lost {node.name}: {node.problem}")
            node.announced_lost = True
        else:
            self.lifts.presume(node)
        self.wake_at = min(self.wake_at, node.deadline)
        self._review(node)

    def dismiss(self, node: Node, reason: str, come_back: bool = False) -> None:
        assert node.peer is not None
        node.dismissal, node.draining = reason, True
        node.peer.send(m.Dismiss(reason, come_back))

    def remove(self, node: Node) -> None:
        """The user's word ends a lifted lease, and the wait for a node that joined. It is for the caller to tell it."""
        if node.source is None and not (node.peer or node.expired or node.lifted):
            raise JobmeshError(f"{node.name} joined by itself, and cannot be told while its link is down: drain it")
        self._end_lift(node)
        if node.source is None:
            node.removed = True
            self._review(node)

    def add_source(self, source: NodeSource) -> None:
        self.sources[source.spelling] = source
        self._scheduler.version += 1
        if source.departing:
            source.departing = False
            for node in self._scheduler.nodes:
                if node.source is source and not node.dismissal:
                    self.drain(node.name, False)

    def remove_source(self, source: NodeSource) -> None:
        del self.sources[source.spelling]
        source.departing, source.parted = True, False
        self._scheduler.version += 1

    def source_changed(self, source: NodeSource, status: str) -> None:
        source.status = status
        self._scheduler.version += 1

    def unreachable(self, source: NodeSource, reason: str) -> bool:
        others_failed = all(
            other.problem and not other.greeted for other in self.sources.values() if other is not source
        )
        if others_failed and not (source.greeted or source.departing or self.open_ended):
            source.problem = reason
            return True
        if reason != source.problem and not (source.greeted and source.problem) and not source.departing:
            self._scheduler.notify(None, f"cannot reach {source.spelling}: {reason}")
        if reason != source.problem:
            source.problem = reason
            self._scheduler.version += 1
        return False

    def _take_down(self, node: Node) -> None:
        node.up = False
        node.known.clear()
        node.report_to_confirm = 0
        unanswered = [*(node.recalling or {}).values(), *node.to_recall.values()]
        node.recalling, node.to_recall = None, {}
        for answer in unanswered:
            if answer:
                answer(False)
        self._scheduler.placer.freed[node] = None
        self._scheduler.queue.news = True  # Tasks that preferred this node will now take another.
        self._scheduler.version += 1

    def _expire(self, node: Node) -> None:
        node.expired = True
        node.grants.clear()
        if node.session:
            self._recorder.node_changed(node)

    def _review(self, node: Node) -> None:
        """Gives up on a node that will not return, and forgets it once it holds nothing."""
        if node.peer is not None:
            return
        if node.expired and (node.superseded or node.removed):
            fate = "was replaced by a new one" if node.superseded else "was removed from the mesh"
            for task in list(node.tasks.values()):
                if node.removed or not task.family.movable:
                    self._scheduler.lose(task, f"the agent on {node.name} {fate}", blame=False)
        unwanted = node.superseded or (node.expired and not self._is_expected(node))
        if unwanted and not node.tasks and node in self._scheduler.nodes:
            self._forget(node)

    def _is_expected(self, node: Node) -> bool:
        """Whether a node that is gone stays in the list. So does a group: the last of its nodes stands for it."""
        if node.source is not None:
            return self.sources.get(node.source.spelling) is node.source
        if node.removed or not node.left:
            return not node.removed
        others = [other for other in self.by_name.values() if other is not node]
        return any(all(f"@{group}" not in other.labels for other in others) for group in node.groups)

    def _forget(self, node: Node) -> None:
        del self.by_boot[node.facts.boot], self._scheduler.nodes[node]
        if self.by_name.get(node.name) is node:
            del self.by_name[node.name]
        self._recorder.node_removed(node)
        self._scheduler.version += 1

    def _end_lift(self, node: Node) -> None:
        self.lifts.end(node)
        if node.expired:
            self._displace_tasks(node)

    def drain(self, name: str, draining: bool) -> None:
        (self.drained.add if draining else self.drained.discard)(name)
        if not draining:
            self._scheduler.unbench(name)
        if node := self.by_name.get(name):
            node.draining = draining
            self._scheduler.placer.freed[node] = None
            if draining:
                self._scheduler.recall(node, [task for task in node.tasks.values() if task.state is ASSIGNED])
        self._scheduler.queue.news = True
        self._scheduler.version += 1

    # Messages.

    def received(self, node: Node, message: Message, now: float) -> None:
        kind = type(message)
        node.heard = now
        if kind is m.Beat:
            self._beat(node, m.Beat(*message), now)
        elif kind is m.Holding:
            self._reconcile(node, m.Holding(*message), now)
        elif kind is m.Leaving:
            peer = node.peer
            for key in m.Leaving(*message).killed:
                if key in node.tasks:
                    self._started(node, [node.tasks[key]], now)
            self.unlinked(node, node.dismissal or "its agent was stopped", dead=True, now=now, blame=False)
            if peer is not None:
                peer.drop("its agent was stopped")
        elif node.up:
            self._handlers[kind](node, message, now)

    def heard_from(self, node: Node, when: float) -> None:
        """Of any bytes. On a link that has just slowed down, beats queue behind what was sent before."""
        if node.up:
            node.deadline = max(node.deadline, when + node.patience - TICK_SECONDS)

    def _beat(self, node: Node, beat: m.Beat, now: float) -> None:
        if node.up and node.lifted and self.lifts.answer(node, beat):
            return
        if node.up and node.peer:
            node.round_trip = min(beat.round_trip, MOST_ROUND_TRIP_SECONDS)
            node.grants = [grant for grant in node.grants if grant[0] >= beat.echoed]
            node.peer.send_ahead(m.Echo(beat.stamp, self._grant(node, beat.stamp, now)))
        elif not node.engaging:
            self._engage(node)

    def _grant(self, node: Node, stamp: float, now: float) -> float:
        oldest = next(iter(node.running), None)
        age = now - oldest.since if oldest else 0.0
        wanted = self._node_timeout or m.patience_for(age)
        # A restarted controller must wait as long as any lease may last, so none outgrows the journal.
        bound = wanted if wanted <= LEAST_PATIENCE_SECONDS else min(MOST_PATIENCE_SECONDS, wanted * 1.25)
        if wanted * 1.05 > node.recorded_patience < (self._node_timeout or bound):
            self._record(node, self._node_timeout or bound)
        node.patience = min(wanted, max(node.stored_patience, self._node_timeout or LEAST_PATIENCE_SECONDS))
        node.grants.append((stamp, now + node.patience))
        # The agent may still hold any lease that it has not reported as superseded.
        node.deadline = max(deadline for _, deadline in node.grants)
        if node.deadline == now + node.patience and node.recorded_patience > 2 * bound and len(node.grants) <= 2:
            node.stored_patience = bound
            self._record(node, bound)
        return node.patience

    def _record(self, node: Node, patience: float) -> None:
        def stored() -> None:
            node.stored_patience = min(patience, node.recorded_patience)

        node.recorded_patience = patience
        self._recorder.node_changed(node)
        self._recorder.after_commit(stored)

    def _reconcile(self, node: Node, holding: m.Holding, now: float) -> None:
        assert node.peer is not None
        scheduler = self._scheduler
        held = {(job, task): (attempt, age) for job, task, attempt, age in holding.attempts}
        kept, running = [], []
        for key, task in reversed(list(node.tasks.items())):
            attempt, age = held.get(key, (0, None))
            if attempt == task.attempt:
                task.line = None
                kept.append((*key, list((task.offsets or {}).items())))
                if age is not None:
                    running.append((now - age, task))
            elif holding.session == node.session and task.state is ASSIGNED and task.offsets is None:
                scheduler.take_back(task)
            else:
                scheduler.lose(task, f"{node.name} gave it up while the link was down", blame=False)
        for since, task in running:
            self._started(node, [task], since)
        node.running = dict.fromkeys(sorted(node.running, key=lambda task: task.since))
        node.session, node.resumed_at = holding.session, holding.stamp
        # It may hold any earlier lease until it reports the one that it is about to get.
        node.grants = [(nextafter(holding.stamp, -NEVER), node.deadline)]
        node.up, node.engaging, node.expired, node.problem = True, False, False, ""
        self._recorder.node_changed(node)
        node.peer.send(m.Resume(kept, holding.stamp, self._grant(node, holding.stamp, now)))
        for task in node.tasks.values():
            if task.verdict:
                node.peer.send(m.Stop([(task.family.job.id, task.number)], task.verdict[2]))
        for job in holding.jobs:
            if job in scheduler.jobs:
                scheduler.jobs[job].nodes.add(node)
            else:
                node.peer.send(m.Release(job, None))
        if node.announced_lost or (node.source and node.source.problem):
            scheduler.notify(None, f"{node.name} is up")
        if node.source:
            node.source.problem = ""
        node.announced_lost = False
        scheduler.placer.freed[node] = None
        scheduler.version += 1

    def _started(self, node: Node, tasks: list[Task], since: float) -> None:
        numbers: dict[Job, list[int]] = {}
        for task in tasks:
            if task.state is ASSIGNED:
                task.state, task.since = RUNNING, since
                node.running[task] = None
                numbers.setdefault(task.family.job, []).append(task.number)
        for job, started in numbers.items():
            self._recorder.publish(job, c.Started(job.id, node.name, started))

    def _output(self, node: Node, output: m.Output, now: float) -> None:
        task = node.tasks.get((output.job, output.task))
        if task is None or task.attempt != output.attempt or (task.verdict and task.verdict[0] == BROKEN):
            return
        offsets = task.offsets = task.offsets or {}
        if output.offset != offsets.get(output.stream, 0):
            raise JobmeshError(f"output of task {output.task} does not continue at the byte where it stopped")
        self._started(node, [task], now)
        node.confirm_soon = True
        try:
            self._recorder.publish(task.family.job, output)
            offsets[output.stream] = output.offset + len(output.data)
        except JobmeshError as error:
            task.verdict = None
            self._scheduler.stop([task], (BROKEN, str(error), 0.0))

    def _relay(self, node: Node, event: Message, now: float) -> None:
        if job := self._scheduler.jobs.get(event[0]):
            self._recorder.publish(job, event)

    def _report(self, node: Node, report: m.Report, now: float) -> None:
        scheduler, tasks = self._scheduler, node.tasks
        if report.started:
            known = [(tasks.get((job, number)), attempt) for job, number, attempt in report.started]
            self._started(node, [task for task, attempt in known if task and task.attempt == attempt], now)
        if report.ended:
            node.progressed = True
            name, wall = node.name, self._recorder.wall_time()
            for job, number, attempt, outcome, code, seconds, cpu, memory, reason, value in report.ended:
                task = tasks.get((job, number))
                if task is not None and task.attempt == attempt:
                    started = wall - (max(seconds, now - task.since) if task.state is RUNNING else seconds)
                    cause = ""
                    if outcome == RAISED:
                        outcome, cause = EXITED, RAISED
                    fields = number, outcome, code, name, attempt, started, seconds, cpu, memory, reason, value, cause
                    scheduler.attempt_ended(task, tuple.__new__(Result, fields))
        if report.returned is not None:
            self._returned(node, report.returned)
        node.report_to_confirm = report.number
        if node.confirm_soon or report.number % 64 == 0 or len(report.ended) > 256:
            self.confirm(node)

    def _returned(self, node: Node, returned: Sequence[m.AttemptKey]) -> None:
        asked, node.recalling = node.recalling or {}, None
        for job, number, attempt in reversed(returned):
            task = node.tasks.get((job, number))
            if task is not None and task.attempt == attempt and task.state is ASSIGNED:
                answer = asked.pop(task, None) or node.to_recall.pop(task, None)
                if answer:
                    task.verdict = task.verdict or (CANCELLED, "", 0.0)
                self._scheduler.take_back(task)
                if answer:
                    answer(True)
        for answer in asked.values():
            if answer:
                answer(False)
        self._scheduler.placer.freed[node] = None
        self._scheduler.recall(node, [])

    def confirm(self, node: Node) -> None:
        """Results alone are confirmed in passing, which spares the agent a wake-up for each."""
        if node.report_to_confirm and node.up and node.peer and not self.back_pressured:
            node.peer.send(m.Stored(node.report_to_confirm))
            node.report_to_confirm, node.confirm_soon = 0, False

    # Time.

    def tick(self, now: float) -> None:
        """Called at `wake_at`."""
        stalled = self._tick_at is not None and now - self._tick_at > TICK_SECONDS / 2
        whole_tick = self._tick_at is None or now >= self._tick_at
        if whole_tick:
            self._tick_at = now + TICK_SECONDS
            self._scheduler.tell_of_benchings()
        assert self._tick_at is not None
        self.wake_at = self._tick_at
        for node in list(self._scheduler.nodes):
            if (stalled or self._scheduler.pause) and not node.expired:
                # The silence was ours: its beats may be waiting to be read, or our `Engage` to be stored.
                node.deadline = max(node.deadline, now + (self._node_timeout or LEAST_PATIENCE_SECONDS))
            if node.lifted and self.lifts.is_over(node, self.by_name.get(node.name), now):
                self._end_lift(node)
            if node.expired:
                self._review(node)
            elif now < node.deadline:
                self.wake_at = min(self.wake_at, node.deadline)
            elif node.peer is None and node.source is not None and node.source.answer_due:
                pass  # If its keepers were killed too, nothing suspends its tasks. The new agent will end them.
            elif node.session:
                self._lose_patience(node)
            elif node.peer is None:
                self._expire(node)
            if whole_tick and node.up:
                self.confirm(node)
                if not (node.progressed or stalled):
                    self._scheduler.recall(node, self._scheduler.placer.stuck(node))
                node.progressed = False

    def _lose_patience(self, node: Node) -> None:
        self._take_down(node)
        self._expire(node)
        node.problem = node.problem or "it has gone silent"
        if node.tasks:
            node.announced_lost = True
            fate = "may move" if any(task.suspendable for task in node.tasks.values()) else "wait for it"
            silence = f"no word from {node.name} for {node.patience:.0f} s ({node.problem})"
            self._scheduler.notify(None, f"{silence}: its tasks {fate}")
        self._displace_tasks(node)
        self._review(node)

    def _displace_tasks(self, node: Node) -> None:
        for task in reversed(list(node.tasks.values())):
            self._scheduler.displace(task)
