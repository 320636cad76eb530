"""Lets the framework tell the running step of a pipeline what its recipe uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobmesh.recipes.resume.dependencies import Footprint

_current: "ContextVar[Footprint | None]" = ContextVar("footprint")
_running: "list[Footprint]" = []  # for the threads that a recipe starts, which inherit no context


def footprint() -> "Footprint | None":
    return _current.get(next(reversed(_running), None))


@contextmanager
def recording(into: "Footprint | None") -> Iterator[None]:
    """With None, nothing is recorded meanwhile."""
    token = _current.set(into)
    if into is not None:
        _running.append(into)
    try:
        yield
    finally:
        _current.reset(token)
        if into is not None:
            _running.remove(into)
