"""The real controller core and the real journal tables, with commits that take time and can be lost."""

from jobmesh.controller.core import ControllerCore
from jobmesh.controller.model import Source
from jobmesh.controller.records import Records, step_statements
from jobmesh.controller.restore import restore
from jobmesh.protocols.codec import from_row, pack, to_row, unpack
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.tasks import JobSpec
from tests.simulation.world import End, Process


class Ledger(Records):
    def __init__(self, controller):
        super().__init__()
        self.controller, self.world = controller, controller.world
        self.events, self.callbacks = [], []
        self.busy = False

    def wall_time(self):
        return self.world.now + 1e9

    def after_commit(self, callback):
        self.callbacks.append(callback)

    def publish(self, job, event):
        self.controller.mesh.position += 1
        self.index(job, event, self.controller.mesh.position, 1)
        self.events.append(from_row(unpack(pack(to_row(event)))))

    def commit(self):
        if not self.busy and (self.pending or self.events or self.callbacks):
            group = self.take(self.wall_time()), self.events, self.callbacks
            self.events, self.callbacks, self.busy = [], [], True
            self.controller.later(self.world.random.choice([0.001, 0.001, 0.02]), self._write, *group)

    def _write(self, statements, events, callbacks):
        self.controller.mesh.database.commit(statements)
        for event in events:
            self.controller.mesh.referee.published(event)
        self.controller.later(0.0005, self._committed, callbacks)

    def _committed(self, callbacks):
        self.busy = False
        for callback in callbacks:
            callback()


class Peer:
    def __init__(self, controller, end):
        self.controller, self.end, self.drop = controller, end, end.drop

    def send(self, message):
        data = from_row(unpack(pack(to_row(message))))
        self.controller.ledger.after_commit(lambda: self.end.send([data]))

    def send_ahead(self, message):
        self.end.send([message], ahead=True)


class Controller(Process):
    def __init__(self, mesh):
        super().__init__(mesh.world)
        self.mesh = mesh
        self.ledger = Ledger(self)
        self.core = ControllerCore(self.ledger, lambda job, text: None, "controller", standing=mesh.standing)
        self.scheduler, self.roster = self.core.scheduler, self.core.roster
        self.ends, self.submitted = {}, set()
        for host in mesh.hosts:
            self.roster.sources[host.name] = Source(host.name, "agent")
            self.later(self.world.random.uniform(0, 0.2), self._dial, host)
        restore(self.core, mesh.database.nodes(), mesh.database.unfinished_jobs(), self.world.now)
        self.later(1.0, self._pulse)

    def flush(self):
        self.core.flush(self.world.now)
        self.ledger.commit()
        return self.core.wake_at

    def submit(self, id, steps):
        """As the desk does it: stored first, and applied after."""
        if self.mesh.database.job_row(id) is None and id not in self.submitted:
            self.submitted.add(id)
            for number, step in enumerate(steps):
                self.ledger.statements += step_statements(id, f"token {id}", number, step, self.ledger.wall_time())
            self.ledger.after_commit(lambda: self._apply(id, steps))

    def _apply(self, id, steps):
        job = self.scheduler.open(id, f"token {id}", JobSpec(*steps[0].spec))
        for step in steps[1:]:
            self.scheduler.apply(job, step)

    def _dial(self, host):
        agent = host.agent
        if host.up.blocked or host.down.blocked or not agent.alive or agent.stalled or agent.stopping:
            self.later(self.world.random.uniform(0.05, 1.0), self._dial, host)
            return
        ours, theirs = End(self, host.down), End(agent, host.up)
        ours.other, theirs.other = theirs, ours
        ours.silent, peer = 0, Peer(self, ours)
        try:
            node = self.roster.greeted(peer, agent.facts, self.roster.sources[host.name], self.world.now)
        except JobmeshError:
            self.later(0.5, self._dial, host)
            return

        def received(message):
            ours.silent = 0
            if node.peer is peer:
                self.roster.received(node, message, self.world.now)

        def lost(how):
            del self.ends[host]
            if node.peer is peer:
                self.roster.unlinked(node, how, how == "last word", self.world.now)
            self.later(self.world.random.choice([0, 0.05, 1.0]), self._dial, host)

        ours.received, ours.lost = received, lost
        self.ends[host] = ours
        agent.accept(theirs)

    def _pulse(self):
        for host, end in list(self.ends.items()):
            end.silent += 1
            if end.silent > 4 and not host.on_pipe:
                end.drop()
        self.later(1.0, self._pulse)

    def crash(self):
        self.alive = self.stalled = False
        for end in self.ends.values():
            end.hang_up()
