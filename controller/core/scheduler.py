"""A task's way from the queue to its result: its attempts, and what follows when one ends, is lost or is stopped."""

from collections.abc import Iterable, Sequence

from jobmesh.controller.core.failing_nodes import Benching
from jobmesh.controller.core.model import AttemptHistory, Bucket, Charge, Job, Node, Notify, Recorder, StopRequest, Task
from jobmesh.controller.core.placement import Placer
from jobmesh.controller.core.ready_queue import ReadyQueue
from jobmesh.controller.core.states import DISPLACED, DONE, PLACED, TASK_TRANSITIONS, WAITING, AttemptEvent
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import BATCH_BYTES
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, INITIALIZER_FAILED, LOST, SKIPPED, UNFIT, Result

LOSSES_BEFORE_FAILING = 3
WITHDRAWN = StopRequest(CANCELLED, "", 0.0)
_BLOB_NUMBER_BYTES = 9  # at most, in a message


class Scheduler:
    def __init__(self, recorder: Recorder, notify: Notify) -> None:
        self.recorder, self.notify = recorder, notify
        self.jobs: dict[int, Job] = {}  # those that have not finished
        self.nodes_by_boot: dict[str, Node] = {}  # superseded ones too, while they may hold attempts
        self.nodes = self.nodes_by_boot.values()
        self.queue = ReadyQueue()
        self.placer = Placer(self.queue, self.nodes, self._assign)
        self.benching = Benching(self.queue, notify)
        self.pause = ""  # why nothing that is decided can leave the controller, while that is so
        self.changed_jobs: dict[Job, None] = {}  # since results were last published

    def admit(self, task: Task, after: Sequence[int]) -> None:
        job = task.family.job
        job.tasks[task.number] = task
        for number in after:
            if number in job.unsuccessful:
                self.conclude(task, _skipped(task, number))
                return
            if (earlier := job.tasks.get(number)) is not None and earlier is not task:
                task.blockers += 1
                earlier.dependants = earlier.dependants or []
                earlier.dependants.append(task)
        if task.blockers:
            task.state = TASK_TRANSITIONS[task.state, "block"]
        else:
            self.queue.push(task)

    def _assign(self, node: Node, bucket: Bucket, most: int, now: float) -> int:
        family, job = bucket.family, bucket.family.job
        cpus = node.slots if bucket.alone else family.profile.cpus
        rows: list[tuple[int, int, bytes, Sequence[int]]] = []
        size = 0
        while len(rows) < most and size < BATCH_BYTES and (task := bucket.pop()):
            size += len(task.payload) + len(task.blobs) * _BLOB_NUMBER_BYTES
            if task.node is not None:
                self.lose(task, f"{task.node.name} was silent for too long", blame=True, replacing=True)
                if task.state is DONE:
                    continue
            task.attempt += 1
            self.placer.bind(task, node, cpus, now)
            self.recorder.assigned(task)
            rows.append((task.number, task.attempt, task.payload, task.blobs))
        if rows:
            assert node.peer is not None
            if family not in node.link.prepared:
                node.link.prepared.add(family)
                job.nodes.add(node)
                local = node.source is not None and node.source.reach == "local"
                profile = family.profile if local else family.profile._replace(local_env=None)
                node.peer.send(m.Prepare(job.id, family.number, profile))
            node.peer.send(m.Assign(job.id, family.number, family.prefetchable and bucket.prefetchable, rows))
            job.next_start = now + job.spec.delay
            job.notice = ""
            if job.first_start is None:
                job.first_start = self.recorder.wall_time()
            self.changed_jobs[job] = None
        return len(rows)

    # Stopping tasks.

    def stop(self, tasks: Iterable[Task], request: StopRequest) -> None:
        """A task keeps the outcome and reason of the first request, and takes the shortest grace."""
        stopping: dict[Node, list[m.Key]] = {}
        for task in tasks:
            if task.state is DONE:
                continue
            if task.stop_request is None:
                task.stop_request = request
            elif request.grace < task.stop_request.grace:
                task.stop_request = task.stop_request._replace(grace=request.grace)
            if task.node is None or task.node.expired:
                # Past its patience the attempt is suspended, and is killed if its node ever returns.
                self._give_up(task, task.stop_request)
                continue
            self.recorder.assigned(task)
            stopping.setdefault(task.node, []).append((task.family.job.id, task.number))
        for node, keys in stopping.items():
            node.send_if_up(m.Stop(keys, request.grace))

    def _give_up(self, task: Task, request: StopRequest) -> None:
        """Ends a task that is being stopped, and that no node can be asked about."""
        reason = request.reason
        if task.node is not None:
            state = "is suspended" if task.suspendable else "may still be running"
            fate = f"it {state} on {task.node.name}, which is silent, and is killed when that returns"
            reason = f"{reason}; {fate}" if reason else fate
        self._conclude_unreported(task, request.outcome, reason)

    def fail_bucket(self, bucket: Bucket, reason: str) -> None:
        """No node will ever run these."""
        cause = UNFIT if bucket.family.job.set_up_failure else ""
        while task := bucket.pop():
            self.conclude(task, _unreported(task, BROKEN, reason)._replace(cause=cause), how="abandon")
        self.queue.advance(bucket)

    # What becomes of an attempt.

    def take_back(self, task: Task) -> None:
        """The node never started the attempt, and holds nothing of it."""
        self.recorder.unassigned(task)
        self.placer.unbind(task, "return")
        task.attempt -= 1
        task.state = TASK_TRANSITIONS[task.state, "requeue"]
        if request := task.stop_request:
            self._give_up(task, request)
        else:
            self.queue.push(task, front=True)

    def displace(self, task: Task) -> None:
        """Its node is past its patience. The attempt stays current until another node has room."""
        if task.stop_request:
            self._give_up(task, task.stop_request)
        elif task.suspendable and task.state is PLACED:
            task.state = TASK_TRANSITIONS[task.state, "displace"]
            self.queue.push(task, front=True)

    def keep(self, task: Task) -> None:
        """Its node is back, and still holds the attempt."""
        if task.state is DISPLACED:
            task.state = TASK_TRANSITIONS[task.state, "reconcile"]
            self.queue.remove(task)

    def lose(self, task: Task, reason: str, blame: bool, replacing: bool = False) -> None:
        """The attempt is dead or suspended for good, and may have run."""
        node = task.node
        assert node is not None
        history = task.history = task.history or AttemptHistory()
        charge = Charge.LOSS if blame and task.running else Charge.NONE
        if charge is Charge.LOSS:
            history.lost_with.append(node.name)
        if request := task.stop_request:
            self._conclude_unreported(task, request.outcome, request.reason)
        elif not task.family.movable:
            self._conclude_unreported(task, LOST, f"{reason}, and the task must not run twice")
        elif len(history.lost_with) >= LOSSES_BEFORE_FAILING:
            reason = f"its node went down {len(history.lost_with)} times while it ran: {', '.join(history.lost_with)}"
            self._conclude_unreported(task, LOST, reason, charge)
        else:
            history.moved_from = node.name
            self._restart(task, _unreported(task, LOST, reason), charge, "abandon", queue=not replacing)

    def attempt_ended(self, task: Task, result: Result) -> None:
        family = task.family
        job, mean = family.job, family.mean_seconds
        family.mean_seconds = result.seconds if mean is None else mean + (result.seconds - mean) / 8
        succeeded = result.code == 0 and result.outcome == EXITED
        request = task.stop_request
        if request and not (succeeded and request.outcome == CANCELLED):
            self.conclude(task, result._replace(outcome=request.outcome, reason=request.reason))
        elif succeeded:
            self.benching.succeeded(job, task, result.node)
            self.conclude(task, result)
        elif result.outcome in (UNFIT, INITIALIZER_FAILED):
            self.benching.set_up_failed(job, result)
            self._restart(task, result._replace(outcome=UNFIT), Charge.NONE, "report")
        else:
            self.benching.failed(job, task, result)
            self._retry_or_fail(task, result)

    def _retry_or_fail(self, task: Task, result: Result) -> None:
        history = task.history = task.history or AttemptHistory()
        retries = task.family.profile.retries
        if retries < 0 or len(history.failed_on) < retries:
            history.failed_on.append(result.node)
            self._restart(task, result, Charge.FAILURE, "report")
            return
        if history.moved_from:
            rerun = f"this was a rerun: an earlier attempt was lost with {history.moved_from}, and may have left files"
            result = result._replace(reason=f"{result.reason}; {rerun}" if result.reason else rerun)
        self.conclude(task, result, Charge.FAILURE)

    def _restart(self, task: Task, result: Result, charge: Charge, how: AttemptEvent, queue: bool = True) -> None:
        job = task.family.job
        self.recorder.ended(task, result, charge, False)
        self.placer.unbind(task, how)
        task.state = TASK_TRANSITIONS[task.state, "requeue"]
        reason = result.reason or f"it ended with status {result.code} on {result.node}"
        self.recorder.publish(job, c.Restarted(job.id, task.number, reason))
        if queue:
            self.queue.push(task, front=True)

    # Results.

    def _conclude_unreported(self, task: Task, outcome: str, reason: str, charge: Charge = Charge.NONE) -> None:
        self.conclude(task, _unreported(task, outcome, reason), charge, "abandon")

    def conclude(self, task: Task, result: Result, charge: Charge = Charge.NONE, how: AttemptEvent = "report") -> None:
        """Gives the task its one result, and passes that on to the tasks that wait for it."""
        job = task.family.job
        self.changed_jobs[job] = None
        to_skip: list[tuple[Task, int]] = []  # each with the task that did not succeed
        while True:
            self.recorder.ended(task, result, charge, True)
            if task.node is not None:
                self.placer.unbind(task, how)
            elif task.bucket is not None:
                self.queue.remove(task)
            task.state = TASK_TRANSITIONS[task.state, "end"]
            del job.tasks[task.number]
            job.results.append(result)
            if job.spec.hold_after and _is_last_before_hold(job, result):
                self.queue.set_held(job, True)
            if result.code == 0 and result.outcome == EXITED:
                job.succeeded += 1
                for dependant in task.dependants or ():
                    dependant.blockers -= 1
                    if not dependant.blockers and dependant.state is WAITING:
                        dependant.state = TASK_TRANSITIONS[dependant.state, "unblock"]
                        self.queue.push(dependant)
                return
            if result.outcome == CANCELLED:
                job.cancelled += 1
            else:
                job.failed += 1
            job.unsuccessful.add(task.number)
            to_skip += [(dependant, task.number) for dependant in task.dependants or ()]
            while to_skip and to_skip[-1][0].state is not WAITING:
                to_skip.pop()
            if not to_skip:
                return
            task, cause = to_skip.pop()
            result, charge = _skipped(task, cause), Charge.NONE


def _skipped(task: Task, cause: int) -> Result:
    return Result(task.number, SKIPPED, 1, reason=f"task {cause} did not succeed")


def _unreported(task: Task, outcome: str, reason: str) -> Result:
    """The result of a task of which no node has reported an end."""
    node = task.node.name if task.node else ""
    return Result(task.number, outcome, -9 if outcome == CANCELLED else 1, node, task.attempt, reason=reason)


def _is_last_before_hold(job: Job, result: Result) -> bool:
    """Decided here, because the next task would have started before a client could ask for the hold."""
    assert job.spec.hold_after is not None
    kind, count = job.spec.hold_after
    if result.outcome == CANCELLED or kind == ("failed" if result.succeeded else "succeeded"):
        return False
    before = {"succeeded": job.succeeded, "failed": job.failed}.get(kind, job.succeeded + job.failed)
    return before + 1 == count
