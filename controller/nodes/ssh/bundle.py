"""The agent and the libraries that it needs, as pure Python, for a host that has nothing but python3."""

import hashlib
import io
import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import PurePath

from jobmesh.protocols.release import PARTS_ON_NODES, __version__

# Workers and node scripts import these too.
SHARED = (*PARTS_ON_NODES, "cloudpickle", "msgpack")
# These go in a folder that only the agent has on its path, so that they hide none of the host's own.
# tests/controller/nodes/test_ssh_bundle.py checks that nothing is missing.
AGENT_ONLY = (
    "attr",
    "attrs",
    "constantly",
    "incremental",
    "typing_extensions",
    "zope.interface",
    "twisted/_version.py",
    "twisted/_threads",
    "twisted/internet",
    "twisted/logger",
    "twisted/protocols/amp.py",
    "twisted/protocols/basic.py",
    "twisted/python",
)
_LEFT_OUT = {"__pycache__", "test", "tests", "iocpreactor"}


class Bundle:
    """The sources are read once, so that the digest stays true of them if jobmesh is upgraded meanwhile."""

    def __init__(self) -> None:
        self._sources: dict[str, bytes] = {}
        self._archive = b""
        digest = hashlib.sha256()
        for prefix, parts in (("", SHARED), ("lib/", AGENT_ONLY)):
            for name, path in sorted({found for part in parts for found in _files(part)}):
                with open(path, "rb", buffering=0) as file:
                    source = self._sources[prefix + name] = file.read()
                digest.update(b"%s\0%d\0" % (os.fsencode(prefix + name), len(source)))
                digest.update(source)
        self.digest = f"{__version__}-{digest.hexdigest()[:24]}"
        self.bootstrap = self._sources["jobmesh/agent/ssh_bootstrap.py"]

    def archive(self) -> bytes:
        """Slow the first time: call it off the reactor."""
        import zipfile

        if not self._archive:
            buffer = io.BytesIO()
            with zipfile.ZipFile(buffer, "w") as archive:
                for name, source in self._sources.items():
                    archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED, 3)
            self._archive = buffer.getvalue()
        return self._archive


@cache
def bundle() -> Bundle:
    return Bundle()


def _files(part: str) -> Iterator[tuple[str, str]]:
    """The name in the bundle and the path of each source in a module, or in a path under a package.

    Such a path brings the `__init__.py` of each package above it.
    """
    module, _, inside = part.partition("/")
    spec = find_spec(module)
    assert spec is not None and spec.origin is not None, f"{module} is not installed"
    name = part.replace(module, module.replace(".", "/"), 1)
    if spec.submodule_search_locations is None:
        yield f"{name}.py", spec.origin
        return
    for package in PurePath(inside).parents:
        yield str(PurePath(module, package, "__init__.py")), str(PurePath(spec.origin).parent / package / "__init__.py")
    top = os.path.join(os.path.dirname(spec.origin), inside).rstrip("/")
    if top.endswith(".py"):
        yield name, top
    for folder, folders, files in os.walk(top):
        folders[:] = set(folders) - _LEFT_OUT
        for file in files:
            if file.endswith(".py"):
                yield f"{name}{folder.removeprefix(top)}/{file}", os.path.join(folder, file)
