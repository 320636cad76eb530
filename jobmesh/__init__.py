"""One queue for commands and Python functions on the machines you can reach."""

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
    from jobmesh.protocols.release import __version__ as __version__

_HOMES = {
    **dict.fromkeys(__all__, "jobmesh.cluster"),
    "JobmeshError": "jobmesh.protocols.errors",
    "Pool": "jobmesh.pool",
    "__version__": "jobmesh.protocols.release",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jobmesh' has no attribute {name!r}")
    return getattr(__import__(_HOMES[name], fromlist=[name]), name)
