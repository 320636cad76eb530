"""One seed: a mesh, some jobs, a storm of faults, and then calm, in which the queue must drain.

python -m tests.simulation.scenario 10000     # that many seeds
"""

import sys

from jobmesh.controller.database import Database
from jobmesh.protocols import orders as o
from jobmesh.protocols.codec import pack
from jobmesh.protocols.tasks import JobSpec, Profile
from tests.simulation.node import Agent
from tests.simulation.referee import Referee
from tests.simulation.standing import Controller
from tests.simulation.world import Path, World

DRAIN_SECONDS = 3000


class Host:
    def __init__(self, mesh, name):
        self.mesh, self.world, self.referee, self.name = mesh, mesh.world, mesh.referee, name
        self.slots = self.world.random.randint(2, 3)
        self.on_pipe = self.world.random.random() < 0.2  # its link is never dropped for silence
        self.up, self.down = Path(), Path()
        self.boots = 0
        self.outages = []
        self.boot()

    def boot(self):
        self.boots += 1
        self.agent = Agent(self, f"{self.name}{self.boots}")

    def disturbed(self, seconds):
        """A fault lasts until the link has been dialled and reconciled again."""
        start, end = self.world.now, max(self.world.now + seconds, self.mesh.controller.thaws_at) + 2.2
        if self.outages and self.outages[-1][1] + 1.0 >= start:
            start, end = self.outages[-1][0], max(end, self.outages.pop()[1])
        self.outages.append((start, end))

    def longest_silence(self, since):
        now = self.world.now
        return max((min(end, now) - start for start, end in self.outages if end >= since), default=0.0)


class Mesh:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.random = world.random
        self.referee = Referee(world)
        world.after_event = self.referee.check
        self.database = Database(":memory:", durable=False)
        self.position = 0
        self.standing = self.random.random() < 0.7
        self.hosts = [Host(self, name) for name in "abc"[: self.random.choice([1, 2, 2, 3, 3])]]
        self.controller = Controller(self)
        self.storm = self.random.choice([10, 25, 60])
        self.jobs = range(1, self.random.randint(1, 3) + 1)
        for id in self.jobs:
            world.later(self.random.uniform(0, self.storm / 2), self._submit, id, self._make_job(id))
        faults = [self._cut, self._cut_at_message, self._partition, self._delay, self._stall_agent, self._end_agent]
        faults += [self._stall_controller, self._cancel, self._withdraw, self._drain]
        faults += [self._crash_controller] * self.standing
        chosen = self.random.sample(faults, self.random.randint(1, len(faults)))
        for _ in range(self.random.randint(1, 14)):
            world.at(self.random.uniform(0, self.storm), self.random.choice(chosen), self.random.choice(self.hosts))

    def _make_job(self, id):
        choose = self.random.choice
        profiles = [
            Profile(
                cpus=choose([1, 1, 1, 2]),
                retries=choose([0, 0, 2]),
                requeue=choose([True, True, True, False]),
                nodes=choose([(), (), (), (), (choose(self.hosts).name,)]),
                counters=choose([(), (), (), (), (("licence", 1, 2),)]),
            )
            for _ in range(2)
        ]
        steps = [o.Open(JobSpec(limit=choose([0, 0, 0, 3]))), *(o.Define(*entry) for entry in enumerate(profiles))]
        usual = choose([0.003, 0.003, 0.3, 3.0])

        def payload():
            seconds = usual * self.random.uniform(0.5, 1.5) if self.random.random() < 0.9 else choose([2.0, 12.0, 90.0])
            return pack((seconds, choose([0] * 9 + [1]), self.random.random() < 0.5))

        count = self.random.randint(1, 40 if usual < 1 else 10)
        if self.random.random() < 0.25:
            rows = [(number, 0, b"", (), ()) for number in range(1, count + 1)]
            steps.append(o.AddArray([(1, count + 1, 1)], 0, pack((usual, 0, True))))
        else:
            rows = [
                (n, int(self.random.random() < 0.2), payload(), (), choose([()] * 9 + [(n - 1,)[: n - 1]]))
                for n in range(1, count + 1)
            ]
            steps.append(o.Add(rows))
        self.referee.tasks.update({(id, row[0]): (profiles[row[1]], row[4]) for row in rows})
        return [*steps, o.Seal()]

    def _submit(self, id, steps):
        if self.database.job_row(id) is None:
            self.controller.call(self.controller.submit, id, steps)
            self.world.later(1.0, self._submit, id, steps)

    def _outage(self):
        return self.random.choice([0.1, 1.0, 3.0, 5.5, 6.5, 8.0, 12.0, 30.0]) * self.random.uniform(0.9, 1.1)

    def _cut(self, host):
        if end := self.controller.ends.get(host):
            host.disturbed(0)
            end.cut()

    def _cut_at_message(self, host):
        if end := self.controller.ends.get(host):
            end = self.random.choice([end, end.other])
            end.cut_after, cut = self.random.randint(0, 12), end.cut
            end.cut = lambda: (host.disturbed(0), cut())

    def _partition(self, host):
        seconds = self._outage()
        host.disturbed(seconds)
        for path in self.random.choice([[host.up], [host.down], [host.up, host.down]]):
            path.blocked = True
            self.world.later(seconds, path.unblock)

    def _delay(self, host):
        path, seconds = self.random.choice([host.up, host.down]), self._outage()
        path.delay = self.random.choice([0.05, 0.3, 2.5])
        if path.delay > 0.1:
            host.disturbed(seconds + 4 * path.delay)
        self.world.later(seconds, setattr, path, "delay", 0.002)

    def _stall(self, process, hosts):
        if process.alive and not process.stalled:
            seconds, process.stalled = self._outage(), True
            process.thaws_at = self.world.now + seconds
            for host in hosts:
                host.disturbed(seconds)
            self.world.later(seconds, process.thaw)

    def _stall_agent(self, host):
        self._stall(host.agent, [host])

    def _stall_controller(self, host):
        # Nobody is to blame for this silence, so it excuses nothing unless another fault meets it.
        self._stall(self.controller, [h for h in self.hosts if h.outages and h.outages[-1][1] >= self.world.now])

    def _end_agent(self, host):
        agent = host.agent
        if agent.alive and not agent.stopping:
            how = self.random.choice(["killed", "killed", "crashed", "stopped"])
            agent.call(agent.stop) if how == "stopped" and not agent.stalled else agent.die(proof=how == "killed")
            self.world.later(self._outage(), host.boot)

    def _crash_controller(self, host):
        if self.controller.alive:
            self.controller.crash()
            self.world.later(self._outage(), lambda: setattr(self, "controller", Controller(self)))

    def _with_some_job(self, act):
        def choose():
            if jobs := list(self.controller.scheduler.jobs.values()):
                job = self.random.choice(jobs)
                act(job, self.random.sample(range(1, job.total + 1), min(job.total, 4)))

        self.controller.call(choose)

    def _cancel(self, host):
        def cancel(job, numbers):
            whole = self.random.random() < 0.2
            self.referee.cancelled |= {job.id} if whole else {(job.id, number) for number in numbers}
            self.controller.scheduler.cancel(job, None if whole else numbers, 2.0, "it was cancelled" * whole)

        self._with_some_job(cancel)

    def _withdraw(self, host):
        def withdraw(job, numbers):
            ledger = self.controller.ledger

            def confirmed(key):
                assert not self.referee.executions[key], f"{key} was withdrawn after it had run"
                self.referee.withdrawn.add(key)

            self.referee.cancelled |= {(job.id, number) for number in numbers}
            self.controller.scheduler.withdraw(
                job, numbers, lambda number, yes: yes and ledger.after_commit(lambda: confirmed((job.id, number)))
            )

        self._with_some_job(withdraw)

    def _drain(self, host):
        controller = self.controller
        controller.call(controller.roster.drain, host.name, True)
        controller.later(self._outage(), controller.roster.drain, host.name, False)

    def _is_drained(self):
        return len(self.referee.finished) == len(self.jobs)

    def _is_clean(self):
        agents = [host.agent for host in self.hosts]
        return not self.referee.live and all(
            agent.alive
            and agent.capacity.free_cpus == agent.capacity.slots
            and not any(session.attempts for session in agent.core.sessions.values())
            for agent in agents
        )

    def run(self):
        self.world.run(self.storm)
        self.world.run(self.storm + DRAIN_SECONDS, self._is_drained)
        waiting = [key for key in self.referee.tasks if key not in self.referee.results]
        assert self._is_drained(), f"the queue did not drain: {waiting}"
        self.world.run(self.world.now + 120, self._is_clean)
        assert self._is_clean(), "an agent still holds something"
        assert not any(node.tasks or node.used_cpus or node.running for node in self.controller.scheduler.nodes)
        rows = self.database.sql.execute("SELECT job, task FROM attempts WHERE final").fetchall()
        assert sorted(rows) == sorted(self.referee.results), "the journal and the feeds differ"


def simulate(seed):
    try:
        Mesh(seed).run()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    for seed in seeds:
        simulate(seed)
    print(f"{len(seeds)} seeds passed")
