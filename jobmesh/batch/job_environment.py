"""The environment that a job is sent with: the caller's, as --export says, and Slurm's variables."""

import codecs
import os
import re

from jobmesh.batch import option_values
from jobmesh.batch.arrays import INDEX_DIGITS, Array
from jobmesh.batch.option_values import read
from jobmesh.batch.options import SlurmOptions
from jobmesh.batch.resources import Resources
from jobmesh.batch.step_environment import CLUSTER, INSIDE_JOB, exported, user_name
from jobmesh.frontend import caller
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import MAX_COMMAND_BYTES, blank
from jobmesh.protocols.system.gpus import GPU_VARIABLES, RESTRICTING_VARIABLES

# What an enclosing job, ours or Slurm's, has said about itself is not true of a job that it submits.
_OF_ENCLOSING_JOB = re.compile(
    r"SLURM_(JOB|ARRAY|STEP|MEM_PER|CPUS|GPUS|NTASKS|NPROCS|TASK_PID|RESTART|PTY|EXPORT_ENV).*"
    r"|JOBMESH_BATCH.*|BASH_FUNC_srun%%|HOSTNAME"
)


def filled_on_node(name: str | int, width: int = 0) -> str:
    """Stands for a value that the node fills in."""
    return blank(str(name), width).decode()


def passed_on(options: SlurmOptions) -> dict[str, str]:
    """With --export-file, that file's variables take the place of the caller's."""
    own = {name: value for name, value in os.environ.items() if not _OF_ENCLOSING_JOB.fullmatch(name)}
    for name in RESTRICTING_VARIABLES:  # They number the GPUs of this machine, or of an enclosing job.
        own.pop(name, None)
    if srun := os.environ.get(INSIDE_JOB):
        own["PATH"] = own.get("PATH", "").replace(os.path.dirname(srun) + ":", "")
    if not (source := options.get("export-file")) or options.get("export", "").upper() == "NONE":
        return exported(options, own)
    with open(int(source) if re.fullmatch("[3-9]|[1-9][0-9]{1,5}", source) else source, "rb") as file:
        listed = parse_export_file(file.read(MAX_COMMAND_BYTES + 1), f"--export-file={source}")
    basics = exported({"export": "NONE"}, own)
    return exported({"export": "ALL," + options.get("export", "")}, basics | listed)


def parse_export_file(data: bytes, name: str) -> dict[str, str]:
    """Slurm ends each NAME=VALUE with a NUL. A file that has none was written in an editor, with one on a line."""
    if len(data) > MAX_COMMAND_BYTES:
        raise JobmeshError(f"{name} is larger than any node's ARG_MAX")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise JobmeshError(f"{name} is in UTF-16: save it as UTF-8")
    data = data.removeprefix(codecs.BOM_UTF8)
    unit, entries = ("entry", data.split(b"\0")) if b"\0" in data else ("line", data.splitlines())
    variables = {}
    for number, entry in enumerate(map(os.fsdecode, entries), 1):
        if match := re.fullmatch(r"\s*([^\s=#][^\s=]*)=(.*)", entry, re.DOTALL):
            variables[match[1]] = match[2] if unit == "entry" else _unquoted(match[2].strip())
        elif entry.strip()[:1] not in ("", "#"):
            raise JobmeshError(f"{name}, {unit} {number}: write NAME=VALUE, not {entry[:80]!r}")
    return variables


def _unquoted(value: str) -> str:
    """Without the quotes or the comment that people put on a line."""
    quoted = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1\s*(?:#.*)?""", value)
    return quoted[2] if quoted else re.split(r"\s#", value)[0].rstrip()


def own_id(array: Array | None, width: int = 0) -> str:
    """SLURM_JOB_ID, which differs for each task of an array."""
    if not array:
        return filled_on_node("JOB_ID", width)
    return filled_on_node("JOB_ID", max(0, width - INDEX_DIGITS)) + filled_on_node("TASK_ID", INDEX_DIGITS)


def job_variables(
    options: SlurmOptions, resources: Resources, array: Array | None, name: str, partition: str
) -> dict[str, str]:
    counts_tasks = not options.keys().isdisjoint({"ntasks", "ntasks-per-node", "ntasks-per-gpu"})
    values: dict[str, object] = {  # by one or more names, less SLURM_
        "JOB_ID JOBID": own_id(array),
        "JOB_NAME": name,
        "JOB_NODELIST NODELIST": filled_on_node("NODE"),
        "JOB_NUM_NODES NNODES": 1,
        "JOB_PARTITION": partition,
        "JOB_USER": user_name(),
        "JOB_UID": os.getuid(),
        "JOB_GID": os.getgid(),
        "JOB_ACCOUNT": options.get("account"),
        "JOB_QOS": options.get("qos"),
        "JOB_DEPENDENCY": options.get("dependency"),
        "CLUSTER_NAME": CLUSTER,
        "SUBMIT_DIR": os.fsdecode(caller.directory()),
        "SUBMIT_HOST": os.uname().nodename,
        "PROCID LOCALID NODEID GTIDS": 0,
        "CPUS_ON_NODE JOB_CPUS_PER_NODE": resources.cpus,
        "TASKS_PER_NODE": resources.tasks if counts_tasks else resources.cpus // resources.cpus_per_task,
        "NTASKS NPROCS": resources.tasks if counts_tasks else None,
        "MEM_PER_NODE": read(options, "mem", option_values.megabytes, None),
        "MEM_PER_CPU": read(options, "mem-per-cpu", option_values.megabytes, None),
        "MEM_PER_GPU": read(options, "mem-per-gpu", option_values.megabytes, None),
        "GPUS_ON_NODE": resources.gpus or None,
        "OVERCOMMIT": 1 if "overcommit" in options else None,
    }
    for option in ("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task"):
        values[option.upper().replace("-", "_")] = options.get(option)
    if array:
        values |= {
            "ARRAY_JOB_ID": filled_on_node("JOB_ID"),
            "ARRAY_TASK_ID": filled_on_node("TASK_ID"),
            "ARRAY_TASK_COUNT": sum(map(len, array.ranges)),
            "ARRAY_TASK_MIN": array.ranges[0][0],
            "ARRAY_TASK_MAX": array.ranges[-1][-1],
            "ARRAY_TASK_STEP": array.step,
        }
    found = {f"SLURM_{n}": str(value) for names, value in values.items() if value is not None for n in names.split()}
    if not resources.gpus:
        found |= dict.fromkeys(GPU_VARIABLES, "")
    return {**found, "SLURMD_NODENAME": filled_on_node("NODE")}
