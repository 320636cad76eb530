"""How a command tells the user about itself. Every command loads this first, and it is packed into `srun`."""

import os

USAGE_STATUS = 255  # the exit status when jobmesh itself fails, or is given bad input


def say(text: str, program: str = "jobmesh") -> None:
    """A line for the user, on stderr."""
    try:
        os.write(2, os.fsencode(f"{program}: {text}\n"))
    except OSError:
        pass


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
