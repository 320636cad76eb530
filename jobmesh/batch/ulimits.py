"""The submitter's ulimits, as --propagate chooses among them."""

import os
import resource
from contextlib import suppress

# The ones that Slurm passes on.
NAMES: tuple[str, ...] = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")


def parse_propagate(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().removeprefix("RLIMIT_") for name in text.upper().split(",") if name.strip())
    if names in ((), ("ALL",)):
        return NAMES
    if names == ("NONE",):
        return ()
    if not set(names) <= set(NAMES):
        raise ValueError(f"write ALL, NONE, or some of {','.join(NAMES)}")
    return names


def own_limits(names: tuple[str, ...]) -> tuple[tuple[str, int | None], ...]:
    """The soft ones. Each system has its own number for no limit."""
    amounts = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in names}
    return tuple((name, None if amount == resource.RLIM_INFINITY else amount) for name, amount in amounts.items())


def keep_only(names: tuple[str, ...]) -> None:
    """For a step: the other limits go back to the node's, which the keeper has. It leads the job's session."""
    for name in set(NAMES).difference(names):
        kind = getattr(resource, f"RLIMIT_{name}")
        with suppress(OSError, ValueError, AttributeError):  # The hard limit is lower now, or Python lacks the call.
            resource.setrlimit(kind, (resource.prlimit(os.getsid(0), kind)[0], resource.getrlimit(kind)[1]))
