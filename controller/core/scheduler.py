"""The life of jobs and tasks, with no reactor, socket, disk or clock of its own.

Clients' steps come in through `open` and `apply`, and nodes' news through the node registry. The scheduler acts
through the nodes' peers and a recorder.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from jobmesh.controller.core import benching
from jobmesh.controller.core.model import (
    ASSIGNED,
    DONE,
    FAILURE,
    INCOMPLETE,
    LOSS,
    NO_CHARGE,
    READY,
    RUNNING,
    WAITING,
    Family,
    Job,
    Node,
    Notify,
    Past,
    Recorder,
    Task,
)
from jobmesh.controller.core.placement import Placer
from jobmesh.controller.core.ready_queue import Line, ReadyQueue, bear
from jobmesh.controller.core.task_numbers import Numbers
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import BATCH_BYTES, BATCH_RESULTS, Message
from jobmesh.protocols.messages.tasks import (
    BROKEN,
    CANCELLED,
    EXITED,
    LOST,
    SKIPPED,
    UNFIT,
    JobSpec,
    Profile,
    Result,
)

LOSSES_BEFORE_FAILING = 3
_BLOB_NUMBER_BYTES = 9  # at most, in a message


class Scheduler:
    def __init__(self, recorder: Recorder, notify: Notify, on_finished: Callable[[Job], object]) -> None:
        self.recorder, self.notify = recorder, notify
        self.jobs: dict[int, Job] = {}  # those that have not finished
        self.nodes: dict[Node, None] = {}
        self.queue = ReadyQueue()
        self.placer = Placer(self.queue, self.nodes.keys(), self._assign)
        self.version = 0  # rises when the answer to "could any node run this?" may have changed
        self.pause = ""  # why nothing that is decided can leave the controller, while that is so
        self._on_finished = on_finished
        self.on_changed: Callable[[Job, Sequence[Result]], None] = lambda job, results: None
        self._untold: dict[Job, set[str]] = {}  # benchings
        self._changed: dict[Job, None] = {}

    # Building jobs.

    def open(self, id: int, token: str, spec: JobSpec) -> Job:
        job = self.jobs[id] = Job(id, token, spec)
        self.recorder.job_changed(job)
        return job

    def apply(self, job: Job, step: Message) -> None:
        job.steps += 1
        if isinstance(step, c.Add):
            for number, profile, payload, blobs, after in step.tasks:
                self.admit(Task(job.families[profile], number, payload, blobs), after)
            job.total += len(step.tasks)
        elif isinstance(step, c.Define):
            job.families[step.number] = Family(job, step.number, Profile(*step.profile))
        elif isinstance(step, c.AddArray):
            family = job.families[step.profile]
            family.unexpanded, family.array_payload = Numbers(step.ranges), step.payload
            job.total += len(family.unexpanded)
            self.queue.file(self.queue.main_line(family))
        elif isinstance(step, c.Recount):
            job.recounted = job.recounted.plus(step.changes)
        elif isinstance(step, c.Drop):
            self.release(job, step.blob)
        elif isinstance(step, c.Seal):
            self.seal(job)

    def cut_short(self, job: Job, cause: str) -> None:
        """The tasks that it has run on, but the job will not count as a success."""
        if not job.sealed:
            job.reason = f"{INCOMPLETE}: {cause}"
            self.seal(job)

    def seal(self, job: Job) -> None:
        job.sealed = True
        self._touch(job)

    def admit(self, task: Task, after: Sequence[int]) -> None:
        job = task.family.job
        job.tasks[task.number] = task
        for number in after:
            if number in job.unsuccessful:
                self.conclude(task, Result(task.number, SKIPPED, 1, reason=f"task {number} did not succeed"))
                return
            if (earlier := job.tasks.get(number)) is not None and earlier is not task:
                task.blockers += 1
                if earlier.dependants is None:
                    earlier.dependants = []
                earlier.dependants.append(task)
        if task.blockers:
            task.state = WAITING
        else:
            self.queue.push(task)

    def find(self, job: Job, number: int) -> Task | None:
        """The task, if it has not ended."""
        if number not in job.tasks:
            for family in job.families.values():
                if number in family.unexpanded:
                    self.queue.push(bear(family, number))
        return job.tasks.get(number)

    # Users' orders.

    def cancel(self, job: Job, numbers: Iterable[int] | None, grace: float, reason: str) -> None:
        """With no numbers, the whole job: no task may be added after that."""
        if numbers is None:
            job.sealed, job.reason = True, job.reason or reason
            self.drop_unexpanded(job, 0, 2**63)
            # Last first, so that a dependant counts as cancelled and not as skipped.
            tasks = list(reversed(job.tasks.values()))
        else:
            tasks = [task for number in numbers if (task := self.find(job, number))]
        self.stop(tasks, (CANCELLED, reason, grace))

    def drop_unexpanded(self, job: Job, first: int, last: int) -> None:
        """Cancels the array tasks with these numbers whose turn has not come, at no cost for each."""
        for family in job.families.values():
            dropped = family.unexpanded.cut(first, last)
            job.cancelled += len(dropped)
            job.dropped = Numbers(job.dropped.rows() + dropped.rows())
        self.queue.news = True
        self._touch(job)

    def stop(self, tasks: Iterable[Task], verdict: tuple[str, str, float]) -> None:
        stopping: dict[Node, list[m.Key]] = {}
        self.queue.news = True  # What was kept for these tasks may go to others.
        for task in tasks:
            node = task.node
            if task.state is DONE:
                continue
            if task.verdict is None or verdict[2] < task.verdict[2]:
                task.verdict = verdict if task.verdict is None else (*task.verdict[:2], verdict[2])
            if node is None or node.expired:
                # Past its patience the attempt is suspended, and is killed if its node ever returns.
                self.give_up(task)
                continue
            self.recorder.assigned(task)
            stopping.setdefault(node, []).append((task.family.job.id, task.number))
        for node, keys in stopping.items():
            if node.up and node.peer:
                node.peer.send(m.Stop(keys, verdict[2]))

    def withdraw(self, job: Job, numbers: Iterable[int], answer: Callable[[int, bool], None]) -> None:
        """Cancels each task only if it has never started, which its node may have to confirm."""
        asked: dict[Node, None] = {}
        for number in numbers:
            task = self.find(job, number)
            if task is None or task.state is RUNNING or task.attempt > (task.node is not None):
                answer(number, False)
            elif task.node is None:
                self.stop([task], (CANCELLED, "", 0.0))
                answer(number, True)
            elif task.node.up and task.node.to_recall.get(task) is None:
                task.node.to_recall[task] = partial(answer, number)
                asked[task.node] = None
            else:
                answer(number, False)
        for node in asked:
            self.recall(node, [])

    def hold(self, job: Job, held: bool) -> None:
        job.held = held
        self.placer.unshelve(job)
        self.queue.news = True  # What was kept for its tasks may go to others.
        self._touch(job)

    def set_limits(self, job: Job, at_once: int, per_node: int) -> None:
        """Running tasks go on. Those that have not started come back, and are placed under the new limits."""
        job.spec = job.spec._replace(limit=at_once, limit_per_node=per_node)
        for family in job.families.values():
            family.follow_limits()
        job.active_on.clear()
        for node in self.nodes:
            tasks = [task for task in node.tasks.values() if task.family.job is job]
            if per_node:
                job.active_on[node] = len(tasks)
            self.recall(node, [task for task in tasks if task.state is ASSIGNED])
        self.placer.unshelve(job)
        self.queue.refile(job)

    def unbench(self, name: str) -> None:
        for job in self.jobs.values():
            job.suspects.discard(name)
            if job.benched.pop(name, None):
                job.records.pop(name, None)
                self.queue.refile(job)
        self.version += 1

    # Attempts.

    def _assign(self, node: Node, line: Line, most: int, now: float) -> int:
        family = line.family
        rows: list[tuple[int, int, bytes, Sequence[int]]] = []
        job, cpus = family.job, node.slots if line.alone else family.profile.cpus
        size = 0
        while len(rows) < most and size < BATCH_BYTES and (task := line.pop()):
            size += len(task.payload) + len(task.blobs) * _BLOB_NUMBER_BYTES
            if task.node is not None:
                self.lose(task, f"{task.node.name} was silent for too long", blame=True, replacing=True)
                if task.state is DONE:
                    continue
            task.attempt += 1
            self.bind(task, node, cpus, now)
            self.recorder.assigned(task)
            rows.append((task.number, task.attempt, task.payload, task.blobs))
        if rows:
            assert node.peer is not None
            if family not in node.known:
                node.known.add(family)
                job.nodes.add(node)
                local = node.source is not None and node.source.reach == "local"
                profile = family.profile if local else family.profile._replace(local_env=None)
                node.peer.send(m.Prepare(job.id, family.number, profile))
            node.peer.send(m.Assign(job.id, family.number, family.parkable and line.parkable, rows))
            job.next_start = now + job.spec.delay
            job.notice = ""
            if job.first_start is None:
                job.first_start = self.recorder.wall_time()
            self._touch(job)
        return len(rows)

    def bind(self, task: Task, node: Node, cpus: int, now: float) -> None:
        family = task.family
        task.node, task.state, task.cpus, task.since = node, ASSIGNED, cpus, now
        node.tasks[family.job.id, task.number] = task
        node.used_cpus += cpus
        family.job.active += 1
        if family.counted:
            self.placer.occupy(node, family, +1)

    def _unbind(self, task: Task, node: Node) -> None:
        family, job = task.family, task.family.job
        del node.tasks[job.id, task.number]
        if task.state is RUNNING:
            del node.running[task]
        task.node = task.line = task.offsets = None
        node.used_cpus -= task.cpus
        job.active -= 1
        self.placer.freed[node] = None
        if family.counted:
            self.placer.occupy(node, family, -1)
        if job.shelved and job.spec.limit:
            self.placer.unshelve(job)

    def recall(self, node: Node, tasks: Iterable[Task]) -> None:
        for task in tasks:
            node.to_recall.setdefault(task, None)
        if node.to_recall and node.recalling is None and node.up and node.peer:
            node.recalling, node.to_recall = node.to_recall, {}
            node.peer.send(m.Recall([(task.family.job.id, task.number) for task in node.recalling]))

    def take_back(self, task: Task) -> None:
        """The node never started the attempt, and holds nothing of it."""
        assert task.node is not None
        self.recorder.unassigned(task)
        self._unbind(task, task.node)
        task.attempt -= 1
        task.state = READY
        if task.verdict:
            self.conclude(task, self.unreported(task, *task.verdict[:2]))
        else:
            self.queue.push(task, front=True)

    def displace(self, task: Task) -> None:
        """Its node is past its patience. The attempt stays current until another node has room."""
        if task.verdict:
            self.give_up(task)
        elif task.suspendable and task.line is None:
            self.queue.push(task, front=True)

    def lose(self, task: Task, reason: str, blame: bool, replacing: bool = False) -> None:
        """The attempt is dead or suspended for good, and may have run."""
        node = task.node
        assert node is not None
        past = task.past = task.past or Past()
        charge = LOSS if blame and task.state is RUNNING else NO_CHARGE
        if charge:
            past.lost_with.append(node.name)
        if task.verdict:
            self.conclude(task, self.unreported(task, *task.verdict[:2]))
        elif not task.family.movable:
            self.conclude(task, self.unreported(task, LOST, f"{reason}, and the task must not run twice"))
        elif len(past.lost_with) >= LOSSES_BEFORE_FAILING:
            reason = f"its node went down {len(past.lost_with)} times while it ran: {', '.join(past.lost_with)}"
            self.conclude(task, self.unreported(task, LOST, reason), charge)
        else:
            past.moved_from = node.name
            self._restart(task, self.unreported(task, LOST, reason), charge, queue=not replacing)

    def give_up(self, task: Task) -> None:
        """Ends a task that is being stopped, and that no node can be asked about."""
        assert task.verdict is not None
        outcome, reason, _ = task.verdict
        if task.node is not None:
            state = "is suspended" if task.suspendable else "may still be running"
            fate = f"it {state} on {task.node.name}, which is silent, and is killed when that returns"
            reason = f"{reason}; {fate}" if reason else fate
        self.conclude(task, self.unreported(task, outcome, reason))

    def unreported(self, task: Task, outcome: str, reason: str) -> Result:
        """The result of a task of which no node has reported an end."""
        node = task.node.name if task.node else ""
        return Result(task.number, outcome, -9 if outcome == CANCELLED else 1, node, task.attempt, reason=reason)

    def attempt_ended(self, task: Task, result: Result) -> None:
        family = task.family
        job, mean = family.job, family.mean_seconds
        family.mean_seconds = result.seconds if mean is None else mean + (result.seconds - mean) / 8
        succeeded = result.code == 0 and result.outcome == EXITED
        if task.verdict and not (succeeded and task.verdict[0] == CANCELLED):
            self.conclude(task, result._replace(outcome=task.verdict[0], reason=task.verdict[1]))
            return
        if result.outcome == UNFIT:
            job.set_up_failure = result.reason
            self._bench(job, {result.node: result.reason})
            self._restart(task, result, NO_CHARGE)
            return
        if verdicts := benching.judge(job, task, result):
            self._bench(job, verdicts)
        if succeeded:
            self.conclude(task, result)
            return
        past = task.past = task.past or Past()
        retries = family.profile.retries
        if retries < 0 or len(past.failed_on) < retries:
            past.failed_on.append(result.node)
            self._restart(task, result, FAILURE)
            return
        if past.moved_from:
            rerun = f"this was a rerun: an earlier attempt was lost with {past.moved_from}, and may have left files"
            result = result._replace(reason=f"{result.reason}; {rerun}" if result.reason else rerun)
        self.conclude(task, result, FAILURE)

    def _bench(self, job: Job, verdicts: Mapping[str, str | None]) -> None:
        for name, reason in verdicts.items():
            if reason is None:
                job.suspects.discard(name)
                job.benched.pop(name, None)
            elif name not in job.benched:
                job.benched[name] = reason
                self._untold.setdefault(job, set()).add(name)
                for node in job.nodes:
                    if node.name == name:
                        self.recall(node, [task for task in node.tasks.values() if task.family.job is job])
        self.version += 1
        self.queue.refile(job)
        if not job.suspects:
            self.tell_of_benchings()

    def tell_of_benchings(self) -> None:
        """A suspicion is told only at the next tick, since it is often over by then."""
        untold, self._untold = self._untold, {}
        for job, names in untold.items():
            for name in sorted(names & job.benched.keys()):
                text = f"{name} gets no more of this job's tasks: {job.benched[name]}"
                self.notify(job, text, UNFIT if job.set_up_failure else "")

    def _restart(self, task: Task, result: Result, charge: int, queue: bool = True) -> None:
        assert task.node is not None
        job = task.family.job
        self.recorder.ended(task, result, charge, False)
        self._unbind(task, task.node)
        task.state = READY
        reason = result.reason or f"it ended with status {result.code} on {result.node}"
        self.recorder.publish(job, c.Restarted(job.id, task.number, reason))
        if queue:
            self.queue.push(task, front=True)

    def conclude(self, task: Task, result: Result, charge: int = NO_CHARGE) -> None:
        """Gives the task its one result, and passes that on to the tasks that wait for it."""
        job = task.family.job
        self._changed[job] = None
        doomed: list[tuple[Task, int]] = []
        while True:
            self.recorder.ended(task, result, charge, True)
            if task.node is not None:
                self._unbind(task, task.node)
            task.state, task.line = DONE, None
            del job.tasks[task.number]
            job.results.append(result)
            if job.spec.hold_after and _is_last_before_hold(job, result):
                job.held = True
            if result.code == 0 and result.outcome == EXITED:
                job.succeeded += 1
                for dependant in task.dependants or ():
                    dependant.blockers -= 1
                    if not dependant.blockers and dependant.state is WAITING:
                        dependant.state = READY
                        self.queue.push(dependant)
                return
            if result.outcome == CANCELLED:
                job.cancelled += 1
            else:
                job.failed += 1
            job.unsuccessful.add(task.number)
            doomed += [(dependant, task.number) for dependant in task.dependants or ()]
            while doomed and doomed[-1][0].state is not WAITING:
                doomed.pop()
            if not doomed:
                return
            task, cause = doomed.pop()
            result, charge = (
                Result(task.number, SKIPPED, 1, reason=f"task {cause} did not succeed"),
                NO_CHARGE,
            )

    def fail_line(self, line: Line, reason: str) -> None:
        """No node will ever run these."""
        cause = UNFIT if line.family.job.set_up_failure else ""
        while task := line.pop():
            self.conclude(task, self.unreported(task, BROKEN, reason)._replace(cause=cause))
        self.queue.advance(line)

    # The end of a turn.

    def place(self, now: float) -> None:
        self.placer.place(now)
        for node, tasks in self.placer.surplus():
            self.recall(node, tasks)

    def publish_results(self) -> None:
        while self._changed:
            changed, self._changed = self._changed, {}
            for job in changed:
                results, job.results = job.results, []
                for at in range(0, len(results), BATCH_RESULTS):
                    self.recorder.publish(job, c.Ended(job.id, results[at : at + BATCH_RESULTS]))
                self.on_changed(job, results)
                self.recorder.job_changed(job)
                if job.sealed and not job.unfinished and self.jobs.get(job.id) is job:
                    del self.jobs[job.id]
                    self._finish(job)

    def _finish(self, job: Job) -> None:
        if job in self._untold:
            self.tell_of_benchings()
        job.settle_counts()
        finished = c.Finished(job.id, job.succeeded, job.failed, job.cancelled, job.reason, job.round)
        self.recorder.publish(job, finished)
        self.release(job, None)
        for node in job.nodes:
            node.known.difference_update(job.families.values())
        if job.cancelled or job.failed:
            self.queue.refile(job)
        self._on_finished(job)

    def release(self, job: Job, blob: int | None) -> None:
        """Has the nodes delete their copies of the blob, or with none all that they keep for the job."""
        for node in job.nodes:
            if node.up and node.peer:
                node.peer.send(m.Release(job.id, blob))

    def _touch(self, job: Job) -> None:
        self._changed[job] = None


def _is_last_before_hold(job: Job, result: Result) -> bool:
    """Decided here, because the next task would have started before a client could ask for the hold."""
    assert job.spec.hold_after is not None
    kind, count = job.spec.hold_after
    if result.outcome == CANCELLED or kind == ("failed" if result.succeeded else "succeeded"):
        return False
    return (kind != "failed") * job.succeeded + (kind != "succeeded") * job.failed + 1 == count
