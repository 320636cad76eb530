"""pydantic makes a class for each `Box[int]`, and finds it again in a cache. A copy would be a second class."""

import importlib

Subscript = tuple[type, tuple[object, ...]]


def subscript(cls: type) -> Subscript | None:
    """The generic model and the arguments that it was made from."""
    metadata = vars(cls).get("__pydantic_generic_metadata__")
    return (metadata["origin"], metadata["args"]) if metadata and metadata["origin"] else None


def cached(cls: type, origin: type, arguments: tuple[object, ...]) -> type:
    """Stored calls name this. A worker cannot subscript `origin` instead, as that may not have its fields yet."""
    generics = importlib.import_module("pydantic._internal._generics")
    generics.set_cached_generic_type(origin, arguments, cls, origin, arguments)
    return cls
