"""The joblib backend `jobmesh`. Only a program that uses joblib imports this."""

from collections.abc import Callable
from typing import ClassVar

from joblib import parallel  # type: ignore[import-untyped]

from jobmesh.cluster.call import Call
from jobmesh.cluster.executor import MeshExecutor
from jobmesh.protocols.errors import JobmeshError


class JobmeshBackend(parallel.AutoBatchingMixin, parallel.ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True
    _default_cluster: ClassVar[Callable[[], MeshExecutor]]

    @classmethod
    def register(cls, default_cluster: Callable[[], MeshExecutor]) -> None:
        cls._default_cluster = default_cluster
        parallel.register_parallel_backend("jobmesh", cls)

    def __init__(self, cluster: MeshExecutor | None = None, **options: object) -> None:
        if not hasattr(parallel, "parallel_config"):
            raise JobmeshError("the jobmesh backend needs joblib 1.3 or later")
        super().__init__(**options)
        self._cluster = cluster
        self._calls: set[Call[object]] = set()

    @property
    def cluster(self) -> MeshExecutor:
        if self._cluster is None:
            self._cluster = JobmeshBackend._default_cluster()
        return self._cluster

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """At least 2: given 1, joblib would run the work in the caller."""
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0")
        n_jobs = n_jobs or -1
        return n_jobs if n_jobs > 0 else max(2, self.cluster._max_workers + 1 + n_jobs)

    def submit(self, func: Callable[[], object], callback: Callable[[object], object] | None = None) -> Call[object]:
        call = self.cluster.submit(func)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        if callback is not None:
            call.add_done_callback(callback)
        return call

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Call[object]) -> object:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for call in self._calls.copy():
            call.kill()

    def terminate(self) -> None:
        self.reset_batch_stats()
