"""What a task asks for, as the user says it and as a profile."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jobmesh.frontend import caller
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import Environment, Profile
from jobmesh.protocols.quantities import parse_memory

Word = str | bytes | os.PathLike[str]
Variables = Mapping[str, str] | Mapping[bytes, bytes]


class TaskOptions(NamedTuple):
    """The fields of a profile that the user may set."""

    cpus: int = 1
    memory: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    timeout: float | None = None
    retries: int = 0
    nodes: tuple[str, ...] = ()
    requeue: bool = True
    priority: int = 0
    env: Environment = ()
    cwd: bytes | None = None
    label: str = ""

    def changed(self, env: Variables | None = None, **given: object) -> "TaskOptions":
        """What is None stays as it is. Raises ValueError or TypeError for what makes no sense."""
        changes = {name: _READERS[name](value) for name, value in given.items() if value is not None}
        if env:
            changes["env"] = tuple({**dict(self.env), **dict(variables(env))}.items())
        return self._replace(**changes) if changes else self

    @property
    def is_per_task(self) -> bool:
        """Limits and retries belong to a task, so under them each call must be one."""
        return bool(self.timeout or self.retries or not self.requeue)

    def labelled(self, function: object) -> "TaskOptions":
        """Names calls by their function. That takes a profile for each function, which gives up the calls' order."""
        name = getattr(function, "__qualname__", None)
        return self._replace(label=name if isinstance(name, str) else type(function).__qualname__)

    def profile(self) -> Profile:
        base = caller.profile()
        return base._replace(**self._replace(cwd=self.cwd or base.cwd)._asdict())


def word(value: Word) -> bytes:
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError("embedded null byte")
    return encoded


def paths(given: Word | Iterable[Word]) -> list[bytes]:
    return [word(given)] if isinstance(given, str | bytes | os.PathLike) else list(map(word, given))


def variables(env: Variables) -> Environment:
    for name, value in env.items():
        if not isinstance(value, str | bytes | os.PathLike):
            raise TypeError(f"the value of the variable {name!r} must be a string, not {value!r}")
    pairs = tuple((word(name), word(value)) for name, value in env.items())
    if any(b"=" in name or not name for name, _ in pairs):
        raise ValueError("illegal environment variable name")
    return pairs


def whole_number(name: str, value: object, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be greater than 0" if least else f"{name} must not be negative")
    if number >= 2**62:
        raise ValueError(f"{name} is too large")
    return number


def _memory(value: object) -> int:
    if not isinstance(value, str):
        value = whole_number("memory", int(value) if isinstance(value, float) else value, 0)
    try:
        return parse_memory(str(value))
    except JobmeshError as error:
        raise ValueError(f"memory: {error}") from None


def _seconds(value: float) -> float | None:
    if isinstance(value, str | bytes):
        raise TypeError(f"timeout is a number of seconds, not {value!r}")
    if not value > 0:
        raise ValueError("timeout must be greater than 0")
    return None if value == float("inf") else float(value)


def _nodes(value: str | Iterable[str]) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("node must be a node's name, or a list of names")
    return tuple(filter(None, names))


_READERS: dict[str, Callable[[Any], Any]] = {  # each is given whatever the user wrote
    "cpus": lambda value: whole_number("cpus", value, 1),
    "memory": _memory,
    "resources": lambda value: tuple(sorted((str(name), whole_number(name, n, 0)) for name, n in dict(value).items())),
    "timeout": _seconds,
    "retries": lambda value: whole_number("retries", value, 0),
    "nodes": _nodes,
    "requeue": bool,
    "priority": lambda value: max(-(2**31), min(2**31, operator.index(value))),
    "cwd": lambda value: word(caller.node_directory(value)),
}
