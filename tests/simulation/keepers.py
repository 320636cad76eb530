"""Make-believe processes and files, which behave as the real keepers and runtime are tested to."""

from collections import deque
from weakref import WeakSet

from jobmesh.agent.core.model import AttemptEnd, ForcedEnd
from jobmesh.protocols.files.background_spool import BackgroundSpool
from jobmesh.protocols.heartbeats import MOST_PATIENCE_SECONDS
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import unpack
from jobmesh.protocols.messages.tasks import EXITED, UNFIT
from tests.simulation.workload import PIECES

RUNNING, SUSPENDED, ENDED, KILLED = "running", "suspended", "ended", "killed"


class Execution:
    """One attempt's processes."""

    def __init__(self, keeper, attempt):
        self.agent, self.host, self.world, self.lane = keeper.agent, keeper.agent.host, keeper.world, keeper.lane
        self.task = self.host.referee.jobs[unpack(attempt.payload)].tasks[attempt.task]
        self.number = attempt.number
        self.state, self.code = RUNNING, None
        self.began, self.ended = self.world.now, None
        self.timed_out = False
        self.was_lifted = keeper.is_lifted  # Its lease has at some time been lifted.
        self.pieces_written = 0
        self.seconds_suspended = self.seconds_held_up = 0.0
        self.suspended_at = None

    def __repr__(self):
        return f"attempt {self.number} of {self.task} on {self.host.name}"

    @property
    def seconds_run(self):
        return (self.suspended_at or self.ended or self.world.now) - self.began - self.seconds_suspended


class Keeper:
    def __init__(self, runtime, lane):
        self.runtime, self.agent, self.lane, self.world = runtime, runtime.agent, lane, runtime.agent.world
        self.referee = self.agent.host.referee
        self.execution = None
        self._tickets = deque()
        self._lease = float("inf")  # by the world's clock
        self.is_lifted = False
        self._doomed = None
        self._spent = False
        self._paused_at = None
        self._generation = 0  # A step that was scheduled in an earlier one is void.
        self._due = 0.0

    # What the agent's core asks.

    def start(self, attempts):
        self._tickets.extend(attempts)
        self.world.later(self.world.random.choice([0, 0.001]), self._start_next)

    def take_back(self):
        count = len(self._tickets)
        self._tickets.clear()
        return count

    def stop(self, grace):
        assert not self._tickets, "a keeper was stopped before its tickets were taken back"
        if execution := self.execution:
            self.referee.stopping(execution, grace)
            if execution.state is SUSPENDED or not grace:
                self._doomed = execution
                self.world.later(self.world.random.choice([0, 0.01]), self._signal, execution, 9)
            elif execution.task.ignores_term:
                self.world.later(grace, self._signal, execution, 9)
            else:
                self.world.later(self.world.random.choice([0, 0.01]), self._signal, execution, 15)

    def lease(self, until):
        self._lease = until - self.agent.clock_offset
        self.is_lifted = self._lease > self.world.now + MOST_PATIENCE_SECONDS
        if not self.is_lifted:
            self.world.at(self._lease, self._watch_lease)
        elif self.execution:
            self.execution.was_lifted = True
        if self.execution is None or self.execution.state is SUSPENDED:
            self.world.later(0, self._watch_lease)

    def pause(self, paused):
        now, execution = self.world.now, self.execution
        if paused:
            self._paused_at = self._paused_at or now
        elif self._paused_at:
            if execution:
                execution.seconds_held_up += now - max(self._paused_at, execution.began)
                if execution.state is RUNNING:
                    self._work(max(0.0, self._due - now))
            self._paused_at = None

    def release(self):
        assert self.execution is None and (self._spent or not self._tickets), "a busy keeper was released"
        self._spent = True
        self.runtime.keepers.remove(self)

    # What the processes do.

    def _start_next(self):
        is_free = self.execution is None and self.agent.alive and not self._spent
        if is_free and self._tickets and self.world.now < self._lease:
            attempt = self._tickets.popleft()
            self.execution = Execution(self, attempt)
            self.runtime.check_blobs(attempt, self.execution.task)
            self.referee.started(self.execution)
            self._work(self.execution.task.seconds / PIECES)

    def _watch_lease(self):
        execution, now = self.execution, self.world.now
        if execution is None:
            self._start_next()
        elif execution.state is RUNNING and now >= self._lease:
            execution.state, execution.suspended_at = SUSPENDED, now
            self._generation += 1
            self.referee.suspended(execution)
        elif execution.state is SUSPENDED and now < self._lease and execution is not self._doomed:
            seconds_left = max(0.0, self._due - execution.suspended_at)
            execution.seconds_suspended += now - execution.suspended_at
            execution.state, execution.suspended_at = RUNNING, None
            self.referee.runs(execution)
            self._work(seconds_left)

    def _work(self, seconds):
        self._due = self.world.now + seconds
        self._generation += 1
        self.world.at(self._due, self._step, self._generation)

    def _step(self, generation):
        if generation != self._generation:
            return
        execution, task = self.execution, self.execution.task
        if self._paused_at:
            return
        if task.piece_bytes:
            stream, data = task.piece(execution.number, execution.pieces_written)
            self.agent.call(lambda: self.runtime.supervisor.output(self.lane, stream, data, self.agent.seconds()))
        execution.pieces_written += 1
        if execution.pieces_written < PIECES:
            self._work(task.seconds / PIECES)
        else:
            self.end(ENDED, task.exit_code(execution))

    def _signal(self, execution, number):
        if execution is self.execution:
            self.end(KILLED, -number)

    def end(self, state, code):
        execution, self.execution = self.execution, None
        execution.state, execution.code, execution.ended = state, code, self.world.now
        self._generation += 1
        self.referee.ended(execution)
        spent = self._spent = state is ENDED and execution.task.leaves_background
        supervisor, end = self.runtime.supervisor, AttemptEnd(EXITED, code, self.world.now - execution.began)
        self.agent.call(lambda: supervisor.ended(self.lane, self.agent.seconds(), end, spent=spent))
        self._start_next()


class Disk:
    """A `WorkThread` whose work takes 10 ms."""

    def __init__(self, agent):
        self._agent = agent

    def do(self, work):
        self._agent.callLater(0.01, work)

    def run(self, work, then):
        self.do(lambda: then(work()))


class Runtime:
    def __init__(self, agent, fork_server, supervisor):
        self.agent, self.supervisor = agent, supervisor
        self._disk = Disk(agent)
        self._ready = WeakSet()  # families
        self.keepers = []
        self.blobs = {}  # by session, job and number: the data so far
        self._whole = set()
        self._awaiting = []
        agent.runtime = self

    def prepare(self, attempt):
        family, random = attempt.family, self.agent.world.random
        if missing := [blob for blob in attempt.blobs if (family.session, family.job, blob) not in self._whole]:
            if (key := (family.session, family.job, missing[0])) not in self.blobs:
                self.blobs[key] = bytearray()
                self.supervisor.tell(family.session, m.Fetch(family.job, missing[0], 0))
            self._awaiting.append(attempt)
            return False
        if family.profile.setup == self.agent.host.name.encode():
            self.agent.callLater(
                random.uniform(0, 0.5), self.supervisor.prepared, attempt, ForcedEnd(UNFIT, "its set-up failed")
            )
            return False
        if family not in self._ready and random.random() < 0.1:
            self.agent.callLater(random.uniform(0, 0.5), self.supervisor.prepared, attempt)
            return False
        self._ready.add(family)
        return True

    def spool(self, attempt):
        return BackgroundSpool(self._disk, "", lambda: self.supervisor.spool_changed(attempt, self.agent.seconds()))

    def check_blobs(self, attempt, task):
        for blob in task.blobs:
            data = self.blobs.get((attempt.family.session, attempt.family.job, blob))
            assert data == task.job.blob, f"{task} started without its input"

    def runner(self, lane):
        self.keepers.append(Keeper(self, lane))
        return self.keepers[-1]

    def resumed(self, session):
        for key, data in self.blobs.items():
            if key[0] is session and key not in self._whole:
                self.supervisor.tell(session, m.Fetch(key[1], key[2], len(data)))

    def received(self, session, message):
        assert type(message) is not m.NoBlob, message
        if type(message) is m.Release:
            self._forget(lambda key: key[:2] == (session, message.job) and message.blob in (None, key[2]))
            return
        key = session, message.job, message.blob
        if key in self.blobs and key not in self._whole and message.offset == len(self.blobs[key]):
            self.blobs[key] += message.data
            if message.last:
                self._whole.add(key)
                awaiting, self._awaiting = self._awaiting, []
                for attempt in awaiting:
                    if attempt.is_preparing and self.prepare(attempt):
                        self.supervisor.prepared(attempt)

    def clean_up(self, session, later):
        self._forget(lambda key: key[0] is session)
        return True

    def _forget(self, is_gone):
        self.blobs = {key: data for key, data in self.blobs.items() if not is_gone(key)}
        self._whole &= self.blobs.keys()
