"""Programs that a job brings along for its tasks to call."""

import os
import sys
from collections.abc import Iterable


def with_programs(env: dict[bytes, bytes], programs: Iterable[tuple[bytes, int]], folder: bytes) -> dict[bytes, bytes]:
    """Names the blobs in `folder`, and puts them first on the PATH. JOBMESH_PYTHON can run those in Python."""
    for name, blob in programs:
        try:
            os.link(b"%s/%d" % (folder, blob), b"%s/%s" % (folder, name))
        except OSError:  # It is there already, or the disk is full and the task that calls it will say so.
            pass
    path = env.get(b"PATH", os.fsencode(os.defpath))
    return {**env, b"PATH": folder + b":" + path, b"JOBMESH_PYTHON": os.fsencode(sys.executable)}
