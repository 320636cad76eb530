"""GNU parallel's job log: a row for each task that has ended, with tabs between the columns."""

import os
from functools import partial
from typing import NamedTuple

from jobmesh.frontend.streams import write_all
from jobmesh.protocols.errors import error_context
from jobmesh.protocols.messages.tasks import EXITED, TIMED_OUT, Result

COLUMNS = (b"Seq", b"Host", b"Starttime", b"JobRuntime", b"Send", b"Receive", b"Exitval", b"Signal", b"Command")
HEADER = b"\t".join(COLUMNS) + b"\n"


class JobLogRow(NamedTuple):
    seq: int
    host: bytes
    started: float
    seconds: float
    sent: int
    received: int
    status: int
    signal: int
    command: bytes


def status_and_signal(result: Result) -> tuple[int, int]:
    """Both are 0 only for a success."""
    if result.outcome == TIMED_OUT:
        return -1, 15
    if result.code < 0:
        return 0, -result.code
    return result.code or (0 if result.outcome == EXITED else -1), 0


class JobLog:
    """Rows wait until `flush`, which comes after their output is written: a logged task has lost none."""

    def __init__(self, path: str, keep: bool) -> None:
        self._writing = partial(error_context, f"cannot write the job log {path}", OSError)
        self._descriptor, self._rows = 1, [HEADER]
        if path != "-":
            flags = os.O_CREAT | os.O_APPEND | (os.O_RDWR if keep else os.O_WRONLY | os.O_TRUNC)
            with self._writing():
                self._descriptor = os.open(path, flags, 0o666)
                if keep and (size := os.fstat(self._descriptor).st_size):
                    self._rows = [] if os.pread(self._descriptor, 1, size - 1) == b"\n" else [b"\n"]
        self.flush()

    def add(self, record: JobLogRow) -> None:
        command = record.command.replace(b"\n", b"\0")
        self._rows.append(b"%d\t%s\t%.3f\t%10.3f\t%d\t%d\t%d\t%d\t%s\n" % (*record[:-1], command))

    def flush(self) -> None:
        data, self._rows = b"".join(self._rows), []
        if self._descriptor == 1:
            write_all(1, data)
            return
        with self._writing():
            while data:
                data = data[os.write(self._descriptor, data) :]
