"""How the steps of one job share its CPUs and GPUs, on its node.

They share a file. Each step adds a line with its process id, whose position is the step's number, and holds a
lock on one byte for each thing that it uses. The kernel lifts the locks however the step ends.
"""

import fcntl
import os
import time
from collections.abc import Sequence

from jobmesh.batch.step_environment import INSIDE_JOB

_LINE_BYTES = 12
_RETRY_SECONDS = 0.01
_TURN, _CPUS, _GPUS, _STEPS = (kind << 24 for kind in range(4))


class JobAllocation:
    def __init__(self) -> None:
        path = "{}.steps.{JOBMESH_TASK_ID}.{JOBMESH_ATTEMPT}".format(os.environ[INSIDE_JOB], **os.environ)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def enter(self) -> int:
        """Returns the number of this process's step."""
        os.write(self._file, b"%*d\n" % (_LINE_BYTES - 1, os.getpid()))
        step = os.lseek(self._file, 0, os.SEEK_CUR) // _LINE_BYTES - 1
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _STEPS + step)
        return step

    def claim(self, cpus: int, all_cpus: int, gpus: int, all_gpus: Sequence[str]) -> list[str]:
        """Waits until so many are free, and returns the GPUs. One step gathers at a time, so none is starved."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
        self._gather(_CPUS, cpus, all_cpus)
        taken = self._gather(_GPUS, gpus, len(all_gpus))
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
        return [all_gpus[number] for number in taken]

    def running_steps(self) -> list[int]:
        """Their process ids."""
        pids = os.pread(self._file, os.fstat(self._file).st_size, 0).split()
        return [int(pid) for step, pid in enumerate(pids) if not self._take(_STEPS + step)]

    def _gather(self, kind: int, wanted: int, among: int) -> list[int]:
        taken: set[int] = set()
        while True:
            for number in range(among):
                if len(taken) < wanted and self._take(kind + number):
                    taken.add(number)
            if len(taken) == wanted:
                return sorted(taken)
            time.sleep(_RETRY_SECONDS)

    def _take(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
