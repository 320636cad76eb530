"""What the agent's core keeps track of, and what it needs from the world around it."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from jobmesh.protocols.files.spool import Spool
from jobmesh.protocols.messages.agent_messages import LEAST_PATIENCE_SECONDS, EndedRow
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import Profile

NEVER = float("inf")

# Why we may hold a task up.
SUSPENDED, BACKED_UP, STAGING, READER_BEHIND = "suspended", "backed up", "staging", "reader behind"


class Family:
    """The tasks of one job and profile."""

    def __init__(self, session: "Session", job: int, profile: Profile) -> None:
        self.session, self.job, self.profile = session, job, profile
        self.movable = profile.movable
        self.mean_seconds: float | None = None
        self.ready = False  # its blobs and set-up are in place
        self.shared: Any = None  # what the runtime has worked out for these tasks


class Stream:
    __slots__ = ("sent", "spool")

    def __init__(self) -> None:
        self.spool = Spool()  # what the controller has not yet stored
        self.sent = 0


class Attempt:
    __slots__ = (
        "announced",
        "blobs",
        "doubted",
        "ending",
        "family",
        "input_consumed",
        "input_offset",
        "lane",
        "number",
        "payload",
        "queueable",
        "started",
        "streams",
        "task",
        "verdict",
    )

    def __init__(
        self, family: Family, task: int, number: int, payload: bytes, blobs: Sequence[int], queueable: bool
    ) -> None:
        self.family, self.task, self.number, self.payload, self.blobs = family, task, number, payload, blobs
        self.queueable = queueable
        self.lane: Lane | None = None
        self.started: float | None = None
        self.announced = False
        self.streams: dict[int, Stream] | None = None
        self.verdict: tuple[str, str] | None = None  # outcome and reason, if the agent has stopped it
        self.ending: EndedRow | None = None
        self.doubted = False  # its ending is held back: the agent may be about to get the same TERM
        self.input_offset = self.input_consumed = 0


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
        self.paused = False
        self.holds: set[str] = set()  # why we are holding its first attempt up, which stops that one's clock
        self.held_since = self._held_until = -NEVER

    def hold(self, cause: str, since: float) -> None:
        self.held_since = min(self.held_since, since) if self.holds else since
        self.holds.add(cause)

    def release(self, cause: str, now: float) -> None:
        if self.holds == {cause}:
            # A suspension is learnt of only afterwards, and may overlap a hold that has been counted.
            seconds, self._held_until = now - max(self.held_since, self._held_until), now
            self.deadline += seconds
            self.counted_from += seconds
        self.holds.discard(cause)


class Peer(Protocol):
    """The link to a controller."""

    def send(self, messages: list[Message]) -> None: ...

    def close(self) -> None: ...


class Session:
    """All that the agent holds for one controller. It outlasts their links."""

    def __init__(self, controller: str, token: str) -> None:
        self.controller, self.token = controller, token
        self.standing = False
        self.name = self.reach = ""
        self.slots = self.first_slot = 0
        self.peer: Peer | None = None
        self.resumed = False  # the present link has been reconciled
        self.ending = False
        self.killed: list[tuple[int, int]] = []  # by its ending
        self.families: dict[tuple[int, int], Family] = {}
        self.attempts: dict[tuple[int, int], Attempt] = {}
        self.preparing: set[Attempt] = set()
        self.waiting: deque[Attempt] = deque()
        self.lanes: dict[Lane, None] = {}
        self.used_cpus = 0
        self.last_served = 0
        self.lease = -NEVER  # when its attempts are suspended
        self.echoed = -NEVER
        self.patience, self.round_trip = LEAST_PATIENCE_SECONDS, 0.0
        self.give_up_at = NEVER


class Runner(Protocol):
    """Runs a lane's attempts in order, and tells the core of their output and their ends."""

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
        """Returns whether the attempt can start. If not, it calls the core's `prepared` later."""

    def runner(self, lane: Lane) -> Runner: ...

    def resumed(self, session: Session) -> None: ...

    def received(self, session: Session, message: Message) -> None:
        """Handles `BlobData`, `NoBlob` and `Release`."""

    def closed(self, session: Session) -> None: ...
