"""The mesh as a Python object."""

from jobmesh.cluster.call import Call
from jobmesh.cluster.cluster import Cluster
from jobmesh.cluster.errors import CallCrashed, CallKilled, CallTimedOut, RemoteError
from jobmesh.cluster.executor import MeshExecutor, NodeInfo
from jobmesh.frontend.futures.process import Process, ProcessResult
from jobmesh.frontend.futures.session import BrokenCluster

__all__ = [
    "BrokenCluster",
    "Call",
    "CallCrashed",
    "CallKilled",
    "CallTimedOut",
    "Cluster",
    "MeshExecutor",
    "NodeInfo",
    "Process",
    "ProcessResult",
    "RemoteError",
]
