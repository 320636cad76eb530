"""The fields of sacct, for a job's row and for its step's."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from jobmesh.batch.records import Row
from jobmesh.batch.step_environment import CLUSTER
from jobmesh.batch.times import clock, moment
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import tasks

UNITS = "KMGTP"


class Size(NamedTuple):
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


class Field(NamedTuple):
    name: str
    width: int  # negative for text on the left
    value: Callable[[Row], object] = lambda row: ""


def _cpu_time(row: Row) -> str:
    seconds = row.result.cpu_seconds or 0.0
    return clock(seconds, padded=True) if seconds >= 3600 else f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _trackable(row: Row) -> str:
    details = row.details
    memory = Size(details.megabytes << 20, "M").spell(None)
    amounts = {"billing": details.cpus, "cpu": details.cpus, "gres/gpu": details.gpus, "mem": memory, "node": 1}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def _peak_memory(row: Row) -> Size:
    return Size((row.result.peak_memory or 0) >> 10 << 10, "")


def _was_stopped(row: Row) -> bool:
    return row.result.outcome in (tasks.CANCELLED, tasks.TIMED_OUT)


def _state(row: Row) -> str:
    return f"CANCELLED by {os.getuid()}" if (row.state, row.reason) == ("CANCELLED", "None") else row.state


def _submitted(row: Row) -> str:
    return moment(row.job["submitted"], "Unknown")


_KNOWN = [
    Field("Account", 10, lambda row: row.details.account),
    Field("AllocCPUS", 10, lambda row: row.details.cpus),
    Field("AllocNodes", 10, lambda row: 1),
    Field("AllocTRES", 10, _trackable),
    Field("Cluster", 10, lambda row: CLUSTER),
    Field("Comment", 14, lambda row: row.details.comment),
    Field("CPUTime", 10, lambda row: clock(int(row.seconds) * row.details.cpus, padded=True)),
    Field("CPUTimeRAW", 10, lambda row: int(row.seconds) * row.details.cpus),
    Field("DerivedExitCode", 15, lambda row: row.exit_code if row.step == "0" else "0:0"),
    Field("Elapsed", 10, lambda row: clock(row.seconds, padded=True)),
    Field("ElapsedRaw", 10, lambda row: int(row.seconds)),
    Field("Eligible", 19, _submitted),
    Field("End", 19, lambda row: moment(row.ended, "Unknown")),
    Field("ExitCode", 8, lambda row: "0:0" if _was_stopped(row) else row.exit_code),
    Field("JobID", -12, lambda row: row.id),
    Field("JobIDRaw", -12, lambda row: row.own_id),
    Field("JobName", 10, lambda row: row.job["name"]),
    Field("MaxRSS", 10, _peak_memory),
    Field("MaxRSSNode", 10, lambda row: row.node),
    Field("NCPUS", 10, lambda row: row.details.cpus),
    Field("NNodes", 8, lambda row: 1),
    Field("NodeList", 15, lambda row: row.node or "None assigned"),
    Field("NTasks", 8, lambda row: 1 if row.step == "batch" else row.details.tasks),
    Field("Partition", 10, lambda row: row.details.partition),
    Field("Priority", 10, lambda row: row.details.priority),
    Field("QOS", 10, lambda row: row.details.qos),
    Field("Reason", 22, lambda row: "None" if row.node else row.reason),
    Field("ReqCPUS", 8, lambda row: row.details.cpus),
    Field("ReqMem", 10, lambda row: Size(row.details.megabytes << 20, "M")),
    Field("ReqNodes", 8, lambda row: 1),
    Field("ReqTRES", 10, _trackable),
    Field("Start", 19, lambda row: moment(row.started, "None" if row.ended else "Unknown")),
    Field("State", 10, _state),
    Field("Submit", 19, _submitted),
    Field("Timelimit", 10, lambda row: row.time_limit),
    Field("TimelimitRaw", 10, lambda row: row.details.minutes or "UNLIMITED"),
    Field("TotalCPU", 10, _cpu_time),
    Field("User", 9, lambda row: row.details.user),
    Field("WCKey", 10, lambda row: row.details.wckey),
    Field("WorkDir", 20, lambda row: row.details.workdir),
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
    [*_KNOWN, *(Field(name, int(width)) for name, width in re.findall(r"(\w+)%(\d+)", _UNKNOWN))],
    key=lambda field: field.name.lower(),
)
OF_STEP_ALONE = {"MaxRSS", "MaxRSSNode", "NTasks"}
_OF_JOB_ALONE = (
    "Comment DerivedExitCode Partition Priority QOS Reason ReqMem ReqTRES Timelimit TimelimitRaw User WCKey WorkDir"
)
OF_STEP: dict[str, Callable[[Row], object]] = {
    **dict.fromkeys(_OF_JOB_ALONE.split(), lambda row: ""),
    "ExitCode": lambda row: row.exit_code,
    "JobID": lambda row: f"{row.id}.{row.step}",
    "JobIDRaw": lambda row: f"{row.own_id}.{row.step}",
    "JobName": lambda row: "batch" if row.step == "batch" else row.job["name"],
    "State": lambda row: (
        "CANCELLED" if _was_stopped(row) or (row.state == "FAILED" and row.result.code < 0) else row.state
    ),
}


def parse_fields(text: str) -> list[Field]:
    """From `JobID,State%20`."""
    fields = []
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, width = entry.lower().partition("%")
        fitting = [field for field in FIELDS if name == "all" or (name and field.name.lower().startswith(name))]
        if not fitting or not re.fullmatch("(-?[0-9]{1,4})?", width):
            raise JobmeshError(f"there is no field {entry[:80]}: `sacct --helpformat` lists them")
        fields += [f._replace(width=int(width or 0) or f.width) for f in (fitting if name == "all" else fitting[:1])]
    return fields
