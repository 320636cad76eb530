"""What a controller answers with. Most are printed by `--json` and served by the dashboard, so their keys stay.

No view ever holds an environment. Times are wall-clock times, and sizes are bytes.
"""

from collections.abc import Sequence
from typing import TypedDict

TaskRanges = Sequence[tuple[int, int, int]]  # start, stop and step
ResultRow = tuple[int, str, int, str, int, float, float, float, int, str]  # a `Result`, up to its reason
OutputPiece = tuple[int, int, int, bytes]  # task, attempt, stream and data
OutputCursor = tuple[int, int]  # the task and the position in the feed of the last piece that was read

# The controller and its nodes.


class About(TypedDict):
    version: str
    host: str
    standing: bool


class ControllerInfo(About):
    pid: int
    time: float
    expires: float | None  # its certificate, if it uses one
    warnings: Sequence[str]


class Stopping(TypedDict, total=False):
    """A controller of 0.1.0 leaves out `away`."""

    held: int  # running tasks that go on
    away: Sequence[str]  # nodes with running tasks that cannot be told to go on


class JobOnNode(TypedDict):
    id: int
    name: str
    running: int


class NodeView(TypedDict):
    name: str
    address: str
    state: str
    reason: str
    slots: int
    busy: int
    parked: int  # tasks that it has prefetched
    memory: int
    host: str | None
    pid: int | None
    python: str | None
    heartbeat_age: float | None
    resources: dict[str, int]
    jobs: Sequence[JobOnNode]
    groups: Sequence[str]


class Installation(TypedDict):
    version: str | None
    clock: float | None  # how far it is ahead
    expires: float | None  # its certificate


class NodeDiagnosis(NodeView):
    installation: Installation  # when it was last reached
    cause: str  # the `Link.cause` of the last link to it


# Tasks.


class AttemptView(TypedDict):
    attempt: int
    node: str
    code: int | None
    started: float | None
    seconds: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    state: str
    why: str


class FailedAttempt(AttemptView):
    task: int


class TaskView(TypedDict):
    task: int
    label: str
    command: str
    after: Sequence[int]  # the first of the tasks that it depends on
    after_count: int
    state: str
    why: str
    code: int | None
    attempts: Sequence[AttemptView]


class TaskDetails(TaskView):
    job: int
    line: str
    directory: str
    files: dict[str, str]  # by descriptor
    cpus: int
    memory: int
    timeout: float | None
    retries: int
    resources: dict[str, int]
    needs: Sequence[TaskView]
    awaited_by: Sequence[int]


class TaskPage(TypedDict):
    tasks: Sequence[TaskView]
    next: int | None  # the number to go on from. A short page that has one ran out of time.


class SearchChoices(TypedDict):
    rules: Sequence[str]
    nodes: Sequence[str]


# Jobs.


class _Job(TypedDict):
    id: int
    name: str
    origin: str
    state: str
    why: str
    total: int
    succeeded: int
    failed: int
    cancelled: int
    submitted: float
    started: float | None
    ended: float | None
    sealed: bool
    seconds_left: float | None


class JobView(_Job):
    running: int
    waiting: int


class Reruns(TypedDict):
    """The tasks that had another attempt after one that was lost with its node."""

    started_again: Sequence[int]
    perhaps_started_again: Sequence[int]  # the node never said that the lost attempt had begun


class ListedJob(JobView, Reruns):
    pass


class FinishedJob(ListedJob):
    code: int  # the highest exit status of its tasks. One that a signal ended counts as 128 plus that.


class JobWithTasks(JobView):
    tasks: Sequence[TaskView]


class JobSummary(JobView):
    skipped: int  # of its failed tasks
    failure: FailedAttempt | None  # an early one that was not skipped


class UnfinishedTasks(TypedDict):
    running: Sequence[tuple[int, str, str, float, int]]  # task, state, node, start and attempt
    waiting: TaskRanges
    cause: str  # of the wait: "journal", "hold", "conditions", "nodes", "limit", "counters", or none


class JobRecord(_Job, UnfinishedTasks):
    details: bytes  # its front end's own record
    limit: int
    dropped: TaskRanges  # array tasks that were cancelled before their turn


class Backlog(TypedDict):
    running_jobs: int
    waiting_jobs: int
    running_tasks: int
    waiting_tasks: int


class Overview(Backlog):
    nodes: Sequence[NodeView]
    jobs: Sequence[JobSummary]
    throughput: Sequence[tuple[float, float, float]]  # a second's end, and the rates of success and failure in it


class RuleUsage(TypedDict):
    name: str
    rule: str
    jobs: int
    succeeded: int
    failed: int
    runs: int
    mean_seconds: float | None
    longest_seconds: float | None
    total_seconds: float
    cpu_seconds: float
    peak_memory: int | None
    last_job: int
    last_submitted: float


# A job's graph and timeline.


class RuleCounts(TypedDict):
    rule: str
    total: int
    succeeded: int
    failed: int
    skipped: int
    cancelled: int
    dependent: int  # 1 if any of its tasks waits for another
    running: int
    waiting: int


class JobGraph(TypedDict):
    tasks: Sequence[TaskView]
    rules: Sequence[RuleCounts]
    edges: Sequence[tuple[int | str, int | str]]
    dependent: bool
    complete: bool  # all edges have been found
    other_rules: int  # that are left out
    folded: bool  # the vertices are rules, and not tasks


class TimelineBar(TypedDict):
    task: int
    attempt: int
    node: str
    state: str
    started: float
    seconds: float


class Timeline(TypedDict):
    attempts: Sequence[TimelineBar]
    stride: int  # between the tasks of the sample
    nodes: Sequence[NodeView]


# Output.


class OutputPage(TypedDict):
    pieces: Sequence[OutputPiece]
    cursor: OutputCursor
    round: int  # how often the job has been retried
    feed_size: int


class TailPiece(TypedDict):
    attempt: int
    stream: str
    offset: int
    text: str
    base64: str


class OutputTail(TypedDict):
    cursor: int
    pieces: Sequence[TailPiece]
