"""What the submitted calls of one function under one profile share."""

import copy
import marshal
from collections.abc import Sequence

from jobmesh.cluster.chunk import ChunkSizer
from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.profiles import Profiles
from jobmesh.protocols import calls
from jobmesh.protocols.calls.script_state import Pickled


class CallSpec:
    def __init__(
        self, profiles: Profiles, profile: int, header: bytes | int, blobs: Sequence[Blob], versions: object
    ) -> None:
        self._profiles, self.profile, self.header = profiles, profile, header
        self._blobs, self._versions = blobs, versions  # The mesh and the workers keep these while they are held here.
        self.blob_numbers = [blob.number for blob in blobs]
        self.sizer = ChunkSizer()
        self.unfinished_chunks = 0
        self.slots_for_chunks = float("inf")  # On a mesh with fewer, each call is a task.

    def payload(self, arguments: Pickled) -> bytes:
        """Of a call that is a task of its own."""
        return marshal.dumps((calls.SINGLE, self.header, arguments))

    def with_blobs(self, blobs: Sequence[Blob]) -> "CallSpec":
        spec = copy.copy(self)
        spec._blobs = [*self._blobs, *blobs]
        spec.blob_numbers = [blob.number for blob in spec._blobs]
        return spec

    def avoiding(self, node: str) -> "CallSpec | None":
        profile = self._profiles.avoiding(self.profile, node)
        return None if profile is None else self._with_profile(profile)

    def ahead(self) -> "CallSpec":
        """For calls that had reached a node, and so must not go to the back of the queue."""
        return self._with_profile(self._profiles.ahead_of(self.profile))

    def _with_profile(self, profile: int) -> "CallSpec":
        spec = copy.copy(self)
        spec.profile = profile
        return spec
