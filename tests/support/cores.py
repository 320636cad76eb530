"""The controller's core alone. A test speaks for its nodes, and sets its clock."""

from jobmesh.controller.core import ControllerCore
from jobmesh.controller.store import Transient
from jobmesh.protocols import messages as m
from jobmesh.protocols import orders as o
from jobmesh.protocols.tasks import EXITED, JobSpec, Profile

MEMORY = 2**30


class Mesh:
    def __init__(self):
        self.core = ControllerCore(Transient(), lambda job, text: None, "c", standing=True)
        self.scheduler, self.roster = self.core.scheduler, self.core.roster
        self.now = 0.0
        self.jobs = []
        self.order = []  # the job of each task that was assigned

    def send(self, message):
        if type(message) is m.Assign:
            self.order += [message.job] * len(message.tasks)

    def flush(self):
        self.core.flush(self.now)

    def join(self, name="a", slots=2):
        node = self.roster.greeted(self, m.Facts(name, name, slots, MEMORY), None, self.now)
        self.roster.received(node, m.Holding("s", self.now, [], []), self.now)
        return node

    def submit(self, spec=None, tasks=1, sealed=True, **profile):
        job = self.scheduler.open(len(self.jobs) + 1, "", spec or JobSpec())
        self.jobs.append(job)
        self.scheduler.apply(job, o.Define(0, Profile(**profile)))
        self.scheduler.apply(job, o.Add([(number, 0, b"", (), ()) for number in range(tasks)]))
        if sealed:
            self.scheduler.apply(job, o.Seal())
        self.flush()
        return job

    def report(self, node, started=(), ended=(), returned=None):
        self.roster.received(node, m.Report(1, started, ended, returned), self.now)
        self.flush()

    def end_one(self, node, code=0, seconds=1.0):
        """Ends the task that the node has had longest."""
        key, task = next(iter(node.tasks.items()))
        self.report(node, ended=[(*key, task.attempt, EXITED, code, seconds, 0.0, 0, "", b"")])

    def answer_recall(self, node):
        self.report(node, returned=[(task.family.job.id, task.number, task.attempt) for task in node.recalling])

    def drain(self, *nodes, code=0):
        self.flush()
        while busy := [node for node in nodes if node.tasks]:
            for node in busy:
                self.end_one(node, code)
        assert not self.scheduler.jobs
