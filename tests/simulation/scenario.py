"""One seed: a mesh, some jobs, a storm of faults, and then calm, in which the queue must drain.

python -m tests.simulation.scenario 10000     # that many seeds
"""

import os
import sys
import tempfile
import time

from tests.simulation.controllers import EmbeddedSite, StandingSite
from tests.simulation.faults import FAULTS, throttle
from tests.simulation.hosts import Host
from tests.simulation.referee import Referee
from tests.simulation.stand_ins import standing_in
from tests.simulation.workload import Job
from tests.simulation.world import World

DRAIN_SECONDS = 1500
CLEAN_SECONDS = 60
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Mesh:
    def __init__(self, world, folder):
        self.world, self.referee, random = world, Referee(world), world.random
        self.hosts = [Host(world, self.referee, name) for name in "abc"[: random.choice([1, 2, 2, 2, 3])]]
        kinds = random.choice(["s", "s", "s", "s", "s", "e", "e", "se", "se", "ee"])
        self.sites = [
            StandingSite(world, self.referee, self.hosts, folder)
            if kind == "s"
            else EmbeddedSite(world, self.referee, self.hosts)
            for kind in kinds
        ]
        if (site := self.sites[0]).is_standing:
            site.local_host = random.choice([None, None, self.hosts[0]])
            for host in self.hosts:
                host.joins = site if host is not site.local_host and random.random() < 0.3 else None
        self.storm = random.choice([4, 10, 20]) if random.random() < 0.97 else 150
        self.starts_slow = random.random() < 0.06
        for host in self.hosts if self.starts_slow else ():
            throttle(self.sites[0], host)
        self._plan_jobs()
        chosen = random.sample(FAULTS, random.randint(1, 10))
        for _ in range(random.randint(1, 14)):
            self._plan_fault(random.choice(chosen))

    def _plan_fault(self, fault):
        """Left to chance alone, few faults would meet a job's short tasks, or the node of a long one."""
        world, random = self.world, self.world.random

        def strike_soon(execution):
            if world.now < self.storm:
                when = min(self.storm, world.now + random.uniform(0, 2))
                world.at(when, fault, execution.task.job.site, execution.host)

        if random.random() < 0.35:
            self.referee.on_long_start.append(strike_soon)
        else:
            early = random.choice(self.referee.jobs).submitted_at + random.choice([0.02, 0.3]) * random.random()
            when = random.choice([early, random.uniform(0.5, self.storm)])
            world.at(when, fault, random.choice(self.sites), random.choice(self.hosts))

    def _plan_jobs(self):
        random = self.world.random
        for index in range(random.randint(1, 4)):
            site = random.choice(self.sites)
            is_bulky = random.random() < (0.6 if self.starts_slow else 0.05)
            job = Job(index, site, random, is_long=self.storm > 100, is_bulky=is_bulky)
            if site.jobs and random.random() < 0.25:
                job.wait_for(random.choice(site.jobs))
            job.submitted_at = random.choice([0.1, 0.5, random.uniform(0.1, min(10, self.storm / 2))])
            site.jobs.append(job)
            self.referee.jobs.append(job)
            self.world.at(job.submitted_at, lambda job=job: job.site.client_process.call(job.submit))

    def _run_until(self, condition, seconds):
        deadline = self.world.now + seconds
        while not condition() and self.world.now < deadline:
            self.world.run(self.world.now + 1.0)
            self.referee.check_delays()

    def _unfinished(self):
        return [job for site in self.sites if not site.is_dead for job in site.unfinished()]

    def _leftovers(self):
        for host in self.hosts:
            agent = host.agent
            if agent.is_ending or agent.runtime.keepers or agent.runtime.blobs:
                yield f"{host.name} is down, or has keepers or blobs"
            if any(session.attempts or session.families for session in agent.core.sessions.values()):
                yield f"{host.name} holds attempts or profiles"
            if len(agent.core.sessions) != sum(not site.is_dead for site in self.sites):
                yield f"{host.name} has {len(agent.core.sessions)} sessions"
        for site in self.sites:
            nodes = sorted((node.name, node.up and not node.draining) for node in site.controller.core.nodes)
            if not site.is_dead and nodes != [(host.name, True) for host in self.hosts]:
                yield f"a controller has the nodes {nodes}"

    def run(self):
        for host in self.hosts:
            host.boot()
        for site in self.sites:
            site.start()
        self._run_until(lambda: False, self.storm + 1)
        self._run_until(lambda: not self._unfinished(), DRAIN_SECONDS)
        assert not self._unfinished(), f"the queue did not drain: {self._unfinished()}"
        self._run_until(lambda: not any(self._leftovers()), CLEAN_SECONDS)
        assert not any(self._leftovers()), next(self._leftovers())
        for site in self.sites:
            site.check_journal()


def simulate(seed):
    """Returns a number that differs between any two runs that went differently."""
    world = World(seed)
    with tempfile.TemporaryDirectory(prefix="jobmesh-simulation-", dir=IN_MEMORY) as folder, standing_in(world):
        mesh = Mesh(world, folder)
        try:
            mesh.run()
            return world.random.random()
        except Exception as error:
            raise AssertionError(f"seed {seed} at {world.now:.3f} s: {error!r}") from error
        finally:
            for site in mesh.sites:
                site.crash()


if __name__ == "__main__":
    seeds, began = range(*map(int, sys.argv[1:])), time.process_time()
    for seed in seeds:
        simulate(seed)
    print(f"{len(seeds)} seeds passed, {len(seeds) / (time.process_time() - began):.1f} for each second of CPU")
