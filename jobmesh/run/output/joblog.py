"""GNU parallel's job log: a row for each task that has ended, with tabs between the columns."""

import os
from typing import NamedTuple

from jobmesh.frontend.streams import write_all
from jobmesh.protocols.errors import JobmeshError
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


def log_path(option: str) -> str:
    return option.removeprefix("+")


class JobLog:
    """Rows wait until `flush`, which comes after their output is written: a logged task has lost none."""

    def __init__(self, option: str, resuming: bool) -> None:
        self._path = log_path(option)
        self._rows: list[bytes] = []
        if self._path == "-":
            self._descriptor = 1
            self._rows.append(HEADER)
        else:
            self._open(keep=resuming or option.startswith("+"))
        self.flush()

    def _open(self, keep: bool) -> None:
        flags = os.O_CREAT | os.O_APPEND | (os.O_RDWR if keep else os.O_WRONLY | os.O_TRUNC)
        try:
            self._descriptor = os.open(self._path, flags, 0o666)
            size = os.fstat(self._descriptor).st_size if keep else 0
            if not size:
                self._rows.append(HEADER)
            elif os.pread(self._descriptor, 1, size - 1) != b"\n":
                self._rows.append(b"\n")
        except OSError as error:
            raise JobmeshError(f"cannot write the job log {self._path}: {error.strerror}") from None

    def add(self, record: JobLogRow) -> None:
        command = record.command.replace(b"\n", b"\0")
        self._rows.append(b"%d\t%s\t%.3f\t%10.3f\t%d\t%d\t%d\t%d\t%s\n" % (*record[:-1], command))

    def flush(self) -> None:
        data, self._rows = b"".join(self._rows), []
        if self._descriptor == 1:
            write_all(1, data)
            return
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            raise JobmeshError(f"cannot write the job log {self._path}: {error.strerror}") from None
