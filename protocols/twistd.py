"""What the `agent` and `controller` plugins have in common."""

import os
import sys
from typing import Any, NoReturn

from jobmesh.protocols.reactors import Reactor, use_monotonic_time


def host_reactor() -> Reactor:
    """The reactor that twistd or twist has chosen. Here the process is ours, and so is its reactor."""
    from twisted.internet import reactor

    installed: Any = reactor
    return use_monotonic_time(installed)


def refuse(plugin: str, error: Exception) -> NoReturn:
    """Ends the start-up with one line, where twistd would print a traceback or its whole usage."""
    os.write(2, f"jobmesh {plugin}: {error}\n".encode(errors="replace"))
    sys.exit(1)
