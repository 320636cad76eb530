"""A cluster's place on the mesh, which its views share."""

import os
import sys
import threading
import weakref
from collections.abc import Callable

from jobmesh.cluster.submitter import Preparation, Submitter
from jobmesh.controller.client.client import Client
from jobmesh.frontend.futures.event_thread import Pump
from jobmesh.frontend.futures.session import Session
from jobmesh.protocols.calls import WORKER_VARIABLE
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import JobSpec

_reopening = threading.RLock()


class SessionHandle:
    """When the last executor lets go of it, the work that was accepted is finished and the session ends."""

    def __init__(
        self, source: "Callable[[], Pump] | SessionHandle", preparation: Preparation, spec: JobSpec | None = None
    ) -> None:
        """`source` makes a pump, or is the berth whose pump this one shares."""
        self._source, self.preparation = source, preparation
        self._spec = spec or JobSpec(name=os.path.basename(sys.argv[0]) or "python", origin="cluster")
        self._begin()

    def _begin(self) -> None:
        if isinstance(self._source, SessionHandle):
            session = Session(self._source.open().session.pump, self._spec)
        else:
            session = Session(self._source(), self._spec)
            session.pump.start()
        try:
            self.submitter = Submitter(session, self.preparation)
        except BaseException:
            session.shutdown(wait=True)
            raise
        weakref.finalize(self, session.shutdown, wait=False).atexit = False

    def open(self) -> Submitter:
        """Raises if no more work is taken. After fork(), the child gets a session of its own."""
        session = self.submitter.session
        if session.closed or session.failure or session.inherited:
            session.check_open()
            with _reopening:
                if self.submitter.session.inherited:
                    self._begin()
        return self.submitter


def granted_cpus() -> int | None:
    """None unless this process is a worker, or was started by one."""
    words = os.environ.get(WORKER_VARIABLE, "").split()
    return int(words[2]) if len(words) == 3 else None


def refuse_own_node(client: Client) -> None:
    """Functions that wait for calls on their own node could fill all its slots, and wait for ever."""
    if granted_cpus() is None:
        return
    host, pid, _ = os.environ[WORKER_VARIABLE].split()
    for node in client.ask("nodes", settled=30.0):
        if (node["host"], node["pid"]) == (host, int(pid)):
            raise JobmeshError(
                f"a function on {node['name']} cannot submit work to that same node, since waiting functions could "
                "fill every slot: use Cluster(), which runs on the function's own CPUs, or submit from the caller"
            )


def _renew_lock() -> None:
    global _reopening
    _reopening = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
