"""The environment and directory that a family's tasks start in."""

import functools
import os
import shutil
import sys
from weakref import WeakKeyDictionary

from jobmesh.agent import bundle_copy
from jobmesh.agent.core.model import Attempt, Family, Lane
from jobmesh.protocols.system.gpus import gpu_variable

search_paths: "WeakKeyDictionary[Family, bytes]" = WeakKeyDictionary()  # each one's PATH, after its set-up
_THREADS, _OUR_THREADS = b"OMP_NUM_THREADS", b"JOBMESH_THREADS"


def base_environment(family: Family) -> dict[bytes, bytes]:
    """The environment before the job's set-up has had its say."""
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


def limit_threads(env: dict[bytes, bytes], cpus: int) -> None:
    """OpenBLAS, MKL, BLIS and numexpr all fall back on this one variable, so any that the user sets wins."""
    if _THREADS not in env:
        env[_THREADS] = env[_OUR_THREADS] = b"%d" % cpus


def directory(family: Family, cwd: bytes | None = None) -> bytes:
    if cwd is None:
        cwd = b"~" if family.profile.login_cwd and family.session.reach == "ssh" else family.profile.cwd
    if cwd[:1] == b"/":
        return cwd
    home, rest = os.path.expanduser(b"~"), cwd[2:] if cwd[:2] in (b"~", b"~/") else cwd
    return os.path.join(home, rest) if rest else home


def lane_environment(lane: Lane) -> dict[bytes, bytes]:
    return {gpu_variable(os.environ).encode(): ",".join(lane.gpus).encode()} if lane.gpus else {}


@functools.lru_cache(maxsize=64)
def _python_on(path: bytes) -> bytes:
    return b"python" if shutil.which(b"python", path=os.fsdecode(path)) else os.fsencode(sys.executable)


def fill_blanks(text: bytes, attempt: Attempt, lane: Lane, blob_folder: bytes) -> bytes:
    """Replaces each `tasks.blank`."""
    pieces = text.split(b"\0")
    session = lane.family.session
    numbers = {
        b"JOB_ID": lane.family.job,
        b"TASK_ID": attempt.task,
        b"ATTEMPT": attempt.number,
        b"SLOT": session.first_slot + lane.slot,
    }
    for index in range(1, len(pieces), 2):
        name, _, width = pieces[index].partition(b":")
        if name in numbers:
            pieces[index] = b"%0*d" % (int(width), numbers[name])
        elif name == b"NODE":
            pieces[index] = os.fsencode(session.name)
        elif name == b"PYTHON":
            pieces[index] = _python_on(search_paths[lane.family])
        elif name == b"IMPORTS":
            pieces[index] = os.fsencode(":".join(filter(os.path.isabs, bundle_copy.import_path())))
        else:
            pieces[index] = b"%s/%d" % (blob_folder, int(name))
    return b"".join(pieces)
