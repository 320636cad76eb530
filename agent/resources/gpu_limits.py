"""No task sees a GPU that its agent was not given."""

import os

from jobmesh.protocols.system.gpus import GPU_VARIABLES, RESTRICTING_VARIABLES

# Only those that are set: without one, the agent has all that the host has.
_GIVEN = {name: os.environb[name] for name in map(os.fsencode, RESTRICTING_VARIABLES) if name in os.environb}


def confine(env: dict[bytes, bytes], whole: bool) -> None:
    """`env` is a task's `whole` environment, or else what it adds to one that has been confined."""
    for name, given in _GIVEN.items():
        if name in env:
            allowed = _ids(given)
            kept = b",".join(gpu for gpu in _ids(env[name]) if gpu in allowed)
            env[name] = kept if kept or os.fsdecode(name) in GPU_VARIABLES else given
        elif whole:
            env[name] = given


def _ids(listed: bytes) -> list[bytes]:
    return listed.replace(b" ", b"").split(b",")
