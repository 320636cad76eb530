"""The routes under /api/. Each makes one of the client's requests, as the commands' `--json` does."""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from jobmesh.controller.api import dispatch
from jobmesh.controller.api.context import Context
from jobmesh.protocols.errors import JobmeshError, NotFound
from jobmesh.protocols.messages import requests
from jobmesh.protocols.quantities import parse_integer

MOST_SHOWN_TASKS = 10_000
_NUMBERS = ("job", "task", "first", "last", "limit", "finished", "before", "after", "latest")
_FLAGS = ("fold", "unsuccessful")


class Route(NamedTuple):
    method: str
    path: str  # with {names} for the arguments of `make`
    make: Callable[..., requests.Request[object]]
    options: tuple[str, ...] = ()  # that the query may give

    def match(self, path: str) -> dict[str, str] | None:
        """The arguments in the path, if it is this route's."""
        found = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", self.path), path.rstrip("/"))
        return found.groupdict() if found else None


def _show(job: int, first: int = 0, limit: int = 1000, unsuccessful: bool = False) -> requests.ShowJob:
    if limit > MOST_SHOWN_TASKS:
        raise JobmeshError(f"a page holds at most {MOST_SHOWN_TASKS} tasks")
    return requests.ShowJob(job, first, limit, unsuccessful)


def _cancel(job: int, task: int | None = None) -> requests.CancelTasks:
    return requests.CancelTasks(job, None if task is None else [task], reason="it was cancelled from the dashboard")


ROUTES = [
    Route("GET", "/api/info", requests.GetAbout),
    Route("GET", "/api/overview", requests.GetOverview, ("finished", "before")),
    Route("GET", "/api/nodes", requests.ListNodes),
    Route("GET", "/api/jobs", requests.ListJobs, ("finished",)),
    Route("GET", "/api/jobs/{job}", _show, ("first", "limit", "unsuccessful")),
    Route("GET", "/api/jobs/{job}/summary", requests.SummariseJob),
    Route("GET", "/api/jobs/{job}/tasks", requests.SearchTasks, ("first", "limit", "state", "rule", "node", "text")),
    Route("GET", "/api/jobs/{job}/tasks/{task}", requests.ShowTask),
    Route("GET", "/api/jobs/{job}/tasks/{task}/output", requests.TailOutput, ("after",)),
    Route("GET", "/api/jobs/{job}/choices", requests.GetSearchChoices),
    Route("GET", "/api/jobs/{job}/graph", requests.GetGraph, ("fold",)),
    Route("GET", "/api/jobs/{job}/timeline", requests.GetTimeline, ("first", "last")),
    Route("GET", "/api/history", requests.GetUsage, ("name", "latest")),
    Route("POST", "/api/jobs/{job}/cancel", _cancel),
    Route("POST", "/api/jobs/{job}/tasks/{task}/cancel", _cancel),
    Route("POST", "/api/jobs/{job}/retry", requests.RetryJob),
    Route("POST", "/api/nodes/{node}/drain", lambda node: requests.DrainNodes([node])),
    Route("POST", "/api/nodes/{node}/resume", lambda node: requests.DrainNodes([node], draining=False)),
]


def serve(
    context: Context,
    method: str,
    path: str,
    query: str,
    send: Callable[[int, object], None],
    set_header: Callable[[str, str], object],
) -> None:
    query_seconds: list[float] = []  # of CPU, by which a page sets its pace

    def respond(outcome: object) -> None:
        set_header("Server-Timing", f"query;dur={sum(query_seconds) * 1000:.1f}")
        if isinstance(outcome, JobmeshError):
            send(404 if isinstance(outcome, NotFound) else 400, {"error": str(outcome)})
        else:
            send(200, outcome)

    route = next((route for route in ROUTES if route.match(path) is not None), None)
    if route is None:
        send(404, {"error": f"there is no route {path}"})
    elif route.method != method:
        set_header("Allow", route.method)
        send(405, {"error": f"{path} takes only {route.method}"})
    else:
        try:
            made = route.make(**_arguments(route, path, query))
            request = dispatch.read_request(made.wire_name, made.given_fields())
        except JobmeshError as error:
            respond(error)
        else:
            dispatch.serve(context._replace(count_query=query_seconds.append), request, respond)


def _arguments(route: Route, path: str, query: str) -> dict[str, object]:
    texts = dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))
    if unknown := [name for name in texts if name not in route.options]:
        raise JobmeshError(f"{route.path} has no option {unknown[0]!r}; it takes {', '.join(route.options) or 'none'}")
    texts |= {name: unquote(text, errors="surrogateescape") for name, text in (route.match(path) or {}).items()}
    return {name: _value(name, text) for name, text in texts.items()}


def _value(name: str, text: str) -> object:
    if name in _NUMBERS:
        return parse_integer(text, f"{name} must be a whole number, not {text!r}")
    if name not in _FLAGS:
        return text
    if text.lower() not in ("true", "false", "1", "0"):
        raise JobmeshError(f"{name} must be true or false, not {text!r}")
    return text.lower() in ("true", "1")
