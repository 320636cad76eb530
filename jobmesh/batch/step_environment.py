"""The variables and names that a job and its steps share."""

import os
import pwd
import re
from collections.abc import Mapping

from jobmesh.batch.options import SlurmOptions

CLUSTER = "jobmesh"
INSIDE_JOB = "JOBMESH_BATCH"  # the path of the job's srun
INSIDE_STEP = "JOBMESH_BATCH_STEP"
TERMINAL_SIZE = ("SLURM_PTY_WIN_ROW", "SLURM_PTY_WIN_COL")
STEP_NAME = "jobmesh-step"  # of srun's process, by which `scancel --signal` finds the tasks
WITH_WARNING = "--with-warning"  # makes srun become the job's command, and signal it before the time limit
LOGIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def exported(options: SlurmOptions, available: Mapping[str, str]) -> dict[str, str]:
    """What --export lets through. Without ALL it starts from what a login would set."""
    entries = re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", options.get("export", "ALL"))
    if "ALL" in map(str.upper, entries):
        chosen = {"USER": user_name(), **available}
    else:
        chosen = {"PATH": LOGIN_PATH, "USER": user_name(), "LOGNAME": user_name()}
        kept = re.compile("SLURM.*|JOBMESH_.*|HOME|SHELL")
        chosen |= {name: value for name, value in available.items() if kept.fullmatch(name)}
    for name, equals, value in (entry.partition("=") for entry in entries):
        if equals and name:
            chosen[name] = value
        elif name in available:
            chosen[name] = available[name]
    return chosen


def step_variables(step: int, tasks: int, rank: int, node: str) -> dict[str, str]:
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(step)),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"), str(tasks)),
        **dict.fromkeys(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), str(tasks)),
        "SLURM_GTIDS": ",".join(map(str, range(tasks))),
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NODELIST": node,
        INSIDE_STEP: "1",
    }
