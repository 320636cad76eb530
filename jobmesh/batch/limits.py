"""The submitter's ulimits, as --propagate chooses among them."""

import resource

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
