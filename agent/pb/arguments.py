"""Checks what a client passes. A bad call fails by itself, with a message, and leaves no traceback in the log."""

import functools
import inspect
import math
import os
from collections.abc import Callable

from twisted.spread import pb

from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.messages.tasks import Command, Profile


@functools.lru_cache(maxsize=256)
def _check_call(function: Callable[..., object], count: int, keywords: tuple[str, ...]) -> None:
    inspect.signature(function).bind(None, *range(count), **dict.fromkeys(keywords))


class Checked(pb.Referenceable):
    def remoteMessageReceived(self, broker: pb.Broker, message: bytes, args: object, kw: object) -> object:
        # PB's own version logs the arguments of a mistaken call, and an environment may hold secrets.
        name = os.fsdecode(message)
        if (method := getattr(self, f"remote_{name}", None)) is None:
            known = ", ".join(each.removeprefix("remote_") for each in dir(self) if each.startswith("remote_"))
            raise pb.Error(f"there is no method {name[:80]!r}: there are {known}")
        try:
            positional, named = broker.unserialize(args), broker.unserialize(kw)
            _check_call(method.__func__, len(positional), tuple(named))
        except Exception as error:
            raise pb.Error(f"{name}: {error!s:.200}") from None
        return broker.serialize(method(*positional, **named))


def _word(value: object, what: str) -> bytes:
    if not isinstance(value, str | bytes) or b"\0" in (word := os.fsencode(value)):
        raise pb.Error(f"{what} must be str or bytes, without NUL")
    return word


def _mapping(value: object, what: str) -> dict[object, object]:
    if not isinstance(value, dict | None):
        raise pb.Error(f"{what} must be a dict")
    return value or {}


def _amount(value: object, what: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise pb.Error(f"{what} must be a whole number from {least} to {most}, which is what this node has")
    return value


def command(argv: object) -> Command:
    if not isinstance(argv, list | tuple) or not argv:
        raise pb.Error("argv must be a list of a program and its arguments; for shell text, use ['sh', '-c', text]")
    return Command([_word(word, "each of argv") for word in argv], live_stdin=True)


def profile(
    facts: Facts, cwd: object, env: object, timeout: object, cpus: object, memory: object, resources: object
) -> Profile:
    """Refuses what the node could never run, which would otherwise wait for ever."""
    variables = tuple((_word(name, "env"), _word(value, "env")) for name, value in _mapping(env, "env").items())
    if any(not name or b"=" in name for name, _ in variables):
        raise pb.Error("a name in env is empty, or holds =")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise pb.Error("timeout must be a number of seconds above 0")
    wanted = {os.fsdecode(_word(name, "resources")): count for name, count in _mapping(resources, "resources").items()}
    offered = dict(facts.resources)
    return Profile(
        cpus=_amount(cpus, "cpus", 1, facts.slots),
        memory=_amount(memory, "memory", 0, facts.memory),
        resources=tuple((name, _amount(count, name[:80], 0, offered.get(name, 0))) for name, count in wanted.items()),
        timeout=timeout,
        requeue=False,
        cwd=_word(cwd, "cwd"),
        env=variables,
    )
