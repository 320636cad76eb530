"""Knows what really runs on the hosts, and checks the guarantees against it."""

from collections import Counter

from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.stop_grace import STOP_GRACE_SECONDS
from tests.simulation import causes
from tests.simulation.client_referee import ClientReferee
from tests.simulation.keepers import ENDED, RUNNING
from tests.simulation.placement_referee import PlacementReferee

PROMPT_SECONDS = 3.0  # for news to pass between a node and its controller, once nothing is in the way


def _also(owner, name, check):
    """Has `check` called after each call of the method."""
    method = getattr(owner, name)

    def checked(*arguments):
        value = method(*arguments)
        check(*arguments)
        return value

    setattr(owner, name, checked)


class Referee:
    def __init__(self, world):
        self.world = world
        self.client = ClientReferee(world)
        self.jobs = []
        self.live = []  # executions that run, or are suspended
        self.on_long_start = []  # each is called once, with an execution that will take a while
        self._unreported = []  # executions that have ended, of which no controller has taken note

    # The daemons.

    def watch_agent(self, agent):
        def received(session, message, now):
            if isinstance(message, m.Echo | m.Resume):
                agent.answered_beats[session] = message.stamp - agent.clock_offset

        _also(agent.core, "flush", lambda now: agent.core.validate())
        _also(agent.core, "received", received)

    def watch_controller(self, site):
        core, store = site.controller.core, site.controller.store
        placement = PlacementReferee(core)

        def task_of(task):
            return site.job_by_token(task.family.job.token).tasks[task.number]

        def flushed(now):
            core.validate()
            placement.check_nothing_waits_in_vain(now)

        def assigned(task):
            task_of(task).was_assigned = True

        def ended(task, result, charge, final):
            task_of(task).last_reported = max(task_of(task).last_reported, task.attempt)
            if final:
                task_of(task).decided = result

        def reopened(job, numbers):
            for number in numbers:
                site.job_by_token(job.token).tasks[number].reopened += 1

        def published(job, event):
            if isinstance(event, c.Finished):
                site.job_by_token(job.token).decided = event

        _also(core, "flush", flushed)
        for name, check in (("assigned", assigned), ("ended", ended), ("reopened", reopened), ("publish", published)):
            _also(store, name, check)

    # The keepers.

    def started(self, execution):
        task, earlier = execution.task, execution.task.executions
        assert not task.withdrawn, f"{task} ran after it was withdrawn"
        assert all(other.number < execution.number for other in earlier), f"{task} ran twice as one attempt"
        for number in task.after:
            assert any(other.code == 0 for other in task.job.tasks[number].executions), f"{task} ran too early"
        assert causes.condition_holds(task), f"{task} ran before its condition held"
        if journal := task.job.site.journal:
            query = "SELECT 1 FROM attempts JOIN jobs ON id = job WHERE token = ? AND task = ? AND attempt = ?"
            row = journal.database.sql.execute(query, [task.job.handle.token, task.number, execution.number]).fetchone()
            assert row, f"{execution} was sent before it was stored"
        if earlier:
            self._check_rerun(earlier[-1])
        earlier.append(execution)
        self.live.append(execution)
        self._check_host(execution.host)
        self.runs(execution)
        while task.seconds > 10 and self.on_long_start:
            self.on_long_start.pop()(execution)

    def _check_rerun(self, last):
        task = last.task
        has_failed = (last.state is ENDED and last.code) or last.timed_out
        if task.reopened:
            task.reopened -= 1
            task.retries_used = 0
        elif task.profile.movable and causes.may_give_up(last):
            pass
        elif has_failed:
            task.retries_used += 1
            assert task.retries_used <= task.profile.retries or task.job.retry_asked, f"{task} was tried too often"
        else:
            assert task.profile.movable, f"{task} must not run twice"
            raise AssertionError(f"{last} was thrown away after {causes.silence(last):.1f} s of silence")

    def _check_host(self, host):
        here = [execution for execution in self.live if execution.host is host]
        profiles = [execution.task.profile for execution in here]
        assert sum(profile.cpus for profile in profiles) <= host.slots, f"{host.name} has too few CPUs for {here}"
        assert sum(profile.memory for profile in profiles) <= host.memory, f"{host.name} lacks the memory for {here}"
        gpus = [gpu for execution in here for gpu in execution.lane.gpus]
        assert len(gpus) == sum(dict(profile.resources).get("gpus", 0) for profile in profiles)
        assert len(set(gpus)) == len(gpus) and set(gpus) <= set(host.gpus), f"{here} were given the GPUs {gpus}"
        slots = {execution.lane.slot for execution in here}
        assert len(slots) == len(here) and slots <= set(range(1, host.slots + 1)), f"{here} have the slots {slots}"

    def runs(self, execution):
        """It has started, or woken."""
        task, job = execution.task, execution.task.job
        assert execution is task.executions[-1], f"a replaced attempt of {task} woke"
        others = [
            other for other in task.executions[:-1] if other.state is RUNNING and not causes.is_written_off(other)
        ]
        assert not others, f"two attempts of one task run at once: {others[0]} and {execution}"
        running = [
            other
            for other in self.live
            if other.state is RUNNING and other.task.job.site is job.site and not causes.is_written_off(other)
        ]
        used = Counter()
        for other in running:
            for name, amount, capacity in other.task.profile.counters:
                used[name] += amount
                assert used[name] <= capacity, f"the counter {name} is granted too often: {running}"
        if not job.limits_changed:
            siblings = [other for other in running if other.task.job is job]
            assert not 0 < job.spec.limit < len(siblings), f"{job} runs past its limit: {siblings}"
            here = [other for other in siblings if other.host is execution.host]
            assert not 0 < job.spec.limit_per_node < len(here), f"{job} runs past its limit per node: {here}"

    def suspended(self, execution):
        assert execution.task.profile.movable, f"{execution} was suspended, though it cannot move"
        assert causes.may_suspend(execution), f"{execution} was suspended without cause"

    def stopping(self, execution, grace):
        task, timeout = execution.task, execution.task.profile.timeout
        if timeout is not None and execution.seconds_run >= timeout - 0.01 and grace == STOP_GRACE_SECONDS:
            execution.timed_out = True
        elif grace not in task.graces_asked:
            has_cause = causes.has_lost_its_session(execution) or (
                task.profile.movable and causes.may_give_up(execution)
            )
            was_written_off = task.graces_asked and causes.may_give_up(execution)
            assert has_cause or was_written_off, f"{execution} was stopped without cause"
            assert not grace, f"{execution} was given TERM, and could harm its successor's files"

    def ended(self, execution):
        self.live.remove(execution)
        self._unreported.append(execution)

    # Time.

    def check_delays(self):
        """What must happen soon, once a node and its controller can reach each other."""
        for execution in self.live:
            task = execution.task
            if not (calm := causes.calm_seconds(execution)):
                continue
            assert execution.state is RUNNING or calm < PROMPT_SECONDS, f"{execution} stays suspended"
            if task.cancelled_at is not None and not task.job.retry_asked:
                waited = min(calm, self.world.now - task.cancelled_at)
                assert waited < task.cancel_grace + PROMPT_SECONDS, f"{execution} was cancelled, and has not stopped"
            if task.profile.timeout is not None and not execution.timed_out:
                counted = execution.seconds_run - execution.seconds_held_up - causes.disturbed_seconds(execution)
                assert counted < task.profile.timeout + 0.5, f"{execution} runs past its time limit"
        self._unreported = [
            execution
            for execution in self._unreported
            if execution.task.last_reported < execution.number and not causes.has_lost_its_session(execution)
        ]
        for execution in self._unreported:
            waited = min(causes.calm_seconds(execution), self.world.now - execution.ended)
            assert waited < PROMPT_SECONDS, f"the end of {execution} has not been reported"
