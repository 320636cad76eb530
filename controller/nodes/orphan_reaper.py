"""A process that outlives an embedded controller, to tell its nodes that it has died.

A closed link is no proof of that, so an agent keeps no-requeue attempts: to kill them would lose them for good. The
orphan reaper waits for the end of its stdin. Then it dials the nodes under the dead controller's identity, and
dismisses them.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from jobmesh.controller.core.model import Source
from jobmesh.protocols.messages.agent_messages import MOST_PATIENCE_SECONDS, has_orphan_reaper
from jobmesh.protocols.system.startup import import_twisted, module_command


class OrphanReaper:
    """The controller's side. The process is started only when there is something to note."""

    def __init__(self, identity: str, ssh: str) -> None:
        self._arguments = [identity, ssh, MOST_PATIENCE_SECONDS]
        self._sources: set[Source] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def note(self, source: Source | None) -> None:
        """The node is about to be sent tasks that must not run twice."""
        if source is None or source in self._sources or not has_orphan_reaper(source.reach):
            return
        lines = [source.spelling] if self._process else [self._arguments, source.spelling]
        self._sources.add(source)
        # Without an orphan reaper the work goes on, and agents end it by themselves an hour after our death.
        with contextlib.suppress(OSError):
            self._process = self._process or subprocess.Popen(
                module_command(__name__),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert self._process.stdin is not None
            self._process.stdin.write(_encoded(lines))

    def close(self) -> None:
        """It goes to work only if a node has not heard of the end."""
        if (process := self._process) is None or process.stdin is None:
            return
        if all(source.parted for source in self._sources):
            process.kill()
            process.wait()
        else:
            process.returncode = 0  # It is not ours to wait for.
        process.stdin.close()


def dismiss(identity: str, ssh: str, spellings: Sequence[str], directory: str, seconds: float) -> bool:
    """Runs an orphan reaper now, in the dead controller's directory, from which the ssh command may name files."""
    done = subprocess.run(
        module_command(__name__),
        input=_encoded([[identity, ssh, seconds], *spellings]),
        cwd=directory if os.path.isdir(directory) else None,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    return done.returncode == 0


def _encoded(lines: Sequence[object]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def main() -> None:
    """Exits with 0 if every node has confirmed."""
    (identity, ssh, seconds), *spellings = map(json.loads, sys.stdin.readlines())
    import_twisted()
    from jobmesh.controller.daemon import Controller
    from jobmesh.controller.settings import Settings, parse_node
    from jobmesh.protocols.net.reactors import private_reactor

    reactor, specs = private_reactor(), [parse_node(spelling) for spelling in dict.fromkeys(spellings)]
    controller = Controller(reactor, Settings(specs, ssh=ssh, open_ended=True), identity=identity)
    for spec in specs:
        controller.start_node(spec)
        controller.remove_node(spec.spelling, let_finish=True)  # which goes on dialling until the node has been told
    give_up_at = reactor.seconds() + seconds

    def leave_when_done() -> None:
        # Where nothing listens, the agent has most likely died, and its tasks with it.
        problems = [connector.source.problem.lower() for connector in controller.removed_nodes.connectors.values()]
        if any("connection refused" not in problem for problem in problems) and reactor.seconds() < give_up_at:
            reactor.callLater(0.1, leave_when_done)
        else:
            controller.close(lambda: os._exit(1 if problems else 0))

    leave_when_done()
    reactor.run(installSignalHandlers=False)
