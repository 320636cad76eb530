"""One queue for commands and Python functions on the machines you can reach."""

__version__ = "0.2.0.dev0"
__all__ = [
    "BrokenCluster",
    "Call",
    "CallCrashed",
    "CallKilled",
    "CallTimedOut",
    "Cluster",
    "JobmeshError",
    "MeshExecutor",
    "Pool",
    "Process",
    "RemoteError",
]

# What a host that is reached by ssh is sent: the agent, and what the front ends' scripts import there.
PARTS_ON_NODES = ("jobmesh/agent", "jobmesh/protocols", "jobmesh/recipes", "jobmesh/frontend/parsets")

# Exports load on first use, and `typing` not at all: agents and keepers import this package too.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobmesh.cluster import (
        BrokenCluster,
        Call,
        CallCrashed,
        CallKilled,
        CallTimedOut,
        Cluster,
        MeshExecutor,
        Process,
        RemoteError,
    )
    from jobmesh.pool import Pool
    from jobmesh.protocols.errors import JobmeshError

_HOMES = {
    **dict.fromkeys(__all__, "jobmesh.cluster"),
    "JobmeshError": "jobmesh.protocols.errors",
    "Pool": "jobmesh.pool",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jobmesh' has no attribute {name!r}")
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)
