"""The HTTP side: assets for anyone, and all else for whoever has the token."""

import hmac
import io
import json
import time
from pathlib import Path

from twisted.protocols.policies import WrappingFactory
from twisted.web import resource, server

from jobmesh.controller.api.context import Context
from jobmesh.controller.dashboard import api

IDLE_SECONDS = 60
_ASSET_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Server": "jobmesh",
}


def _assets() -> dict[str, tuple[str, bytes]]:
    """The type and content of each, by the path that it is served under. No other file can be named."""
    static = Path(__file__).with_name("static")
    found = {"/": static / "index.html"}
    for prefix, folder in (("/static", static), ("/static/vendor", static / "vendor")):
        found.update({f"{prefix}/{entry.name}": entry for entry in folder.iterdir() if entry.suffix in _ASSET_TYPES})
    return {path: (_ASSET_TYPES[file.suffix], file.read_bytes()) for path, file in found.items()}


class _BodilessRequest(server.Request):
    """No route reads a body, so none is kept: twisted.web would spool it to disk before the token is checked."""

    def gotLength(self, length: int | None) -> None:
        self.content = io.BytesIO()

    def handleContentChunk(self, data: bytes) -> None:
        pass


class _Root(resource.Resource):
    isLeaf = True

    def __init__(self, context: Context, token: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._context, self._token, self._assets = context, token, _assets()

    def render(self, request: server.Request) -> int:
        hung_up: list[object] = []
        request.notifyFinish().addErrback(hung_up.append)

        def send(status: int, content_type: str, body: bytes) -> None:
            if not hung_up:
                request.setResponseCode(status)
                own = {"Content-Type": content_type, "Content-Length": str(len(body)), "Jobmesh-Time": str(time.time())}
                for name, value in {**_HEADERS, **own}.items():
                    request.setHeader(name, value)
                request.write(body if request.method != b"HEAD" else b"")
                request.finish()

        def send_json(status: int, value: object) -> None:
            send(status, "application/json", json.dumps(value, separators=(",", ":")).encode())

        method = "GET" if request.method == b"HEAD" else request.method.decode("latin-1")
        path, _, query = request.uri.decode("latin-1").partition("?")
        if method == "GET" and (asset := self._assets.get(path)):
            send(200, *asset)
        elif not self._has_token(request):
            request.setHeader("WWW-Authenticate", 'Bearer realm="jobmesh"')
            send_json(401, {"error": "send the dashboard's token as `Authorization: Bearer TOKEN`"})
        elif (method, path) == ("GET", "/metrics"):
            from jobmesh.controller.dashboard import metrics

            send(200, metrics.CONTENT_TYPE, metrics.render(self._context))
        else:
            samples = self._context.daemon.throughput()
            request.setHeader("Jobmesh-Rate", f"{sum(samples[-1][1:]) if samples else 0:.0f}")
            api.serve(self._context, method, path, query, send_json, request.setHeader)
        return server.NOT_DONE_YET

    def _has_token(self, request: server.Request) -> bool:
        """Only a header will do. No other site's page can send one here, so none can forge an action."""
        scheme, _, token = (request.getHeader(b"authorization") or b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token.encode())


class _UnloggedSite(server.Site):
    noisy = False

    def log(self, request: object) -> None:
        """The address of the first page holds the token."""


class Site(WrappingFactory):
    noisy = False

    def __init__(self, context: Context, token: str) -> None:
        site = _UnloggedSite(_Root(context, token), _BodilessRequest, timeout=IDLE_SECONDS, reactor=context.reactor)  # type: ignore[no-untyped-call]
        super().__init__(site)  # type: ignore[no-untyped-call]

    def logPrefix(self) -> str:
        return "The dashboard"

    def hang_up(self) -> None:
        for protocol in list(self.protocols):
            protocol.transport.abortConnection()
