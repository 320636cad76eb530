"""A command on the mesh, as a future that also behaves like `subprocess.Popen`."""

import io
import logging
import os
import signal
import subprocess
from collections.abc import Callable
from concurrent import futures
from typing import Literal, NamedTuple

from jobmesh.frontend.futures.blobs import Blob
from jobmesh.frontend.futures.future import TaskFuture
from jobmesh.frontend.futures.session import JobSession
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, LOST, STDERR, STDOUT, Result

MAX_CAPTURED_BYTES = 2**31
LOST_STATUS = 255
_STREAMS = {"stdout": STDOUT, "stderr": STDERR}
# Is given each piece of output by its stream, in place of its being kept. RESTARTED brings why a command starts again.
Listener = Callable[[int, bytes], object]
RESTARTED = 0


class ProcessResult(NamedTuple):
    returncode: int  # minus the signal, if one ended it
    stdout: bytes
    stderr: bytes
    node: str
    attempts: int
    outcome: str  # "exited", "timed out", "cancelled", "out of memory", "broken" or "lost"
    reason: str
    seconds: float


class Process(TaskFuture[ProcessResult]):
    def __init__(self, session: JobSession, owner: object, args: object, listener: Listener | None) -> None:
        super().__init__(session, owner)
        self.args, self._listener = args, listener
        self.stdin_blob: Blob | None = None
        self.restarts = 0  # how often it has begun again, and `read` with it
        self._overflowed = False
        self._forget_output()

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
        if stream not in _STREAMS:
            raise ValueError(f"the stream is 'stdout' or 'stderr', not {stream!r}")
        return self._output[_STREAMS[stream]].getvalue()

    def _forget_output(self) -> None:
        self._output = {STDOUT: io.BytesIO(), STDERR: io.BytesIO()}  # which hand over what they hold without a copy
        self._size = 0

    def _release(self) -> None:
        self.stdin_blob = None

    # From the session.

    def received(self, stream: int, data: bytes) -> None:
        if self._listener is not None:
            self._tell(self._listener, stream, data)
        elif not self._overflowed:
            self._size += self._output[stream].write(data)
            if self._size > MAX_CAPTURED_BYTES:
                self._overflowed = True
                self._forget_output()
                self.kill()

    def _tell(self, listener: Listener, stream: int, data: bytes) -> None:
        try:
            listener(stream, data)
        except Exception as error:
            self.kill()
            self.set_exception(error)

    def restarted(self, reason: str) -> None:
        self.restarts += 1
        if self._listener is not None:
            self._tell(self._listener, RESTARTED, os.fsencode(reason))
        elif self._size:
            logging.getLogger("jobmesh").warning("%s starts again, and so does its output: %s", self.args, reason)
        self._forget_output()

    def ended(self, result: Result) -> None:
        if self.stdin_blob is not None and not result.succeeded and result.outcome != CANCELLED:
            self._session.keep_for_retry([self.stdin_blob.number])
        if self._overflowed:
            whose = f"the output of the command on {result.node}"
            self.set_exception(JobmeshError(f"{whose} is past the limit of 2 GiB: redirect it to a file"))
            return
        if result.outcome in (BROKEN, LOST):
            self._output[STDERR].write(os.fsencode(f"jobmesh: {result.reason}\n"))
        code = result.code
        if result.outcome == LOST:
            code = LOST_STATUS
        elif result.outcome != EXITED and not code:
            code = -signal.SIGTERM
        details = result.node, result.attempts, result.outcome, result.reason, result.seconds
        self.set_result(ProcessResult(code, self.read("stdout"), self.read("stderr"), *details))
