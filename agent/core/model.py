"""What the agent's core keeps track of, and what it needs from the world around it. Only the core changes these."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from jobmesh.agent.core.states import ACTIVE, HANDING_IN, PREPARING, RECONCILING, UNLINKED
from jobmesh.protocols.heartbeats import LEAST_PATIENCE_SECONDS
from jobmesh.protocols.messages.agent_messages import BlobData, EndedRow, NoBlob, Release
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import Profile

NEVER = float("inf")

# Why we may hold a task up, which stops the clock of its time limit.
SUSPENDED, BACKED_UP, STAGING, READER_BEHIND = "suspended", "backed up", "staging", "reader behind"
WORKER_STARTING = "worker starting"


class Family:
    """The tasks of one job and profile."""

    def __init__(self, session: "ControllerSession", job: int, profile: Profile) -> None:
        self.session, self.job, self.profile = session, job, profile
        self.movable = profile.movable
        self.mean_seconds: float | None = None


class OutputBuffer(Protocol):
    """The bytes of a stream from `start` to `end`. No method waits, so `read` may give nothing for now."""

    start: int
    end: int
    unwritten: int  # bytes that wait for the disk
    fault: str  # why it can keep no more

    def __len__(self) -> int: ...

    def append(self, data: bytes) -> None: ...

    def read(self, offset: int) -> bytes: ...

    def discard(self, before: int) -> None: ...

    def close(self) -> None: ...


class Stream:
    def __init__(self, spool: OutputBuffer) -> None:
        self.spool = spool  # what the controller has not yet stored
        self.sent = 0


class ForcedEnd(NamedTuple):
    """Why the agent stops an attempt, or cannot start it."""

    outcome: str
    reason: str = ""


class AttemptEnd(NamedTuple):
    outcome: str
    code: int
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    reason: str = ""


class Attempt:
    def __init__(
        self, family: Family, task: int, number: int, payload: bytes, blobs: Sequence[int], queueable: bool
    ) -> None:
        self.family, self.task, self.number, self.payload, self.blobs = family, task, number, payload, blobs
        self.queueable = queueable
        self.state = PREPARING
        self.lane: Lane | None = None
        self.started: float | None = None
        self.streams: dict[int, Stream] = {}
        self.stop_request: ForcedEnd | None = None
        self.result: EndedRow | None = None
        self.input_offset = self.input_consumed = 0

    @property
    def is_preparing(self) -> bool:
        return self.state is PREPARING

    @property
    def is_current(self) -> bool:
        """Whether its session still holds it, and no later attempt of its task."""
        return self.family.session.attempts.get((self.family.job, self.task)) is self


class Lane:
    """A share of the node, and the attempts that use it one after another. The first is running."""

    runner: "Runner"

    def __init__(self, family: Family, slot: int, gpus: list[str]) -> None:
        self.family, self.slot, self.gpus = family, slot, gpus
        self.attempts: deque[Attempt] = deque()
        self.limit = NEVER  # on the first attempt's time
        self.counted_from = 0.0  # its start, moved on by the time that we have held it up
        self.deadline = NEVER
        self.overdue = False  # its first attempt was found past its time limit
        self.paused = False  # its runner reads no output
        self.holds: set[str] = set()  # why we are holding its first attempt up
        self.held_since = self._held_until = -NEVER

    def hold(self, cause: str, since: float) -> None:
        self.held_since = min(self.held_since, since) if self.holds else since
        self.holds.add(cause)

    def release(self, cause: str, now: float) -> None:
        if self.holds == {cause}:
            # A suspension is learnt of only afterwards, and may overlap a hold that has been counted.
            seconds = now - max(self.held_since, self._held_until)
            self._held_until = now
            self.deadline += seconds
            self.counted_from += seconds
        self.holds.discard(cause)


class Peer(Protocol):
    """The link to a controller."""

    def send(self, messages: list[Message]) -> None: ...

    def pause(self, paused: bool) -> None:
        """Holds back what the controller sends, but not its heartbeats."""

    def close(self) -> None: ...


class ControllerSession:
    """All that the agent holds for one controller. It outlasts their links."""

    def __init__(self, controller: str, token: str) -> None:
        self.controller, self.token = controller, token
        self.standing = False
        self.name = self.reach = ""
        self.slots = self.first_slot = 0
        self.state = UNLINKED
        self.peer: Peer | None = None
        self.killed: list[tuple[int, int]] = []  # the tasks that its end has killed
        self.families: dict[tuple[int, int], Family] = {}
        self.attempts: dict[tuple[int, int], Attempt] = {}
        self.waiting: deque[Attempt] = deque()
        self.lanes: dict[Lane, None] = {}
        self.used_cpus = 0
        self.last_served = 0
        self.lease = -NEVER  # when its attempts are suspended
        self.echoed = -NEVER  # when the last beat that was echoed was sent
        self.patience, self.round_trip = LEAST_PATIENCE_SECONDS, 0.0
        self.give_up_at = NEVER

    @property
    def is_reporting(self) -> bool:
        return self.state in (ACTIVE, HANDING_IN)

    @property
    def is_ending(self) -> bool:
        return self.state not in (ACTIVE, RECONCILING, UNLINKED)


class Runner(Protocol):
    """Runs a lane's attempts in order, and tells the supervisor of their output and their ends."""

    def start(self, attempts: list[Attempt]) -> None: ...

    def take_back(self) -> int:
        """Withdraws every attempt that has not started, and returns how many there were."""

    def stop(self, grace: float) -> None:
        """Stops the lane's first attempt. Called only after `take_back`."""

    def signal(self, number: int, below: str) -> None: ...

    def write(self, data: bytes) -> None:
        """Live stdin for the first attempt. No data ends it."""

    def lease(self, until: float) -> None: ...

    def pause(self, paused: bool) -> None:
        """Stops or resumes reading output."""

    def release(self) -> None:
        """The lane is empty, and closes."""


class Runtime(Protocol):
    """Everything that touches processes and files."""

    def prepare(self, attempt: Attempt) -> bool:
        """Returns whether the attempt can start. If not, it calls the supervisor's `prepared` later."""

    def runner(self, lane: Lane) -> Runner: ...

    def spool(self, attempt: Attempt) -> OutputBuffer:
        """Whenever the disk has done something for it, the runtime calls the supervisor's `spool_changed`."""

    def resumed(self, session: ControllerSession) -> None: ...

    def received(self, session: ControllerSession, message: BlobData | NoBlob | Release) -> None: ...

    def clean_up(self, session: ControllerSession, later: Callable[[], None]) -> bool:
        """Returns whether the session's files have gone. If not, it calls `later` once they have."""
