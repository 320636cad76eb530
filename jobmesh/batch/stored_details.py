"""What a batch job keeps about itself, for squeue and sacct to read back. It holds no environment."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from jobmesh.batch.step_environment import user_name
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.views import JobRecord

VERSION = 1
DEFAULT_PARTITION = "all"


class SlurmDetails(NamedTuple):
    is_array: bool = False
    has_steps: bool = False  # False if the task is the command itself, with no srun above it
    tasks: int = 1
    cpus: int = 1
    gpus: int = 0
    megabytes: int = 0
    minutes: int = 0
    user: str = ""
    workdir: str = ""
    command: str = ""
    partition: str = DEFAULT_PARTITION
    account: str = ""
    qos: str = ""
    wckey: str = ""
    comment: str = ""
    dependency: str = ""
    priority: int = 0
    indices: str = ""  # of an array
    files: Sequence[str] = ("", "", "")  # the patterns for input, output and errors

    def pack(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()

    @classmethod
    def of(cls, job: JobRecord) -> "SlurmDetails":
        if job["origin"] not in ("submit", "exec"):
            return cls(user=user_name(), is_array=job["total"] > 1)
        fields = json.loads(job["details"])
        if (version := fields.pop("version")) != VERSION:
            raise JobmeshError(f"a job's record has format {version}, which needs a newer jobmesh")
        return cls(**fields)
