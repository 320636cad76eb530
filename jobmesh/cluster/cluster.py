import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from jobmesh.cluster.executor import MeshExecutor
from jobmesh.cluster.submitter import ClusterJob, WorkerOptions
from jobmesh.frontend.futures.job import MeshSettings, granted_cpus
from jobmesh.frontend.futures.options import TaskOptions, Variables, Word, whole_number, word

_offered_to_joblib: list["weakref.ref[Cluster]"] = []


class Cluster(MeshExecutor):
    """Runs functions and commands on this machine, or on the nodes that are named. Any thread may use it."""

    dashboard_url: str | None = None

    def __init__(
        self,
        nodes: str | Iterable[str] | int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        slots: int | None = None,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
        setup: str | bytes = "",
        env: Variables | None = None,
        cwd: Word | None = None,
        node_timeout: float | None = None,
        dashboard: bool | int = False,
        _controller: str | None = None,
    ) -> None:
        """A number in place of the nodes is `max_workers`, and `mp_context` is ignored: both as a pool is called."""
        if hasattr(nodes, "__index__"):
            nodes, max_workers = None, nodes
        assert not isinstance(nodes, int)
        if max_workers is not None and slots not in (None, max_workers):
            raise ValueError("max_workers is another name for slots: give only one of them")
        if max_workers is not None:
            slots = whole_number("max_workers", max_workers, 1)
        elif slots is not None:
            slots = whole_number("slots", slots, 1)
        if callable(mp_context):
            raise TypeError("the second argument is mp_context: write initializer=, or use jobmesh.Pool")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(initargs, Iterable):
            raise TypeError(f"initargs is a tuple of the initializer's arguments: write initargs=({initargs!r},)")
        if max_tasks_per_child is not None:
            max_tasks_per_child = whole_number("max_tasks_per_child", max_tasks_per_child, 1)
        options = TaskOptions().changed(env, cwd=cwd)
        if nodes is None and slots is None and _controller is None:
            slots = granted_cpus()
            if not slots:
                _controller = os.environ.get("JOBMESH_CONTROLLER") or None
        port: int | None = dashboard
        if isinstance(dashboard, bool):
            port = 0 if dashboard else None
        mesh = MeshSettings(_controller, ":" if nodes is None else nodes, slots, node_timeout, word(setup or ""), port)
        super().__init__(ClusterJob(mesh, WorkerOptions(initializer, tuple(initargs), max_tasks_per_child)), options)
        self.dashboard_url = self._job.dashboard_url
        if "joblib" in sys.modules:
            from jobmesh.cluster.joblib_backend import JobmeshBackend

            _offered_to_joblib[:] = [*(known for known in _offered_to_joblib if known()), weakref.ref(self)]
            JobmeshBackend.register(newest_cluster)

    @classmethod
    def connect(cls, address: str = "", **options: Any) -> "Cluster":
        """Uses a standing controller: `host:port`, or `home`. The default is JOBMESH_CONTROLLER, then `home`."""
        if settled := options.keys() & {"nodes", "slots", "max_workers", "node_timeout"}:
            raise TypeError(f"a standing controller has its own {settled.pop()}")
        return cls(_controller=address, **options)

    @property
    def closed(self) -> bool:
        return self._job.session.closed

    def group(self, name: str = "", limit_per_node: int = 0) -> "Cluster":
        """A cluster on the same nodes, with a job of its own. Shutting it down leaves the nodes up."""
        if not isinstance(name, str):
            raise TypeError(f"a group's name must be a string, not {name!r}")
        job = self._job.group(name, whole_number("limit_per_node", limit_per_node, 0))
        group = Cluster.__new__(Cluster)
        MeshExecutor.__init__(group, job, self._options)
        return group

    def add_nodes(self, nodes: str | Iterable[str]) -> None:
        self._job.add_nodes([nodes] if isinstance(nodes, str) else list(nodes))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and ends the cluster once what it has taken is done."""
        self._job.shutdown(wait, cancel_futures)

    def _stop(self, grace: float, wait: bool = False) -> None:
        self._job.session.shutdown(wait, grace=grace)


def newest_cluster() -> Cluster:
    """Of those that are open, or else a new one."""
    candidates = (known() for known in reversed(_offered_to_joblib))
    return next((found for found in candidates if found and not found.closed), None) or Cluster()
