"""A task's directory."""

from collections.abc import Callable

from jobmesh import caller
from jobmesh.controller.client import JobHandle
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.tasks import Command, Profile
from jobmesh.run.options import Options
from jobmesh.run.plan import Plan, Task


class Files:
    def __init__(self, options: Options, plan: Plan) -> None:
        self._options = options
        self._workdir = plan.template(options.workdir)
        if options.transfer_files or options.returns or options.basefiles:
            raise JobmeshError("files cannot be transferred")

    def adjust(self, profile: Profile) -> Profile:
        if self._options.workdir and not self._workdir.fields:
            return profile._replace(cwd=caller.node_directory(self._options.workdir), login_cwd=False)
        return profile

    def preparer(self, job: JobHandle) -> Callable[[Task, Command], Command] | None:
        return self._prepare if self._workdir.fields else None

    def _prepare(self, task: Task, command: Command) -> Command:
        return command._replace(cwd=caller.node_directory(self._workdir.fill(task.values, task.seq)))
