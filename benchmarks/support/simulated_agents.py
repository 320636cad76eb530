"""Agents that join a controller and only pretend to run `sleep SECONDS`: python -m ... PORT COUNT SLOTS"""

import os
import random
import resource
import sys
from collections import deque

from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.tasks import EXITED, Command
from jobmesh.protocols.net import credentials, tls
from jobmesh.protocols.net.addresses import Address, home
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Alarm, private_reactor


class SimulatedAgent:
    def __init__(self, reactor, name, slots):
        self.reactor, self.free = reactor, slots
        self.link = Link(reactor, "agent", m.Facts(name, name, slots), lambda *_: self, dialling=True)
        self.link.silence_limit = None  # so that a late beat is measured, and not mended
        self.waiting, self.started, self.ended, self.returned = deque(), [], [], None
        self.echoed, self.reports = None, 0
        self.alarm = Alarm(reactor, self.flush)

    def received(self, messages):
        for message in messages:
            if isinstance(message, m.Engage):
                self.link.send([m.Inventory("session", self.reactor.seconds(), [], [])])
            elif isinstance(message, m.Resume | m.Echo):
                self.echoed = message.stamp
            elif isinstance(message, m.Assign):
                self.waiting += [((message.job, task, attempt), payload) for task, attempt, payload, _ in message.tasks]
            elif isinstance(message, m.Recall):
                wanted = set(message.tasks)
                self.returned = [key for key, _ in self.waiting if key[:2] in wanted]
                self.waiting = deque(entry for entry in self.waiting if entry[0][:2] not in wanted)
        if self.waiting or self.returned is not None:
            self.alarm.soon()

    def flush(self):
        while self.free and self.waiting:
            key, payload = self.waiting.popleft()
            if seconds := float(Command.unpack(payload).line[1]) * random.uniform(0.5, 1.5):
                self.free -= 1
                self.started.append(key)
                self.reactor.callLater(seconds, self.end, key, seconds)
            else:
                self.ended.append((*key, EXITED, 0, 0.001, 0.0, 0, "", b""))
        self.reports += 1
        self.link.send([m.Report(self.reports, self.started, self.ended, self.returned)])
        self.started, self.ended, self.returned = [], [], None

    def end(self, key, seconds):
        self.free += 1
        self.ended.append((*key, EXITED, 0, seconds, 0.0, 0, "", b""))
        self.alarm.soon()

    def heartbeat(self):
        return None if self.echoed is None else m.Beat(self.reactor.seconds(), self.echoed, 0.0)

    def lost(self, link):
        pass


if __name__ == "__main__":
    port, count, slots = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    reactor = private_reactor()
    dialler = tls.Dialler(reactor, credentials.load(os.path.join(home(), "agent.pem"), "agent"))
    for number in range(count):
        agent = SimulatedAgent(reactor, f"node{number}", slots)
        reactor.callLater(number * 0.005, dialler.dial, Address("127.0.0.1", port), "client", agent.link)
    reactor.run()
