"""The groups of a standing controller's nodes, as `submit -p` and `run -S @GROUP` name them."""

from collections.abc import Iterable

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.views import NodeView


def has_groups(nodes: Iterable[NodeView], wanted: Iterable[str], advice: str = "") -> bool:
    """False for a mesh without any. One that has groups refuses an unknown one, which is most likely a slip."""
    known = {group for node in nodes for group in node["groups"]}
    if known and (unknown := set(wanted) - known):
        raise JobmeshError(f"there is no group {min(unknown)}: the mesh has {', '.join(sorted(known))}{advice}")
    return bool(known)
