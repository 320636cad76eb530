"""The journal's records, from which the core is rebuilt. Their fields are stored in this order."""

from collections.abc import Sequence
from typing import NamedTuple

from jobmesh.controller.core.model import INCOMPLETE_MARK, Node
from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.messages.client_messages import Open
from jobmesh.protocols.messages.codec import Message, unpack
from jobmesh.protocols.messages.tasks import EXITED, JobSpec


def text(value: bytes | None) -> str:
    """Reasons are stored as bytes, since they may quote file names that are not UTF-8."""
    return value.decode(errors="surrogateescape") if value else ""


class AttemptRow(NamedTuple):
    """An attempt that has not ended has no outcome. A task that ended on no node has a row with no node."""

    job: int
    task: int
    attempt: int
    profile: int
    node: str
    boot: str | None
    stop_request: bytes | None  # in the column `verdict`
    outcome: str | None
    code: int | None
    started: float | None
    seconds: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    reason: bytes | None
    charge: int
    final: int

    @property
    def succeeded(self) -> bool:
        return self.outcome == EXITED and self.code == 0


class JobRow(NamedTuple):
    id: int
    token: str
    spec: bytes
    submitted: float
    started: float | None
    ended: float | None
    sealed: int
    held: int
    round: int
    total: int
    succeeded: int
    failed: int
    cancelled: int
    reason: bytes | None
    dropped: bytes | None
    feed: int

    @property
    def dropped_ranges(self) -> Sequence[tuple[int, int, int]]:
        """The array tasks that were cancelled before they were expanded, which have no row of their own."""
        return unpack(self.dropped) if self.dropped else ()

    @property
    def incomplete(self) -> bool:
        return text(self.reason).startswith(INCOMPLETE_MARK)


JobSummary = tuple[JobRow, list[int]]  # with the tasks that did not succeed


class SavedNode(NamedTuple):
    name: str
    facts: Facts
    spelling: str  # of its source; empty for one that joined
    session: str
    patience: float
    slots: int
    first_slot: int
    superseded: bool
    extended_until: float | None  # wall-clock time
    problem: str  # if it was lost
    left: bool

    @classmethod
    def of(cls, node: Node) -> "SavedNode":
        return cls(
            node.name,
            node.facts._replace(last_word=b""),
            node.source.spelling if node.source else "",
            node.session,
            node.lease.recorded_patience,
            node.slots,
            node.first_slot,
            node.superseded,
            node.lease.extended_until,
            node.problem if node.expired else "",
            node.left,
        )


class SavedJob(NamedTuple):
    row: JobRow
    edits: list[Message]
    attempts: list[AttemptRow]
    offsets: list[tuple[int, int, int, int]]  # task, attempt, stream and bytes, of attempts that have not ended
    awaited: list[JobSummary]  # of the jobs that its conditions name

    @property
    def spec(self) -> JobSpec:
        opening = self.edits[0]
        assert isinstance(opening, Open)
        return opening.spec
