"""The routes under /api/. Each is one of the controller's verbs, as the commands' `--json` is."""

import os
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import jobmesh
from jobmesh.controller.api.report_requests import Reports
from jobmesh.controller.storage.database import Database
from jobmesh.protocols.errors import JobmeshError

if TYPE_CHECKING:
    from jobmesh.controller.daemon import Controller


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("a whole number")
    return int(text)


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1")


_NUMBERS = ("job", "task", "first", "last", "limit", "finished", "before", "after", "latest")
_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(_NUMBERS, _number),
    **dict.fromkeys(("fold", "unsuccessful"), _flag),
}


class Route(NamedTuple):
    method: str
    path: str  # with {names} for the verb's arguments
    verb: str
    options: tuple[str, ...] = ()  # that the query may give

    def match(self, path: str) -> re.Match[str] | None:
        return re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", self.path), path)


ROUTES = [
    Route("GET", "/api/info", "about"),
    Route("GET", "/api/overview", "overview", ("finished", "before")),
    Route("GET", "/api/nodes", "nodes"),
    Route("GET", "/api/jobs", "jobs", ("finished",)),
    Route("GET", "/api/jobs/{job}", "show", ("first", "limit", "unsuccessful")),
    Route("GET", "/api/jobs/{job}/summary", "summary"),
    Route("GET", "/api/jobs/{job}/tasks", "tasks", ("first", "limit", "state", "rule", "node", "text")),
    Route("GET", "/api/jobs/{job}/tasks/{task}", "task"),
    Route("GET", "/api/jobs/{job}/tasks/{task}/output", "tail", ("after",)),
    Route("GET", "/api/jobs/{job}/choices", "choices"),
    Route("GET", "/api/jobs/{job}/graph", "graph", ("fold",)),
    Route("GET", "/api/jobs/{job}/timeline", "timeline", ("first", "last")),
    Route("GET", "/api/history", "history", ("name", "latest")),
    Route("POST", "/api/jobs/{job}/cancel", "cancel_job"),
    Route("POST", "/api/jobs/{job}/tasks/{task}/cancel", "cancel_task"),
    Route("POST", "/api/jobs/{job}/retry", "retry"),
    Route("POST", "/api/nodes/{node}/drain", "drain_node"),
    Route("POST", "/api/nodes/{node}/resume", "resume_node"),
]
MOST_SHOWN_TASKS = 10_000


class _Verbs(Reports):
    """Where a route's arguments are not quite its verb's."""

    query_seconds = 0.0  # of CPU, by which a page sets its pace

    def _read(self, query: Callable[[Database], Any], then: Callable[[Any], object], whole: bool = True) -> None:
        def timed(database: Database) -> Any:
            began = time.thread_time()
            found = query(database)
            self.query_seconds += time.thread_time() - began
            return found

        super()._read(timed, then, whole)

    def about(self) -> None:
        standing = self._controller.home is not None
        self._reply({"version": jobmesh.__version__, "host": os.uname().nodename, "standing": standing})

    def show(self, job: int, first: int = 0, limit: int = 1000, unsuccessful: bool = False) -> None:
        if limit > MOST_SHOWN_TASKS:
            raise JobmeshError(f"a page holds at most {MOST_SHOWN_TASKS} tasks")
        super().show(job, first, limit, unsuccessful)

    def cancel_job(self, job: int) -> None:
        self.cancel(job, reason="it was cancelled from the dashboard")

    def cancel_task(self, job: int, task: int) -> None:
        self.cancel(job, [task], reason="it was cancelled from the dashboard")

    def drain_node(self, node: str) -> None:
        self.drain([node])

    def resume_node(self, node: str) -> None:
        self.drain([node], draining=False)


def serve(
    controller: "Controller",
    method: str,
    path: str,
    query: str,
    send: Callable[[int, object], None],
    set_header: Callable[[str, str], object],
) -> None:
    def answer(value: object, error: str) -> None:
        set_header("Server-Timing", f"query;dur={verbs.query_seconds * 1000:.1f}")
        missing = re.match(r"there is no (job|node) |job \d+ has no task ", error)
        send(404 if missing else 400, {"error": error}) if error else send(200, value)

    verbs = _Verbs(controller, answer)
    found = next(((route, match) for route in ROUTES if (match := route.match(path.rstrip("/")))), None)
    if found is None:
        send(404, {"error": f"there is no route {path}"})
    elif found[0].method != method:
        set_header("Allow", found[0].method)
        send(405, {"error": f"{path} takes only {found[0].method}"})
    else:
        try:
            arguments = _arguments(*found, query)
        except JobmeshError as error:
            answer(None, str(error))
        else:
            verbs.serve(found[0].verb, arguments)


def _arguments(route: Route, match: re.Match[str], query: str) -> dict[str, Any]:
    texts = dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))
    if unknown := [name for name in texts if name not in route.options]:
        raise JobmeshError(f"{route.path} has no option {unknown[0]!r}; it takes {', '.join(route.options) or 'none'}")
    texts.update({name: unquote(text, errors="surrogateescape") for name, text in match.groupdict().items()})
    arguments = {}
    for name, text in texts.items():
        try:
            arguments[name] = _READERS.get(name, str)(text)
        except ValueError as expected:
            raise JobmeshError(f"{name} must be {expected}, not {text!r}") from None
    return arguments
