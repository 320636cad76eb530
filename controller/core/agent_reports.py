"""What agents say of their attempts. News of an attempt that is no longer current is ignored."""

from collections.abc import Iterable, Sequence

from jobmesh.controller.core.model import Job, Node, StopRequest, Task
from jobmesh.controller.core.scheduler import WITHDRAWN, Scheduler
from jobmesh.controller.core.states import ASSIGNED, ATTEMPT_TRANSITIONS, RUNNING
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import BROKEN, EXITED, RAISED, Result


class AgentReports:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._recorder = scheduler, scheduler.recorder
        self.back_pressured = False

    def set_back_pressure(self, is_on: bool) -> None:
        """While a client is behind with its output, agents keep theirs, and get no more tasks."""
        self.back_pressured = is_on
        for node in self._scheduler.nodes:
            self.confirm(node)

    def received(self, node: Node, message: Message, now: float) -> None:
        """For a node that is up."""
        if type(message) is m.Report:
            self._report(node, message, now)
        elif type(message) is m.Output:
            self._output(node, message, now)
        elif type(message) is m.JobOutput:
            self._relay(message._replace(node=node.name))
        else:
            assert type(message) is m.Consumed
            self._relay(message)

    def reconcile(self, node: Node, inventory: m.Inventory, now: float) -> list[tuple[int, int, list[tuple[int, int]]]]:
        """Compares the node's attempts with those that it holds. Returns those that go on, with their offsets."""
        held = {(job, task): (attempt, age) for job, task, attempt, age in inventory.attempts}
        kept = []
        for key, task in reversed(list(node.tasks.items())):
            attempt, age = held.get(key, (0, None))
            if attempt == task.attempt:
                self._scheduler.keep(task)
                kept.append((*key, list((task.offsets or {}).items())))
                if age is not None:
                    self.started(node, [task], now - age)
            elif inventory.session == node.session and not task.running and task.offsets is None:
                self._scheduler.take_back(task)
            else:
                self._scheduler.lose(task, f"{node.name} gave it up while the link was down", blame=False)
        node.running = dict.fromkeys(sorted(node.running, key=lambda task: task.since))
        return kept

    def started(self, node: Node, tasks: Iterable[Task], since: float) -> None:
        numbers: dict[Job, list[int]] = {}
        for task in tasks:
            if task.attempt_state is ASSIGNED:
                task.attempt_state = ATTEMPT_TRANSITIONS[task.attempt_state, "start"]
                task.since = since
                node.running[task] = None
                numbers.setdefault(task.family.job, []).append(task.number)
        for job, started in numbers.items():
            self._recorder.publish(job, c.Started(job.id, node.name, started))

    def _output(self, node: Node, output: m.Output, now: float) -> None:
        task = node.tasks.get((output.job, output.task))
        if task is None or task.attempt != output.attempt:
            return
        if task.stop_request and task.stop_request.outcome == BROKEN:
            return
        offsets = task.offsets = task.offsets or {}
        if output.offset != offsets.get(output.stream, 0):
            raise JobmeshError(f"output of task {output.task} does not continue at the byte where it stopped")
        self.started(node, [task], now)
        node.link.confirm_soon = True
        try:
            self._recorder.publish(task.family.job, output)
            offsets[output.stream] = output.offset + len(output.data)
        except JobmeshError as error:
            task.stop_request = None  # A task that was only cancelled could still count as a success.
            self._scheduler.stop([task], StopRequest(BROKEN, str(error), 0.0))

    def _relay(self, event: m.Consumed | m.JobOutput) -> None:
        if job := self._scheduler.jobs.get(event.job):
            self._recorder.publish(job, event)

    def _report(self, node: Node, report: m.Report, now: float) -> None:
        attempt_ended, tasks, link = self._scheduler.attempt_ended, node.tasks, node.link
        if report.started:
            known = [(tasks.get((job, number)), attempt) for job, number, attempt in report.started]
            self.started(node, [task for task, attempt in known if task and task.attempt == attempt], now)
        if report.ended:
            link.progressed = True
            name, wall = node.name, self._recorder.wall_time()
            for job, number, attempt, outcome, code, seconds, cpu, memory, reason, value in report.ended:
                task = tasks.get((job, number))
                if task is not None and task.attempt == attempt:
                    started = wall - (max(seconds, now - task.since) if task.attempt_state is RUNNING else seconds)
                    cause = ""
                    if outcome == RAISED:
                        outcome, cause = EXITED, RAISED
                    fields = number, outcome, code, name, attempt, started, seconds, cpu, memory, reason, value, cause
                    attempt_ended(task, tuple.__new__(Result, fields))
        if report.returned is not None:
            self._returned(node, report.returned)
        link.report_to_confirm = report.number
        if link.confirm_soon or report.number % 64 == 0 or len(report.ended) > 256:
            self.confirm(node)

    def _returned(self, node: Node, returned: Sequence[m.AttemptKey]) -> None:
        asked, node.recalls.asked = node.recalls.asked, {}
        self._scheduler.placer.offer(node)  # It may prefetch again.
        for job, number, attempt in reversed(returned):
            task = node.tasks.get((job, number))
            if task is not None and task.attempt == attempt and not task.running:
                answer = asked.pop(task, None) or node.recalls.queued.pop(task, None)
                if answer:
                    task.stop_request = task.stop_request or WITHDRAWN
                self._scheduler.take_back(task)
                if answer:
                    answer(True)
        for answer in filter(None, asked.values()):
            answer(False)
        node.recall([])

    def confirm(self, node: Node) -> None:
        """Results alone are confirmed in passing, which spares the agent a wake-up for each."""
        link = node.link
        if link.report_to_confirm and node.up and not self.back_pressured:
            node.send_if_up(m.Stored(link.report_to_confirm))
            link.report_to_confirm, link.confirm_soon = 0, False
