"""Sends log records to the caller, a line of JSON each. A pipe serves threads and forked children alike."""

import logging
from typing import Any

from jobmesh.protocols.calls import LOG_FD

Levels = tuple[tuple[str, int], ...]  # by the logger's name, which for the root is empty
_adopted = {"": logging.WARNING}


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        import json

        text = record.exc_text or (self.formatException(record.exc_info) if record.exc_info else None)
        fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": text}
        return json.dumps([_has_own_handler(record.name), fields], default=str, skipkeys=True)


def _has_own_handler(name: str) -> bool:
    """A module that adds a handler as it is imported has added one in the caller too."""
    logger = logging.getLogger(name)
    while logger.parent is not None:
        if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            return True
        logger = logger.parent
    return False


def forward(caller_is_configured: bool) -> None:
    handler = logging.StreamHandler(open(LOG_FD, "w", encoding="ascii"))  # noqa: SIM115
    handler.setFormatter(_AsJson())
    logging.root.addHandler(handler)
    configure = logging.basicConfig

    def configure_here(**options: Any) -> None:
        """With our handler in place, `basicConfig` would take logging for configured."""
        if logging.root.handlers == [handler]:
            logging.root.removeHandler(handler)
        configure(**options)

    if not caller_is_configured:
        logging.basicConfig = configure_here


def adopt_levels(levels: Levels) -> None:
    """Applies what has changed in the caller, which leaves alone the levels that were set here."""
    wanted = dict(levels)
    for name in wanted.keys() | _adopted.keys():
        if wanted.get(name) != _adopted.get(name):
            logging.getLogger(name).setLevel(wanted.get(name, logging.NOTSET))
    _adopted.clear()
    _adopted.update(wanted)
