"""Runs a job's set-up on this node, and keeps what it did to the environment."""

import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jobmesh.agent.core.model import Attempt, Family
from jobmesh.agent.runtime.environment import base_environment, directory
from jobmesh.agent.runtime.keeper_pool import KeeperHandle
from jobmesh.protocols.messages.agent_messages import JobOutput
from jobmesh.protocols.messages.tasks import NOTES, STDERR, STDOUT

if TYPE_CHECKING:
    from jobmesh.agent.runtime.runtime import ProcessRuntime

SHOWN_BYTES = 4096  # of its stderr, if it fails
_SHELLS_OWN = (b"_", b"SHLVL", b"PWD", b"OLDPWD")
# The environment is reported by the trap, in case the text exits, and at the end, in case it sets a trap of its own.
# `module` is a function that only login shells define.
_SCRIPT = """exec 9>&3 3>&-
_jobmesh_report() { command -p cat /proc/self/environ >&9; printf '=\\0' >&9; }
trap _jobmesh_report EXIT
_jobmesh_text=%s
case $_jobmesh_text in *module*) command -v module >/dev/null || for _jobmesh_file in /etc/profile.d/*mod*.sh; do
    [ -r "$_jobmesh_file" ] && . "$_jobmesh_file"
done; esac
eval "$_jobmesh_text"
_jobmesh_status=$?
_jobmesh_report
exit $_jobmesh_status
"""


class SetUp:
    def __init__(self, runtime: "ProcessRuntime", family: Family, ended: Callable[["SetUp"], None]) -> None:
        self.done = False
        self.ended_at = 0.0
        self.failure = ""
        self.waiting: list[Attempt] = []
        self._runtime, self._family, self._ended = runtime, family, ended
        self._before = base_environment(family)
        self._changes: dict[bytes, bytes | None] = {}
        self._report, self._stderr = bytearray(), bytearray()
        cwd = directory(family)
        cwd = cwd if os.path.isdir(cwd) else directory(family, b"~")
        shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
        script = os.fsencode(_SCRIPT % shlex.quote(os.fsdecode(family.profile.setup)))
        self._keeper = KeeperHandle(runtime.reactor, runtime.fork_server)
        self._keeper.listener = self._heard
        self._keeper.set_profile(({**self._before, b"PWD": cwd}, (shell,), family.profile.umask, 0, False))
        self._keeper.run_one([shell, b"-c", script, b"setup"], cwd, NOTES)

    def apply(self, env: dict[bytes, bytes]) -> None:
        for name, value in self._changes.items():
            if value is None:
                env.pop(name, None)
            else:
                env[name] = value

    def abandon(self) -> None:
        self._keeper.close()

    def _heard(self, frames: list[tuple[Any, ...]] | None) -> None:
        self._runtime.act()
        if frames is None:
            self._finish(-9, "the process that kept it was killed")
        for frame in frames or ():
            if frame[0] == "ended":
                self._finish(frame[2], frame[6])
            elif frame[2] == NOTES:
                self._report += frame[3]
            elif frame[2] == STDERR:
                self._stderr += frame[3]
                del self._stderr[:-SHOWN_BYTES]
            else:
                self._tell(STDOUT, frame[3])

    def _tell(self, stream: int, data: bytes) -> None:
        self._runtime.core.tell(self._family.session, JobOutput(self._family.job, stream, data))

    def _finish(self, code: int, reason: str) -> None:
        self._keeper.close()
        self.done, self.ended_at = True, self._runtime.reactor.seconds()
        reports = (b"\0" + bytes(self._report)).split(b"\0=")
        if code or reason or len(reports) < 2:
            how = reason or (f"status {code}" if code else "it replaced its shell, and so left no environment")
            said = self._stderr.decode(errors="replace").strip()
            self.failure = f"the set-up failed on {self._family.session.name} ({how})" + (f": {said}" if said else "")
        else:
            after = dict(entry.partition(b"=")[::2] for entry in reports[-2].split(b"\0") if entry)
            names = (after.keys() | self._before.keys()).difference(_SHELLS_OWN)
            self._changes = {name: after.get(name) for name in names if after.get(name) != self._before.get(name)}
            if self._stderr:
                self._tell(STDERR, bytes(self._stderr))
        self._ended(self)
