"""Checks a request, and runs its handler."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from types import ModuleType

from twisted.internet.defer import Deferred

from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import job_control, mesh
from jobmesh.protocols.errors import JobmeshError, Unsupported
from jobmesh.protocols.messages import validation
from jobmesh.protocols.messages.codec import BadMessage
from jobmesh.protocols.messages.requests import BY_NAME, Request
from jobmesh.protocols.release import __version__


def _handlers_in(*modules: ModuleType) -> dict[type, Callable[..., Awaitable[object]]]:
    coroutines = [member for module in modules for member in inspect.getmembers(module, inspect.iscoroutinefunction)]
    return {handler.__annotations__["request"]: handler for name, handler in coroutines if not name.startswith("_")}


HANDLERS = _handlers_in(job_control, mesh)


def load_all_handlers() -> None:
    """These need SQLite, which most embedded controllers never load."""
    from jobmesh.controller.api.handlers import accounting, graph, jobs, output, search, tasks, timeline

    HANDLERS.update(_handlers_in(accounting, graph, jobs, output, search, tasks, timeline))


def read_request(name: str, fields: Mapping[str, object]) -> Request[object]:
    """Raises JobmeshError unless they are what a request declares."""
    if (kind := BY_NAME.get(name)) is None:
        raise _unsupported(f"how to {name!r}")
    if unknown := fields.keys() - kind.field_types.keys():
        raise _unsupported(f"the field {min(unknown)!r} of {name!r}")
    if missing := kind.field_types.keys() - fields.keys() - vars(kind).keys():
        raise JobmeshError(f"cannot {name}: {min(missing)} is missing")
    try:
        return kind(**{field: validation.read_value(field, kind.field_types[field], fields[field]) for field in fields})
    except BadMessage as fault:
        raise JobmeshError(f"cannot {name}: {fault}") from None


def _unsupported(what: str) -> Unsupported:
    advice = "install the same jobmesh for both, and restart the controller"
    return Unsupported(f"the controller (jobmesh {__version__}) does not know {what}: {advice}")


def serve(context: Context, request: Request[object], respond: Callable[[object], object]) -> None:
    """Calls `respond` once, now or later, with the answer or with the JobmeshError that refuses the request."""

    async def outcome() -> object:
        if type(request) not in HANDLERS:
            load_all_handlers()
        try:
            return await HANDLERS[type(request)](context, request)
        except JobmeshError as error:
            return error

    async def run() -> None:
        try:
            respond(await outcome())
        except Exception as error:  # It may have left the core half changed.
            context.daemon.fail(error)

    Deferred.fromCoroutine(run())
