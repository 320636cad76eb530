"""Cluster descriptions: parsets that list a cluster's hosts and disks, and may name sub-clusters."""

import itertools
import os
import re
from collections.abc import Iterator

from jobmesh.frontend.parsets.parset import Parset
from jobmesh.frontend.parsets.value_syntax import MAX_DEPTH
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.text_files import Path

MAX_FILES = 1000
_ROLES = {f"{role}.nodes": role for role in ("compute", "storage", "head")}


def is_clusterdesc(text: str) -> bool:
    """Tells a description from a plain list of nodes."""
    keys = r"^\ufeff?[ \t]*(ClusterName|SubClusters|Compute\.Nodes)[ \t]*="
    return bool(re.search(keys, text, re.MULTILINE | re.IGNORECASE))


class ClusterDesc:
    """Its keys may be in either case."""

    def __init__(self, filename: Path, _parents: tuple[str, ...] = (), _count: Iterator[int] | None = None) -> None:
        self.filename = os.fspath(filename)
        self._parset = Parset(filename)
        self._keys = {key.lower(): key for key in self._parset}
        if "clustername" not in self._keys:
            raise JobmeshError(f"{filename} has no ClusterName, which a cluster description needs")
        self.name = self._parset.getString(self._keys["clustername"])
        lineage, count = (*_parents, os.path.realpath(filename)), _count or itertools.count(2)
        self.subclusters = [self._subcluster(name, lineage, count) for name in self._own("subclusters")]

    def _subcluster(self, name: str, lineage: tuple[str, ...], count: Iterator[int]) -> "ClusterDesc":
        path = os.path.join(os.path.dirname(self.filename), os.path.expanduser(name))
        if os.path.realpath(path) in lineage:
            problem = "is a sub-cluster of itself"
        elif len(lineage) > MAX_DEPTH:
            problem = f"is a sub-cluster deeper than the limit of {MAX_DEPTH}"
        elif next(count) > MAX_FILES:
            problem = f"is past the limit of {MAX_FILES} files in one description"
        elif not os.path.exists(path):
            problem = "does not exist"
        else:
            return ClusterDesc(path, lineage, count)
        raise JobmeshError(f"{self._parset.where(self._keys['subclusters'])}: {path} {problem}")

    def _own(self, key: str) -> list[str]:
        if key not in self._keys:
            return []
        names = self._parset.names(self._keys[key], expandable=True)
        if key in _ROLES and (bad := [name for name in names if re.search(r"\s|\.\.", name)]):
            where = self._parset.where(self._keys[key])
            raise JobmeshError(f"{where}: {bad[0]!r} is not a host: write [one, two] or [node01..16]")
        return names

    def _numbered(self, role: str) -> list[str]:
        """The older form: `Node0.NodeName = host`, whose role is any unless `Node0.NodeType` names one."""
        return [
            name
            for key in self._keys
            if (node := re.fullmatch(r"(node[0-9]+)\.nodename", key))
            and (self._own(f"{node[1]}.nodetype") or ["any"])[0].lower() in (role, "any")
            for name in self._own(key)
        ]

    def get(self, key: str, recursive: bool = True) -> list[str]:
        """This file's values and then each sub-cluster's, with any duplicates."""
        key = key.lower()
        found = self._own(key) + (self._numbered(_ROLES[key]) if key in _ROLES else [])
        return found + [value for cluster in self.subclusters if recursive for value in cluster.get(key)]

    def keys(self, recursive: bool = True) -> list[str]:
        below = [key for cluster in self.subclusters if recursive for key in cluster.keys()]  # noqa: SIM118
        return list(dict.fromkeys([*self._parset, *below]))


def get_compute_nodes(clusterdesc: ClusterDesc) -> list[str]:
    return clusterdesc.get("Compute.Nodes")


def get_head_node(clusterdesc: ClusterDesc) -> str:
    if not (heads := clusterdesc.get("Head.Nodes")):
        raise JobmeshError(f"{clusterdesc.filename} has no Head.Nodes")
    return heads[0]
