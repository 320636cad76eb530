"""What a node may send and ask for, beyond what the types of the messages say.

A node is trusted with the jobs that it was sent, and with no more than the results of its own tasks. The check is here,
where every message from a node passes, so that no front end gets a stream that it has not asked for.
"""

from jobmesh.controller.core.model import Node, Task
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BYPASS, FILES, NOTES, OVERFLOW, STDERR, VALUE, Command


class NodePermissions:
    """What the node at the end of one link has been sent."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._kinds: dict[int, set[str]] = {}  # of the tasks that it was sent, by job
        self._early_fetches: dict[int, list[m.Fetch]] = {}
        for family in {task.family for task in node.tasks.values()}:
            self._kinds.setdefault(family.job.id, set()).add(family.profile.kind)

    def admit(self, prepare: m.Prepare) -> list[m.Fetch]:
        """Notes that the node is sent a job, and returns its fetches that have waited for that."""
        self._kinds.setdefault(prepare.job, set()).add(prepare.profile.kind)
        return self._early_fetches.pop(prepare.job, [])

    def release(self, job: int) -> None:
        self._kinds.pop(job, None)
        self._early_fetches.pop(job, None)

    def allows(self, message: Message) -> bool:
        """False for what is to be ignored, since it may only be late. Raises JobmeshError for what no agent sends."""
        if type(message) is m.Output and message.stream > STDERR and not message.offset:
            task = self._node.tasks.get((message.job, message.task))
            if task is not None and not self._has_stream(task, message.stream):
                raise JobmeshError(f"task {message.task} of job {message.job} has no stream {message.stream}")
        elif type(message) is m.Consumed:
            return (message.job, message.task) in self._node.tasks
        elif type(message) is m.JobOutput:
            kinds = self._kinds.get(message.job, set())
            return bool(kinds) if message.stream <= STDERR else message.stream == NOTES and "call" in kinds
        elif type(message) is m.Fetch and message.job not in self._kinds:
            # On a new link an agent asks again for all that it was fetching, and does not ask a third time.
            self._early_fetches.setdefault(message.job, []).append(message)
            return False
        return True

    def _has_stream(self, task: Task, stream: int) -> bool:
        profile, source = task.family.profile, self._node.source
        if stream in (OVERFLOW, BYPASS):  # These name files for the client to open.
            return bool(profile.overflow) and source is not None and source.reach == "local"
        if profile.kind != "command":
            return stream in (NOTES, VALUE)
        command = Command.unpack(task.payload)
        return (stream == NOTES and command.notes) or (stream == FILES and command.staging is not None)
