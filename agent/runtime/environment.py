"""The environment and directory that a family's tasks start in."""

import os
from collections.abc import Mapping

from jobmesh.agent.core.model import Family, Lane
from jobmesh.agent.resources import gpu_limits
from jobmesh.protocols.system.gpus import gpu_variable

EnvironmentChanges = Mapping[bytes, bytes | None]  # with None for a variable that is removed
_THREADS, _OUR_THREADS = b"OMP_NUM_THREADS", b"JOBMESH_THREADS"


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
    gpu_limits.confine(env, whole=True)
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
