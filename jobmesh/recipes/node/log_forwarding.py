"""Sends a node script's log records to its recipe."""

import logging

from jobmesh.recipes.node import messages

_PLAIN = (str, int, float, bool, type(None))


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # which fills in its message, and its traceback as text
            fields = {name: value for name, value in vars(record).items() if type(value) in _PLAIN}
            fields.update(msg="".join(record.message), args=None, exc_info=None)
            messages.send(messages.RECORD, fields)
        except Exception:
            self.handleError(record)


_forwarder = _Forwarder()


def forward(level: int) -> None:
    root = logging.getLogger()
    if _forwarder not in root.handlers:
        root.addHandler(_forwarder)
        root.setLevel(level)
