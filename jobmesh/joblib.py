"""The joblib backend `jobmesh`. Importing this registers it, and so does making a Cluster once joblib is loaded."""

from jobmesh.cluster.cluster import newest_cluster
from jobmesh.cluster.joblib_backend import JobmeshBackend

__all__ = ["JobmeshBackend"]

JobmeshBackend.register(newest_cluster)
