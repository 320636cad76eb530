"""Recipes and pipelines in the manner of LOFAR's pipeline framework."""

# Names load on first use: every node script imports this package, and needs next to nothing of it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobmesh.recipes import ingredient as ingredient
    from jobmesh.recipes.clusterdesc import ClusterDesc as ClusterDesc
    from jobmesh.recipes.clusterdesc import get_compute_nodes as get_compute_nodes
    from jobmesh.recipes.clusterdesc import get_head_node as get_head_node
    from jobmesh.recipes.command_line import PipelineQuit as PipelineQuit
    from jobmesh.recipes.data_map import DataMap as DataMap
    from jobmesh.recipes.data_map import DataProduct as DataProduct
    from jobmesh.recipes.data_map import align_data_maps as align_data_maps
    from jobmesh.recipes.data_map import load_data_map as load_data_map
    from jobmesh.recipes.data_map import store_data_map as store_data_map
    from jobmesh.recipes.jobs import ComputeJob as ComputeJob
    from jobmesh.recipes.node import NodeTask as NodeTask
    from jobmesh.recipes.parset import Parset as Parset
    from jobmesh.recipes.pipeline import Pipeline as Pipeline
    from jobmesh.recipes.pipeline import PipelineRecipeFailed as PipelineRecipeFailed
    from jobmesh.recipes.recipe import BaseRecipe as BaseRecipe
    from jobmesh.recipes.recipe import RemoteCommandRecipeMixIn as RemoteCommandRecipeMixIn
    from jobmesh.recipes.segfaults import catch_segfaults as catch_segfaults
    from jobmesh.recipes.testing import run_recipe as run_recipe

_MODULES = {
    "clusterdesc": ("ClusterDesc", "get_compute_nodes", "get_head_node"),
    "command_line": ("PipelineQuit",),
    "data_map": ("DataMap", "DataProduct", "align_data_maps", "load_data_map", "store_data_map"),
    "jobs": ("ComputeJob",),
    "node": ("NodeTask",),
    "parset": ("Parset",),
    "pipeline": ("Pipeline", "PipelineRecipeFailed"),
    "recipe": ("BaseRecipe", "RemoteCommandRecipeMixIn"),
    "segfaults": ("catch_segfaults",),
    "testing": ("run_recipe",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = ["ingredient", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'jobmesh.recipes' has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_HOMES[name]}", fromlist=[name]), name)
