"""The Python workers that stay warm between calls."""

from collections.abc import Callable

from jobmesh.agent.core.model import NEVER, Lane
from jobmesh.agent.jobs.node_job import NodeJob
from jobmesh.agent.runtime.call_runner import CallRunner, WorkerKind
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.keeper_pool import ReadDelays
from jobmesh.agent.runtime.worker_launcher import WorkerLauncher
from jobmesh.protocols.calls import CHUNK_BUDGET_SECONDS
from jobmesh.protocols.net.reactors import Alarm, Reactor

ROUND_SECONDS = 2 * CHUNK_BUDGET_SECONDS
IDLE_PER_SLOT = 2


class WorkerPool:
    def __init__(self, reactor: Reactor, fork_server: ForkServerHandle, delays: ReadDelays) -> None:
        self._reactor, self._fork_server, self._delays = reactor, fork_server, delays
        self._idle: list[CallRunner] = []  # longest idle first
        self._busy: dict[CallRunner, None] = {}
        self._launchers: dict[NodeJob, WorkerLauncher] = {}  # of each job that has had a worker, until its release
        self._alarm = Alarm(reactor, self._make_round)

    def take(self, kind: WorkerKind, lane: Lane) -> CallRunner:
        for worker in reversed(self._idle):
            if worker.is_usable and worker.kind == kind and worker.gpus == lane.gpus and worker.serve(lane):
                self._idle.remove(worker)
                break
        else:
            self.vacate_gpus(lane)
            if kind.job not in self._launchers:
                self._launchers[kind.job] = WorkerLauncher(kind.job)
                kind.job.on_release.append(lambda: self._release(kind.job))
            worker = CallRunner(kind, lane, self._fork_server, self._launchers[kind.job], self._delays, self._give_back)
        self._busy[worker] = None
        self._alarm.after(ROUND_SECONDS)
        return worker

    def _give_back(self, worker: CallRunner) -> None:
        del self._busy[worker]
        if not worker.is_usable or worker.kind.job not in self._launchers:
            worker.close()
            return
        self._idle.append(worker)
        session = worker.kind.job.session
        if len(self._idle) > IDLE_PER_SLOT * session.slots:
            own = [other for other in self._idle if other.kind.job.session is session and other.is_usable]
            surplus = own[: -IDLE_PER_SLOT * session.slots]
            self._close(lambda other: not other.is_usable or other in surplus)

    def vacate_gpus(self, lane: Lane) -> None:
        """An idle worker holds on to the memory of its GPUs."""
        if lane.gpus:
            self._close(lambda worker: not set(worker.gpus).isdisjoint(lane.gpus))

    def _release(self, job: NodeJob) -> None:
        self._close(lambda worker: worker.kind.job is job)
        job.disk.do(self._launchers.pop(job).remove_fallback_if_empty)

    def _close(self, unwanted: Callable[[CallRunner], bool]) -> None:
        for worker in [worker for worker in self._idle if unwanted(worker)]:
            self._idle.remove(worker)
            worker.close()

    def _make_round(self) -> None:
        for worker in list(self._busy):
            worker.check_progress()
        for worker in self._idle:
            # Not as each call ends: that would wake the keeper twice for every one.
            worker.lease(NEVER)
        if self._busy:
            self._alarm.after(ROUND_SECONDS)
