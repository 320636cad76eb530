"""What a job or a step asks for: tasks, CPUs, memory and other resources, all on one node."""

from typing import NamedTuple

from jobmesh.batch import option_values
from jobmesh.batch.option_values import count, read
from jobmesh.batch.options import SlurmOptions
from jobmesh.protocols.errors import JobmeshError

ONE_NODE = "a job runs on one node here: use an array to spread work over several"


class Resources(NamedTuple):
    tasks: int
    cpus_per_task: int
    cpus: int
    gpus: int
    megabytes: int  # 0 for no limit
    others: dict[str, int]  # the counts of --gres, besides GPUs


def _least_nodes(text: str) -> int:
    return count(option_values.matched("([0-9]+)(?:-[0-9]+)?", text, "write a number, or MIN-MAX")[1])


def parse_resources(options: SlurmOptions, tasks: int = 1, cpus_per_task: int = 1) -> Resources:
    """`tasks` and `cpus_per_task` hold where the options name none."""
    if (nodes := read(options, "nodes", _least_nodes, 1)) > 1:
        raise JobmeshError(f"--nodes asks for {nodes} nodes at once, and {ONE_NODE}")
    resources = read(options, "gres", option_values.amounts, dict[str, int]())
    named = [read(options, name, option_values.gpus, 0) for name in ("gpus", "gpus-per-node")]
    gpus = max(resources.pop("gpu", 0), resources.pop("gpus", 0), *named)
    per_node = read(options, "ntasks-per-node", count, 0)
    tasks = read(options, "ntasks", count, per_node or read(options, "ntasks-per-gpu", count, 0) * gpus or tasks)
    if 0 < per_node < tasks:
        raise JobmeshError(f"{tasks} tasks at {per_node} a node need several nodes at once, and {ONE_NODE}")
    gpus = max(gpus, tasks * read(options, "gpus-per-task", option_values.gpus, 0))
    cpus_per_task = read(options, "cpus-per-task", count, cpus_per_task)
    cpus = max(
        cpus_per_task * (1 if "overcommit" in options else tasks),
        gpus * read(options, "cpus-per-gpu", count, 0),
        read(options, "mincpus", count, 1),
    )
    sharers = {name: n for name, n in (("mem", 1), ("mem-per-cpu", cpus), ("mem-per-gpu", gpus)) if name in options}
    if len(sharers) > 1:
        raise JobmeshError(f"--{' and --'.join(sharers)} exclude one another")
    if "mem-per-gpu" in options and not gpus:
        raise JobmeshError("--mem-per-gpu needs GPUs to be asked for")
    megabytes = sum(read(options, name, option_values.megabytes, 0) * n for name, n in sharers.items())
    return Resources(tasks, cpus_per_task, cpus, gpus, megabytes, {name: n for name, n in resources.items() if n})
