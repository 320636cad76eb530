"""What a client may ask of a controller, each with the type of its answer: `client.ask(ListNodes(settled=3.0))`.

The controller checks the fields against their annotations, so those must say all that a handler relies on.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Generic, TypeVar, get_args

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import views
from jobmesh.protocols.messages.codec import Name, Seconds, pack, unpack
from jobmesh.protocols.messages.tasks import Profile
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform():
        return lambda cls: cls


LAST_TASK = 2**62
Count = Annotated[int, range(2**63)]
_Answer = TypeVar("_Answer", covariant=True)
BY_NAME: dict[str, type["Request[object]"]] = {}


@dataclass_transform()
class Request(Generic[_Answer]):
    """Is declared and made like a dataclass. Real ones would add tens of milliseconds to every command's start.

    Only the fields that were given are sent, so a controller need not know one that is not used.
    """

    wire_name: ClassVar[str]
    answer_type: ClassVar[object]
    field_types: ClassVar[dict[str, object]] = {}

    def __init_subclass__(cls, name: str = "") -> None:
        super().__init_subclass__()
        cls.field_types = {**cls.field_types, **cls.__annotations__}
        if name:
            cls.wire_name = name
            (cls.answer_type,) = get_args(vars(cls)["__orig_bases__"][0])
            BY_NAME[name] = cls

    def __init__(self, *values: object, **named: object) -> None:
        vars(self).update(zip(self.field_types, values, strict=False), **named)

    def given_fields(self) -> dict[str, object]:
        """A copy, just as it comes off a link, so that a controller in this process can check it too."""
        fields = {name: list(value) if isinstance(value, range) else value for name, value in vars(self).items()}
        try:
            return dict(unpack(pack(fields)))
        except (TypeError, ValueError, OverflowError) as error:
            raise JobmeshError(f"cannot {self.wire_name}: {error}") from None


class JobRequest(Request[_Answer]):
    job: int | Name  # its id, or the token that it was submitted with

    @property
    def job_id(self) -> int:
        """For handlers: the client's session has put the id in place of a token."""
        assert isinstance(self.job, int)
        return self.job


# The controller and its nodes.


class GetAbout(Request[views.About], name="about"):
    pass


class GetInfo(Request[views.ControllerInfo], name="info"):
    pass


class StopController(Request[views.Stopping], name="stop"):
    kill: bool = False


class OpenDashboard(Request[str], name="dashboard"):
    """Answers with its address. A standing controller that serves none begins to."""

    port: Annotated[int, range(2**16)] = 0


class ListNodes(Request[Sequence[views.NodeView]], name="nodes"):
    settled: Seconds = 0.0  # how long to wait until each listed node has been reached or has failed once


class DiagnoseNodes(Request[Sequence[views.NodeDiagnosis]], name="diagnose"):
    settled: Seconds = 0.0  # as in `ListNodes`


class ExplainMisfit(Request[str], name="refusal"):
    """Why no node could ever run such a task. Empty if one could, or if one that has yet to be seen might."""

    profile: Profile


class DrainNodes(Request[None], name="drain"):
    nodes: Sequence[str]
    draining: bool = True


class AddNodes(Request[None], name="add_nodes"):
    nodes: Sequence[str]


class RemoveNodes(Request[None], name="remove_nodes"):
    nodes: Sequence[str]  # whose tasks move at once


class SetSlots(Request[None], name="slots"):
    rule: str  # in place of `Settings.slots`. Running tasks go on.


# Changes to a job. Those that answer with a bool say whether the job had yet to finish.


class CancelTasks(JobRequest[bool], name="cancel"):
    """Answers whether there was anything left to cancel."""

    tasks: Sequence[int] | None = None  # None for the whole job
    grace: Seconds = STOP_GRACE_SECONDS
    reason: Name = ""


class CancelWaiting(JobRequest[bool], name="drop_waiting"):
    """Cancels the tasks from `first` to `last` that do not run, however many they are."""

    first: int
    last: int


class WithdrawTasks(JobRequest[Sequence[int]], name="withdraw"):
    """Cancels those of the tasks that have never started, and answers with their numbers."""

    tasks: Sequence[int]


class SignalTasks(JobRequest[bool], name="signal"):
    name: Name
    tasks: Sequence[int] | None = None
    below: Name = ""  # as in the agent's `Signal`


class TimeOutTasks(JobRequest[bool], name="interrupt"):
    tasks: Sequence[int]
    after: Seconds = 0.0  # Their running attempts time out once they have run so long, by their nodes' count.


class SetLimits(JobRequest[bool], name="limit"):
    """Changes the limits that a job was opened with, until the controller restarts."""

    at_once: Count
    per_node: Count


class HoldJob(JobRequest[bool], name="hold"):
    held: bool = True


class EvictBlob(JobRequest[None], name="evict"):
    blob: int  # which the nodes delete, while the controller keeps it for a retry


class RetryJob(JobRequest[int], name="retry"):
    """Answers with the number of tasks that run again."""


class ForgetJobs(Request[Sequence[int]], name="forget"):
    jobs: Sequence[int] | None = None  # None for all that have finished


# Reading jobs.


class ListJobs(Request[Sequence[views.ListedJob]], name="jobs"):
    finished: int = -1  # how many of the latest to list besides the unfinished ones; all if negative


class GetOverview(Request[views.Overview], name="overview"):
    """The nodes, the first unfinished jobs with those that run ahead, and the latest finished ones."""

    finished: int = 20
    before: int = LAST_TASK  # only finished jobs with lower ids
    paced: bool = False  # It comes a second from now: the controller sets the pace for those who watch it.


class ShowJob(JobRequest[views.JobWithTasks], name="show"):
    first: int = 0
    limit: int = 1000
    unsuccessful: bool = False


class SummariseJob(JobRequest[views.JobSummary], name="summary"):
    pass


class WaitForJob(JobRequest[views.FinishedJob], name="wait"):
    pass


class GetNotices(JobRequest[Sequence[str]], name="notices"):
    """What a client that followed the job would have been told by now."""


class GetReruns(JobRequest[views.Reruns], name="reruns"):
    pass


class GetRecords(Request[Sequence[views.JobRecord]], name="records"):
    """Those of the named jobs that exist; or all unfinished ones, and any that have ended `since` then."""

    jobs: Sequence[int] | None = None
    since: float | None = None


class GetUsage(Request[Sequence[views.RuleUsage]], name="history"):
    name: str = ""  # only jobs whose name holds this text
    latest: int = -1  # how many jobs to look at; all if negative


# Reading tasks and their output.


class GetResults(JobRequest[Sequence[views.ResultRow]], name="results"):
    """A page of them, in task order."""

    first: int = 0
    last: int = LAST_TASK


class SearchTasks(JobRequest[views.TaskPage], name="tasks"):
    first: int = 0
    limit: int = 50
    state: str = ""
    rule: str | None = None
    node: Name = ""
    text: str = ""


class GetSearchChoices(JobRequest[views.SearchChoices], name="choices"):
    pass


class ShowTask(JobRequest[views.TaskDetails], name="task"):
    task: int


class GetGraph(JobRequest[views.JobGraph], name="graph"):
    fold: bool = False  # a vertex for each rule, even if the job is small enough for one for each task


class GetTimeline(JobRequest[views.Timeline], name="timeline"):
    first: int = 0
    last: int = LAST_TASK


class ReadOutput(JobRequest[views.OutputPage], name="read_output"):
    """The pieces after the cursor, in task order. No pieces means the end, which `follow` waits for."""

    cursor: views.OutputCursor
    last: int = LAST_TASK
    follow: bool = False
    since: int = 0  # leaves out what lies in the feed before this position
    round: int | None = None  # gives no pieces if the job has been retried since this round


class TailOutput(JobRequest[views.OutputTail], name="tail"):
    """The end of the output of a task's latest attempt, or what has been added since the cursor `after`."""

    task: int
    after: int = -1
