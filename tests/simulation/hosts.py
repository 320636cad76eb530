"""A machine with the real agent on it, and what has befallen it."""

from jobmesh.agent.daemon import Agent
from jobmesh.protocols.messages.agent_messages import ProcessSnapshot
from jobmesh.protocols.net.redial import Redialler
from tests.simulation.keepers import KILLED
from tests.simulation.network import Path, dial
from tests.simulation.stand_ins import Inert
from tests.simulation.world import Process


class Host:
    def __init__(self, world, referee, name):
        self.world, self.referee, self.name = world, referee, name
        choose = world.random.choice
        self.slots, self.memory = choose([2, 2, 3, 4]), choose([4, 8])
        self.gpus = choose([[], [], ["0"], ["1", "3"]])
        self.groups = choose([(), ("big",)])
        self.joins = None  # the site that its agent dials, if that one does not dial it
        self.on_pipe = world.random.random() < 0.15  # Its link is never dropped for silence.
        self.up, self.down = Path(world), Path(world)
        self.outages = []  # when each began and ended
        self.backlogs = []  # likewise, of the times when beats may queue behind data
        self.throttles = []  # likewise, of the times when its link carried little
        self.slow_until = 0.0
        self.agents = []
        self._can_mark_processes = choose([True, False])

    @property
    def agent(self):
        return self.agents[-1]

    def boot(self):
        self.agents.append(AgentProcess(self))

    def snapshot_processes(self):
        living = [tag for tag, agent in enumerate(self.agents) if agent.alive or agent.has_executions]
        return (
            ProcessSnapshot(self.name, len(self.agents), self.world.now, living) if self._can_mark_processes else None
        )

    def listener(self):
        return self.agent if self.agent.alive and not self.agent.daemon.stopping else None

    def disturb(self, seconds):
        """An outage lasts until the link has been dialled and reconciled again. Those that touch are one."""
        start, end = self.world.now, self.world.now + seconds + (2.2 if seconds < 3 else 3.7)
        if self.outages and self.outages[-1][1] + 1.0 >= start:
            start, end = self.outages[-1][0], max(end, self.outages.pop()[1])
        self.outages.append((start, end))

    @property
    def calm_since(self):
        return max(self.outages[-1][1] if self.outages else 0.0, self.slow_until)


class AgentProcess(Process):
    def __init__(self, host):
        super().__init__(host.world)
        self.host = host
        self.world.process = self
        self.is_ending = False  # a fault has struck that will end it
        self.answered_beats = {}  # for each session, when it sent the last beat whose answer has reached it
        self.runtime = None  # It enters itself.
        self.daemon = Agent(self, Inert(), name=host.name, slots=host.slots, groups=host.groups)
        self.daemon.facts = self.daemon.facts._replace(pid=self.world.random.randrange(2**22))
        self.core = self.daemon.core
        host.referee.watch_agent(self)
        if host.joins:
            self._redialler = Redialler(self, lambda: self.daemon.new_link(dialling=True), self._join, lambda _: None)
            self.callLater(self.world.random.random(), self._redialler.dial)

    @property
    def is_gone(self):
        return not self.alive or self.daemon.stopping

    @property
    def has_executions(self):
        return any(keeper.execution for keeper in self.runtime.keepers)

    def _join(self, link):
        site = self.host.joins
        dial(self, link, self.host.up, self.host.down, site.listener, lambda: site.controller.new_link())

    def stop(self):
        if self.host.joins:
            self._redialler.stop()
        self.daemon.stop(lambda: self.die(last_word=True))

    def terminate_tasks(self):
        """As whatever stops a whole service does, a moment before the agent gets its own TERM."""
        for keeper in self.runtime.keepers:
            if keeper.execution is not None:
                keeper.end(KILLED, -15)

    def die(self, last_word):
        if self.alive:
            self.exit()
            self.world.later(self.world.random.uniform(0, 0.05), self._sweep, last_word)

    def _sweep(self, last_word):
        for keeper in self.runtime.keepers:
            if keeper.execution is not None:
                keeper.end(KILLED, -9)
        self.close_sockets(last_word)
