"""The controller's core alone. A test speaks for its nodes, and sets its clock."""

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import NodeSource
from jobmesh.controller.settings import MAX_NODES
from jobmesh.controller.storage.store import TransientStore
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.tasks import EXITED, JobSpec, Profile

MEMORY = 2**30
EPOCH = 1e9


def key_of(task):
    return task.family.job.id, task.number, task.attempt


class Recorder(TransientStore):
    def __init__(self, mesh):
        super().__init__()
        self._mesh = mesh
        self.events = []
        self.charges = []  # of each attempt that has ended
        self.changed_nodes, self.removed_nodes, self.changed_jobs = [], [], []
        self.stop_requests = []
        self.uncommitted = None  # a list, while commits are to wait

    def publish(self, job, event):
        self.events.append(event)

    def ended(self, task, result, charge, final):
        self.charges.append(charge)

    def assigned(self, task):
        self.stop_requests += [task.stop_request] if task.stop_request else []

    def job_changed(self, job):
        self.changed_jobs.append((job.id, job.held, job.first_start))

    def node_changed(self, node):
        self.changed_nodes.append(node)

    def node_removed(self, node):
        self.removed_nodes.append(node)

    def after_commit(self, callback):
        callback() if self.uncommitted is None else self.uncommitted.append(callback)

    def wall_time(self):
        return EPOCH + self._mesh.now


class Peer:
    def __init__(self, mesh):
        self._mesh = mesh
        self.sent = []
        self.dropped = ""
        self.echoed = -1.0

    def send(self, message):
        self.sent.append(message)
        if type(message) is m.Assign:
            self._mesh.order += [message.job] * len(message.tasks)
        elif type(message) in (m.Echo, m.Resume):
            self.echoed = message.stamp

    send_ahead = send

    def drop(self, reason):
        self.dropped = reason

    def take(self, kind):
        """The messages of that kind since the last call."""
        taken = [message for message in self.sent if type(message) is kind]
        self.sent = [message for message in self.sent if type(message) is not kind]
        return taken


class Mesh:
    def __init__(self, standing=True, node_timeout=None, validating=True, max_nodes=MAX_NODES):
        self.now = 0.0
        self.jobs, self.notices = [], []
        self.order = []  # the job of each task that was assigned
        self.recorder = Recorder(self)
        self.finished = []
        self.flush_requested = False
        self.core = ControllerCore(
            self.recorder,
            self._notify,
            "c",
            request_flush=self._request_flush,
            on_finished=self.finished.append,
            standing=standing,
            max_nodes=max_nodes,
            node_timeout=node_timeout,
        )
        self.scheduler, self.registry = self.core._scheduler, self.core._registry
        self._validating = validating

    def _notify(self, job, text, cause=""):
        self.notices.append(text)

    def _request_flush(self):
        self.flush_requested = True

    def flush(self):
        self.flush_requested = False
        self.core.flush(self.now)
        if self._validating:
            self.core.validate()
            assert self.core.wake_at > self.now

    def wait(self, seconds, silent=()):
        """The other nodes beat every second."""
        end, next_beat = self.now + seconds, self.now + 1
        while (moment := min(next_beat, max(self.now, self.core.wake_at))) <= end:
            self.now = moment
            if moment == next_beat:
                next_beat += 1
                for node in self.core.nodes:
                    if node.up and node not in silent:
                        self.core.received(node, m.Beat(moment, node.peer.echoed, 0.0), moment)
            self.flush()
        self.now = end

    # Nodes.

    def list_source(self, host, reach="agent", **more):
        source = NodeSource(f"{reach}://{host}", reach, **more)
        self.core.add_source(source)
        return source

    def greet(self, name="a", slots=2, source=None, boot=None, **facts):
        facts = m.Facts(name, boot or name, slots, **{"memory": MEMORY, **facts})
        return self.core.greeted(Peer(self), facts, source, self.now)

    def join(self, *arguments, **facts):
        node = self.greet(*arguments, **facts)
        self.tell(node, m.Inventory("s", self.now, [], []))
        return node

    def rejoin(self, node, session="s", age=None, held=None):
        """It holds all that it was given, unless told otherwise."""
        self.core.greeted(Peer(self), node.facts, node.source, self.now)
        held = node.tasks.values() if held is None else held
        self.tell(node, m.Inventory(session, self.now, [(*key_of(task), age) for task in held], []))

    def unlink(self, node, dead=False):
        self.core.unlinked(node, "killed" if dead else "cut", dead)
        self.flush()

    def tell(self, node, message):
        self.core.received(node, message, self.now)
        self.flush()

    def report(self, node, started=(), ended=(), returned=None, number=1):
        self.tell(node, m.Report(number, started, ended, returned))

    def start(self, node, count=None):
        """The tasks that it has had longest."""
        self.report(node, started=[key_of(task) for task in node.tasks.values()][:count])

    def end(self, task, code=0, seconds=1.0, outcome=EXITED, reason=""):
        self.report(task.node, ended=[(*key_of(task), outcome, code, seconds, 0.0, 0, reason, b"")])

    def end_one(self, node, *arguments, **more):
        """The task that it has had longest."""
        self.end(next(iter(node.tasks.values())), *arguments, **more)

    def answer_recall(self, node):
        self.report(node, returned=[key_of(task) for task in node.recalls.asked if task not in node.running])

    def drain(self, *nodes, code=0):
        self.flush()
        while busy := [node for node in nodes if node.tasks]:
            for node in busy:
                self.end_one(node, code)
        assert not self.core.jobs

    # Jobs.

    def submit(self, spec=None, tasks=1, sealed=True, array=False, after=None, payload=b"", **profile):
        """`after` gives, by a task's number, those that it comes after."""
        job = self.core.open_job(len(self.jobs) + 1, "", spec or JobSpec())
        self.jobs.append(job)
        self.core.edit_job(job, c.Define(0, Profile(**profile)))
        rows = [(number, 0, payload, (), (after or {}).get(number, ())) for number in range(0 if array else tasks)]
        self.core.edit_job(job, c.AddArray([(0, tasks, 1)], 0, payload) if array else c.Add(rows))
        if sealed:
            self.core.edit_job(job, c.Seal())
        self.flush()
        return job

    def cancel(self, job, numbers=None, grace=2.0, reason=""):
        self.core.cancel(job, numbers, grace, reason)
        self.flush()

    def events(self, kind):
        return [event for event in self.recorder.events if type(event) is kind]

    def results(self, job):
        return [result for event in self.events(c.Ended) if event.job == job.id for result in event.results]


def running_task(node_timeout=None, listed=False, **profile):
    mesh = Mesh(node_timeout=node_timeout)
    node = mesh.join(source=mesh.list_source("a") if listed else None)
    job = mesh.submit(**profile)
    mesh.start(node)
    return mesh, node, job, job.tasks[0]
