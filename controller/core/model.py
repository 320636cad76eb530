"""What the controller's core keeps track of, and what it needs from the world around it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple, Protocol

from jobmesh.controller.core import states
from jobmesh.controller.core.states import ASSIGNED, READY, RUNNING, UP, AttemptState, TaskState
from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.protocols.messages.agent_messages import Facts, Recall
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import JobSpec, Profile, Result, node_labels

NEVER = float("inf")
ALL = 2**31  # as a number of tasks
CONDITION_KINDS = ("succeeded", "failed", "ended", "started", "each", "namesakes", "time")
# Part of the journal's format, which has no other mark for a job that was cut short: its stored reason begins so.
INCOMPLETE_MARK = "it is incomplete"


class Charge(IntEnum):
    """What an attempt's end counts toward. The journal stores these numbers."""

    NONE = 0
    FAILURE = 1
    LOSS = 2


class StopRequest(NamedTuple):
    """Why a task is being stopped. The journal stores it, in the column `verdict`."""

    outcome: str
    reason: str
    grace: float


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
        self.edits = 1
        self.round = 0  # how often it has been retried
        self.sealed = False  # it takes no more tasks
        self.incomplete = False  # its client could not send all of it
        self.held = spec.held
        self.blocked = bool(spec.conditions)  # until its conditions hold
        self.reason = ""  # why it was cancelled or cut short
        self.families: dict[int, Family] = {}
        self.tasks: dict[int, Task] = {}  # those that have not ended
        self.total = self.succeeded = self.failed = self.cancelled = 0
        self.recounted = Counts()  # its client's corrections to those, which count tasks until it has finished
        self.unsuccessful: set[int] = set()
        self.dropped = TaskNumbers()  # array tasks that were cancelled before they were expanded
        self.active = 0  # tasks on nodes
        self.first_start: float | None = None
        self.next_start = -NEVER
        self.throttled: list[Bucket] = []  # out of the queue while this job's own limits let nothing start
        self.active_on: Counter[Node] = Counter()  # kept only under a limit per node
        self.nodes: set[Node] = set()  # that keep something of it
        self.track_records: defaultdict[str, TrackRecord] = defaultdict(TrackRecord)  # by node
        self.benched: dict[str, str] = {}  # node, and why
        self.suspects: set[str] = set()  # benched, until another node fails as well
        self.set_up_failure = self.set_up_outcome = ""  # of the last attempt that its node was unfit for
        self.results: list[Result] = []  # not yet published
        self.notice = ""  # the obstacle that its clients were last told of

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

    def family_of_unexpanded(self, number: int) -> "Family | None":
        return next((family for family in self.families.values() if number in family.unexpanded), None)


class TrackRecord:
    """How one job's tasks have fared on one node."""

    def __init__(self) -> None:
        self.succeeded = self.succeeded_in_a_row = self.failed_in_a_row = 0
        self.raised = 0  # of the failures in a row, those that were a function's own exception
        self.succeeded_elsewhere = 0  # of its recent failures


class Family:
    """The tasks of one job and profile."""

    def __init__(self, job: Job, number: int, profile: Profile) -> None:
        self.job, self.number, self.profile = job, number, profile
        self.movable = profile.movable
        self.follow_limits()
        self.mean_seconds: float | None = None
        self.fresh = Bucket(self)  # for tasks that have had no attempt, and those of its array
        self.buckets: dict[object, Bucket] = {None: self.fresh}
        self.unexpanded = TaskNumbers()  # array tasks that have no object yet
        self.array_payload = b""
        self.array_held = False  # each is released by a condition of its own

    def follow_limits(self) -> None:
        """Called again when the job's limits have changed."""
        profile, spec = self.profile, self.job.spec
        rationed = bool(profile.resources or profile.counters or spec.limit_per_node)
        self.needs_more_than_cpus = rationed or bool(profile.memory)
        self.prefetchable = profile.prefetchable and self.movable and not (rationed or spec.delay)

    def expand(self, number: int) -> "Task":
        """Gives an array task its object."""
        self.unexpanded.discard(number)
        task = self.job.tasks[number] = Task(self, number, self.array_payload, ())
        return task


@dataclass(eq=False, repr=False, slots=True)
class Task:
    family: Family
    number: int
    payload: bytes
    blobs: Sequence[int]
    state: TaskState = READY
    blockers: int = 0  # how many earlier tasks it waits for
    dependants: "list[Task] | None" = None
    bucket: "Bucket | None" = None  # while it is in the queue
    stop_request: StopRequest | None = None
    history: "AttemptHistory | None" = None
    # Its latest attempt. An object for that would add to the cost of every short task.
    attempt: int = 0
    attempt_state: AttemptState | None = None
    node: "Node | None" = None  # until the attempt is over
    cpus: int = 0
    since: float = 0.0  # when it was assigned, and later when it started
    offsets: dict[int, int] | None = None  # bytes received, by stream

    @property
    def running(self) -> bool:
        return self.attempt_state is RUNNING

    @property
    def suspendable(self) -> bool:
        """Whether its attempt is suspended, and so may be replaced, once its node is past its patience."""
        return self.family.movable and not (self.node and self.node.lease.extended)

    @property
    def shown_state(self) -> str:
        """As users are told it."""
        node = self.node
        if node is not None and (node.expired or (node.lease.extended and not node.up)):
            return "suspended" if self.suspendable else "unknown"
        return "running" if self.running else "waiting"


class AttemptHistory:
    """What earlier attempts leave on a task. Most tasks have none."""

    def __init__(self) -> None:
        self.failed_on: list[str] = []
        self.lost_with: list[str] = []  # nodes that went down after it had started there
        self.moved_from = ""  # the last node on which it may have run in vain


@dataclass(eq=False, repr=False, slots=True)
class Bucket:
    """Queued tasks of one family that may be placed alike, in order."""

    family: Family
    avoid: frozenset[str] = frozenset()  # nodes on which they have failed
    alone: bool = False  # each needs a node to itself
    prefetchable: bool = True
    displaced: bool = False  # they are still on nodes that are past their patience
    tasks: deque[Task] = field(default_factory=deque)  # an entry counts only while the task's `bucket` is this one
    listed: bool = False  # in the queue's index, or among its job's throttled buckets

    @property
    def has_array(self) -> bool:
        """Whether the family's unexpanded tasks follow its own."""
        return self is self.family.fresh and not self.family.array_held

    def head(self) -> int | None:
        """The next task's number."""
        tasks = self.tasks
        while tasks:
            if tasks[0].bucket is self:
                return tasks[0].number
            tasks.popleft()
        family = self.family
        return family.unexpanded.first() if family.unexpanded and self.has_array else None

    def length(self) -> int:
        """About how many tasks it holds."""
        return len(self.tasks) + (self.family.unexpanded.first_run() if self.has_array else 0)

    def allowance(self) -> int:
        """How many of its tasks their job lets start, if it is time for another."""
        job = self.family.job
        if job.held or job.blocked:
            return 0
        return max(0, job.spec.limit - job.active) if job.spec.limit and not self.displaced else ALL

    def pop(self) -> Task | None:
        number = self.head()
        if number is None:
            return None
        if not self.tasks:
            return self.family.expand(number)
        task = self.tasks.popleft()
        task.bucket = None
        return task


class Peer(Protocol):
    """The link to an agent."""

    def send(self, message: Message) -> None:
        """Sends it once all that has been recorded so far is stored."""

    def send_ahead(self, message: Message) -> None: ...

    def drop(self, reason: str) -> None: ...


@dataclass(eq=False, repr=False, slots=True)
class NodeSource:
    """One entry of the node list: a way to reach a node."""

    spelling: str
    reach: str
    name: str = ""  # given to its node, in place of the agent's own
    groups: Sequence[str] = ()
    slots: Callable[[int], int] = lambda offered: offered  # how many to use, of those that its agent offers
    # For a source that makes nodes when there is work: why none of them could run these tasks, if so.
    shortfall: Callable[[Family], str] | None = None
    status: str = ""  # what such a source waits for, once that is worth telling
    problem: str = ""
    warning: str = ""  # about its node, which works all the same
    greeted: bool = False
    answer_due: bool = False  # it is being dialled, and will start an agent if the last one has died
    departing: bool = False  # it is no longer listed
    parted: bool = False  # its agent holds nothing of ours


class Departure(Enum):
    """Why a node's agent is not expected back. The link may end before or after that is known."""

    LEFT = auto()  # it was stopped in order
    SUPERSEDED = auto()  # a later agent has its name, or its source has given it up


class Lease:
    """For how long a node's attempts may be running."""

    def __init__(self) -> None:
        self.deadline = -NEVER
        self.grants: list[tuple[float, float]] = []  # the stamp of each that it may hold, and the deadline implied
        self.patience = 0.0  # of the latest grant
        self.recorded_patience = self.stored_patience = 0.0  # the most that a restart will wait for it
        self.extended_until: float | None = None  # wall-clock time until which they may run with no controller
        self.resumed_at = NEVER  # the stamp of the first grant on its present link

    @property
    def extended(self) -> bool:
        return self.extended_until is not None


class Usage:
    """An amount of what a node has."""

    def __init__(self) -> None:
        self.cpus = self.memory = 0
        self.resources: Counter[str] = Counter()


class Recalls:
    """Tasks that a node is to give back unless it has started them. Some have a caller who waits to hear which."""

    def __init__(self) -> None:
        self.asked: dict[Task, Callable[[bool], None] | None] = {}  # one question is open at a time
        self.queued: dict[Task, Callable[[bool], None] | None] = {}


class LinkInfo:
    """What has passed over a node's latest link."""

    def __init__(self) -> None:
        self.prepared: set[Family] = set()  # whose profiles it has been sent
        self.report_to_confirm = 0
        self.confirm_soon = False  # it holds output back until it hears `Stored`
        self.progressed = False  # an attempt has ended since the last tick
        self.round_trip = 0.0
        self.clock_offset = 0.0  # how far its wall clock is ahead, less the time that its greeting took
        self.certified_until: float | None = None
        self.unknown_fields: Sequence[str] = ()  # of `Profile`, which are newer than its agent


class Node:
    """One agent process, as long as it runs or may still hold attempts."""

    def __init__(self, name: str, facts: Facts, source: NodeSource | None) -> None:
        self.name = name
        self.describe(facts, source)
        self.slots = facts.slots
        self.first_slot = 0
        self.ends_at = NEVER
        self.session = ""
        self.state = states.AWAY
        self.departure: Departure | None = None
        self.problem = ""
        self.heard = 0.0
        self.announced_lost = False
        # What it has been ordered, which holds in any state.
        self.draining = False
        self.removed = False  # by the user
        self.dismissal = ""  # why it has been told to kill its tasks and end the session
        self.peer: Peer | None = None
        self.link, self.lease, self.recalls = LinkInfo(), Lease(), Recalls()
        self.usage = Usage()  # by its attempts, the prefetched ones included
        self.tasks: dict[tuple[int, int], Task] = {}  # by job and number, in the order sent
        self.running: dict[Task, None] = {}  # oldest first

    def describe(self, facts: Facts, source: NodeSource | None) -> None:
        self.facts, self.source = facts, source
        self.resources = dict(facts.resources)
        groups = (*facts.groups, *(source.groups if source else ()))
        self.labels = node_labels(self.name, source.spelling if source else None, groups)  # that tasks select it by

    @property
    def up(self) -> bool:
        return self.state is UP

    @property
    def usable(self) -> bool:
        return self.state is UP and not self.draining

    @property
    def engaging(self) -> bool:
        return self.state in (states.CONNECTING, states.RETURNING)

    @property
    def expired(self) -> bool:
        """Whether no ordinary lease of it is left, so that its attempts may be replaced."""
        return self.state not in (UP, states.CONNECTING, states.AWAY)

    @property
    def superseded(self) -> bool:
        return self.departure is Departure.SUPERSEDED

    @property
    def left(self) -> bool:
        return self.departure is Departure.LEFT

    @property
    def shown_state(self) -> str:
        """As users are told it."""
        if self.up and self.draining:
            return "draining" if self.tasks else "drained"
        return "lost" if self.expired else self.state.name.lower()

    @property
    def groups(self) -> set[str]:
        return {label[1:] for label in self.labels if label.startswith("@")}

    def unstarted_tasks(self) -> list[Task]:
        return [task for task in self.tasks.values() if task.attempt_state is ASSIGNED]

    def send_if_up(self, message: Message) -> None:
        if self.state is UP and self.peer:
            self.peer.send(message)

    def recall(self, tasks: Iterable[Task]) -> None:
        """Asks for these, and those that are queued to be asked for, once the node has answered the last question."""
        recalls = self.recalls
        for task in tasks:
            recalls.queued.setdefault(task, None)
        if recalls.queued and not recalls.asked and self.up:
            recalls.asked, recalls.queued = recalls.queued, {}
            self.send_if_up(Recall([(task.family.job.id, task.number) for task in recalls.asked]))


class Notify(Protocol):
    def __call__(self, job: Job | None, text: str, cause: str = "") -> None:
        """Tells a job's clients, or with no job all clients, something that they should know now."""


class Recorder(Protocol):
    """Where the core writes what must outlast it, and what clients are to hear."""

    def assigned(self, task: Task) -> None:
        """Also when the task's stop request has changed."""

    def unassigned(self, task: Task) -> None: ...

    def ended(self, task: Task, result: Result, charge: Charge, final: bool) -> None: ...

    def reopened(self, job: Job, numbers: Sequence[int]) -> None: ...

    def job_changed(self, job: Job) -> None: ...

    def node_changed(self, node: Node) -> None: ...

    def node_removed(self, node: Node) -> None: ...

    def publish(self, job: Job, event: Message) -> None:
        """For `Output` it raises JobmeshError if that cannot be kept."""

    def after_commit(self, callback: Callable[[], object]) -> None: ...

    def wall_time(self) -> float: ...
