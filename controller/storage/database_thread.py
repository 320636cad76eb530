"""The thread that alone uses a database, so that the reactor never waits for the disk."""

import queue
import sqlite3
import threading
from collections.abc import Callable
from typing import Any

from twisted.logger import Logger

from jobmesh.controller.storage.database import Database
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.reactors import Reactor

Query = Callable[[Database], Any]
Done = Callable[[Any, str], object]  # is given the value, or else why there is none
_log = Logger()


class DatabaseThread:
    """Does its work in the order given."""

    def __init__(self, reactor: Reactor, database: Database) -> None:
        self._reactor, self._database = reactor, database
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jobmesh-database", daemon=True)

    def _serve(self) -> None:
        while work := self._work.get():
            work()

    def do(self, work: Callable[[], object]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._work.put(work)

    def read(self, query: Query, done: Done) -> None:
        """`done` is called on the reactor's thread."""

        def run() -> None:
            try:
                value, error = query(self._database), ""
            except (JobmeshError, OSError, sqlite3.Error) as failure:
                value, error = None, str(failure)
            except Exception as failure:
                _log.failure("A query failed")
                value, error = None, f"the query failed: {failure!r}"
            self._reactor.callFromThread(done, value, error)

        self.do(run)

    def close(self, wait: bool) -> None:
        self.do(self._database.sql.close)
        self._work.put(None)
        if wait:
            self._thread.join()
