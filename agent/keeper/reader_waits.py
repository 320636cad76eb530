"""The time that a task waits for the reader of its bypass, which does not count towards its time limit."""

from __future__ import annotations

from time import monotonic

from jobmesh.agent.keeper.frames import frame

NEVER = float("inf")
# Even a quick reader fills the pipe thousands of times a second, so short waits are added up.
UNREPORTED_SECONDS = 0.05


class ReaderWaits:
    """What is to be said to the agent comes back from these methods, as frames."""

    def __init__(self) -> None:
        self.report_at = NEVER
        self._allowance = UNREPORTED_SECONDS
        self._is_reported = False

    def begin(self) -> None:
        if self.report_at == NEVER and not self._is_reported:
            self.report_at = monotonic() + self._allowance

    def report(self) -> bytes:
        self.report_at, self._allowance = NEVER, UNREPORTED_SECONDS
        self._is_reported = True
        return frame("held", True, UNREPORTED_SECONDS)

    def end(self) -> bytes:
        if self._is_reported:
            self._is_reported = False
            return frame("held", False, 0.0)
        self._allowance, self.report_at = self.report_at - monotonic(), NEVER
        return b""
