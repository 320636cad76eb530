"""The fields of sacct, for a job's row and for its step's."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from jobmesh.batch.records import SlurmRow
from jobmesh.batch.step_environment import CLUSTER
from jobmesh.batch.times import format_duration, format_time
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import tasks

UNITS = "KMGTP"


class MemorySize(NamedTuple):
    bytes: int
    unit: str  # in which Slurm keeps it

    def spell(self, unit: str | None) -> str:
        """With no unit, the largest that leaves it whole. With an empty one, as it is kept."""
        if not self.bytes:
            return ""
        if unit is None:
            whole = [unit for power, unit in enumerate(UNITS, 1) if self.bytes % 1024**power == 0]
            return self.spell(whole[-1] if whole and self.unit else "K")
        unit = unit or self.unit
        amount = self.bytes / 1024 ** (UNITS.index(unit) + 1 if unit else 0)
        return f"{amount:.{0 if amount.is_integer() else 2}f}{unit}"


class SacctField(NamedTuple):
    name: str
    width: int  # negative for text on the left
    value: Callable[[SlurmRow], object] = lambda row: ""


def _cpu_time(row: SlurmRow) -> str:
    seconds = row.result.cpu_seconds or 0.0
    return format_duration(seconds, padded=True) if seconds >= 3600 else f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _trackable(row: SlurmRow) -> str:
    details = row.details
    memory = MemorySize(details.megabytes << 20, "M").spell(None)
    amounts = {"billing": details.cpus, "cpu": details.cpus, "gres/gpu": details.gpus, "mem": memory, "node": 1}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def _peak_memory(row: SlurmRow) -> MemorySize:
    return MemorySize((row.result.peak_memory or 0) >> 10 << 10, "")


def _was_stopped(row: SlurmRow) -> bool:
    return row.result.outcome in (tasks.CANCELLED, tasks.TIMED_OUT)


def _state(row: SlurmRow) -> str:
    return f"CANCELLED by {os.getuid()}" if (row.state, row.reason) == ("CANCELLED", "None") else row.state


def _submitted(row: SlurmRow) -> str:
    return format_time(row.job["submitted"], "Unknown")


_KNOWN = [
    SacctField("Account", 10, lambda row: row.details.account),
    SacctField("AllocCPUS", 10, lambda row: row.details.cpus),
    SacctField("AllocNodes", 10, lambda row: 1),
    SacctField("AllocTRES", 10, _trackable),
    SacctField("Cluster", 10, lambda row: CLUSTER),
    SacctField("Comment", 14, lambda row: row.details.comment),
    SacctField("CPUTime", 10, lambda row: format_duration(int(row.seconds) * row.details.cpus, padded=True)),
    SacctField("CPUTimeRAW", 10, lambda row: int(row.seconds) * row.details.cpus),
    SacctField("DerivedExitCode", 15, lambda row: row.exit_code if row.step == "0" else "0:0"),
    SacctField("Elapsed", 10, lambda row: format_duration(row.seconds, padded=True)),
    SacctField("ElapsedRaw", 10, lambda row: int(row.seconds)),
    SacctField("Eligible", 19, _submitted),
    SacctField("End", 19, lambda row: format_time(row.ended, "Unknown")),
    SacctField("ExitCode", 8, lambda row: "0:0" if _was_stopped(row) else row.exit_code),
    SacctField("JobID", -12, lambda row: row.id),
    SacctField("JobIDRaw", -12, lambda row: row.own_id),
    SacctField("JobName", 10, lambda row: row.job["name"]),
    SacctField("MaxRSS", 10, _peak_memory),
    SacctField("MaxRSSNode", 10, lambda row: row.node),
    SacctField("NCPUS", 10, lambda row: row.details.cpus),
    SacctField("NNodes", 8, lambda row: 1),
    SacctField("NodeList", 15, lambda row: row.node or "None assigned"),
    SacctField("NTasks", 8, lambda row: 1 if row.step == "batch" else row.details.tasks),
    SacctField("Partition", 10, lambda row: row.details.partition),
    SacctField("Priority", 10, lambda row: row.details.priority),
    SacctField("QOS", 10, lambda row: row.details.qos),
    SacctField("Reason", 22, lambda row: "None" if row.node else row.reason),
    SacctField("ReqCPUS", 8, lambda row: row.details.cpus),
    SacctField("ReqMem", 10, lambda row: MemorySize(row.details.megabytes << 20, "M")),
    SacctField("ReqNodes", 8, lambda row: 1),
    SacctField("ReqTRES", 10, _trackable),
    SacctField("Start", 19, lambda row: format_time(row.started, "None" if row.ended else "Unknown")),
    SacctField("State", 10, _state),
    SacctField("Submit", 19, _submitted),
    SacctField("Timelimit", 10, lambda row: row.time_limit),
    SacctField("TimelimitRaw", 10, lambda row: row.details.minutes or "UNLIMITED"),
    SacctField("TotalCPU", 10, _cpu_time),
    SacctField("User", 9, lambda row: row.details.user),
    SacctField("WCKey", 10, lambda row: row.details.wckey),
    SacctField("WorkDir", 20, lambda row: row.details.workdir),
]
# Programs ask for these too. They are empty, as at a site that does not gather them.
_UNKNOWN = """
    AdminComment%15 AssocID%7 AveCPU%10 AveCPUFreq%10 AveDiskRead%14 AveDiskWrite%14 AvePages%10 AveRSS%10 AveVMSize%10
    Constraints%19 ConsumedEnergy%14 ConsumedEnergyRaw%17 Flags%19 GID%6 Group%9 Layout%9 MaxDiskRead%12 MaxDiskWrite%12
    MaxPages%8 MaxRSSTask%10 MaxVMSize%10 MaxVMSizeNode%14 MinCPU%10 Reservation%20 Reserved%10 SubmitLine%20
    Suspended%10 SystemCPU%10 TRESUsageInAve%14 TRESUsageInMax%14 TRESUsageInTot%14 UID%6 UserCPU%10
"""
# A name may be cut short, and then stands for the first here that it fits.
FIELDS = sorted(
    [*_KNOWN, *(SacctField(name, int(width)) for name, width in re.findall(r"(\w+)%(\d+)", _UNKNOWN))],
    key=lambda field: field.name.lower(),
)
STEP_ONLY = {"MaxRSS", "MaxRSSNode", "NTasks"}
_JOB_ONLY = (
    "Comment DerivedExitCode Partition Priority QOS Reason ReqMem ReqTRES Timelimit TimelimitRaw User WCKey WorkDir"
)
STEP_VALUES: dict[str, Callable[[SlurmRow], object]] = {
    **dict.fromkeys(_JOB_ONLY.split(), lambda row: ""),
    "ExitCode": lambda row: row.exit_code,
    "JobID": lambda row: f"{row.id}.{row.step}",
    "JobIDRaw": lambda row: f"{row.own_id}.{row.step}",
    "JobName": lambda row: "batch" if row.step == "batch" else row.job["name"],
    "State": lambda row: (
        "CANCELLED" if _was_stopped(row) or (row.state == "FAILED" and row.result.code < 0) else row.state
    ),
}


def parse_fields(text: str) -> list[SacctField]:
    """From `JobID,State%20`."""
    fields = []
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, width = entry.lower().partition("%")
        fitting = [field for field in FIELDS if name == "all" or (name and field.name.lower().startswith(name))]
        if not fitting or not re.fullmatch("(-?[0-9]{1,4})?", width):
            raise JobmeshError(f"there is no field {entry[:80]}: `sacct --helpformat` lists them")
        fields += [f._replace(width=int(width or 0) or f.width) for f in (fitting if name == "all" else fitting[:1])]
    return fields
