"""The agent's core alone. A test speaks for its controllers and its runners, and sets its clock."""

import math
from collections import deque

from jobmesh.agent.core.capacity import Capacity
from jobmesh.agent.core.core import AgentCore
from jobmesh.agent.core.model import AttemptEnd
from jobmesh.protocols.files.background_spool import BackgroundSpool
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import EXITED, STDOUT, Profile


class Runner:
    """It starts each attempt as soon as the one before it has ended."""

    def __init__(self, node, lane):
        self.node, self.lane = node, lane
        self.attempts, self.stops, self.signals, self.input = [], [], [], []
        self.until, self.paused = None, False
        self.start, self.stop, self.write = self.attempts.extend, self.stops.append, self.input.append

    def take_back(self):
        count = len(self.attempts[1:])
        del self.attempts[1:]
        return count

    def signal(self, *arguments):
        self.signals.append(arguments)

    def lease(self, until):
        self.until = until

    def pause(self, paused):
        self.paused = paused

    def release(self):
        self.node.runners.remove(self)

    def print(self, data, stream=STDOUT):
        self.node.supervisor.output(self.lane, stream, data, self.node.now)
        self.node.flush()

    def end(self, code=0, seconds=1.0, flush=True, value=b"", spent=False, **more):
        del self.attempts[0]
        self.node.supervisor.ended(self.lane, self.node.now, AttemptEnd(EXITED, code, seconds, **more), value, spent)
        if flush:
            self.node.flush()


class Controller:
    def __init__(self, node, name="c", standing=False, slots=None, reach="agent", patience=7.0):
        self.node, self.patience = node, patience
        self.sent, self.closed = [], False
        self.send = self.sent.extend
        self._engage = m.Engage(name, standing, "a", slots or node.slots, 0, reach)
        self.engage()
        self.resume()

    def close(self):
        self.closed = True

    def engage(self):
        self.session = self.node.core.engage(self, self._engage, self.node.now)
        self.node.flush()

    def resume(self):
        self.tell(m.Resume([(*key, ()) for key in self.session.attempts], self.node.now, self.patience))

    def echo(self):
        self.tell(m.Echo(self.node.now, self.patience))

    def unlink(self, closed=True):
        self.node.core.unlinked(self.session, closed, self.node.now)
        self.node.flush()

    def tell(self, message):
        self.node.core.received(self.session, message, self.node.now)
        self.node.flush()

    def assign(self, tasks=1, job=1, first=0, attempt=1, blobs=(), queueable=True, **profile):
        self.tell(m.Prepare(job, 0, Profile(**profile)))
        self.tell(m.Assign(job, 0, queueable, [(first + n, attempt, b"payload", blobs) for n in range(tasks)]))

    def all(self, kind):
        return [message for message in self.sent if type(message) is kind]

    @property
    def endings(self):
        """Each task's number, outcome and code."""
        return [(row[1], row[3], row[4]) for report in self.all(m.Report) for row in report.ended]

    @property
    def starts(self):
        return [key[1] for report in self.all(m.Report) for key in report.started]


class Node:
    """It is also the runtime, which has yet to fetch any blob, and its disk."""

    def __init__(self, slots=1, gpus=(), descriptors=math.inf):
        self.now = 100.0
        self.slots = slots
        self.runners, self.told, self.resumptions, self.complaints = [], [], [], []
        self.resumed = self.resumptions.append
        self.flush_requests = 0
        self.is_quick_to_clean_up = True
        self.disk_work, self.is_disk_stalled = deque(), False
        resources = {"gpus": len(gpus), "tapes": 1}
        capacity = Capacity(slots, 8, resources, gpus, descriptors, lambda _, lanes: self.complaints.append(lanes))
        self.core = AgentCore(capacity, lambda supervisor: self, lambda: f"token {self.now}", self._request_flush)
        self.supervisor = self.core.supervisor

    def _request_flush(self):
        self.flush_requests += 1

    def prepare(self, attempt):
        return not attempt.blobs

    def spool(self, attempt):
        return BackgroundSpool(self, "a", lambda: self.supervisor.spool_changed(attempt, self.now))

    def do(self, work):
        self.disk_work.append(work)

    def run(self, work, then):
        self.do(lambda: then(work()))

    def runner(self, lane):
        self.runners.append(Runner(self, lane))
        return self.runners[-1]

    def clean_up(self, session, later):
        self.finish_cleaning_up = later
        return self.is_quick_to_clean_up

    def received(self, session, message):
        self.told.append(message)

    def flush(self):
        self.core.flush(self.now)
        while self.disk_work and not self.is_disk_stalled:
            self.disk_work.popleft()()
            self.core.flush(self.now)
        self.core.validate()

    def wait(self, seconds):
        """The core is called only when it has asked to be."""
        end = self.now + seconds
        while self.supervisor.wake_at <= end:
            self.now = self.supervisor.wake_at
            self.flush()
            assert self.supervisor.wake_at > self.now
        self.now = end

    @property
    def queues(self):
        return [[attempt.task for attempt in runner.attempts] for runner in self.runners]


def running(tasks=1, slots=1, standing=False, reach="agent", **profile):
    node = Node(slots)
    controller = Controller(node, standing=standing, reach=reach)
    controller.assign(tasks, **profile)
    return node, controller, node.runners[0]
