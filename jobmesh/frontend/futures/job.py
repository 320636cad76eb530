"""A job whose tasks are futures, with the controller that it runs under."""

import copy
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from jobmesh.controller.client import embed
from jobmesh.controller.client.client import Client
from jobmesh.frontend.futures.blobs import BlobCache
from jobmesh.frontend.futures.event_thread import EventThread
from jobmesh.frontend.futures.options import TaskOptions
from jobmesh.frontend.futures.process import Listener, Process
from jobmesh.frontend.futures.profiles import Profiles
from jobmesh.frontend.futures.session import JobSession
from jobmesh.protocols.calls import WORKER_VARIABLE
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.tasks import INLINE_BYTES, Command, JobSpec
from jobmesh.protocols.messages.views import NodeView
from jobmesh.protocols.quantities import parse_node_timeout
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

SETTLE_SECONDS = 30.0
Self = TypeVar("Self", bound="MeshJob")
_reopening: dict[int, threading.RLock] = {}  # by pid, since a parent's may have been held when it forked


class MeshSettings(NamedTuple):
    controller: str | None = None  # a standing one's address; None to embed one, with the next three
    nodes: str | Iterable[str] = ":"
    slots: int | None = None
    node_timeout: float | None = None
    setup: bytes = b""
    dashboard: int | None = None  # its port


class MeshJob:
    """Any thread may use it. When nothing refers to it any more, the work that it took is finished, and it ends."""

    def __init__(self, mesh: MeshSettings) -> None:
        self._setup = mesh.setup.replace(b"\r\n", b"\n")
        self._spec = JobSpec(name=os.path.basename(sys.argv[0]) or "python", origin="cluster", wants_causes=True)
        self._parent: MeshJob | None = None  # whose client it shares
        if mesh.controller is None:
            timeout = None if mesh.node_timeout is None else parse_node_timeout(str(mesh.node_timeout))
            nodes = embed.parse_nodes(mesh.nodes)
            settings = embed.Settings(nodes, str(mesh.slots or ""), timeout, dashboard=mesh.dashboard)
            self._connect = partial(embed.embed, settings)
            self._has_other_hosts = any(node.reach != "local" for node in nodes)
        else:
            self._connect = partial(embed.connect, mesh.controller)
            self._has_other_hosts = True
        self._begin()
        self.dashboard_url = None if mesh.dashboard is None else self._show_dashboard(mesh.dashboard)

    def _begin(self) -> None:
        if self._parent is not None:
            session = JobSession(self._parent.open().events, self._spec)
        else:
            session = JobSession(EventThread(_checked(self._connect()), self._has_other_hosts), self._spec)
            session.events.start()
        try:
            self._prepare(session)
        except BaseException:
            session.shutdown(wait=True)
            raise
        self.session = session  # last, since other threads take a new session for ready
        weakref.finalize(self, session.shutdown, wait=False).atexit = False

    def _prepare(self, session: JobSession) -> None:
        self.profiles = Profiles(session, self._setup)
        self.blobs = BlobCache(lambda: session.job)
        session.on_finish.append(self.blobs.close)  # A job that has ended may stay around, and its files must not.

    def _show_dashboard(self, port: int) -> str:
        try:
            url = self.open().client.ask(requests.OpenDashboard(port))
        except BaseException:
            self.shutdown()
            raise
        self.session.is_watched = True
        print(f"jobmesh: the dashboard is at {url}", file=sys.stderr)
        return url

    def open(self) -> JobSession:
        """Raises if no more work is taken. After fork(), the child gets a session of its own."""
        session = self.session
        if session.closed or session.failure or session.inherited:
            session.check_open()
            with _reopening.setdefault(os.getpid(), threading.RLock()):
                if self.session.inherited:
                    self._begin()
        return self.session

    def group(self: Self, name: str, limit_per_node: int = 0) -> Self:
        """Another job on the same nodes. Shutting it down leaves the nodes up."""
        group = copy.copy(self)
        group._parent = self
        group._spec = self._spec._replace(name=name, limit_per_node=limit_per_node)
        group._begin()
        return group

    def nodes(self) -> Sequence[NodeView]:
        """Waits until each node has been reached, or has failed once. Raises the client's error if that has failed."""
        session = self.open() if self.session.inherited else self.session
        return session.client.ask(requests.ListNodes(settled=SETTLE_SECONDS))

    def add_nodes(self, nodes: Sequence[str]) -> None:
        session = self.open()
        session.events.has_other_hosts = True
        session.client.ask(requests.AddNodes(nodes))

    def share(self, data: bytes) -> int:
        """Sends a blob for commands to name, and returns its number. It is kept until the job ends."""
        return self.open().job.put(data)

    def spawn(
        self,
        command: Command,
        options: TaskOptions,
        *,
        owner: object = None,
        args: object = None,
        shared: Sequence[int] = (),
        inputs: Sequence[bytes] = (),
        outputs: Sequence[bytes] = (),
        listener: Listener | None = None,
    ) -> Process:
        """`args` is the command as the user gave it, and `shared` are the blobs from `share` that it needs."""
        session = self.open()
        process = Process(session, owner, args, listener)
        if isinstance(command.stdin, bytes) and len(command.stdin) > INLINE_BYTES:
            process.stdin_blob = self.blobs.put([command.stdin])
            command = command._replace(stdin=process.stdin_blob.number)
            shared = [*shared, process.stdin_blob.number]
        staged = None
        if inputs or outputs:
            command, staged = session.stager().prepare(command, inputs, outputs, bool(command.cwd or options.cwd))
            shared = [*shared, *staged.blobs] if staged else shared
        session.add(process, self.profiles.current(options), command.pack(), shared, staged=staged)
        return process

    def shutdown(self, wait: bool = True, cancel_futures: bool = False) -> None:
        """Takes no more work, and ends once what it has taken is done. Ctrl-C stops that."""
        try:
            self.session.shutdown(wait, cancel_futures)
        except KeyboardInterrupt:
            self.session.shutdown(wait, grace=STOP_GRACE_SECONDS)
            raise

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.session.shutdown(wait=True, grace=STOP_GRACE_SECONDS)
        self.shutdown()


def granted_cpus() -> int | None:
    """None unless this process is a worker, or was started by one."""
    words = os.environ.get(WORKER_VARIABLE, "").split()
    return int(words[2]) if len(words) == 3 else None


def _checked(client: Client) -> Client:
    try:
        if not client.connection.in_process:
            client.ask(requests.GetInfo())  # so that a controller that cannot be reached is an error at once
        if granted_cpus() is not None:
            _refuse_own_node(client)
    except BaseException:
        client.close()
        raise
    return client


def _refuse_own_node(client: Client) -> None:
    host, pid, _ = os.environ[WORKER_VARIABLE].split()
    for node in client.ask(requests.ListNodes(settled=SETTLE_SECONDS)):
        if (node["host"], node["pid"]) == (host, int(pid)):
            raise JobmeshError(
                f"a function on {node['name']} cannot submit work to that same node, since waiting functions could "
                "fill every slot: use Cluster(), which runs on the function's own CPUs, or submit from the caller"
            )
