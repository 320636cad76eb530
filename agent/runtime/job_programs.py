"""Programs that a job brings along for its tasks to call."""

import os
import sys
from collections.abc import Iterable


def with_programs(env: dict[bytes, bytes], programs: Iterable[tuple[bytes, int]], folder: bytes) -> dict[bytes, bytes]:
    """Puts their folder first on the PATH. JOBMESH_PYTHON can run those in Python."""
    path = env.get(b"PATH", os.fsencode(os.defpath))
    return {**env, b"PATH": folder + b":" + path, b"JOBMESH_PYTHON": os.fsencode(sys.executable)}
