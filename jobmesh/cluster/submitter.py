"""Sends a job's submitted calls: each as a task of its own, or behind a backlog of quick calls, in chunks."""

import marshal
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jobmesh.cluster.call import Call, CallSpec, SubmitChunk
from jobmesh.cluster.headers import CallHeader, Headers
from jobmesh.cluster.script.packer import Packer
from jobmesh.frontend.futures.blobs import Blob, BlobCache
from jobmesh.frontend.futures.job import MeshJob, MeshSettings
from jobmesh.frontend.futures.options import TaskOptions
from jobmesh.frontend.futures.profiles import Profiles
from jobmesh.frontend.futures.session import NODES_SECONDS, JobSession
from jobmesh.protocols import calls
from jobmesh.protocols.calls.script_state import Pickled
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import NodeView

SMALLEST_CHUNK = 50  # Slower calls gain too little from travelling together.
BACKLOG = 8  # unfinished tasks


class WorkerOptions(NamedTuple):
    initializer: Callable[..., object] | None = None
    initargs: tuple[object, ...] = ()
    calls_per_worker: int | None = None


class CallSubmitter:
    def __init__(self, session: JobSession, profiles: Profiles, blobs: BlobCache, workers: WorkerOptions) -> None:
        self.session, self.profiles, self.workers = session, profiles, workers
        self.packer = Packer(blobs, lambda: session.events.has_other_hosts)
        self.headers = Headers(self.packer, workers.calls_per_worker)
        self._slots: int | None = None
        session.on_finish.append(self.headers.close)
        if workers.initializer is not None:
            self.headers.set_initializer(workers.initializer, workers.initargs)

    def spec(self, header: CallHeader, profile: int, options: TaskOptions) -> CallSpec:
        if (spec := header.specs.get(profile)) is None:
            spec = header.specs[profile] = CallSpec(self.profiles, profile, header.value, header.blobs, header.versions)
            each_is_counted = self.session.is_watched or options.is_per_task or self.workers.calls_per_worker
            # One slot runs calls in order, which chunks that give some back would not. A named node may have just one.
            if not (each_is_counted or options.nodes):
                spec.slots_for_chunks = 2 * options.cpus
        return spec

    def send(self, call: Call[Any], spec: CallSpec, arguments: Pickled, blobs: Sequence[Blob]) -> None:
        session = self.session
        if (
            spec.sizer.size >= SMALLEST_CHUNK
            and (spec.unfinished_chunks or len(session.pending) >= BACKLOG)
            and type(arguments) is bytes
            and self.slots() >= spec.slots_for_chunks
        ):
            with session.lock:
                session.check_open()
                chunk = session.open_task
                if type(chunk) is not SubmitChunk or chunk.spec is not spec or chunk.owner is not call.owner:
                    session.send_open_task()
                    chunk = session.open_task = SubmitChunk(session, spec, call.owner)
                    session.client.wake()  # The event thread sends it when it is due.
                chunk.add(call, arguments)
        else:
            call.spec = spec = replace(spec, blobs=[*spec.blobs, *blobs]) if blobs else spec
            call.payload = marshal.dumps((calls.SINGLE, spec.header, arguments))
            session.add(call, spec.profile, call.payload, spec.blob_numbers())

    def slots(self) -> int:
        """Of all the nodes. Never blocks, and so is 0 until the controller has said."""
        if self._slots is None:
            self._slots = 0
            self.session.client.ask_later(requests.ListNodes(settled=NODES_SECONDS), self._count_slots)
        return self._slots

    def _count_slots(self, nodes: Sequence[NodeView] | JobmeshError) -> None:
        if not isinstance(nodes, JobmeshError):
            self._slots = sum(node["slots"] for node in nodes)


class ClusterJob(MeshJob):
    """A job that takes calls as well as commands."""

    def __init__(self, mesh: MeshSettings, workers: WorkerOptions) -> None:
        self._workers = workers
        super().__init__(mesh)

    def _prepare(self, session: JobSession) -> None:
        super()._prepare(session)
        self.submitter = CallSubmitter(session, self.profiles, self.blobs, self._workers)
