"""The controller's core as one object: the scheduler, the node registry, and the end of each turn."""

from jobmesh.controller.core.fit import could_run
from jobmesh.controller.core.job_conditions import Conditions
from jobmesh.controller.core.model import NEVER, Family, Notify, Recorder
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import Line, Shape
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.controller.core.wait_reasons import obstacle


class ControllerCore:
    def __init__(
        self,
        recorder: Recorder,
        notify: Notify,
        identity: str,
        *,
        standing: bool,
        node_timeout: float | None = None,
    ) -> None:
        self.scheduler = Scheduler(recorder, notify)
        self.registry = NodeRegistry(self.scheduler, identity, standing, node_timeout)
        self.conditions = Conditions(self.scheduler)
        self.open_ended = standing  # nodes other than the listed ones may yet come
        self._checked_version = self.scheduler.version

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
        return not self.open_ended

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
