"""The dashboard: pages, the JSON interface that they read, and metrics, over HTTP on loopback.

Importing this is cheap: twisted.web is loaded only when a dashboard is served.
"""

import os
import secrets
import socket
import time
from collections import Counter, deque

from jobmesh.controller.api.context import Context
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import Address, listen_tcp

TOKEN_FILE = "dashboard.token"
THROUGHPUT_SECONDS = 600


def listen(port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise JobmeshError(f"the dashboard's port must be from 0 to 65535, not {port}")
    try:
        return listen_tcp(Address("127.0.0.1", port))
    except JobmeshError as error:
        raise JobmeshError(f"the dashboard {error}; port 0 picks a free one") from None


class Dashboard:
    """Any thread may make one. It serves from the reactor's next turn."""

    def __init__(self, context: Context, listener: socket.socket) -> None:
        from jobmesh.controller.dashboard.site import Site

        self._reactor, self._ended, self._listener = context.reactor, context.store.ended_counts, listener
        self.port: int = listener.getsockname()[1]
        # A new one each time: whoever takes the port after this controller is sent it by any page left open.
        token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self.port}/?token={token}"
        # For each second: its end, and the rates at which tasks succeeded and failed in it.
        self.throughput: deque[tuple[float, float, float]] = deque(maxlen=THROUGHPUT_SECONDS)
        self._site = Site(context, token)
        if context.daemon.home is not None:
            _save_token(os.path.join(context.daemon.home, TOKEN_FILE), token)
        self._reactor.callFromThread(self._start)

    def _start(self) -> None:
        with self._listener:
            self._listener.setblocking(False)
            self._port = self._reactor.adoptStreamPort(self._listener.fileno(), socket.AF_INET, self._site)
        self._schedule()

    def _schedule(self) -> None:
        self._timer = self._reactor.callLater(1.0, self._sample, self._reactor.seconds(), self._ended.copy())

    def _sample(self, since: float, before: Counter[str]) -> None:
        seconds = self._reactor.seconds() - since
        succeeded, failed = (round((self._ended[s] - before[s]) / seconds, 2) for s in ("succeeded", "failed"))
        self.throughput.append((round(time.time(), 1), succeeded, failed))
        self._schedule()

    def close(self) -> None:
        self._reactor.callFromThread(self._stop)  # which keeps it behind `_start`

    def _stop(self) -> None:
        self._timer.cancel()
        self._port.stopListening()
        self._site.hang_up()


def _save_token(path: str, token: str) -> None:
    """For Prometheus, which reads the file anew for each scrape."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(token)
    except OSError as error:
        raise JobmeshError(f"cannot write {path}: {error.strerror}") from None
