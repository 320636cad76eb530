"""What keeps queued tasks from every node. Their clients are told unasked, and tasks with no hope fail."""

from jobmesh.controller.core.fit import could_run, is_benched, misfit
from jobmesh.controller.core.model import Bucket, Family, Job, Node, NodeSource
from jobmesh.controller.core.node_registry import NodeRegistry
from jobmesh.controller.core.ready_queue import Demand
from jobmesh.controller.core.scheduler import Scheduler
from jobmesh.protocols.messages.tasks import Profile


class Obstacles:
    def __init__(self, scheduler: Scheduler, registry: NodeRegistry) -> None:
        self._scheduler, self._registry = scheduler, registry
        self._nodes, self._sources = registry.by_name.values(), registry.sources.values()

    def check(self) -> None:
        """Looks at the tasks that are new in the queue, or at all if the nodes have changed."""
        queue, unchecked = self._scheduler.queue, dict[Demand, list[Bucket]]()
        arrivals, queue.arrivals = queue.arrivals, []
        if self._registry.changed:
            self._registry.changed = False
            unchecked = {demand: list(demand.buckets) for demand in queue.demands.values()}
        else:
            for bucket in arrivals:
                if demand := queue.demand_of.get(bucket):
                    unchecked.setdefault(demand, []).append(bucket)
        for buckets in unchecked.values():
            if not self.find(buckets[0].family):
                continue
            for bucket in buckets:
                if bucket.head() is None:
                    continue
                family, obstacle = bucket.family, self.find(bucket.family)
                if self._is_hopeless(family):
                    self._scheduler.fail_bucket(bucket, family.job.set_up_failure or obstacle)
                elif obstacle != family.job.notice and not self._is_news_due(family):
                    family.job.notice = obstacle
                    self._scheduler.notify(family.job, f"tasks are waiting: {obstacle}")

    def find(self, family: Family) -> str:
        """What keeps these tasks from every node, however long they wait their turn. Empty if nothing does."""
        nodes, job = self._nodes, family.job
        able = []
        for node in nodes:
            if could_run(node, family.profile):
                if node.usable and not is_benched(node, job, family.profile, nodes):
                    return ""
                able.append(node)
        reached = {node.source for node in nodes}
        absent = [
            f"{source.spelling}: {_absence(source, family)}"
            for source in self._sources
            if source.shortfall or source not in reached
        ]
        if not able:
            if not nodes:
                return "no node is up" + (f" ({'; '.join(absent)})" if absent else ": the mesh has no nodes")
            return misfit(nodes, family.profile) + (f"; not reached: {'; '.join(absent)}" if absent else "")
        causes = [trouble(node, job) for node in able[:8]]
        return f"no node that could run it is available ({'; '.join(causes + absent)})"

    def refusal(self, profile: Profile) -> str:
        """Why no node could ever run such a task. Empty if one could, or if one that has yet to be seen might."""
        unseen = set(self._sources) - {node.source for node in self._nodes}
        return "" if unseen or not self._nodes else misfit(self._nodes, profile)

    def _is_hopeless(self, family: Family) -> bool:
        """Whether every node that there will ever be is known, and none can run these tasks."""
        if not all(source.shortfall(family) if source.shortfall else source.greeted for source in self._sources):
            return False
        if able := [node for node in self._nodes if could_run(node, family.profile)]:
            return bool(family.job.set_up_failure) and all(node.name in family.job.benched for node in able)
        return not self._registry.open_ended

    def _is_news_due(self, family: Family) -> bool:
        """Whether a first connection or a redial is under way. If that fails, users will be told of it instead."""
        for source in self._sources:
            may_bring_a_node = not source.shortfall(family) if source.shortfall else not source.greeted
            if may_bring_a_node and not (source.problem or source.status):
                return True
        return any(
            node.engaging or not (node.up or node.expired or (node.source and node.source.problem))
            for node in self._nodes
        )


def _absence(source: NodeSource, family: Family) -> str:
    if source.shortfall is None:
        return source.problem or "connecting"
    return source.shortfall(family) or source.problem or source.status or "a node is being asked for"


def trouble(node: Node, job: Job) -> str:
    """Why the node takes none of the job's tasks."""
    if node.name in job.benched:
        return f"{node.name} is benched: {job.benched[node.name]}"
    problem = (node.source.problem if node.source else "") or node.problem
    return f"{node.name} is {node.shown_state}" + (f": {problem}" if problem else "")
