"""The environment and directory that a family's tasks start in."""

import os
from collections.abc import Mapping

from jobmesh.agent.core.model import Family, Lane
from jobmesh.protocols.system.gpus import GPU_VARIABLES, RESTRICTING_VARIABLES, gpu_variable

EnvironmentChanges = Mapping[bytes, bytes | None]  # with None for a variable that is removed
_THREADS, _OUR_THREADS = b"OMP_NUM_THREADS", b"JOBMESH_THREADS"
# Only those that are set: without one, the agent has all that the host has.
_GIVEN_GPUS = {name: os.environb[name] for name in map(os.fsencode, RESTRICTING_VARIABLES) if name in os.environb}


def base_environment(family: Family) -> dict[bytes, bytes]:
    """The environment before the job's set-up has changed it."""
    profile = family.profile
    env: dict[bytes, bytes] = {}
    if profile.inherit_env:
        env.update(os.environb if profile.local_env is None else profile.local_env)
    env.update((name, value) for name, value in profile.env if b"\0" not in value)
    if env.get(_THREADS) == env.pop(_OUR_THREADS, b""):  # The caller is itself a task, and never chose it.
        del env[_THREADS]
    env[b"JOBMESH_NODE"] = os.fsencode(family.session.name)
    env[b"JOBMESH_JOB_ID"] = b"%d" % family.job
    return env


def task_environment(family: Family, set_up: EnvironmentChanges) -> dict[bytes, bytes]:
    env = {name: value for name, value in {**base_environment(family), **set_up}.items() if value is not None}
    confine_gpus(env, whole=True)
    # OpenBLAS, MKL, BLIS and numexpr all fall back on this one variable, so any that the user sets wins.
    if _THREADS not in env:
        env[_THREADS] = env[_OUR_THREADS] = b"%d" % family.profile.cpus
    return env


def directory(family: Family, cwd: bytes | None = None) -> bytes:
    if cwd is None:
        cwd = b"~" if family.profile.login_cwd and family.session.reach == "ssh" else family.profile.cwd
    if cwd[:1] == b"/":
        return cwd
    home = os.path.expanduser(b"~")
    rest = cwd[2:] if cwd[:2] in (b"~", b"~/") else cwd
    return os.path.join(home, rest) if rest else home


def lane_environment(lane: Lane) -> dict[bytes, bytes]:
    return {gpu_variable(os.environ).encode(): ",".join(lane.gpus).encode()} if lane.gpus else {}


def confine_gpus(env: dict[bytes, bytes], whole: bool) -> None:
    """No task sees a GPU that its agent was not given. `env` is its `whole` environment, or what it adds to that."""
    for name, given in _GIVEN_GPUS.items():
        if name in env:
            allowed = _gpu_ids(given)
            kept = b",".join(gpu for gpu in _gpu_ids(env[name]) if gpu in allowed)
            env[name] = kept if kept or os.fsdecode(name) in GPU_VARIABLES else given
        elif whole:
            env[name] = given


def _gpu_ids(listed: bytes) -> list[bytes]:
    return listed.replace(b" ", b"").split(b",")
