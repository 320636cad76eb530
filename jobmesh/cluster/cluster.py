import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jobmesh.cluster.executor import MeshExecutor
from jobmesh.cluster.submitter import Preparation
from jobmesh.controller.client import embed
from jobmesh.controller.client.client import Client
from jobmesh.frontend.futures.event_thread import Pump
from jobmesh.frontend.futures.job import SessionHandle, granted_cpus, refuse_own_node
from jobmesh.frontend.futures.options import Options, Variables, Word, whole_number, word
from jobmesh.protocols.messages.tasks import STOP_GRACE_SECONDS, JobSpec
from jobmesh.protocols.quantities import parse_node_timeout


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
        if max_workers is not None or slots is not None:
            slots = (
                whole_number("slots", slots, 1) if max_workers is None else whole_number("max_workers", max_workers, 1)
            )
        if callable(mp_context):
            raise TypeError("the second argument is mp_context: write initializer=, or use jobmesh.Pool")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(initargs, Iterable):
            raise TypeError(f"initargs is a tuple of the initializer's arguments: write initargs=({initargs!r},)")
        if max_tasks_per_child is not None:
            max_tasks_per_child = whole_number("max_tasks_per_child", max_tasks_per_child, 1)
        preparation = Preparation(
            word(setup or "").replace(b"\r\n", b"\n"), initializer, tuple(initargs), max_tasks_per_child
        )
        options = Options().changed(env, cwd=cwd)
        port = None if dashboard is False or dashboard is None else 0 if dashboard is True else dashboard
        if nodes is None and slots is None and _controller is None:
            slots = granted_cpus()
            _controller = None if slots else os.environ.get("JOBMESH_CONTROLLER") or None
        reach: Callable[[], Client]
        if _controller is None:
            timeout = None if node_timeout is None else parse_node_timeout(str(node_timeout))
            specs = embed.parse_nodes(":" if nodes is None else nodes)
            settings = embed.Settings(specs, str(slots or ""), timeout, dashboard=port)
            reach, has_other_hosts = partial(embed.embed, settings), any(spec.reach != "local" for spec in specs)
        else:
            reach, has_other_hosts = partial(embed.connect, _controller), True
        super().__init__(
            SessionHandle(partial(_pump, reach, _controller is not None, has_other_hosts), preparation), options
        )
        if port is not None:
            self._show_dashboard(port)
        if "joblib" in sys.modules:
            from jobmesh import joblib

            joblib.offer(self)

    @classmethod
    def connect(cls, address: str = "", **options: Any) -> "Cluster":
        """Uses a standing controller: `host:port`, or `home`. The default is JOBMESH_CONTROLLER, then `home`."""
        if settled := options.keys() & {"nodes", "slots", "max_workers", "node_timeout"}:
            raise TypeError(f"a standing controller has its own {settled.pop()}")
        return cls(_controller=address, **options)

    @property
    def closed(self) -> bool:
        return self._handle.submitter.session.closed

    def _show_dashboard(self, port: int) -> None:
        try:
            self.dashboard_url = self._handle.open().session.client.ask("dashboard", port=port)
        except BaseException:
            self.shutdown()
            raise
        self._handle.submitter.session.is_watched = True
        print(f"jobmesh: the dashboard is at {self.dashboard_url}", file=sys.stderr)

    def group(self, name: str = "", limit_per_node: int = 0) -> "Cluster":
        """A cluster on the same nodes, with a job of its own. Shutting it down leaves the nodes up."""
        if not isinstance(name, str):
            raise TypeError(f"a group's name must be a string, not {name!r}")
        spec = JobSpec(name=name, origin="cluster", limit_per_node=whole_number("limit_per_node", limit_per_node, 0))
        group = Cluster.__new__(Cluster)
        MeshExecutor.__init__(group, SessionHandle(self._handle, self._handle.preparation, spec), self._options)
        return group

    def add_nodes(self, nodes: str | Iterable[str]) -> None:
        session = self._handle.open().session
        session.pump.has_other_hosts = True
        session.client.ask("add_nodes", nodes=[nodes] if isinstance(nodes, str) else list(nodes))

    def share(self, data: bytes) -> int:
        """Sends a blob for `Template`s to name, and returns its number. It is kept until the cluster ends."""
        return self._handle.open().session.job.put(data)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more work, and ends the cluster once what it has taken is done."""
        session = self._handle.submitter.session
        try:
            session.shutdown(wait, cancel_futures)
        except KeyboardInterrupt:
            session.shutdown(wait, grace=STOP_GRACE_SECONDS)
            raise

    def _stop(self, grace: float, wait: bool = False) -> None:
        self._handle.submitter.session.shutdown(wait, grace=grace)


def _pump(reach: Callable[[], Client], standing: bool, has_other_hosts: bool) -> Pump:
    client = reach()
    try:
        if standing:
            client.ask("info")
        refuse_own_node(client)
    except BaseException:
        client.close()
        raise
    return Pump(client, has_other_hosts)
