"""Shows what functions print and log as the caller's own output, marked with the node."""

import logging
import re
import sys

from jobmesh.protocols.messages.tasks import NOTES, STDOUT

LONGEST_LINE_BYTES = 2**20
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")


def relay(node: str, stream: int, held: bytearray, data: bytes = b"", final: bool = False) -> None:
    """Adds `data` to what is `held`, and takes the whole lines out, and if `final` the rest too."""
    searched = len(held)
    held += data
    if held and not held.endswith(b"\n") and (final or (stream != NOTES and len(held) > LONGEST_LINE_BYTES)):
        held += b"\n"
    end = max(held.rfind(b"\n", searched), held.rfind(b"\r", searched)) + 1
    lines = _LINE.findall(held[:end].decode(errors="backslashreplace"))
    del held[:end]
    if stream == NOTES:
        for line in lines:
            _log(node, line)
    elif lines:
        file = sys.stdout if stream == STDOUT else sys.stderr
        text = "".join(f"[{node}] {line}" for line in lines)
        try:
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
        except (AttributeError, OSError, ValueError):  # There is nowhere to show it, which is no fault of the call.
            pass


def _log(node: str, line: str) -> None:
    import json

    try:
        handled_there, fields = json.loads(line)
        record = logging.makeLogRecord({**fields, "msg": f"[{node}] {fields['msg']}", "node": node})
        if logging.root.manager.disable >= record.levelno:
            return
    except (ValueError, TypeError, KeyError):  # Its writer was killed halfway, or was not `logging`.
        return
    try:
        if not handled_there:
            logging.getLogger(record.name).handle(record)
        elif logging.root.handlers:
            logging.root.callHandlers(record)
    except Exception:  # A filter or handler of the program's has raised, which must not end the cluster.
        logging.Handler().handleError(record)


class LevelWatch:
    """`logging` empties the root's cache whenever any level is set, and with it the mark that this leaves there."""

    def __init__(self) -> None:
        self._mark = -id(self)

    def has_changed(self) -> bool:
        """Since the last time that this was asked."""
        if self._mark in getattr(logging.root, "_cache", ()):
            return False
        logging.root.isEnabledFor(self._mark)
        return True


def log_levels() -> tuple[tuple[str, int], ...]:
    loggers = list(logging.root.manager.loggerDict.items())
    named = [(name, logger.level) for name, logger in loggers if isinstance(logger, logging.Logger) and logger.level]
    return ("", logging.root.level), *named
