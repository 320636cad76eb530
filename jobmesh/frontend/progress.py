"""A progress bar on stderr."""

import os
import time
from collections.abc import Callable

from jobmesh.frontend.streams import write_all
from jobmesh.frontend.tables import duration

TERMINAL_SECONDS = 0.1
PLAIN_SECONDS = 5.0


class Progress:
    """On a terminal, one line that is drawn again. Elsewhere, a plain line now and then."""

    def __init__(self, details: Callable[[], list[str]] | None = None) -> None:
        """`details` gives further lines to show beneath it."""
        self._details = details
        self.total = self.done = self.failed = 0
        self._terminal = os.isatty(2)
        self.interval = TERMINAL_SECONDS if self._terminal else PLAIN_SECONDS
        self._began = time.monotonic()
        self._due = self._began + (0 if self._terminal else self.interval)
        self._shown = 0  # lines

    def update(self) -> None:
        if time.monotonic() >= self._due or (self._terminal and not self._shown):
            self._due = time.monotonic() + self.interval
            self._draw(end=b"" if self._terminal else b"\n")

    def clear(self) -> None:
        """Call this before writing anything else."""
        if self._shown:
            write_all(2, self._eraser().encode())
            self._shown = 0

    def _eraser(self) -> str:
        return f"\r\x1b[{self._shown - 1}A\x1b[J" if self._shown > 1 else "\r\x1b[K"

    def finish(self) -> None:
        self._draw(end=b"\n")

    def _draw(self, end: bytes) -> None:
        share = self.done / self.total if self.total else 0.0
        left = (time.monotonic() - self._began) * (1 - share) / share if share else None
        failed = f", {self.failed} failed" if self.failed else ""
        text = f"{share:4.0%} {self.done}/{self.total}{failed}  ETA {duration(left)}"
        lines = [text, *(self._details() if self._details else ())]
        if self._terminal:
            size = os.get_terminal_size(2)
            columns, rows = size.columns or 80, max(2, (size.lines or 24) - 1)
            width = max(0, min(40, columns - len(text) - 4))
            lines[0] = f"[{'#' * int(share * width):{width}}] {text}"
            if len(lines) > rows and not end:  # What has scrolled away could not be erased.
                lines[rows - 1 :] = [f"  and {len(lines) - rows + 1} more"]
            lines = [line[: columns - 1] for line in lines]
            lines[0] = self._eraser() + lines[0]
        write_all(2, "\n".join(lines).encode() + end)
        self._shown = 0 if end else len(lines)
