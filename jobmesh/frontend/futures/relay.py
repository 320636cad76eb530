"""Shows what functions and set-ups print and log as the caller's own output, marked with the node."""

import logging
import math
import sys

from jobmesh.frontend.lines import LineSplitter
from jobmesh.protocols.messages.tasks import NOTES, STDOUT

LONGEST_LINE_BYTES = 2**20


class Relay:
    """For the streams of one task, or of one node's set-up. NOTES holds log records, a line of JSON each."""

    def __init__(self) -> None:
        self._splitters: dict[int, LineSplitter] = {}

    def feed(self, node: str, stream: int, data: bytes) -> None:
        if stream not in self._splitters:
            self._splitters[stream] = LineSplitter(math.inf if stream == NOTES else LONGEST_LINE_BYTES, at_returns=True)
        _show(node, stream, self._splitters[stream].feed(data))

    def flush(self, node: str) -> None:
        for stream, splitter in self._splitters.items():
            _show(node, stream, splitter.flush())


def _show(node: str, stream: int, data: bytes) -> None:
    if data and not data.endswith((b"\n", b"\r")):
        data += b"\n"
    lines = [line.decode(errors="backslashreplace") for line in data.splitlines(keepends=True)]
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
