"""What a batch job keeps about itself, for squeue and sacct to read back. It holds no environment."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from jobmesh.protocols.errors import JobmeshError

VERSION = 1
ORIGINS = ("submit", "exec")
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
    def unpack(cls, packed: bytes) -> "SlurmDetails":
        fields = json.loads(packed)
        if (version := fields.pop("version")) != VERSION:
            raise JobmeshError(f"a job's record has format {version}, which needs a newer jobmesh")
        return cls(**fields)
