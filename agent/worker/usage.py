"""The CPU time and memory that each call takes, its children included."""

import contextlib
import resource
from time import process_time

BRIEF_SECONDS = 0.001  # too short to run a child or to fill much memory, and so spared the looking


class UsageMeter:
    def __init__(self) -> None:
        self.cpu_seconds = 0.0  # in all, so far
        self._of_children = 0.0
        self._childrens_peak = self._resident = 0

    def since_last(self, seconds: float) -> tuple[float, int]:
        """The CPU seconds and the peak bytes of a call that has lasted so long."""
        peak = self._resident if seconds < BRIEF_SECONDS else self._look()
        before, self.cpu_seconds = self.cpu_seconds, process_time() + self._of_children
        return self.cpu_seconds - before, peak

    def _look(self) -> int:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._of_children = children.ru_utime + children.ru_stime
        peak = _peak()
        if children.ru_maxrss > self._childrens_peak:  # Theirs cannot be reset, so only a new record shows.
            self._childrens_peak = children.ru_maxrss
            peak = max(peak, children.ru_maxrss * 1024)
        # Some sandboxes cannot reset the peak, which is then that of the worker's whole life.
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")
        self._resident = _peak()
        return peak


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
