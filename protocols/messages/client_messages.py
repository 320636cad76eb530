"""What a client and a controller say to each other."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jobmesh.protocols.messages.codec import Hint, Name, Row, message
from jobmesh.protocols.messages.tasks import JobSpec, Profile, Result, TaskRow

# The edits that build a job. The journal stores them as they are, and replays them after a restart.


@message(40)
class Open(NamedTuple):
    spec: JobSpec


@message(41)
class Define(NamedTuple):
    number: int
    profile: Profile


@message(42)
class Add(NamedTuple):
    tasks: Sequence[TaskRow]  # numbers rise through the job


@message(43)
class AddArray(NamedTuple):
    """Tasks that differ only in their number. Each costs nothing until its turn comes."""

    ranges: Sequence[tuple[int, int, int]]  # start, stop and step; no number twice
    profile: int
    payload: bytes


@message(44)
class Put(NamedTuple):
    blob: int
    offset: int
    data: bytes


@message(49)
class Lend(NamedTuple):
    """A blob that is read afresh whenever a node fetches it. Only for a controller in the client's process."""

    blob: int
    read: Callable[[], Iterable[bytes]]


@message(45)
class Drop(NamedTuple):
    blob: int


@message(46)
class Seal(NamedTuple):
    """No more tasks will come."""


@message(47)
class Recount(NamedTuple):
    """Adds to the job's counts, so that they are of a `map`'s items and not of the chunks that carry them."""

    profile: int
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    not_retried: Sequence[int] = ()  # tasks that only the client can run again

    @property
    def changes(self) -> tuple[int, int, int, int]:
        return self.total, self.succeeded, self.failed, self.cancelled


# From the client.


class ClientGreeting(NamedTuple):
    """Tells a client's newer link from its older ones. A client of 0.1.0 greets with None."""

    id: Name
    dial_count: int


@message(50)
class Submit(NamedTuple):
    """One edit. Its token and number let the controller store it once, however often it is sent."""

    token: Name
    number: int
    edit: Row


@message(51)
class Follow(NamedTuple):
    """Asks for a job's events from a position in its feed."""

    token: Name
    position: int


@message(52)
class Ask(NamedTuple):
    """Carries one of `requests`."""

    number: int
    name: str
    fields: dict[str, object]


# From the controller.


@message(60)
class Accepted(NamedTuple):
    token: Name
    job: int
    edits: int  # stored so far


@message(61)
class Refused(NamedTuple):
    job: int | str  # id or token
    reason: str
    code: Hint = ""  # of the JobmeshError


@message(62)
class Answer(NamedTuple):
    number: int
    value: object  # of the type that its request declares
    error: str = ""
    code: Hint = ""  # of the JobmeshError


@message(63)
class Feed(NamedTuple):
    """A piece of a job's stored events, which may end in the middle of one."""

    job: int
    position: int
    data: bytes


@message(64)
class Notice(NamedTuple):
    """Something that the user should be told now, such as why tasks wait."""

    text: str
    cause: Hint = ""  # UNFIT or INITIALIZER_FAILED, if a node has failed the job's set-up


# A job's events, besides `messages.Output`, `JobOutput` and `Consumed`.


@message(70)
class Started(NamedTuple):
    """Tasks that end before their node's next report are never announced as started."""

    job: int
    node: str
    tasks: Sequence[int]


@message(71)
class Restarted(NamedTuple):
    """The task will run again: what it has sent so far is void."""

    job: int
    task: int
    reason: str


@message(72)
class Ended(NamedTuple):
    job: int
    results: Sequence[Result]


@message(73)
class Finished(NamedTuple):
    """The job is sealed and every task has ended. Array tasks cancelled unseen have no event of their own."""

    job: int
    succeeded: int
    failed: int
    cancelled: int
    reason: str
    round: int  # how often the job has been retried
