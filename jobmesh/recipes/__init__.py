"""Recipes and pipelines in the manner of LOFAR's pipeline framework."""

# Names load on first use: every node script imports this package, and needs next to nothing of it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobmesh.recipes.clusterdesc import ClusterDesc as ClusterDesc
    from jobmesh.recipes.clusterdesc import get_compute_nodes as get_compute_nodes
    from jobmesh.recipes.clusterdesc import get_head_node as get_head_node
    from jobmesh.recipes.data_map import DataMap as DataMap
    from jobmesh.recipes.data_map import DataProduct as DataProduct
    from jobmesh.recipes.data_map import align_data_maps as align_data_maps
    from jobmesh.recipes.data_map import load_data_map as load_data_map
    from jobmesh.recipes.data_map import store_data_map as store_data_map
    from jobmesh.recipes.parset import Parset as Parset

_MODULES = {
    "clusterdesc": ("ClusterDesc", "get_compute_nodes", "get_head_node"),
    "data_map": ("DataMap", "DataProduct", "align_data_maps", "load_data_map", "store_data_map"),
    "parset": ("Parset",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jobmesh.recipes' has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)
