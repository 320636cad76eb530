"""The time that a task waits for the reader of its bypass, which does not count towards its time limit."""

from __future__ import annotations

from time import monotonic

from jobmesh.agent.keeper.frames import frame

NEVER = float("inf")
UNTOLD_SECONDS = 0.05  # Even a quick reader fills the pipe thousands of times a second, so short waits are added up.


class Holds:
    """What is to be said to the agent comes back from these methods, as frames."""

    def __init__(self) -> None:
        self.tell_at = NEVER
        self._allowance = UNTOLD_SECONDS
        self._is_told = False

    def begin(self) -> None:
        if self.tell_at == NEVER and not self._is_told:
            self.tell_at = monotonic() + self._allowance

    def tell(self) -> bytes:
        self.tell_at, self._allowance, self._is_told = NEVER, UNTOLD_SECONDS, True
        return frame("held", True, UNTOLD_SECONDS)

    def end(self) -> bytes:
        if self._is_told:
            self._is_told = False
            return frame("held", False, 0.0)
        self._allowance, self.tell_at = self.tell_at - monotonic(), NEVER
        return b""
