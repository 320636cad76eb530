"""The mesh as a Python object."""

from jobmesh.cluster.cluster import Cluster, NodeInfo
from jobmesh.cluster.process import Process, ProcessResult

__all__ = ["Cluster", "NodeInfo", "Process", "ProcessResult"]
