"""A progress bar on stderr."""

import os
import time

from jobmesh.cli.streams import write_all
from jobmesh.cli.tables import duration

TERMINAL_SECONDS = 0.1
PLAIN_SECONDS = 5.0


class Progress:
    """On a terminal, one line that is drawn again. Elsewhere, a plain line now and then."""

    def __init__(self) -> None:
        self.total = self.done = self.failed = 0
        self._terminal = os.isatty(2)
        self.interval = TERMINAL_SECONDS if self._terminal else PLAIN_SECONDS
        self._began = time.monotonic()
        self._due = self._began + (0 if self._terminal else self.interval)
        self._shown = False

    def update(self) -> None:
        if time.monotonic() >= self._due or (self._terminal and not self._shown):
            self._due = time.monotonic() + self.interval
            self._draw(end=b"" if self._terminal else b"\n")

    def clear(self) -> None:
        """Call this before writing anything else."""
        if self._shown:
            write_all(2, b"\r\x1b[K")
            self._shown = False

    def finish(self) -> None:
        self._draw(end=b"\n")

    def _draw(self, end: bytes) -> None:
        share = self.done / self.total if self.total else 0.0
        left = (time.monotonic() - self._began) * (1 - share) / share if share else None
        failed = f", {self.failed} failed" if self.failed else ""
        text = f"{share:4.0%} {self.done}/{self.total}{failed}  ETA {duration(left)}"
        if self._terminal:
            columns = os.get_terminal_size(2).columns or 80
            width = max(0, min(40, columns - len(text) - 4))
            text = "\r" + f"[{'#' * int(share * width):{width}}] {text}"[: columns - 1] + "\x1b[K"
        write_all(2, text.encode() + end)
        self._shown = not end
