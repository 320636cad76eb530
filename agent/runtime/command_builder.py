"""Turns the commands of one family into tasks for a keeper."""

import os
import sys
from collections.abc import Sequence

from jobmesh.agent import bundle_copy
from jobmesh.agent.core.model import Attempt, Family, Lane
from jobmesh.agent.jobs.node_job import NodeJob
from jobmesh.agent.runtime.environment import confine_gpus, directory, lane_environment
from jobmesh.protocols.messages.tasks import NOTES, STDERR, Command, blank

_PYTHON_BLANK = blank("PYTHON")


class CommandBuilder:
    def __init__(self, job: NodeJob, family: Family, env: dict[bytes, bytes]) -> None:
        self.job, self._family = job, family
        profile = family.profile
        self.made_cwd = b""  # the last directory that staging has made
        self.has_staging_code = False
        self._cwd = directory(family)
        self._search_path = env.get(b"PATH", b"")
        self._python = b""
        self._blank_env = [(name, value) for name, value in profile.env if b"\0" in value]
        self._all_need_programs = bool(profile.programs) or any(_PYTHON_BLANK in value for _, value in self._blank_env)
        if profile.programs:  # The job has brought them along. JOBMESH_PYTHON can run those in Python.
            env[b"PATH"] = job.folder.path + b":" + env.get(b"PATH", os.fsencode(os.defpath))
            env[b"JOBMESH_PYTHON"] = os.fsencode(sys.executable)
        launcher = {**env, b"PWD": self._cwd}, profile.shell, profile.umask, profile.limits, profile.niceness
        self.keeper_profile = launcher, profile.memory, profile.sweep, profile.overflow, profile.bypass

    def lacks_programs(self, attempt: Attempt) -> bool:
        return not self._python and (self._all_need_programs or _PYTHON_BLANK in attempt.payload)

    def find_programs(self) -> None:
        """It touches the disk."""
        import shutil

        for name, blob in self._family.profile.programs:
            self.job.folder.add_program(name, blob)
        has_python = shutil.which(b"python", path=os.fsdecode(self._search_path))
        self._python = b"python" if has_python else os.fsencode(sys.executable)

    def import_staging(self) -> None:
        """It touches the disk. Few agents ever stage a file, so they start without that code."""
        import jobmesh.agent.staging.stage  # noqa: F401

        self.has_staging_code = True

    def cwd(self, attempt: Attempt, command: Command, lane: Lane) -> bytes:
        if command.cwd is None:
            return self._cwd
        cwd = self._fill(command.cwd, attempt, lane)
        if cwd == b"~" or cwd.startswith(b"~/"):
            return directory(self._family, cwd)
        return os.path.join(self._cwd, cwd).removesuffix(b"/.") or b"/"

    def task(self, ticket: int, attempt: Attempt, command: Command, lane: Lane) -> tuple[object, ...]:
        env = {b"JOBMESH_TASK_ID": b"%d" % attempt.task, b"JOBMESH_ATTEMPT": b"%d" % attempt.number}
        if lane.gpus:
            env.update(lane_environment(lane))
        line: bytes | Sequence[bytes] = command.line
        if isinstance(line, bytes):
            line = self._fill(line, attempt, lane)
        elif b"\0" in b"".join(line):
            line = [self._fill(word, attempt, lane) for word in line]
        cwd = self._cwd
        if command.cwd is not None:
            cwd = env[b"PWD"] = self.cwd(attempt, command, lane)
        for name, value in (*self._blank_env, *command.env):
            env[name] = self._fill(value, attempt, lane)
        if command.env:
            confine_gpus(env, whole=False)
        redirects = [(number, self._fill(path, attempt, lane), append) for number, path, append in command.redirects]
        stdin = command.live_stdin or command.stdin
        if type(stdin) is int:
            stdin = os.fsdecode(self.job.folder.path_of(stdin))
        declared = command.declared_output and tuple(command.declared_output)  # marshal takes no named tuple
        return ticket, line, env, cwd, redirects, NOTES if command.notes else STDERR, stdin, declared

    def _fill(self, text: bytes, attempt: Attempt, lane: Lane) -> bytes:
        """Replaces each `tasks.blank`."""
        if b"\0" not in text:
            return text
        pieces = text.split(b"\0")
        session = self.job.session
        numbers = {
            b"JOB_ID": self.job.number,
            b"TASK_ID": attempt.task,
            b"ATTEMPT": attempt.number,
            b"SLOT": session.first_slot + lane.slot,
        }
        for index in range(1, len(pieces), 2):
            name, _, width = pieces[index].partition(b":")
            if name in numbers:
                pieces[index] = b"%0*d" % (int(width), numbers[name])
            elif name == b"NODE":
                pieces[index] = os.fsencode(session.name)
            elif name == b"PYTHON":
                pieces[index] = self._python
            elif name == b"IMPORTS":
                pieces[index] = os.fsencode(":".join(filter(os.path.isabs, bundle_copy.import_path())))
            else:
                pieces[index] = self.job.folder.path_of(int(name))
        return b"".join(pieces)
