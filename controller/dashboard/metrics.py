"""/metrics, for Prometheus. No label names a job or a task, so the number of series stays that of the nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import jobs, mesh

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_NODE_STATES = ("up", "draining", "drained", "benched", "connecting", "on demand", "away", "lost", "unreachable")


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key.encode(errors="backslashreplace").decode()], value)
    return family


class _Mesh(Collector):
    def __init__(self, context: Context) -> None:
        self._context = context

    def collect(self) -> Iterator[Metric]:
        nodes, backlog = mesh.node_views(self._context), jobs.backlog(self._context.core)
        states = Counter(node["state"] for node in nodes)
        yield _gauge("jobmesh_nodes", "Nodes, by state.", "state", {state: states[state] for state in _NODE_STATES})
        slots = {node["name"]: node["slots"] for node in nodes}
        yield _gauge("jobmesh_node_slots", "Slots that the node offers.", "node", slots)
        yield _gauge("jobmesh_node_busy_slots", "Slots in use.", "node", {node["name"]: node["busy"] for node in nodes})
        ages = {node["name"]: node["heartbeat_age"] for node in nodes if node["heartbeat_age"] is not None}
        yield _gauge("jobmesh_node_heartbeat_age_seconds", "Time since the node was last heard.", "node", ages)
        job_counts = {"running": backlog["running_jobs"], "waiting": backlog["waiting_jobs"]}
        yield _gauge("jobmesh_jobs", "Unfinished jobs, by state.", "state", job_counts)
        task_counts = {"running": backlog["running_tasks"], "waiting": backlog["waiting_tasks"]}
        yield _gauge("jobmesh_tasks", "Unfinished tasks, by state.", "state", task_counts)
        ended = self._context.store.ended_counts
        tasks = CounterMetricFamily("jobmesh_tasks_ended", "Tasks that have ended, by state.", labels=["state"])
        for state in ("succeeded", "failed", "cancelled"):
            tasks.add_metric([state], ended[state])
        yield tasks
        meaning = "Attempts that failed or were lost, and whose task was queued again."
        yield CounterMetricFamily("jobmesh_attempts_repeated", meaning, value=ended["repeated"])


def render(context: Context) -> bytes:
    return generate_latest(_Mesh(context))
