"""/metrics, for Prometheus. No label names a job or a task, so the number of series stays that of the nodes."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jobmesh.controller.queries import live_views

if TYPE_CHECKING:
    from jobmesh.controller.dashboard import Dashboard

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_NODE_STATES = ("up", "draining", "drained", "benched", "connecting", "on demand", "away", "lost", "unreachable")
_NODE_GAUGES = {
    "slots": ("jobmesh_node_slots", "Slots that the node offers."),
    "busy": ("jobmesh_node_busy_slots", "Slots in use."),
    "heartbeat_age": ("jobmesh_node_heartbeat_age_seconds", "Time since the node was last heard."),
}


def _gauge(name: str, meaning: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key.encode(errors="backslashreplace").decode()], value)
    return family


class _Mesh(Collector):
    def __init__(self, dashboard: "Dashboard") -> None:
        self._dashboard = dashboard

    def collect(self) -> Iterator[Metric]:
        controller, ended = self._dashboard.controller, self._dashboard.ended
        nodes, counts = (
            live_views.nodes(controller.core, controller.reactor.seconds()),
            live_views.counts(controller.core),
        )
        states = Counter(node["state"] for node in nodes)
        yield _gauge("jobmesh_nodes", "Nodes, by state.", "state", {state: states[state] for state in _NODE_STATES})
        for field, (name, meaning) in _NODE_GAUGES.items():
            yield _gauge(name, meaning, "node", {n["name"]: n[field] for n in nodes if n[field] is not None})
        for what in ("jobs", "tasks"):
            values = {state: counts[f"{state}_{what}"] for state in ("running", "waiting")}
            yield _gauge(f"jobmesh_{what}", f"Unfinished {what}, by state.", "state", values)
        tasks = CounterMetricFamily("jobmesh_tasks_ended", "Tasks that have ended, by state.", labels=["state"])
        for state in ("succeeded", "failed", "cancelled"):
            tasks.add_metric([state], ended[state])
        yield tasks
        meaning = "Attempts that failed or were lost, and whose task was queued again."
        yield CounterMetricFamily("jobmesh_attempts_repeated", meaning, value=ended["repeated"])


def render(dashboard: "Dashboard") -> bytes:
    return generate_latest(_Mesh(dashboard))
