"""A command on the mesh, as a future that also behaves like `subprocess.Popen`."""

import logging
import os
import signal
import subprocess
from concurrent import futures
from typing import TYPE_CHECKING, Literal, NamedTuple

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.tasks import BROKEN, EXITED, LOST, STDERR, STDOUT, STOP_GRACE_SECONDS, Result

if TYPE_CHECKING:
    from jobmesh.cluster.session import Session

MAX_CAPTURED_BYTES = 2**31
LOST_STATUS = 255
_log = logging.getLogger("jobmesh")


class ProcessResult(NamedTuple):
    returncode: int  # minus the signal, if one ended it
    stdout: bytes
    stderr: bytes
    node: str
    attempts: int
    outcome: str  # "exited", "timed out", "cancelled", "out of memory", "broken" or "lost"
    reason: str


class Process(futures.Future[ProcessResult]):
    def __init__(self, session: "Session", args: object) -> None:
        super().__init__()
        self.args = args
        self.number = 0
        self.blobs: tuple[int, ...] = ()
        self.restarts = 0  # how often it has begun again, and `read` with it
        self._session = session
        self._output = {STDOUT: bytearray(), STDERR: bytearray()}
        self._overflowed = False

    @property
    def returncode(self) -> int | None:
        return self.poll()

    def poll(self) -> int | None:
        """None until it has ended. Never blocks."""
        return self.wait() if self.done() else None

    def wait(self, timeout: float | None = None) -> int:
        try:
            return self.result(timeout).returncode
        except futures.TimeoutError:
            raise subprocess.TimeoutExpired(str(self.args), timeout or 0) from None
        except futures.CancelledError:
            return -signal.SIGKILL

    def read(self, stream: Literal["stdout", "stderr"] = "stdout") -> bytes:
        """All that the present attempt has written so far. Never blocks."""
        output = self._output[{"stdout": STDOUT, "stderr": STDERR}[stream]]
        return bytes(output)

    def kill(self) -> None:
        """Kills it with all that it has started, or keeps it from starting. Does not wait."""
        if not self.done():
            self._session.job.cancel([self.number], grace=0)

    def terminate(self) -> None:
        """Like `kill`, but sends TERM two seconds before."""
        if not self.done():
            self._session.job.cancel([self.number], grace=STOP_GRACE_SECONDS)

    def cancel(self) -> bool:
        """Succeeds only if the command has never started, which its node may have to confirm."""
        if self.running() or self.done():
            return self.cancelled()
        return bool(self._session.withdraw([self]))

    # From the session.

    def withdrawn(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()

    def started(self) -> None:
        if not self.running():
            self.set_running_or_notify_cancel()

    def received(self, stream: int, data: bytes) -> None:
        if sum(map(len, self._output.values())) + len(data) <= MAX_CAPTURED_BYTES:
            self._output[stream] += data
        elif not self._overflowed:
            self._overflowed = True
            self.kill()

    def restarted(self, reason: str) -> None:
        self.restarts += 1
        if any(self._output.values()):
            _log.warning("%s starts again, and so does its output: %s", self.args, reason)
        self._output = {STDOUT: bytearray(), STDERR: bytearray()}

    def ended(self, result: Result) -> None:
        if self._overflowed:
            self.set_exception(JobmeshError("the command's output is past the limit of 2 GiB: redirect it to a file"))
            return
        if result.outcome in (BROKEN, LOST):
            self._output[STDERR] += os.fsencode(f"jobmesh: {result.reason}\n")
        stdout, stderr = self.read("stdout"), self.read("stderr")
        self._output = {STDOUT: stdout, STDERR: stderr}  # type: ignore[dict-item]
        code = result.code
        if result.outcome != EXITED:
            code = LOST_STATUS if result.outcome == LOST else code or -signal.SIGTERM
        self.set_result(
            ProcessResult(code, stdout, stderr, result.node, result.attempts, result.outcome, result.reason)
        )
