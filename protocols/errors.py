"""The errors that users see. Programs tell them apart by class, and peers by code: never by their words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Is told of a fault of our own, after which state may be half changed, and stops the program.
OnFault = Callable[[Exception], object]


class JobmeshError(Exception):
    """Something the user can mend. The message names the cause, and is shown without a traceback."""

    code = "refused"


class NotFound(JobmeshError):
    """There is no such job, task or node."""

    code = "not found"


class Unsupported(JobmeshError):
    """The peer is another version of jobmesh, which does not know a request or one of its fields."""

    code = "unsupported"


class NoNodeReached(JobmeshError):
    """An embedded controller has given up. It is made from a dict of the reasons, by the nodes' addresses."""

    @property
    def reasons(self) -> dict[str, str]:
        return dict(self.args[0])

    def __str__(self) -> str:
        return "no node could be reached:" + "".join(f"\n  {node}: {why}" for node, why in self.reasons.items())


def reraise(error: Exception) -> None:
    raise error


def error_from(code: str, message: str) -> JobmeshError:
    """The error that a peer has sent. A code of a later version gives a plain JobmeshError."""
    classes: dict[str, type[JobmeshError]] = {kind.code: kind for kind in (NotFound, Unsupported)}
    return classes.get(code, JobmeshError)(message)


@contextmanager
def error_context(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of those kinds into a JobmeshError that reads `CONTEXT: CAUSE`."""
    try:
        yield
    except kinds as error:
        raise JobmeshError(f"{context}: {getattr(error, 'strerror', None) or error}") from None
