"""The joblib backend `jobmesh`. Importing this registers it, and so does making a Cluster once joblib is loaded."""

import weakref
from collections.abc import Callable
from typing import Any

from joblib import parallel  # type: ignore[import-untyped]

from jobmesh.cluster import Call, Cluster, MeshExecutor
from jobmesh.protocols.errors import JobmeshError

_clusters: list["weakref.ref[Cluster]"] = []


def offer(cluster: Cluster) -> None:
    """The backend uses the newest cluster that is open, unless it is given one."""
    _clusters[:] = [*(known for known in _clusters if known() is not None), weakref.ref(cluster)]


class JobmeshBackend(parallel.AutoBatchingMixin, parallel.ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, cluster: MeshExecutor | None = None, **options: Any) -> None:
        if not hasattr(parallel, "parallel_config"):
            raise JobmeshError("the jobmesh backend needs joblib 1.3 or later")
        super().__init__(**options)
        self._cluster = cluster
        self._calls: set[Call[Any]] = set()

    @property
    def cluster(self) -> MeshExecutor:
        if self._cluster is None:
            candidates = (known() for known in reversed(_clusters))
            self._cluster = next((found for found in candidates if found and not found.closed), None) or Cluster()
        return self._cluster

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """At least 2: given 1, joblib would run the work in the caller."""
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0")
        n_jobs = n_jobs or -1
        return n_jobs if n_jobs > 0 else max(2, self.cluster._max_workers + 1 + n_jobs)

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> Call[Any]:
        call = self.cluster.submit(func)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        if callback is not None:
            call.add_done_callback(callback)
        return call

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Call[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for call in self._calls.copy():
            call.kill()

    def terminate(self) -> None:
        self.reset_batch_stats()


parallel.register_parallel_backend("jobmesh", JobmeshBackend)
