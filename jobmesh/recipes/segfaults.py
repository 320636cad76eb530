"""Running a program that is known to crash now and then."""

from __future__ import annotations

import logging
import os
import signal
import threading
from subprocess import DEVNULL, PIPE, CalledProcessError, Popen

TYPE_CHECKING = False  # as node scripts import this
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import IO

    from jobmesh.protocols.files.text_files import Path

LINE_BYTES = 2**16
_SEGFAULT = (-signal.SIGSEGV, 128 + signal.SIGSEGV)  # the second is how a wrapper script reports it


def catch_segfaults(
    cmd: Sequence[Path],
    cwd: Path | None,
    env: Mapping[str, str] | None,
    logger: logging.Logger,
    max: int = 1,
    cleanup: Callable[[], object] = lambda: None,
) -> Popen[bytes]:
    """Runs `cmd` and logs its output. After a segmentation fault it calls `cleanup`, and reruns it up to `max` times.

    Raises CalledProcessError unless the last run succeeds.
    """
    name, crashes = os.path.basename(cmd[0]), 0
    while True:
        with Popen(cmd, cwd=cwd, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as process:
            errors = threading.Thread(target=_log_lines, args=[process.stderr, name, logger.warning], daemon=True)
            errors.start()
            _log_lines(process.stdout, name, logger.info)
            errors.join()
        if process.returncode == 0:
            return process
        if process.returncode in _SEGFAULT:
            crashes += 1
            logger.warning("%s crashed with a segmentation fault, in run %d of at most %d", name, crashes, max + 1)
            cleanup()
        if process.returncode not in _SEGFAULT or crashes > max:
            raise CalledProcessError(process.returncode, cmd[0])


def _log_lines(pipe: IO[bytes] | None, name: str, log: Callable[..., None]) -> None:
    while pipe and (line := pipe.readline(LINE_BYTES)):
        log("%s: %s", name, line.decode(errors="replace").rstrip())
