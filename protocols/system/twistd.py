"""What the `agent` and `controller` plugins have in common."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from twisted.python import usage

from jobmesh.protocols.net.reactors import Reactor, use_monotonic_time
from jobmesh.protocols.release import __version__


def host_reactor() -> Reactor:
    """The reactor that twistd or twist has chosen. Here the process is ours, and so is its reactor."""
    from twisted.internet import reactor

    return use_monotonic_time(reactor)


def refuse(plugin: str, error: Exception) -> NoReturn:
    """Ends the start-up with one line, where twistd would print a traceback or its whole usage."""
    os.write(2, f"jobmesh {plugin}: {error}\n".encode(errors="replace"))
    sys.exit(1)


class PluginOptions(usage.Options):
    """Answers --help, --version and a mistyped option as the `jobmesh` commands do."""

    synopsis = "[options]"
    plugin: str
    examples: tuple[str, ...]  # of options

    def opt_version(self) -> NoReturn:
        """Print jobmesh's version."""
        print("jobmesh", __version__)
        sys.exit(0)

    def getUsage(self, width: int | None = None) -> str:
        lines = [f"  twistd -n --pidfile= {self.plugin} {options}" for options in self.examples]
        return "\n".join([super().getUsage(width), "examples:", *lines])

    def parseOptions(self, options: Sequence[str] | None = None) -> None:
        try:
            super().parseOptions(options)  # type: ignore[no-untyped-call]
        except usage.UsageError as error:
            refuse(self.plugin, usage.UsageError(f"{error} (see `twistd {self.plugin} --help`)"))
