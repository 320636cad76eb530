"""A task's directory, and the files that go to its node and come back."""

import os
from typing import TYPE_CHECKING

from jobmesh.controller.client.client import JobHandle
from jobmesh.frontend import caller
from jobmesh.protocols.messages.tasks import Command, Profile
from jobmesh.run import nodes
from jobmesh.run.options import RunOptions
from jobmesh.run.tasks import RunTask, TaskMaker

if TYPE_CHECKING:
    from jobmesh.frontend.staging import Stager

FRESH = "..."  # as a --workdir: a new one for each task


class TaskFiles:
    def __init__(self, options: RunOptions, maker: TaskMaker) -> None:
        self.stager: Stager | None = None  # once started, if any task needs one
        self._options = options
        self._inputs = [maker.template(text) for text in options.transfer_files]
        self._outputs = [maker.template(text) for text in options.returns]
        self._moves = bool(self._inputs or self._outputs or options.basefiles)
        self.gives_receipts = bool(self._outputs and options.cleanup)
        workdir = options.workdir
        if workdir == FRESH:
            workdir = f"~/.parallel/tmp/{os.uname().nodename}-{os.getpid()}-{os.urandom(4).hex()}-{{#}}"
        self._workdir = maker.template(workdir)
        self._from_home = workdir.startswith("~")
        # A fixed place that a node lacks is more likely a missing mount or a slip than a folder to be made.
        self._fixed = not self._workdir.fields and (workdir in (".", "~") or workdir.startswith(("/", "~/")))

    def adjust(self, profile: Profile) -> Profile:
        if not self._fixed:
            return profile
        cwd = caller.node_directory(self._options.workdir)
        home = os.path.expanduser(b"~").rstrip(b"/")
        uses_ssh = any(spec.reach == "ssh" for spec in nodes.specs(self._options))
        if self._options.workdir == "." and home and (cwd + b"/").startswith(home + b"/") and uses_ssh:
            cwd = b"~" + cwd[len(home) :]
        return profile._replace(cwd=cwd, login_cwd=False)

    def start(self, job: JobHandle) -> None:
        options = self._options
        if self._moves or (options.workdir and not self._fixed):
            from jobmesh.frontend.staging import Stager

            self.stager = Stager(
                job,
                base=map(os.fsencode, options.basefiles),
                cleanup=options.cleanup,
                make_cwd=bool(options.workdir),
                scratch=options.workdir == FRESH,
                for_retries=job.is_standing,
            )

    def stage(self, number: int, task: RunTask, command: Command) -> tuple[Command, tuple[int, ...]]:
        """Returns the command with its directory and files, and the blobs that it needs."""
        assert self.stager is not None
        if self._options.workdir and not self._fixed:
            cwd = self._workdir.fill(task.values, number if self._options.workdir == FRESH else task.seq) or b"."
            command = command._replace(cwd=b"./" + cwd if cwd.startswith(b"~") and not self._from_home else cwd)
        inputs, outputs = (
            [name for template in templates for name in template.names(task.values, task.seq)]
            for templates in (self._inputs, self._outputs)
        )
        command, blobs = self.stager.stage(number, command, inputs, outputs)
        return command, tuple(blobs)
