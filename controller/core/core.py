"""The controller's core as the rest of the controller sees it: commands, and queries that change nothing.

Jobs, tasks, nodes and sources may be read anywhere, and are changed only through here. Each command asks for the
`flush` that acts on it, so its caller has nothing to remember.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import ParamSpec, TypeVar

from jobmesh.controller.core import invariants
from jobmesh.controller.core.job_commands import JobCommands
from jobmesh.controller.core.job_conditions import JobConditions
from jobmesh.controller.core.model import NEVER, Job, Node, NodeSource, Notify, Recorder
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.recovery import Recovery
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.unplaceable_tasks import Obstacles
from jobmesh.controller.core.wait_reasons import WaitReasons

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")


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
        max_nodes: int,
        open_ended: bool = False,
        node_timeout: float | None = None,
    ) -> None:
        """`open_ended` means that nodes other than the listed ones may yet come, as they may if it is `standing`."""

        def command(method: Callable[_Arguments, _Answer]) -> Callable[_Arguments, _Answer]:
            def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Answer:
                request_flush()
                return method(*arguments, **keywords)

            return call

        self._request_flush = request_flush
        self._scheduler = scheduler = Scheduler(recorder, notify)
        self._job_commands = job_commands = JobCommands(scheduler, on_finished)
        open_ended = open_ended or standing
        self._registry = registry = NodeRegistry(scheduler, identity, standing, open_ended, max_nodes, node_timeout)
        self._conditions = conditions = JobConditions(scheduler, job_commands)
        self._obstacles = obstacles = Obstacles(scheduler, registry)
        wait_reasons = WaitReasons(scheduler, obstacles, conditions, registry.by_name)
        recovery = Recovery(scheduler, job_commands, registry, conditions)

        # Commands about jobs.
        self.open_job = command(job_commands.open)
        self.edit_job = command(job_commands.edit)
        self.cut_short = command(job_commands.cut_short)
        self.cancel = command(job_commands.cancel)
        self.drop_waiting = command(job_commands.drop_waiting)
        self.withdraw = command(job_commands.withdraw)
        self.hold = command(job_commands.hold)
        self.set_limits = command(job_commands.set_limits)
        self.signal = command(job_commands.signal)
        self.interrupt = command(job_commands.interrupt)
        self.relay_input = command(job_commands.relay_input)
        self.release_blob = command(job_commands.release)
        self.restore = command(recovery.restore)
        self.retry = command(recovery.retry)

        # Commands about nodes, their links and their sources.
        self.greeted = command(registry.greeted)
        self.received = command(registry.received)
        self.unlinked = command(registry.unlinked)
        self.drain = command(registry.drain)
        self.remove_node = command(registry.remove)
        self.retire = command(registry.retire)
        self.extend_lease = command(registry.leases.extend)
        self.recount_slots = command(registry.recount_slots)
        self.set_back_pressure = command(registry.reports.set_back_pressure)
        self.add_source = command(registry.add_source)
        self.remove_source = command(registry.remove_source)
        self.unreachable = command(registry.unreachable)
        self.source_changed = command(registry.source_changed)

        # Commands that leave nothing for a flush to do.
        self.heard_from = registry.heard_from
        self.confirm = registry.reports.confirm
        self.announce = partial(notify, None)
        self.remember_finished = recovery.remember_finished
        self.forget_job = conditions.forget
        self.publish_results = job_commands.publish_results  # in place of `flush`, while the controller stops

        # Queries.
        self.jobs: Mapping[int, Job] = scheduler.jobs  # those that have not finished
        self.nodes: Collection[Node] = scheduler.nodes  # superseded ones too, while they may hold attempts
        self.nodes_by_name: Mapping[str, Node] = registry.by_name
        self.nodes_by_boot: Mapping[str, Node] = registry.by_boot
        self.sources: Mapping[str, NodeSource] = registry.sources  # by spelling
        self.drained: Collection[str] = registry.drained  # names
        self.why = wait_reasons.of_task
        self.why_queued = wait_reasons.of_queued
        self.cause_of_wait = wait_reasons.code
        self.refusal = obstacles.refusal
        self.startable_tasks = scheduler.queue.startable_tasks
        self.foremost_families = scheduler.queue.foremost_families
        self.awaits_placement = scheduler.placer.awaits_placement
        self.validate = partial(invariants.validate, scheduler, registry)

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
            self._job_commands.publish_results()  # which may unblock jobs that waited for these
            if registry.reports.back_pressured or not placer.has_work():
                return

    @property
    def pause(self) -> str:
        return self._scheduler.pause

    def set_pause(self, reason: str) -> None:
        """Says why nothing that is decided can leave the controller. An empty reason ends the pause."""
        self._request_flush()
        self._scheduler.pause = reason

    # These two are repeated after each flush, so they ask for another only when they change something.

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

    def describe_link(
        self, node: Node, clock_offset: float, certified_until: float | None, unknown_fields: Sequence[str]
    ) -> None:
        """Called right after `greeted`. The first two are only for users to see."""
        node.link.unknown_fields = unknown_fields
        self._scheduler.queue.tell_apart(unknown_fields, self.jobs.values())
        node.link.clock_offset = clock_offset
        node.link.certified_until = certified_until or node.link.certified_until

    def expect_answer(self, source: NodeSource, is_due: bool) -> None:
        """Whether it is being dialled in a way that starts an agent if the last has died. The next tick acts on it."""
        source.answer_due = is_due

    def warn(self, source: NodeSource, warning: str) -> None:
        """Tells all clients, and later ones too."""
        source.warning = warning
        self.announce(warning)
