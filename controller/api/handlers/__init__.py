"""A coroutine for each of `protocols.messages.requests`. It returns the answer, or refuses by raising JobmeshError.

Any other exception stops the controller, so a handler checks whatever the request's annotations cannot say.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[object]])
HANDLERS: dict[type, Callable[..., Awaitable[object]]] = {}


def handler(function: _Handler) -> _Handler:
    """Makes it the handler of the type that its `request` is annotated with."""
    HANDLERS[function.__annotations__["request"]] = function
    return function
