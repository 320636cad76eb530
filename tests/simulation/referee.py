"""Knows what really ran, and checks the guarantees against it."""

from collections import defaultdict

from jobmesh.protocols import orders as o
from jobmesh.protocols.messages import Output
from jobmesh.protocols.tasks import CANCELLED, EXITED, LOST, SKIPPED, Result
from tests.simulation.node import expected_output

# A link is in doubt from the last beat that got through, up to a pulse before the fault began.
LEAST_SILENCE = 7.0 - 1.5


class Referee:
    def __init__(self, world):
        self.world = world
        self.tasks = {}  # job and task: its profile, and the tasks that it comes after
        self.executions = defaultdict(list)
        self.results = {}
        self.output = defaultdict(bytes)
        self.cancelled = set()  # jobs, and tasks
        self.withdrawn = set()
        self.finished = set()
        self.live = []

    def started(self, execution):
        key, earlier = execution.key, self.executions[execution.key]
        profile, after = self.tasks[key]
        assert key not in self.withdrawn, f"{key} ran after it was withdrawn"
        assert all(self.results[key[0], number].succeeded for number in after), f"{key} ran too early"
        assert all(other.number < execution.number for other in earlier), f"{key} ran twice as one attempt"
        for other in earlier:
            if other.state != "exited" or other.number > other.failures:
                assert profile.movable, f"{key} must not run twice"
                self._check_thrown_away(other)
        earlier.append(execution)
        self.live.append(execution)
        self.runs(execution)

    def _check_thrown_away(self, execution):
        """Guarantee 3."""
        agent = execution.agent
        gone = not agent.alive or agent.stopping
        silence = agent.host.longest_silence(since=execution.began)
        assert gone or silence >= LEAST_SILENCE, f"{execution.key} was thrown away after {silence:.1f} s of silence"

    def runs(self, execution):
        later = [other for other in self.executions[execution.key] if other.number > execution.number]
        assert not later, f"a replaced attempt of {execution.key} woke"

    def check(self):
        """Guarantee 2."""
        self.live = [execution for execution in self.live if execution.state in ("running", "suspended")]
        running = [execution.key for execution in self.live if execution.state == "running"]
        assert len(running) == len(set(running)), f"two attempts of one task run at once: {sorted(running)}"

    def published(self, event):
        """Guarantee 1, as a client that follows the job sees it."""
        if isinstance(event, Output):
            assert (event.job, event.task) not in self.results, "output after the result"
            self.output[event.job, event.task] += event.data
        elif isinstance(event, o.Restarted):
            self.output.pop((event.job, event.task), None)
        elif isinstance(event, o.Ended):
            for result in event.results:
                self._ended((event.job, result[0]), Result(*result))
        elif isinstance(event, o.Finished):
            assert event.job not in self.finished, f"job {event.job} finished twice"
            self.finished.add(event.job)
            missing = [key for key in self.tasks if key[0] == event.job and key not in self.results]
            assert not missing or event.job in self.cancelled, f"{missing} have no result"
            assert sum(event[1:4]) == sum(key[0] == event.job for key in self.tasks)

    def _ended(self, key, result):
        assert key not in self.results, f"{key} has two results"
        self.results[key] = result
        profile, after = self.tasks[key]
        executions = self.executions[key]
        if result.outcome == EXITED:
            (execution,) = [execution for execution in executions if execution.number == result.attempts]
            assert execution.state == "exited" and result.code == (execution.number <= execution.failures)
            assert result.code == 0 or sum(e.state == "exited" for e in executions) > profile.retries
            wanted = expected_output(*key, result.attempts) if execution.talks else b""
            assert self.output[key] == wanted, f"the output of {key} is {self.output[key]}"
        elif result.outcome == LOST:
            assert not profile.movable or len(executions) >= 3, f"{key} was given up: {result.reason}"
        elif result.outcome == SKIPPED:
            assert not executions and after
        else:
            assert result.outcome == CANCELLED and {key, key[0]} & self.cancelled, result
            assert not profile.movable or all(e.state != "running" for e in executions), f"{key} still runs"
