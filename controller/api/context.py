"""What the handler of a request works with."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from twisted.internet.defer import Deferred

from jobmesh.controller.api.submissions import Submissions
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.saved_state import JobRow
from jobmesh.controller.nodes.node_list import NodeList
from jobmesh.controller.storage.store import Query, Store
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.system.work_thread import Failed

if TYPE_CHECKING:
    from jobmesh.controller.storage.database import Database

_T = TypeVar("_T")


class Daemon(Protocol):
    """What only the controller as a whole can do."""

    home: str | None  # of a standing one
    on_stop_request: Callable[[bool], object] | None
    after_flush: list[Callable[[], object]]
    request_flush: Callable[[], None]

    def fail(self, error: Exception) -> None: ...

    def serve_dashboard(self, port: int, then: Callable[[str], object], failed: Failed) -> None: ...

    def throughput(self) -> Sequence[tuple[float, float, float]]: ...


class Context(NamedTuple):
    reactor: Reactor
    core: ControllerCore
    store: Store
    nodes: NodeList
    submissions: Submissions
    daemon: Daemon
    subscribe: Callable[[int], object] = lambda job: None  # has the one who asks hear why that job waits
    count_query: Callable[[float], object] = lambda seconds: None  # is told the CPU time of each, on its thread

    def result_of(self, start: Callable[[Callable[[_T], object], Failed], object]) -> Awaitable[_T]:
        """Waits for something that calls back with its result, or else with an error."""
        result: Deferred[_T] = Deferred()
        self.daemon.request_flush()  # The store goes to work at the end of a turn.
        start(result.callback, result.errback)
        return result

    def until(self, call_back: Callable[[Callable[[], object]], object]) -> Awaitable[None]:
        return self.result_of(lambda then, _: call_back(lambda: then(None)))

    def sleep(self, seconds: float) -> Awaitable[None]:
        return self.until(lambda wake: self.reactor.callLater(seconds, wake))

    def commit(self) -> Awaitable[None]:
        """Waits until all that was done so far is stored, which a full disk can put off for long."""
        return self.until(self.store.after_commit)

    def read(self, query: Query[_T], whole: bool = True) -> Awaitable[_T]:
        """A result that need not be `whole` may be one commit old, which on a busy mesh halves the wait for it."""

        def timed(database: "Database") -> _T:
            began = time.thread_time()
            found = query(database)
            self.count_query(time.thread_time() - began)
            return found

        return self.result_of(lambda then, failed: self.store.read(timed, then, failed, whole))

    def read_job(self, id: int, query: Callable[["Database", JobRow], _T], whole: bool = True) -> Awaitable[_T]:
        """Raises NotFound if there is no such job."""
        return self.read(lambda database: query(database, database.known_job(id)), whole)

    def recall(self, query: Query[_T]) -> Awaitable[_T | None]:
        """Like `read`, but gives None if there is no journal."""
        return self.result_of(lambda then, failed: self.store.recall(query, then, failed))
