"""What a controller and an agent say to each other. docs/protocols.md describes the conversation."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from jobmesh.protocols.messages.codec import Name, Seconds, message
from jobmesh.protocols.messages.tasks import Profile

Key = tuple[int, int]  # job and task
AttemptKey = tuple[int, int, int]  # job, task and attempt
# job, task, attempt, outcome, code, seconds, CPU seconds, peak memory, reason, value
EndedRow = tuple[int, int, int, Name, Annotated[int, range(-127, 256)], Seconds, Seconds, int, str, bytes]


def has_orphan_reaper(reach: str) -> bool:
    """Whether an embedded controller's orphan reaper can dial such a node, to say that the controller has died."""
    return reach in ("agent", "ssh")


class ProcessSnapshot(NamedTuple):
    """What an agent saw at its start, after it had killed the tasks that dead agents had left."""

    place: str  # the kernel's boot, the pid namespace and the user: two agents with the same see the same processes
    tag: int  # in the mark that all of this agent's processes carry
    taken_at: float  # on that kernel's monotonic clock
    living: Sequence[int]  # the tags that some process still had

    def shows_death_of(self, other: "ProcessSnapshot") -> bool:
        return self.place == other.place and self.taken_at > other.taken_at and other.tag not in self.living


class Facts(NamedTuple):
    """An agent's greeting."""

    name: Name
    boot: Name  # new with each agent process
    slots: Annotated[int, range(1, 2**31)]
    memory: int = 0
    resources: Sequence[tuple[str, int]] = ()
    python: str = ""
    host: str = ""
    pid: int = 0
    groups: Sequence[str] = ()
    lifetime: float | None = None  # seconds until the node is taken away
    last_word: bytes = b""  # written raw on this link once a killed agent's tasks are dead
    version: str = ""  # of jobmesh
    clock: Seconds = 0.0  # the wall-clock time at which it greeted
    snapshot: ProcessSnapshot | None = None

    def shows_death_of(self, earlier: "Facts") -> bool:
        """Whether no process of that agent, and none of its tasks, was left when this one started."""
        return bool(self.snapshot and earlier.snapshot and self.snapshot.shows_death_of(earlier.snapshot))


# From the controller.


@message(1)
class Engage(NamedTuple):
    """Opens or resumes a session. The agent answers with its `Inventory`, and reports nothing until `Resume`."""

    controller: Name
    standing: bool
    name: str  # the node's, as this controller knows it
    slots: int
    first_slot: int  # makes slot numbers unique across the mesh
    reach: str  # "local", "ssh" or "agent"


@message(2)
class Resume(NamedTuple):
    """Answers the `Inventory`. Held attempts that are not kept were replaced, and are killed."""

    kept: Sequence[tuple[int, int, Sequence[tuple[int, int]]]]  # job, task, and bytes received by stream
    stamp: float
    patience: float


@message(3)
class Echo(NamedTuple):
    stamp: float
    patience: float


@message(4)
class Prepare(NamedTuple):
    job: int
    number: int
    profile: Profile


@message(5)
class Assign(NamedTuple):
    job: int
    profile: int
    queueable: bool  # may start unannounced, the moment that another task of this profile ends
    tasks: Sequence[tuple[int, int, bytes, Sequence[int]]]  # task, attempt, payload, blobs


@message(6)
class Recall(NamedTuple):
    """Asks for tasks back. The next report returns those that have not started."""

    tasks: Sequence[Key]


@message(7)
class Stop(NamedTuple):
    tasks: Sequence[Key]
    grace: float  # between TERM and KILL; 0 sends KILL alone


@message(8)
class Signal(NamedTuple):
    job: int
    task: int
    name: Name | int  # as "USR1"; or Linux's number, as the first version of the protocol has it
    below: str = ""  # "" for its first process, "*" for all, or the name of the processes whose descendants get it


@message(9)
class Input(NamedTuple):
    """Live stdin; no data ends it. It is not stored on the way: the client repeats it until `Consumed`."""

    job: int
    task: int
    offset: int
    data: bytes


@message(10)
class Stored(NamedTuple):
    """The agent may forget what it sent up to this report."""

    report: int


@message(11)
class BlobData(NamedTuple):
    job: int
    blob: int
    offset: int
    data: bytes
    last: bool


@message(12)
class Release(NamedTuple):
    job: int
    blob: int | None  # None for all that the node keeps for the job


@message(13)
class Dismiss(NamedTuple):
    """Ends the session. The agent kills its tasks, and answers with `Leaving`."""

    reason: str = ""
    come_back: bool = False  # an agent that joined is to go on dialling


@message(14)
class NoBlob(NamedTuple):
    """Ends the answer to a `Fetch` that cannot be met. The attempts that wait for the blob fail."""

    job: int
    blob: int
    reason: str = "its input is no longer stored: submit it anew"


@message(15)
class TimeLimit(NamedTuple):
    """Gives running attempts a time limit, or a shorter one. It counts from their start. Since version 2."""

    tasks: Sequence[Key]
    seconds: Seconds


# From the agent.


@message(20)
class Inventory(NamedTuple):
    """What the agent holds for this controller."""

    session: Name  # changes when the agent has given up an earlier session's attempts
    stamp: float
    attempts: Sequence[tuple[int, int, int, Seconds | None]]  # job, task, attempt, age if started
    jobs: Sequence[int]  # for which it keeps anything


@message(21)
class Beat(NamedTuple):
    stamp: float
    echoed: float  # the stamp that the present lease counts from
    round_trip: Seconds  # of the last beat that was echoed


@message(22)
class Output(NamedTuple):
    job: int
    task: int
    attempt: int
    stream: Annotated[int, range(1, 256)]
    offset: int
    data: bytes


@message(23)
class Report(NamedTuple):
    """Follows all output of the attempts that it ends."""

    number: int
    started: Sequence[AttemptKey]
    ended: Sequence[EndedRow]
    returned: Sequence[AttemptKey] | None  # the answer to a `Recall`


@message(24)
class Fetch(NamedTuple):
    job: int
    blob: int
    offset: int


@message(25)
class Consumed(NamedTuple):
    job: int
    task: int
    offset: int  # -1 once the end of input has been passed on


@message(26)
class JobOutput(NamedTuple):
    """Output of a job's worker or set-up that belongs to no task."""

    job: int
    stream: Annotated[int, range(1, 256)]
    data: bytes
    node: str = ""


@message(27)
class Leaving(NamedTuple):
    """The session is over, and none of its processes is left."""

    killed: Sequence[Key] = ()  # the attempts that had started
