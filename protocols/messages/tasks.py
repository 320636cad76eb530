"""The task model, which every front end translates its input into.

A job holds numbered tasks. Each task is a small payload plus a profile, which holds all that many tasks
share and crosses to a node once. Whatever is large travels beside them, as a blob.

The journal stores these tuples by position: add fields at the end, with a default. In a payload that default is None.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.codec import BadMessage, Name, build, message, pack, unpack_untrusted
from jobmesh.protocols.messages.staging import Staging
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

MAX_ARRAY_TASKS = 10_000_000
MAX_COMMAND_BYTES = 32 * 2**20
INLINE_BYTES = 64 * 1024  # anything larger goes down as a blob, and comes up as a stream

# The streams that an attempt sends back.
STDOUT, STDERR, NOTES, VALUE, FILES, OVERFLOW, BYPASS = 1, 2, 3, 4, 5, 6, 7

# How an attempt ended.
EXITED = "exited"  # by itself; the code is its status, or minus the signal that ended it
TIMED_OUT = "timed out"
CANCELLED = "cancelled"
OUT_OF_MEMORY = "out of memory"
BROKEN = "broken"  # it could not be started, or its output could not be kept
UNFIT = "unfit"  # the node failed the job's set-up
INITIALIZER_FAILED = "initializer failed"  # in a Python worker; the controller stores it as UNFIT
RAISED = "raised"  # a call's function did; the controller stores it as EXITED, with this as the `cause`
LOST = "lost"  # with its node
SKIPPED = "skipped"  # something that it depends on failed
# Begins the reason of what a job's conditions have cancelled. Stored results have no other mark, so it cannot change.
NEVER_HOLDS = "its dependency can never hold"

Environment = tuple[tuple[bytes, bytes], ...]
FileRanges = tuple[str, tuple[tuple[int, int], ...]]  # a path, and the start and end of each piece of that file


@message(100)
class Profile(NamedTuple):
    """Where and how tasks run. The order of the fields is stored, so those that came later stand at the end."""

    kind: Name = "command"  # or "call", which runs in a warm Python worker
    label: str = ""  # a name for these tasks in the history

    # What a task needs, which decides where it is placed.
    cpus: int = 1
    memory: int = 0  # bytes; 0 neither reserves nor limits
    resources: tuple[tuple[str, int], ...] = ()  # counted per node; "gpus" are handed out by id
    counters: tuple[tuple[str, int, int], ...] = ()  # name, amount and capacity, counted per mesh
    nodes: tuple[str, ...] = ()  # names, spellings or @groups; empty for any
    excluded: tuple[str, ...] = ()
    python: str = ""  # the `python_tag` that the node must have

    # When it starts, is stopped and runs again.
    priority: int = 0  # higher goes first
    timeout: float | None = None
    timeout_grace: float = STOP_GRACE_SECONDS
    retries: int = 0  # extra tries after a failure; -1 for no limit
    requeue: bool = True  # False if the task must not run twice
    prefetchable: bool = True  # False if the controller must be able to hold it back until it starts

    # How the agent launches it.
    cwd: bytes = b"~"
    login_cwd: bool = False  # on ssh nodes, start in the login directory instead
    local_env: Environment | None = None  # stands in for the node's environment on ":"
    env: Environment = ()
    inherit_env: bool = True  # False to give the task `env` alone
    umask: int = 0o022
    shell: tuple[bytes, ...] = (b"/bin/sh",)
    setup: bytes = b""  # shell text, run once per node and job; tasks get the environment that it leaves
    sweep: bool = False  # kill what a task leaves in the background

    # What the node must hold first.
    blobs: tuple[int, ...] = ()  # needed by every task
    worker: bytes = b""  # for calls: what their worker needs to know, opaque to the daemons
    programs: tuple[tuple[bytes, int], ...] = ()  # some of `blobs`, by the names under which they lead the PATH

    # For `run` on the node itself: how a long stdout goes around the link.
    overflow: bytes = b""  # the caller's folder: stdout goes on in a file there, which the stream OVERFLOW names
    bypass: bool = False  # it goes on in a named pipe there instead: BYPASS names that, and says when it has more

    # Later additions: one need, and two ways to launch.
    free_memory: int = 0  # bytes that the node must have available to start a task; below half, the youngest is stopped
    limits: tuple[tuple[Name, int | None], ...] = ()  # a command's soft ulimits, as "STACK"; None is no limit
    niceness: int | None = None  # a command's; None for the agent's own

    @property
    def fault(self) -> str:
        """Why no node could ever take such tasks, if none could."""
        if self.cpus < 1 or self.memory < 0 or any(amount < 0 for _, amount in self.resources):
            return "a task needs at least one CPU, and no negative amount of anything"
        for name, amount, capacity in self.counters:
            if not 0 < amount <= capacity:
                return f"a task asks for {amount} of {name}, and there are {capacity} in all"
        return ""

    def selects(self, labels: Set[str]) -> bool:
        """Whether the tasks may go to a node that has these `node_labels`."""
        is_wanted = not self.nodes or not labels.isdisjoint(self.nodes)
        return is_wanted and (not self.excluded or labels.isdisjoint(self.excluded))

    def fits(self, slots: int, memory: int, python: str | None, resources: Mapping[str, int]) -> bool:
        """Whether such a node has what one task needs."""
        return (
            self.cpus <= slots
            and self.memory <= memory
            and self.free_memory <= memory
            and (not self.python or self.python == python)
            and (not self.resources or all(amount <= resources.get(name, 0) for name, amount in self.resources))
        )

    @property
    def pinned(self) -> bool:
        return len(self.nodes) == 1 and not self.nodes[0].startswith("@")

    @property
    def movable(self) -> bool:
        """Whether the task may start again when its node is lost."""
        return self.requeue and not self.pinned


def node_labels(name: str, address: str | None, groups: Iterable[str]) -> set[str]:
    """What a profile may select a node by."""
    return {name, address or name, *(f"@{group}" for group in groups)}


@message(102)
class Condition(NamedTuple):
    """Something about another job that a job waits for."""

    kind: Name  # "succeeded", "failed", "ended", "started", "each" (task by task), "namesakes" or "time"
    job: int = 0
    task: int | None = None
    delay: float = 0.0  # seconds more, for "started"; the wall-clock time itself, for "time"


@message(101)
class JobSpec(NamedTuple):
    name: str = ""
    origin: Name = ""  # the front end that made it
    limit: int = 0  # tasks at once; 0 for no limit
    limit_per_node: int = 0
    delay: float = 0.0  # seconds between starts
    held: bool = False
    conditions: tuple[Condition, ...] = ()  # that must hold before any task starts
    any_condition: bool = False  # one is enough
    details: bytes = b""  # for the front end alone
    hold_after: tuple[str, int] | None = None  # the job is held when so many have "succeeded", "failed" or "ended"
    attached: bool = False  # it is of no use without its client, and is cancelled when that has gone
    retry_refusal: str = ""  # set if only its front end can run its tasks again, and says how
    wants_causes: bool = False  # in its `Result`s

    @property
    def awaited_jobs(self) -> list[int]:
        return [condition.job for condition in self.conditions]


class DeclaredOutput(NamedTuple):
    """The file that a command makes. Before each attempt its folder is made, and what is in its place is moved."""

    path: bytes
    backup: bytes  # where the file from before goes; empty to move nothing
    aside: bytes  # with a number after it, where a file goes that is not provably an earlier attempt's
    marker: bytes  # a `Presence` from the start of an attempt until one has succeeded, with a note of what it left
    permit: bytes  # a file without which no attempt starts
    wait: float  # seconds that the file has to appear after the command has succeeded; 0 if it need not
    reads: Sequence[bytes]  # folders in which other nodes may just have made the command's input


class Command(NamedTuple):
    """The payload of a command. Its line, paths and environment may hold `blank`s."""

    line: bytes | Sequence[bytes]  # shell text, or an argument vector
    env: Environment = ()
    cwd: bytes | None = None
    stdin: bytes | int | str | FileRanges | None = None  # the data, or the blob or file on the node that holds it
    live_stdin: bool = False  # fed by `Input` messages
    redirects: tuple[tuple[int, bytes, bool], ...] = ()  # descriptor, file on the node, append
    notes: bool = False  # open descriptor 3, whose data comes back as the NOTES stream
    staging: Staging | None = None  # files to put in place before, and to send back after
    title: str = ""  # shown in place of the line
    declared_output: DeclaredOutput | None = None

    def pack(self) -> bytes:
        payload = pack(self)
        if len(payload) > MAX_COMMAND_BYTES:
            raise JobmeshError(f"a command of {len(payload):,} bytes with its environment is past any node's ARG_MAX")
        return payload

    @classmethod
    def unpack(cls, payload: bytes) -> "Command":
        """Raises BadMessage, since the controller stores a client's payloads unread."""
        try:
            return build(cls, unpack_untrusted(payload))
        except TypeError as error:
            raise BadMessage(f"a task's payload is no command ({error})") from None


def blank(name: str, width: int = 0) -> bytes:
    """Stands for a value that only the node knows, padded with zeros to `width`.

    The names are NODE, JOB_ID, TASK_ID, ATTEMPT, SLOT, and a blob's number for the path of its file.
    The marks are NUL bytes, which no argument, path or variable can hold: front ends refuse them.
    """
    return b"\0%s:%d\0" % (name.encode(), width)


# number, profile, payload, blobs, and the earlier tasks of the job that must succeed first
TaskRow = tuple[int, int, bytes, Sequence[int], Sequence[int]]


class Result(NamedTuple):
    task: int
    outcome: str
    code: int = 0
    node: str = ""
    attempts: int = 0
    started: float = 0.0  # wall-clock time
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    reason: str = ""  # a sentence for the user, where outcome and code do not tell it all
    value: bytes = b""  # of a call, unless it came as the VALUE stream
    cause: str = ""  # RAISED, or UNFIT for a task that is BROKEN because its nodes are; told only in events

    @property
    def succeeded(self) -> bool:
        return self.code == 0 and self.outcome == EXITED
