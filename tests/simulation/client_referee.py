"""Checks what a client hears against what really ran: guarantee 1, and that each result has its cause."""

from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.agent_messages import Output
from jobmesh.protocols.messages.tasks import BROKEN, CANCELLED, EXITED, LOST, SKIPPED, TIMED_OUT
from tests.simulation import causes
from tests.simulation.keepers import ENDED, RUNNING


class ClientReferee:
    def __init__(self, world):
        self.world = world

    def heard(self, site, event):
        if isinstance(event, c.Notice):
            return
        if isinstance(event, c.Refused):
            job = site.job_by_token(event.job)
            assert job.cancel_asked, f"{job} was refused: {event.reason}"
            job.refusal = event.reason
            return
        job = next(job for job in site.jobs if job.handle and job.handle.id == event.job)
        if isinstance(event, Output):
            task = job.tasks[event.task]
            assert task.result is None, f"output of {task} came after its result"
            task.output[event.stream] = task.output.get(event.stream, b"") + event.data
        elif isinstance(event, c.Started):
            assert all(job.tasks[number].result is None for number in event.tasks), "a start came after the result"
        elif isinstance(event, c.Restarted):
            task = job.tasks[event.task]
            if task.result is not None:
                assert job.retry_asked and not task.result.succeeded, f"{task} started again after its result"
                job.finished = None
            task.result, task.output = None, {}
        elif isinstance(event, c.Ended):
            for result in event.results:
                self._ended(job.tasks[result.task], result)
        else:
            self._finished(job, event)

    def _finished(self, job, finished):
        assert job.finished is None, f"{job} finished twice"
        job.finished = finished
        job.handle.followed = job.retry_asked
        results = [task.result for task in job.tasks.values() if task.result]
        assert finished.succeeded == sum(result.succeeded for result in results)
        assert finished.failed == sum(not result.succeeded and result.outcome != CANCELLED for result in results)
        if not job.cancel_asked:
            assert finished.succeeded + finished.failed + finished.cancelled == len(job.tasks)
            missing = [task for task in job.tasks.values() if not (task.result or causes.condition_has_failed(task))]
            assert not missing, f"{missing} have no result"

    def _ended(self, task, result):
        assert task.result is None, f"{task} has two results"
        task.result = result
        if result.outcome in (EXITED, TIMED_OUT):
            self._check_run(task, result)
        elif result.outcome == LOST:
            self._check_lost(task, result)
        elif result.outcome == SKIPPED:
            earlier = [task.job.tasks[number].decided for number in task.after]
            has_cause = task.job.retry_asked or any(other and not other.succeeded for other in earlier)
            assert earlier and has_cause, f"{task} was skipped without cause"
        elif result.outcome == BROKEN:
            assert any(profile.setup for profile in task.job.profiles), f"{task} was given up: {result.reason}"
        else:
            assert result.outcome == CANCELLED, result
            assert task.graces_asked or causes.condition_has_failed(task), f"{task} was cancelled without cause"
            for execution in task.executions:
                assert execution.state is not RUNNING or causes.is_written_off(execution), f"{execution} still runs"

    def _check_run(self, task, result):
        (execution,) = [execution for execution in task.executions if execution.number == result.attempts]
        assert (result.code, result.node) == (execution.code, execution.host.name), f"{execution} gave {result}"
        if result.outcome == TIMED_OUT:
            held_up = max(0.0, execution.seconds_held_up - execution.seconds_suspended)
            assert execution.seconds_run - held_up >= task.profile.timeout - 0.01, (
                f"{execution} was timed out within its limit"
            )
        else:
            assert execution.state is ENDED, f"{execution} was killed, and is blamed for it"
        assert result.succeeded or len(task.executions) > task.profile.retries, f"{task} had retries left"
        wanted = task.written(execution.number, execution.pieces_written)
        assert task.output == wanted, f"the output of {execution} is not what it wrote"

    def _check_lost(self, task, result):
        site, complaint = task.job.site, f"{task} was given up without cause: {result.reason}"
        host = next(host for host in site.hosts if host.name == result.node)
        if task.profile.movable:
            assert result.attempts >= 3 and (host.agents[0].is_gone or causes.was_silent(host, site, 0.0)), complaint
            return
        # A user's retry may have started a later attempt before the client hears of this one.
        given_up = [execution for execution in task.executions if execution.number <= result.attempts]
        assert all(execution.state is not RUNNING for execution in given_up), complaint
        gave_up_on_us = not site.is_standing and causes.was_silent(host, site, 0.0)
        assert host.agents[0].is_gone or host in site.removed_until or gave_up_on_us, complaint
