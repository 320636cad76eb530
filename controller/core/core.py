"""The controller's core as the rest of the controller sees it: commands, and queries that change nothing.

Jobs, tasks, nodes and sources may be read anywhere, and are changed only through here. Each command asks for the
`flush` that acts on it, so its caller has nothing to remember.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from jobmesh.controller.core.fit import misfit
from jobmesh.controller.core.job_conditions import JobConditions
from jobmesh.controller.core.job_lifecycle import JobLifecycle
from jobmesh.controller.core.model import NEVER, Family, Job, Node, NodeSource, Notify, Peer, Recorder, Task
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.obstacles import Obstacles
from jobmesh.controller.core.recovery import Recovery
from jobmesh.controller.core.saved_state import JobSummary, SavedJob, SavedNode
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.wait_reasons import WaitReasons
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
        self._scheduler = Scheduler(recorder, notify)
        self._lifecycle = JobLifecycle(self._scheduler, on_finished)
        self._registry = NodeRegistry(self._scheduler, identity, standing, standing or open_ended, node_timeout)
        self._conditions = JobConditions(self._scheduler, self._lifecycle)
        self._obstacles = Obstacles(self._scheduler, self._registry)
        self._wait_reasons = WaitReasons(self._scheduler, self._obstacles, self._conditions, self._registry.by_name)
        self._recovery = Recovery(self._scheduler, self._lifecycle, self._registry, self._conditions)
        self.jobs: Mapping[int, Job] = self._scheduler.jobs  # those that have not finished
        self.nodes: Collection[Node] = self._scheduler.nodes.keys()  # superseded ones too, while they may hold attempts
        self.nodes_by_name: Mapping[str, Node] = self._registry.by_name
        self.nodes_by_boot: Mapping[str, Node] = self._registry.by_boot
        self.sources: Mapping[str, NodeSource] = self._registry.sources  # by spelling
        self.drained: Collection[str] = self._registry.drained  # names

    # The end of a turn.

    @property
    def wake_at(self) -> float:
        """When `flush` must be called, if nothing else happens."""
        placing_at = NEVER if self._registry.reports.back_pressured else self._scheduler.placer.wake_at
        return min(self._registry.wake_at, placing_at, self._conditions.wake_at)

    def flush(self, now: float) -> None:
        """Called once for all that a turn of the reactor has brought."""
        placer, registry = self._scheduler.placer, self._registry
        if now >= registry.wake_at:
            registry.tick(now)
        self._conditions.tick(now)
        while True:
            if not registry.reports.back_pressured:
                placer.place(now)
            self._obstacles.check()
            self._lifecycle.publish_results()  # which may unblock jobs that waited for these
            if registry.reports.back_pressured or not placer.has_work:
                return

    def publish_results(self) -> None:
        """Stands in for `flush` while the controller stops, when nothing more may start."""
        self._lifecycle.publish_results()

    def set_pause(self, reason: str) -> None:
        """Says why nothing that is decided can leave the controller. An empty reason ends the pause."""
        self._request_flush()
        self._scheduler.pause = reason

    def set_back_pressure(self, is_on: bool) -> None:
        """While a client is behind with its output, agents keep theirs, and get no more tasks."""
        self._request_flush()
        self._registry.reports.back_pressured = is_on
        for node in self.nodes:
            self._registry.reports.confirm(node)

    # Jobs.

    def open_job(self, id: int, token: str, spec: JobSpec) -> Job:
        self._request_flush()
        return self._lifecycle.open(id, token, spec)

    def edit_job(self, job: Job, edit: Message) -> None:
        self._request_flush()
        self._lifecycle.apply(job, edit)
        if job.sealed and isinstance(edit, c.Add | c.AddArray):  # It was on its way when the job was cancelled.
            self._lifecycle.cancel(job, None, 0.0, job.reason)

    def cut_short(self, job: Job, cause: str) -> None:
        """The job takes no more tasks. Those that it has run on, but it will not count as a success."""
        self._request_flush()
        self._lifecycle.cut_short(job, cause)

    def cancel(self, job: Job, numbers: Sequence[int] | None, grace: float, reason: str) -> bool:
        """With no numbers, the whole job. Returns whether there was anything left to cancel."""
        self._request_flush()
        found = numbers is None or any(self._lifecycle.find(job, number) for number in numbers)
        self._lifecycle.cancel(job, numbers, grace, reason)
        return found

    def drop_waiting(self, job: Job, first: int, last: int) -> None:
        """Cancels the tasks from `first` to `last` that do not run, however many they are."""
        self._lifecycle.drop_unexpanded(job, first, last)
        numbers = [number for number, task in job.tasks.items() if first <= number <= last and not task.running]
        self.cancel(job, numbers, STOP_GRACE_SECONDS, "")

    def withdraw(self, job: Job, numbers: Iterable[int], answer: Callable[[int, bool], None]) -> None:
        """Cancels each task only if it has never started. `answer` is told of each, perhaps after its node is asked."""
        self._request_flush()
        self._scheduler.withdraw(((number, self._lifecycle.find(job, number)) for number in numbers), answer)

    def hold(self, job: Job, held: bool) -> None:
        self._request_flush()
        self._lifecycle.hold(job, held)

    def set_limits(self, job: Job, at_once: int, per_node: int) -> None:
        self._request_flush()
        self._lifecycle.set_limits(job, at_once, per_node)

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
        self._request_flush()
        self._lifecycle.release(job, blob)

    def _send(self, node: Node, message: Message) -> None:
        self._request_flush()
        node.send_if_up(message)

    # What the journal has kept.

    def restore(self, nodes: Iterable[SavedNode], jobs: Iterable[SavedJob], now: float) -> None:
        """After a restart, once the sources have been added."""
        self._request_flush()
        for node in nodes:
            self._recovery.restore_node(node, now)
        for job in jobs:
            self._recovery.restore_job(job, now)

    def retry(self, saved: SavedJob, now: float) -> int:
        """Queues the tasks that failed, or were skipped for a failure. Returns how many, or raises JobmeshError."""
        self._request_flush()
        return self._recovery.retry(saved, now)

    def remember_finished(self, summaries: Iterable[JobSummary]) -> None:
        """For the conditions of a job that is about to be opened."""
        self._recovery.remember_finished(summaries)

    def forget_job(self, id: int) -> None:
        """For a finished job, on which no other may depend from now on."""
        self._conditions.finished.pop(id, None)

    # What links to agents report.

    def greeted(self, peer: Peer, facts: m.Facts, source: NodeSource | None, now: float) -> Node:
        """Raises JobmeshError to refuse the agent."""
        self._request_flush()
        return self._registry.greeted(peer, facts, source, now)

    def describe_link(
        self, node: Node, clock_offset: float, certified_until: float | None, unknown_fields: Sequence[str]
    ) -> None:
        """Called right after `greeted`. The first two are only for users to see."""
        node.link.unknown_fields = unknown_fields
        node.link.clock_offset = clock_offset
        node.link.certified_until = certified_until or node.link.certified_until

    def received(self, node: Node, message: Message, now: float) -> None:
        """Raises JobmeshError for a message that no agent sends."""
        self._request_flush()
        self._registry.received(node, message, now)

    def heard_from(self, node: Node, when: float) -> None:
        """Of any bytes. This only puts a deadline off, and so needs no flush."""
        self._registry.heard_from(node, when)

    def confirm(self, node: Node) -> None:
        """Called after a flush for each node that has messages to be sent, to add which of its reports are stored."""
        self._registry.reports.confirm(node)

    def unlinked(self, node: Node, reason: str, dead: bool) -> None:
        """`dead` is for proof that none of the node's processes is left."""
        self._request_flush()
        self._registry.unlinked(node, reason, dead)

    # Nodes.

    def drain(self, name: str, draining: bool) -> None:
        self._request_flush()
        self._registry.drain(name, draining)

    def dismiss(self, node: Node, reason: str, come_back: bool = False) -> None:
        """Tells its agent to kill our tasks and end the session, unless it has been told or has no link."""
        if node.peer is not None and not node.dismissal:
            self._request_flush()
            self._registry.dismiss(node, reason, come_back)

    def wind_down(self, node: Node, reason: str) -> None:
        """The node gets no more tasks. If it is up and has none, it is dismissed, and may come back."""
        if not node.draining:
            self._request_flush()
            self._scheduler.placer.set_draining(node, True)
        if node.up and not node.tasks:
            self.dismiss(node, reason, come_back=True)

    def remove_node(self, name: str) -> None:
        """The user's word that it is gone for good. Raises JobmeshError if it could not be told so."""
        self._request_flush()
        if node := self.nodes_by_name.get(name):
            self._registry.remove(node)
        self._registry.drained.discard(name)

    def retire(self, node: Node) -> None:
        """Its source knows that it will never be back, so it is forgotten once its patience has ended."""
        if not node.superseded:
            self._request_flush()
            self._registry.retire(node)

    def extend_lease(self, node: Node, confirmed: Callable[[], object]) -> bool:
        """Lets the node's attempts run on without a controller. Returns whether `confirmed` is to be waited for."""
        if not node.up or self._registry.leases.extends_itself(node):
            return False
        self._request_flush()
        self._registry.leases.extend(node, confirmed)
        return True

    def recount_slots(self) -> None:
        """Called when the sources' `slots` may answer differently."""
        self._request_flush()
        self._registry.recount_slots()

    # Sources of nodes.

    def add_source(self, source: NodeSource, name: str = "") -> None:
        """A `name` replaces the one that it would give its node."""
        self._request_flush()
        source.name = name or source.name
        self._registry.add_source(source)

    def remove_source(self, source: NodeSource) -> None:
        self._request_flush()
        self._registry.remove_source(source)

    def unreachable(self, source: NodeSource, reason: str) -> bool:
        """Returns whether that leaves no hope of any node, in which case it is for the caller to tell."""
        self._request_flush()
        return self._registry.unreachable(source, reason)

    def expect_answer(self, source: NodeSource, is_due: bool) -> None:
        """Whether it is being dialled in a way that starts an agent if the last has died. The next tick acts on it."""
        source.answer_due = is_due

    def source_changed(self, source: NodeSource, status: str) -> None:
        """For a source that makes nodes: its status is new, or its `shortfall` may answer differently."""
        self._request_flush()
        self._registry.source_changed(source, status)

    def warn(self, source: NodeSource, warning: str) -> None:
        """Tells all clients, and later ones too."""
        source.warning = warning
        self.announce(warning)

    def announce(self, text: str) -> None:
        self._scheduler.notify(None, text)

    # Queries.

    @property
    def pause(self) -> str:
        return self._scheduler.pause

    def why(self, task: Task) -> str:
        """What the task waits for, in words. Empty if it simply runs."""
        return self._wait_reasons.of_task(task)

    def why_queued(self, family: Family) -> str:
        return self._wait_reasons.of_queued(family)

    def cause_of_wait(self, job: Job, has_queued_tasks: bool) -> str:
        """As a code: "journal", "hold", "conditions", "nodes", "limit", "counters" or none."""
        return self._wait_reasons.code(job, has_queued_tasks)

    def refusal(self, profile: Profile) -> str:
        """Why no node could ever run such a task. Empty if one could, or if one that has yet to be seen might."""
        nodes = self.nodes_by_name.values()
        unseen = set(self.sources.values()) - {node.source for node in nodes}
        return "" if unseen or not nodes else misfit(nodes, profile)

    def startable_tasks(self) -> Iterator[tuple[Family, int, bool]]:
        """Queued tasks that their jobs let start: a family, how many, and whether each needs a node to itself."""
        for demand in self._scheduler.queue.demands.values():
            for bucket in demand.buckets:
                family, job = bucket.family, bucket.family.job
                if job.held or job.blocked or bucket.head() is None:
                    continue
                count = len(bucket.tasks) + (len(family.unexpanded) if bucket.has_array else 0)
                if job.spec.limit and not bucket.displaced:
                    count = min(count, job.spec.limit - job.active)
                yield family, count, bucket.alone

    def foremost_families(self) -> Iterator[Family]:
        """Of the queued families that ask the same of a node, the most urgent."""
        return (demand.first.family for demand in self._scheduler.queue.demands.values())

    def awaits_placement(self, node: Node) -> bool:
        """Whether it has room that has not yet been offered to the queue."""
        return node.up and self._scheduler.placer.is_offered(node)

    def validate(self) -> None:
        """Raises AssertionError unless its counts and indexes agree with its tasks."""
        from jobmesh.controller.core.invariants import validate

        validate(self._scheduler, self._registry)
