"""The caller's log levels, which workers follow."""

import logging


class LevelWatch:
    """`logging` empties the root's cache whenever any level is set, and with it the mark that this leaves there.

    No public name tells of a change, and reading every logger's level would cost more than a call.
    """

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
