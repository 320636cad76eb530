"""Stored pickles and the digests of steps' inputs name `ClusterDesc` in this module, so it stays its public home."""

import jobmesh.recipes.parset  # noqa: F401 (a description holds a parset, which is pickled with it)
from jobmesh.frontend.parsets.clusterdesc import ClusterDesc, get_compute_nodes, get_head_node

__all__ = ["ClusterDesc", "get_compute_nodes", "get_head_node"]
ClusterDesc.__module__ = __name__
