"""The real agent core, with make-believe keepers that behave as the real ones are tested to."""

from collections import deque

from jobmesh.agent.capacity import Capacity
from jobmesh.agent.core import AgentCore
from jobmesh.protocols import messages as m
from jobmesh.protocols.codec import unpack
from jobmesh.protocols.tasks import EXITED, STDOUT
from tests.simulation.world import Process

PIECES = 3


def expected_output(job, task, attempt):
    return b"".join(b"%d.%d.%d.%d;" % (job, task, attempt, piece) for piece in range(PIECES))


class Execution:
    """A task's processes."""

    def __init__(self, agent, attempt):
        self.agent, self.key, self.number = agent, (attempt.family.job, attempt.task), attempt.number
        self.seconds, self.failures, self.talks = unpack(attempt.payload)
        self.began = agent.world.now
        self.piece = 0
        self.state = "running"  # "suspended", "exited" or "killed"


class Keeper:
    def __init__(self, agent, lane):
        self.agent, self.lane, self.world = agent, lane, agent.world
        self.tickets = deque()
        self.execution = self._doomed = None
        self.until = float("inf")
        self._generation = 0
        self._left = 0.0

    def start(self, attempts):
        self.tickets.extend(attempts)
        self.world.later(self.world.random.choice([0, 0.001]), self._next)

    def take_back(self):
        count = len(self.tickets)
        self.tickets.clear()
        return count

    def stop(self, grace):
        self.world.later(self.world.random.choice([0, 0.01]), self._stop, self.execution)
        self._doomed = self.execution

    def _stop(self, execution):
        if execution is not None and execution is self.execution:
            self.end("killed", -9)

    def lease(self, until):
        self.until = until
        self.world.at(until, self._watch)
        self.world.later(0, self._watch)

    def _watch(self):
        execution, leased = self.execution, self.world.now < self.until
        if execution is None:
            self._next()
        elif execution.state == "running" and not leased:
            execution.state = "suspended"
            self._generation += 1
            self._left = self._due - self.world.now
        elif execution.state == "suspended" and leased and execution is not self._doomed:
            execution.state = "running"
            self.agent.referee.runs(execution)
            self._work(self._left)

    def _next(self):
        if self.execution is None and self.tickets and self.world.now < self.until and self.agent.alive:
            self.execution = Execution(self.agent, self.tickets.popleft())
            self.agent.referee.started(self.execution)
            self._work(self.execution.seconds / PIECES)

    def _work(self, seconds):
        self._due = self.world.now + seconds
        self.world.at(self._due, self._step, self._generation)

    def _step(self, generation):
        execution = self.execution
        if generation != self._generation:
            return
        if execution.talks:
            data = expected_output(*execution.key, execution.number).split(b";")[execution.piece] + b";"
            self.agent.call(lambda: self.agent.core.output(self.lane, STDOUT, data, self.world.now))
        execution.piece += 1
        if execution.piece < PIECES:
            self._work(execution.seconds / PIECES)
        else:
            self.end("exited", int(execution.number <= execution.failures))

    def end(self, state, code):
        execution, self.execution = self.execution, None
        self._generation += 1
        execution.state = state
        self.agent.call(lambda: self.agent.core.ended(self.lane, self.world.now, EXITED, code, execution.seconds))
        self._next()

    def pause(self, paused):
        pass

    def release(self):
        assert self.execution is None and not self.tickets
        self.agent.keepers.remove(self)


class Agent(Process):
    """One agent process. It is also its core's workshop."""

    def __init__(self, host, boot):
        super().__init__(host.world)
        self.host, self.referee = host, host.referee
        self.facts = m.Facts(host.name, boot, host.slots)
        self.capacity = Capacity(host.slots, 0, {}, [])
        self.core = AgentCore(self.capacity, self, lambda: f"{boot}.{self.world.now}")
        self.keepers = []
        self.ends = []
        self.stopping = False
        self.later(self.world.random.random(), self._beat)

    def prepare(self, attempt):
        if self.world.random.random() < 0.9:
            return True
        self.later(self.world.random.uniform(0, 0.5), self.core.prepared, attempt)
        return False

    def runner(self, lane):
        self.keepers.append(Keeper(self, lane))
        return self.keepers[-1]

    def resumed(self, session):
        pass

    closed = resumed

    def received(self, session, message):
        pass

    def accept(self, end):
        end.session = None
        end.close = lambda: end.hang_up()
        end.received = lambda message: self._received(end, message)
        end.lost = lambda how: self._lost(end, how)
        self.ends.append(end)

    def _current(self, end):
        session = end.session
        return session if session and session.peer is end and session in self.core.sessions.values() else None

    def _received(self, end, message):
        if type(message) is m.Engage:
            end.session = self.core.engage(end, message, self.world.now)
            if self.stopping:
                self.core.end(end.session)
        elif session := self._current(end):
            self.core.received(session, message, self.world.now)

    def _lost(self, end, how):
        if session := self._current(end):
            self.core.unlinked(session, how != "dropped", self.world.now)

    def _beat(self):
        self.ends = [end for end in self.ends if not end.closed]
        for end in self.ends:
            if session := self._current(end):
                end.send([self.core.beat(session, self.world.now)], ahead=True)
        self.later(1.0, self._beat)

    def flush(self):
        self.core.flush(self.world.now)
        if self.stopping and not self.core.sessions:
            self.die(proof=False)
        return self.core.wake_at

    def stop(self):
        self.stopping = True
        for session in self.core.sessions.values():
            self.core.end(session)
        self.world.later(3.0, self.die, True)

    def die(self, proof):
        if self.alive:
            self.alive = self.stalled = False
            self.world.later(self.world.random.uniform(0, 0.05), self._sweep, proof)

    def _sweep(self, proof):
        for keeper in self.keepers:
            if keeper.execution is not None:
                keeper.end("killed", -9)
        for end in self.ends:
            end.hang_up("last word" if proof else "closed")
