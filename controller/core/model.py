"""What the controller's core keeps track of, and what it needs from the world around it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jobmesh.controller.core.task_numbers import Numbers
from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import JobSpec, Profile, Result, node_labels

if TYPE_CHECKING:
    from jobmesh.controller.core.ready_queue import Line

NEVER = float("inf")

# A task's states. One whose node has been silent too long is ASSIGNED or RUNNING, and in a line as well.
WAITING = "waiting"  # for other tasks
READY = "ready"
ASSIGNED = "assigned"  # sent to a node, and possibly started
RUNNING = "running"
DONE = "done"

INCOMPLETE = "it is incomplete"  # begins the reason of a job whose client could not send all of it

# What an attempt's end counts toward.
NO_CHARGE, FAILURE, LOSS = 0, 1, 2


class Counts(NamedTuple):
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def unfinished(self) -> int:
        return self.total - self.succeeded - self.failed - self.cancelled

    def plus(self, changes: Sequence[int]) -> "Counts":
        return Counts(*(count + change for count, change in zip(self, changes, strict=True)))


class Job:
    def __init__(self, id: int, token: str, spec: JobSpec) -> None:
        self.id, self.token, self.spec = id, token, spec
        self.steps = 1
        self.round = 0
        self.sealed = False
        self.held = spec.held
        self.awaits = "other jobs" if spec.conditions else ""  # the other jobs that it waits for, in words
        self.reason = ""  # why it was cancelled
        self.families: dict[int, Family] = {}
        self.tasks: dict[int, Task] = {}  # those that have not ended
        self.total = self.succeeded = self.failed = self.cancelled = 0
        self.recounted = Counts()  # what its client has added to those, which are of tasks until it has finished
        self.unsuccessful: set[int] = set()
        self.dropped = Numbers()  # array tasks that were cancelled before their turn
        self.active = 0  # tasks on nodes
        self.first_start: float | None = None
        self.next_start = -NEVER
        self.shelved: list[Line] = []  # lines that wait for this job's own limits
        self.active_on: dict[Node, int] = {}  # kept only under a limit per node
        self.nodes: set[Node] = set()  # that keep something of it
        self.records: dict[str, NodeRecord] = {}
        self.benched: dict[str, str] = {}  # node, and why
        self.suspects: set[str] = set()  # benched, until another node fails as well
        self.set_up_failure = ""
        self.results: list[Result] = []  # not yet published
        self.notice = ""

    @property
    def unfinished(self) -> int:
        return self.total - self.succeeded - self.failed - self.cancelled

    @property
    def counts(self) -> Counts:
        """As users are told them: a `map` counts by its items."""
        return self.recounted.plus((self.total, self.succeeded, self.failed, self.cancelled))

    def settle_counts(self) -> None:
        """Once it has finished. Items whose end its client never told count as cancelled."""
        counts, self.recounted = self.counts, Counts()
        self.succeeded, self.failed = max(0, counts.succeeded), max(0, counts.failed)
        self.cancelled = max(0, counts.total - self.succeeded - self.failed)
        self.total = self.succeeded + self.failed + self.cancelled

    def summary(self) -> "Job":
        """What other jobs' conditions need to know of it once it has finished."""
        job = Job(self.id, self.token, JobSpec())
        job.sealed, job.first_start = True, self.first_start
        job.total, job.succeeded, job.failed, job.cancelled = self.total, self.succeeded, self.failed, self.cancelled
        job.unsuccessful, job.dropped = self.unsuccessful, self.dropped
        return job


class NodeRecord:
    """How one job's tasks have fared on one node."""

    __slots__ = ("failed_in_a_row", "outdone", "raised", "succeeded", "succeeded_in_a_row")

    def __init__(self) -> None:
        self.succeeded = self.succeeded_in_a_row = self.failed_in_a_row = 0
        self.raised = 0  # of the failures in a row, those that were a function's own exception
        self.outdone = 0  # its recent failures that then succeeded elsewhere


class Family:
    """The tasks of one job and profile."""

    def __init__(self, job: Job, number: int, profile: Profile) -> None:
        self.job, self.number, self.profile = job, number, profile
        self.movable = profile.movable
        self.follow_limits()
        self.mean_seconds: float | None = None
        self.lines: dict[object, Line] = {}
        self.unexpanded = Numbers()  # array tasks that have no object yet
        self.array_payload = b""
        self.array_held = False  # each is let go by a condition of its own

    def follow_limits(self) -> None:
        """Called again when the job's limits have changed."""
        profile, spec = self.profile, self.job.spec
        rationed = bool(profile.resources or profile.counters or spec.limit_per_node)
        self.counted = rationed or bool(profile.memory)
        self.parkable = profile.parkable and self.movable and not (rationed or spec.delay)


class Task:
    __slots__ = (
        "attempt",
        "blobs",
        "blockers",
        "cpus",
        "dependants",
        "family",
        "line",
        "node",
        "number",
        "offsets",
        "past",
        "payload",
        "since",
        "state",
        "verdict",
    )

    def __init__(self, family: Family, number: int, payload: bytes, blobs: Sequence[int]) -> None:
        self.family, self.number, self.payload, self.blobs = family, number, payload, blobs
        self.state = READY
        self.attempt = self.blockers = self.cpus = 0
        self.since = 0.0
        self.node: Node | None = None
        self.line: Line | None = None
        self.dependants: list[Task] | None = None
        self.offsets: dict[int, int] | None = None  # bytes received, by stream
        self.verdict: tuple[str, str, float] | None = None  # outcome, reason and grace, once it is being stopped
        self.past: Past | None = None

    @property
    def suspendable(self) -> bool:
        """Whether its attempt is suspended, and so may be replaced, once its node is past its patience."""
        return self.family.movable and not (self.node and self.node.lifted)

    @property
    def running(self) -> bool:
        return self.state is RUNNING

    @property
    def stop_request(self) -> tuple[str, str, float] | None:
        return self.verdict

    @property
    def shown_state(self) -> str:
        """As users are told it."""
        node = self.node
        if node is not None and (node.expired or (node.lifted and not node.up)):
            return "suspended" if self.suspendable else "unknown"
        return "running" if self.running else "waiting"


class Past:
    """What earlier attempts leave on a task. Most tasks have none."""

    def __init__(self) -> None:
        self.failed_on: list[str] = []
        self.lost_with: list[str] = []  # nodes that went down after it had started there
        self.moved_from = ""  # the last node on which it may have run in vain


class Peer(Protocol):
    """The link to an agent."""

    def send(self, message: Message) -> None:
        """Sends it once all that has been recorded so far is stored."""

    def send_ahead(self, message: Message) -> None: ...

    def drop(self, reason: str) -> None: ...


class NodeSource:
    """One entry of the node list: a way to reach a node."""

    def __init__(
        self,
        spelling: str,
        reach: str,
        name: str = "",
        groups: Sequence[str] = (),
        slots: Callable[[int], int] = lambda offered: offered,
        shortfall: Callable[[Family], str] | None = None,
    ) -> None:
        self.spelling, self.reach, self.groups = spelling, reach, groups
        self.name = name  # given to its node, in place of the agent's own
        self.slots = slots  # how many to use, of those that its agent offers
        self.problem = ""
        self.greeted = False
        self.answer_due = False  # it is being dialled, and will start an agent if the last one has died
        self.departing = self.parted = False  # it is no longer listed; and its agent holds nothing of ours
        # For a source that makes nodes when there is work: why none of them could run these tasks, if so.
        self.shortfall = shortfall
        self.status = ""  # what such a source waits for, once that is worth telling
        self.warning = ""  # on its node, which works all the same


class Node:
    """One agent process, as long as it runs or may still hold attempts."""

    def __init__(self, name: str, facts: Facts, source: NodeSource | None) -> None:
        self.name, self.facts, self.source = name, facts, source
        self.slots = facts.slots
        self.first_slot = 0
        self.labels = labels_of(name, facts, source)  # what tasks may select it by
        self.session = ""
        self.peer: Peer | None = None
        self.engaging = False  # waiting for `Holding`
        self.up = False  # linked, reconciled and within its patience
        self.expired = False
        self.superseded = False  # by a later agent of the same name
        self.left = False  # its agent was stopped in order
        self.removed = False  # by the user
        self.draining = False
        self.problem = ""
        self.heard = 0.0
        self.deadline = -NEVER  # until which its attempts may be running
        self.grants: list[tuple[float, float]] = []  # stamp, and the deadline that it implies
        self.lifted_until: float | None = None  # wall-clock time until which its attempts may run without a lease
        self.resumed_at = NEVER  # the stamp of the first lease on its present link
        self.patience = 0.0
        self.recorded_patience = self.stored_patience = 0.0  # the most that a restart will wait for it
        self.ends_at = NEVER
        self.clock_offset = 0.0  # how far its wall clock is ahead, less the time that its greeting took
        self.certified_until: float | None = None
        self.tasks: dict[tuple[int, int], Task] = {}  # in the order sent
        self.running: dict[Task, None] = {}
        self.used_cpus = self.used_memory = 0
        self.used_resources: dict[str, int] = {}
        self.resources = dict(facts.resources)
        self.known: set[Family] = set()
        self.recalling: dict[Task, Callable[[bool], None] | None] | None = None  # asked for, and not answered
        self.to_recall: dict[Task, Callable[[bool], None] | None] = {}
        self.progressed = False  # since the last tick
        self.report_to_confirm = 0
        self.confirm_soon = False  # it holds output back until it hears `Stored`
        self.announced_lost = False
        self.dismissal = ""  # why it has been told to kill its tasks and end the session
        self.round_trip = 0.0

    @property
    def lifted(self) -> bool:
        return self.lifted_until is not None

    @property
    def shown_state(self) -> str:
        """As users are told it."""
        if self.up and self.draining:
            return "draining" if self.tasks else "drained"
        if self.up:
            return "up"
        if self.expired:
            return "lost"
        return "connecting" if self.peer else "away"

    def send_if_up(self, message: Message) -> None:
        if self.up and self.peer:
            self.peer.send(message)

    @property
    def groups(self) -> set[str]:
        return {label[1:] for label in self.labels if label.startswith("@")}


def labels_of(name: str, facts: Facts, source: NodeSource | None) -> set[str]:
    groups = (*facts.groups, *(source.groups if source else ()))
    return node_labels(name, source.spelling if source else None, groups)


class Notify(Protocol):
    def __call__(self, job: Job | None, text: str, cause: str = "") -> None:
        """Tells a job's clients, or with no job all clients, something that they should know now."""


class Recorder(Protocol):
    """Where the core writes what must outlast it, and what clients are to hear."""

    def assigned(self, task: Task) -> None:
        """Also when the task's verdict has changed."""

    def unassigned(self, task: Task) -> None: ...

    def ended(self, task: Task, result: Result, charge: int, final: bool) -> None: ...

    def reopened(self, job: Job, numbers: Sequence[int]) -> None: ...

    def job_changed(self, job: Job) -> None: ...

    def node_changed(self, node: Node) -> None: ...

    def node_removed(self, node: Node) -> None: ...

    def publish(self, job: Job, event: Message) -> None:
        """For `Output` it raises JobmeshError if that cannot be kept."""

    def after_commit(self, callback: Callable[[], object]) -> None: ...

    def wall_time(self) -> float: ...
