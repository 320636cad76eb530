"""A cluster's job, and the thread that turns its events into the states of futures.

Futures are completed on that thread, never on the reactor's, so a slow callback cannot stall the mesh.
"""

import logging
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor

from jobmesh.cluster.process import Process
from jobmesh.controller.client import Client
from jobmesh.protocols import orders as o
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import Output
from jobmesh.protocols.tasks import CANCELLED, JobSpec, Result

_log = logging.getLogger("jobmesh")


class BrokenCluster(JobmeshError, BrokenExecutor):
    """The cluster can run nothing more."""


class Session:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.job = client.open(JobSpec(name=os.path.basename(sys.argv[0]) or "python", origin="cluster"))
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._pending: dict[int, Process] = {}
        self._withdrawing: dict[int, Result | None] = {}  # with the result, if it came before the answer
        self._count = 0
        self._closed = False
        self._failure = ""
        self._thread = threading.Thread(target=self._pump, name="jobmesh-cluster", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self.pid != os.getpid():
            raise RuntimeError("a Cluster cannot be used across fork(): make a new one in the child")
        if self._failure:
            raise BrokenCluster(self._failure)
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, future: Process, profile: int, payload: bytes) -> None:
        with self._lock:
            self.check_open()
            self._count += 1
            future.number = self._count
            self._pending[future.number] = future
            self.job.add(future.number, profile, payload, future.blobs)

    def withdraw(self, futures: Sequence[Process]) -> list[Process]:
        with self._lock:
            asked = {f.number: f for f in futures if f.number in self._pending and f.number not in self._withdrawing}
            self._withdrawing.update(dict.fromkeys(asked))
        try:
            numbers = set(self.job.withdraw(list(asked)))
        except JobmeshError:
            numbers = set()
        withdrawn = []
        for number, future in asked.items():
            with self._lock:
                result = self._withdrawing.pop(number)
                still_ours = (number in numbers or result) and self._pending.pop(number, None)
            if still_ours and number in numbers:
                future.withdrawn()
                withdrawn.append(future)
            elif still_ours and result:
                future.ended(result)
        return withdrawn

    def shutdown(self, wait: bool, cancel_futures: bool = False, kill: bool = False) -> None:
        if self.pid != os.getpid():
            return
        if kill:
            self.job.cancel()
        elif cancel_futures:
            self.withdraw([future for future in list(self._pending.values()) if not future.running()])
        with self._lock:
            if not self._closed:
                self._closed = True
                self.job.seal()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def _pump(self) -> None:
        reason = "the cluster was shut down"
        try:
            for event in self.client.events():
                if isinstance(event, o.Finished):
                    reason = f"the cluster's job has ended: {event.reason or 'its client was away too long'}"
                    break
                self._handle(event)
        except JobmeshError as error:
            reason = str(error)
        finally:
            with self._lock:
                self._failure = "" if self._closed else reason
                orphans, self._pending = self._pending, {}
            for future in orphans.values():
                future.set_exception(BrokenCluster(reason))
            self.client.close()

    def _handle(self, event: tuple[object, ...]) -> None:
        if isinstance(event, o.Ended):
            for result in event.results:
                self._ended(result)
        elif isinstance(event, Output):
            self._pending[event.task].received(event.stream, event.data)
        elif isinstance(event, o.Started):
            for number in event.tasks:
                self._pending[number].started()
        elif isinstance(event, o.Restarted):
            self._pending[event.task].restarted(event.reason)
        elif isinstance(event, o.Notice):
            _log.warning("%s", event.text)
        elif isinstance(event, o.Refused):
            raise JobmeshError(event.reason)

    def _ended(self, result: Result) -> None:
        with self._lock:
            if result.outcome == CANCELLED and result.task in self._withdrawing:
                self._withdrawing[result.task] = result
                return
            future = self._pending.pop(result.task, None)
        if future is not None:
            for blob in future.blobs:
                self.job.drop(blob)
            future.ended(result)
