"""How a command tells the user about itself. Every command loads this first, so it imports little."""

import os

USAGE_STATUS = 255  # the exit status when jobmesh itself fails, or is given bad input


def say(text: str) -> None:
    """A line for the user, on stderr."""
    try:
        os.write(2, os.fsencode(f"jobmesh: {text}\n"))
    except OSError:
        pass
