"""What this node has to offer."""

import math
import os
import re
from contextlib import suppress

from jobmesh.agent.resources import slurm_grant
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.system.gpus import gpu_variable


def _cgroup_values(controller: str, name: str) -> list[list[str]]:
    """The words in a limit's file, in this process's cgroup and in each one above it."""
    found = []
    with open("/proc/self/cgroup") as memberships:
        for line in memberships:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            if controller in controllers.split(","):
                parts = path.split("/")
                for depth in range(1, len(parts) + 1):
                    limit = "/".join(["/sys/fs/cgroup", controller, *parts[:depth], name])
                    with suppress(OSError), open(limit) as file:
                        found.append(file.read().split())
    return found


def usable_cpus() -> int:
    version_1 = zip(_cgroup_values("cpu", "cpu.cfs_quota_us"), _cgroup_values("cpu", "cpu.cfs_period_us"), strict=False)
    quotas = _cgroup_values("", "cpu.max") + [quota + period for quota, period in version_1]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *limits, *filter(None, [slurm_grant.cpus()])])


def usable_memory() -> int:
    limits = _cgroup_values("", "memory.max") + _cgroup_values("memory", "memory.limit_in_bytes")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    amounts = [int(words[0]) for words in limits if words[0].isdigit()]
    return min([installed, slurm_grant.memory() or installed, *amounts])


def gpu_ids() -> list[str]:
    visible = os.environ.get(gpu_variable(os.environ))
    if visible is not None:
        return [gpu for gpu in visible.replace(" ", "").split(",") if gpu not in ("", "-1", "NoDevFiles")]
    devices = [name for name in os.listdir("/dev") if re.fullmatch(r"nvidia\d+", name)]
    return [str(number) for number in range(len(devices))]


def offered_gpus(declared: int | None) -> list[str]:
    """Raises JobmeshError if more are declared than the agent was given."""
    found = gpu_ids()
    if declared is None or declared <= len(found):
        return found[:declared]
    if (variable := gpu_variable(os.environ)) in os.environ:
        raise JobmeshError(f"--resource gpus={declared}: {variable} gives this agent only {len(found)}")
    return [str(number) for number in range(declared)]
