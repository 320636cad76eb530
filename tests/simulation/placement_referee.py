"""Checks the placer by brute force: it looks at every task, and uses neither the buckets nor the demands."""

from collections import Counter

from jobmesh.controller.core.states import READY


class WaitingTask:
    """A task that waits for a node."""

    def __init__(self, family, task=None):
        self.family, self.profile, self.job = family, family.profile, family.job
        self.is_displaced = task is not None and task.node is not None  # It keeps its place under each limit.
        history = task and task.history
        self.avoids = history.failed_on if history else ()
        self.is_suspect = bool(history and len(history.lost_with) + (task.running) >= 2)
        self.urgency = self.profile.priority, -self.job.id

    def __repr__(self):
        return f"a task of job {self.job.id} with priority {self.profile.priority}"


def _could_run(node, profile):
    labels = {node.name, *(f"@{group}" for group in node.facts.groups)}
    has_resources = all(amount <= dict(node.facts.resources).get(name, 0) for name, amount in profile.resources)
    is_chosen = (not profile.nodes or labels & set(profile.nodes)) and not labels & set(profile.excluded)
    return is_chosen and has_resources and profile.cpus <= node.slots and profile.memory <= node.facts.memory


def _tasks_on(node, job):
    return sum(task.node is node for task in job.tasks.values())


def _is_welcome(demand, node):
    """Whether nothing but room could keep it from the node."""
    job = demand.job
    if demand.is_suspect or node.name in demand.avoids or node.name in job.benched or not node.up or node.draining:
        return False
    return _could_run(node, demand.profile) and not 0 < job.spec.limit_per_node <= _tasks_on(node, job)


def _has_extras(node, profile):
    held = [task.family.profile for task in node.tasks.values()] + [profile]
    gpus = sum(dict(other.resources).get("gpus", 0) for other in held)
    has_memory = not profile.memory or sum(other.memory for other in held) <= node.facts.memory
    return has_memory and gpus <= dict(node.facts.resources).get("gpus", 0)


class PlacementReferee:
    def __init__(self, core):
        self._core, self._scheduler = core, core._scheduler
        self._assign, core._scheduler.placer._assign = core._scheduler.placer._assign, self._checked_assign
        self._last_start = {}  # by job

    def _demands(self, now):
        demands = {}
        for job in self._scheduler.jobs.values():
            if job.held or job.blocked or now < job.next_start:
                continue
            if not (is_at_limit := 0 < job.spec.limit <= job.active):
                for family in job.families.values():
                    if family.unexpanded and not family.array_held:
                        demands[family] = WaitingTask(family)
            for task in job.tasks.values():
                if task.state is READY and not is_at_limit:
                    if (key := task if task.history else task.family) not in demands:
                        demands[key] = WaitingTask(task.family, task)
                elif task.node and task.node.expired and task.suspendable:
                    demands[task] = WaitingTask(task.family, task)
        return list(demands.values())

    def _counters_in_use(self):
        used = Counter()
        for node in self._scheduler.nodes:
            for task in node.tasks.values():
                for name, amount, _ in task.family.profile.counters:
                    used[name] += amount
        return used

    def _has_counters(self, demand):
        if demand.is_displaced or not demand.profile.counters:
            return True
        used = self._counters_in_use()
        return all(used[name] + amount <= capacity for name, amount, capacity in demand.profile.counters)

    def _lacks_only_cpus(self, demand, node):
        return _is_welcome(demand, node) and _has_extras(node, demand.profile) and self._has_counters(demand)

    def _fits(self, demand, node):
        return node.usage.cpus + demand.profile.cpus <= node.slots and self._lacks_only_cpus(demand, node)

    def _first_in_line(self, demands, node):
        """The most urgent of those for which the node, or a counter, could be kept."""
        rivals = [demand for demand in demands if demand.profile.counters or _could_run(node, demand.profile)]
        most = max((demand.urgency for demand in rivals), default=None)
        return [demand for demand in rivals if demand.urgency == most]

    def check_nothing_waits_in_vain(self, now):
        roomy = [node for node in self._scheduler.nodes if node.up and node.usage.cpus < node.slots]
        if roomy and not self._core._registry.reports.back_pressured and (demands := self._demands(now)):
            for node in roomy:
                first = self._first_in_line(demands, node)
                fits = first and all(self._fits(demand, node) for demand in first)
                assert not fits, f"{first[0]} waits, though {node.name} has room"

    def _checked_assign(self, node, bucket, most, now):
        family, job, profile = bucket.family, bucket.family.job, bucket.family.profile
        assert node.up and not node.draining and _could_run(node, profile), f"{node.name} must not get this task"
        assert not (job.held or job.blocked), f"job {job.id} must wait"
        assert now >= self._last_start.get(job, -1e9) + job.spec.delay, f"job {job.id} starts tasks too quickly"
        urgent = [demand for demand in self._demands(now) if demand.profile.priority > profile.priority]
        self._check_nodes_go_by_priority(urgent, node)
        was_empty = not node.tasks
        if count := self._assign(node, bucket, most, now):
            self._last_start[job] = now
            assert was_empty or not bucket.alone, "a suspect was given neighbours"
            assert node.usage.cpus <= node.slots or (family.prefetchable and bucket.prefetchable), (
                "it must not be prefetched"
            )
            assert not 0 < job.spec.limit_per_node < _tasks_on(node, job), f"job {job.id} is past its node limit"
            if not bucket.displaced:
                assert not 0 < job.spec.limit < job.active, f"job {job.id} is past its limit"
                self._check_counters_go_by_priority(urgent, profile)
        return count

    def _check_nodes_go_by_priority(self, urgent, node):
        if first := self._first_in_line(urgent, node):
            assert not all(self._fits(demand, node) for demand in first), f"priority: {first[0]} was passed over"
            others = [other for other in self._scheduler.nodes if other is not node and other.up]
            if not any(_could_run(other, demand.profile) for other in others for demand in first):
                starved = all(self._lacks_only_cpus(demand, node) for demand in first)
                assert not starved, f"priority: no slots are kept for {first[0]}"

    def _check_counters_go_by_priority(self, urgent, profile):
        taken, used = {name for name, _, _ in profile.counters}, self._counters_in_use()
        for demand in urgent if taken else ():
            if not demand.is_displaced and any(_is_welcome(demand, node) for node in self._scheduler.nodes):
                for name, amount, capacity in demand.profile.counters:
                    assert name not in taken or used[name] + amount <= capacity, f"priority: {demand} lost its {name}"
