"""The controller's core as the rest of the controller sees it: commands, and queries that change nothing.

Jobs, tasks, nodes and sources may be read anywhere, and are changed only through here. Each command asks for the
`flush` that acts on it, so its caller has nothing to remember.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from jobmesh.controller.core import wait_reasons
from jobmesh.controller.core.fit import could_run, misfit
from jobmesh.controller.core.job_conditions import Conditions
from jobmesh.controller.core.model import NEVER, Family, Job, Node, NodeSource, Notify, Peer, Recorder, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import Line, Shape
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.wait_reasons import obstacle
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import STOP_GRACE_SECONDS, JobSpec, Profile


class ControllerCore:
    def __init__(
        self,
        recorder: Recorder,
        notify: Notify,
        identity: str,
        *,
        request_flush: Callable[[], object],
        on_finished: Callable[[Job], object],
        standing: bool,
        open_ended: bool = False,
        node_timeout: float | None = None,
    ) -> None:
        """`open_ended` means that nodes other than the listed ones may yet come, as they may if it is `standing`."""
        self._request_flush = request_flush
        self.scheduler = Scheduler(recorder, notify, on_finished)
        self.registry = NodeRegistry(self.scheduler, identity, standing, standing or open_ended, node_timeout)
        self.conditions = Conditions(self.scheduler)
        self._checked_version = self.scheduler.version
        self.jobs: Mapping[int, Job] = self.scheduler.jobs  # those that have not finished
        self.nodes: Collection[Node] = self.scheduler.nodes.keys()  # superseded ones too, while they may hold attempts
        self.nodes_by_name: Mapping[str, Node] = self.registry.by_name
        self.nodes_by_boot: Mapping[str, Node] = self.registry.by_boot
        self.sources: Mapping[str, NodeSource] = self.registry.sources  # by spelling
        self.drained: Collection[str] = self.registry.drained  # names

    # The end of a turn.

    @property
    def wake_at(self) -> float:
        """When `flush` must be called, if nothing else happens."""
        placing_at = NEVER if self.registry.back_pressured else self.scheduler.placer.wake_at
        return min(self.registry.wake_at, placing_at, self.conditions.wake_at)

    def flush(self, now: float) -> None:
        """Called once for all that a turn of the reactor has brought."""
        scheduler, registry = self.scheduler, self.registry
        if now >= registry.wake_at:
            registry.tick(now)
        self.conditions.tick(now)
        while True:
            if not registry.back_pressured:
                scheduler.place(now)
            self._look_for_obstacles()
            scheduler.publish_results()  # which may let jobs go that waited for these
            if registry.back_pressured or not (scheduler.queue.news or scheduler.placer.freed):
                return

    def publish_results(self) -> None:
        """Stands in for `flush` while the controller stops, when nothing more may start."""
        self.scheduler.publish_results()

    def set_pause(self, reason: str) -> None:
        """Says why nothing that is decided can leave the controller. An empty reason ends the pause."""
        self._request_flush()
        self.scheduler.pause = reason

    def set_back_pressure(self, is_on: bool) -> None:
        """While a client is behind with its output, agents keep theirs, and get no more tasks."""
        self._request_flush()
        self.registry.back_pressured = is_on
        for node in self.nodes:
            self.registry.confirm(node)

    # Jobs.

    def open_job(self, id: int, token: str, spec: JobSpec) -> Job:
        self._request_flush()
        return self.scheduler.open(id, token, spec)

    def edit_job(self, job: Job, edit: Message) -> None:
        self._request_flush()
        self.scheduler.apply(job, edit)
        if job.sealed and isinstance(edit, c.Add | c.AddArray):  # It was on its way when the job was cancelled.
            self.scheduler.cancel(job, None, 0.0, job.reason)

    def cut_short(self, job: Job, cause: str) -> None:
        """The job takes no more tasks. Those that it has run on, but it will not count as a success."""
        self._request_flush()
        self.scheduler.cut_short(job, cause)

    def cancel(self, job: Job, numbers: Sequence[int] | None, grace: float, reason: str) -> bool:
        """With no numbers, the whole job. Returns whether there was anything left to cancel."""
        self._request_flush()
        found = numbers is None or any(self.scheduler.find(job, number) for number in numbers)
        self.scheduler.cancel(job, numbers, grace, reason)
        return found

    def drop_waiting(self, job: Job, first: int, last: int) -> None:
        """Cancels the tasks from `first` to `last` that do not run, however many they are."""
        self.scheduler.drop_unexpanded(job, first, last)
        numbers = [number for number, task in job.tasks.items() if first <= number <= last and not task.running]
        self.cancel(job, numbers, STOP_GRACE_SECONDS, "")

    def withdraw(self, job: Job, numbers: Iterable[int], answer: Callable[[int, bool], None]) -> None:
        """Cancels each task only if it has never started. `answer` is told of each, perhaps after its node is asked."""
        self._request_flush()
        self.scheduler.withdraw(job, numbers, answer)

    def hold(self, job: Job, held: bool) -> None:
        self._request_flush()
        self.scheduler.hold(job, held)

    def set_limits(self, job: Job, at_once: int, per_node: int) -> None:
        self._request_flush()
        self.scheduler.set_limits(job, at_once, per_node)

    def signal(self, job: Job, numbers: Collection[int] | None, name: str, below: str) -> None:
        """With no numbers, all its tasks that run."""
        for node in job.nodes:
            for task in node.running:
                if task.family.job is job and (numbers is None or task.number in numbers):
                    self._send(node, m.Signal(job.id, task.number, name, below))

    def interrupt(self, job: Job, numbers: Iterable[int], after: float) -> None:
        """Has the tasks' running attempts time out once they have run so long, by their nodes' count."""
        for task in filter(None, map(job.tasks.get, numbers)):
            if task.node and task.running:
                self._send(task.node, m.TimeLimit([(job.id, task.number)], after))

    def relay_input(self, job: Job, piece: m.Input) -> None:
        task = job.tasks.get(piece.task)
        if task and task.node:
            self._send(task.node, piece)

    def release_blob(self, job: Job, blob: int) -> None:
        """Has the nodes delete their copies."""
        for node in job.nodes:
            self._send(node, m.Release(job.id, blob))

    def _send(self, node: Node, message: Message) -> None:
        self._request_flush()
        node.send_if_up(message)

    def forget_job(self, id: int) -> None:
        """For a finished job, on which no other may depend from now on."""
        self.conditions.finished.pop(id, None)

    # What links to agents report.

    def greeted(self, peer: Peer, facts: m.Facts, source: NodeSource | None, now: float) -> Node:
        """Raises JobmeshError to refuse the agent."""
        self._request_flush()
        return self.registry.greeted(peer, facts, source, now)

    def describe_link(self, node: Node, clock_offset: float, certified_until: float | None) -> None:
        """Keeps these for users to see. They decide nothing."""
        node.clock_offset = clock_offset
        node.certified_until = certified_until or node.certified_until

    def received(self, node: Node, message: Message, now: float) -> None:
        """Raises JobmeshError for a message that no agent sends."""
        self._request_flush()
        self.registry.received(node, message, now)

    def heard_from(self, node: Node, when: float) -> None:
        """Of any bytes. This only puts a deadline off, and so needs no flush."""
        self.registry.heard_from(node, when)

    def confirm(self, node: Node) -> None:
        """Called after a flush for each node that has messages to be sent, to add which of its reports are stored."""
        self.registry.confirm(node)

    def unlinked(self, node: Node, reason: str, dead: bool, now: float) -> None:
        """`dead` is for proof that none of the node's processes is left."""
        self._request_flush()
        self.registry.unlinked(node, reason, dead, now)

    # Nodes.

    def drain(self, name: str, draining: bool) -> None:
        self._request_flush()
        self.registry.drain(name, draining)

    def dismiss(self, node: Node, reason: str, come_back: bool = False) -> None:
        """Tells its agent to kill our tasks and end the session, unless it has been told or has no link."""
        if node.peer is not None and not node.dismissal:
            self._request_flush()
            self.registry.dismiss(node, reason, come_back)

    def wind_down(self, node: Node, reason: str) -> None:
        """The node gets no more tasks. If it is up and has none, it is dismissed, and may come back."""
        node.draining = True
        if node.up and not node.tasks:
            self.dismiss(node, reason, come_back=True)

    def remove_node(self, name: str) -> None:
        """The user's word that it is gone for good. Raises JobmeshError if it could not be told so."""
        self._request_flush()
        if node := self.nodes_by_name.get(name):
            self.registry.remove(node)
        self.registry.drained.discard(name)

    def retire(self, node: Node) -> None:
        """Its source knows that it will never be back, so it is forgotten once its patience has ended."""
        if not node.superseded:
            self._request_flush()
            node.superseded = True
            self.scheduler.recorder.node_changed(node)

    def extend_lease(self, node: Node, confirmed: Callable[[], object]) -> bool:
        """Lets the node's attempts run on without a controller. Returns whether `confirmed` is to be waited for."""
        if not node.up or self.registry.lifts.lifts_itself(node):
            return False
        self._request_flush()
        self.registry.lifts.lift(node, confirmed)
        return True

    def recount_slots(self) -> None:
        """Called when the sources' `slots` may answer differently."""
        self._request_flush()
        self.registry.recount_slots()

    # Sources of nodes.

    def add_source(self, source: NodeSource) -> None:
        self._request_flush()
        self.registry.add_source(source)

    def remove_source(self, source: NodeSource) -> None:
        self._request_flush()
        self.registry.remove_source(source)

    def unreachable(self, source: NodeSource, reason: str) -> bool:
        """Returns whether that leaves no hope of any node, in which case it is for the caller to tell."""
        self._request_flush()
        return self.registry.unreachable(source, reason)

    def expect_answer(self, source: NodeSource, is_due: bool) -> None:
        """Whether it is being dialled in a way that starts an agent if the last has died. The next tick acts on it."""
        source.answer_due = is_due

    def source_changed(self, source: NodeSource, status: str) -> None:
        """For a source that makes nodes: its status is new, or its `shortfall` may answer differently."""
        self._request_flush()
        self.registry.source_changed(source, status)

    def warn(self, source: NodeSource, warning: str) -> None:
        """Tells all clients, and later ones too."""
        source.warning = warning
        self.announce(warning)

    def announce(self, text: str) -> None:
        self.scheduler.notify(None, text)

    # Queries.

    @property
    def pause(self) -> str:
        return self.scheduler.pause

    def why(self, task: Task) -> str:
        """What the task waits for, in words. Empty if it simply runs."""
        return wait_reasons.why(self.scheduler, self.registry, task)

    def why_queued(self, family: Family) -> str:
        return wait_reasons.why_queued(self.scheduler, self.registry, family)

    def cause_of_wait(self, job: Job, has_queued_tasks: bool) -> str:
        """As a code: "journal", "hold", "conditions", "nodes", "limit", "counters" or none."""
        return wait_reasons.cause_of_wait(self.scheduler, self.registry, job, has_queued_tasks)

    def refusal(self, profile: Profile) -> str:
        """Why no node could ever run such a task. Empty if one could, or if one that has yet to be seen might."""
        nodes = self.nodes_by_name.values()
        unseen = set(self.sources.values()) - {node.source for node in nodes}
        return "" if unseen or not nodes else misfit(nodes, profile)

    def startable_tasks(self) -> Iterator[tuple[Family, int, bool]]:
        """Queued tasks that their jobs let start: a family, how many, and whether each needs a node to itself."""
        for shape in self.scheduler.queue.shapes.values():
            for line in shape.lines:
                family, job = line.family, line.family.job
                if job.held or job.awaits or line.head() is None:
                    continue
                count = len(line.tasks) + (len(family.unexpanded) if line.main and not family.array_held else 0)
                if job.spec.limit and not line.displaced:
                    count = min(count, job.spec.limit - job.active)
                yield family, count, line.alone

    def foremost_families(self) -> Iterator[Family]:
        """Of the queued families that ask the same of a node, the most urgent."""
        return (shape.first.family for shape in self.scheduler.queue.shapes.values())

    def awaits_placement(self, node: Node) -> bool:
        """Whether it has room that has not yet been offered to the queue."""
        return node.up and node in self.scheduler.placer.freed

    def validate(self) -> None:
        """Raises AssertionError unless its counts and indexes agree with its tasks."""
        from jobmesh.controller.core.invariants import validate

        validate(self.scheduler, self.registry)

    def _look_for_obstacles(self) -> None:
        scheduler, registry = self.scheduler, self.registry
        queue, suspects = scheduler.queue, dict[Shape, list[Line]]()
        arrivals, queue.arrivals = queue.arrivals, []
        if self._checked_version != scheduler.version:
            self._checked_version = scheduler.version
            suspects = {shape: list(shape.lines) for shape in queue.shapes.values()}
        else:
            for line in arrivals:
                if line.shape is not None:
                    suspects.setdefault(line.shape, []).append(line)
        for lines in suspects.values():
            if not obstacle(scheduler, registry, lines[0].family):
                continue
            for line in lines:
                if line.head() is None:
                    continue
                found = obstacle(scheduler, registry, line.family)
                if self._is_hopeless(line.family):
                    scheduler.fail_line(line, line.family.job.set_up_failure or found)
                else:
                    self._tell(line.family, found)

    def _is_hopeless(self, family: Family) -> bool:
        """Whether every node that there will ever be is known, and none can run these tasks."""
        job, nodes = family.job, self.registry.by_name.values()
        able = [node for node in nodes if could_run(node, family.profile)]
        sources = self.registry.sources.values()
        if not all(source.shortfall(family) if source.shortfall else source.greeted for source in sources):
            return False
        if able:
            return bool(job.set_up_failure) and all(node.name in job.benched for node in able)
        return not self.registry.open_ended

    def _tell(self, family: Family, found: str) -> None:
        registry, job = self.registry, family.job
        # A first connection or a redial is under way, and will have its own say if it fails.
        pending = any(
            not (source.problem or source.status or (source.greeted and not source.shortfall))
            for source in registry.sources.values()
            if not (source.shortfall and source.shortfall(family))
        ) or any(
            node.engaging or not (node.up or node.expired or (node.source and node.source.problem))
            for node in registry.by_name.values()
        )
        if found != job.notice and not pending:
            job.notice = found
            self.scheduler.notify(job, f"tasks are waiting: {found}")
