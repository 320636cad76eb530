"""Runs a job's set-up on this node, and keeps what it did to the environment."""

import os
import shlex
from collections.abc import Callable

from jobmesh.agent.core.model import Attempt, AttemptEnd, Family
from jobmesh.agent.jobs.node_job import NodeJob
from jobmesh.agent.runtime.environment import EnvironmentChanges, base_environment, directory
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.keeper_pool import KeeperFrame, KeeperHandle
from jobmesh.protocols.messages.tasks import NOTES, STDERR, STDOUT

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
    def __init__(
        self, job: NodeJob, family: Family, fork_server: ForkServerHandle, ended: Callable[["SetUp"], None]
    ) -> None:
        self.ended_at = 0.0
        self.failure = ""
        self.changes: EnvironmentChanges | None = None  # until it has succeeded
        self.waiting: list[Attempt] = []
        self._job, self._family, self._ended = job, family, ended
        self._before = base_environment(family)
        self._report, self._stderr = bytearray(), bytearray()
        self._keeper = KeeperHandle(job.reactor, fork_server)
        self._keeper.listener = self._heard
        job.on_disk(self._find_cwd_and_shell).addCallback(lambda found: self._start(*found))

    def _find_cwd_and_shell(self) -> tuple[bytes, bytes]:
        cwd = directory(self._family)
        shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
        return cwd if os.path.isdir(cwd) else directory(self._family, b"~"), shell

    def _start(self, cwd: bytes, shell: bytes) -> None:
        profile = self._family.profile
        script = os.fsencode(_SCRIPT % shlex.quote(os.fsdecode(profile.setup)))
        self._keeper.run_one([shell, b"-c", script, b"setup"], self._before, cwd, profile.umask, streams=NOTES)

    def abandon(self) -> None:
        self._keeper.close()

    def _heard(self, frames: list[KeeperFrame] | None) -> None:
        if frames is None:
            self._finish(-9, "the process that kept it was killed")
        for frame in frames or ():
            if frame[0] == "ended":
                end = AttemptEnd(*frame[1])
                self._finish(end.code, end.reason)
            elif frame[0] == "output":
                _, stream, data = frame
                if stream == NOTES:
                    self._report += data
                elif stream == STDERR:
                    self._stderr = (self._stderr + data)[-SHOWN_BYTES:]
                else:
                    self._job.say(STDOUT, data)

    def _finish(self, code: int, reason: str) -> None:
        self._keeper.close()
        self.ended_at = self._job.reactor.seconds()
        reports = (b"\0" + bytes(self._report)).split(b"\0=")
        if code or reason or len(reports) < 2:
            how = reason or (f"status {code}" if code else "it replaced its shell, and so left no environment")
            said = self._stderr.decode(errors="replace").strip()
            self.failure = f"the set-up failed on {self._family.session.name} ({how})" + (f": {said}" if said else "")
        else:
            after = dict(entry.partition(b"=")[::2] for entry in reports[-2].split(b"\0") if entry)
            names = (after.keys() | self._before.keys()).difference(_SHELLS_OWN)
            self.changes = {name: after.get(name) for name in names if after.get(name) != self._before.get(name)}
            if self._stderr:
                self._job.say(STDERR, bytes(self._stderr))
        self._ended(self)
