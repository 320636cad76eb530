"""A process that outlives an embedded controller, to tell its nodes that it has died.

A closed link is no proof of that, so an agent keeps no-requeue attempts: to kill them would lose them for good. The
orphan reaper waits for the end of its stdin. Then it dials the nodes under the dead controller's identity, and
dismisses them.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Sequence

from jobmesh.controller.core.model import NodeSource
from jobmesh.protocols.heartbeats import MOST_PATIENCE_SECONDS
from jobmesh.protocols.messages.agent_messages import has_orphan_reaper
from jobmesh.protocols.system.startup import module_command

_PROGRAM = "jobmesh.controller.orphan_reaper_main"


class OrphanReaper:
    """The controller's side, whose methods block. The process is started only when there is something to note."""

    def __init__(self, identity: str, ssh: str) -> None:
        self._arguments = [identity, ssh, MOST_PATIENCE_SECONDS]
        self._sources: set[NodeSource] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def note(self, source: NodeSource) -> None:
        """The node is about to be sent tasks that must not run twice."""
        if not has_orphan_reaper(source.reach):
            return
        lines = [source.spelling] if self._process else [self._arguments, source.spelling]
        self._sources.add(source)
        # Without an orphan reaper the work goes on, and agents end it by themselves an hour after our death.
        with contextlib.suppress(OSError):
            self._process = self._process or subprocess.Popen(
                module_command(_PROGRAM),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert self._process.stdin is not None
            self._process.stdin.write(_encoded(lines))

    def close(self) -> None:
        """The process is left to its work only if a node has not confirmed the controller's end."""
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
        module_command(_PROGRAM),
        input=_encoded([[identity, ssh, seconds], *spellings]),
        cwd=directory if os.path.isdir(directory) else None,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    return done.returncode == 0


def _encoded(lines: Sequence[object]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()
