"""Plays the controller's part towards the core, on behalf of one client."""

import os
from collections.abc import Callable
from typing import Any

from jobmesh.agent.daemon import Agent
from jobmesh.agent.pb.process import Process
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import Command, Profile
from jobmesh.protocols.net.reactors import Alarm


class ClientSession:
    """The core's `Peer`. It answers in a later turn of the reactor, since the core is not re-entrant."""

    def __init__(self, agent: Agent, hang_up: Callable[[], object]) -> None:
        self._agent, self._hang_up = agent, hang_up
        self._processes: dict[int, dict[int, Process]] = {}  # that have not ended, by job and task
        self._jobs: dict[Profile, int] = {}  # Commands that are alike share a job, and so what the agent prepares.
        self._profiles: dict[int, Profile] = {}
        self._talking: set[Process] = set()  # whose observers may be behind
        self._spawned = self._report = self._stored = 0
        self._doomed: list[m.Key] = []
        self._inbox: list[Message] = []
        self._reader = Alarm(agent.reactor, self._read_inbox)
        self._over = False
        now, facts = agent.act(), agent.facts
        engage = m.Engage(f"pb-{os.urandom(8).hex()}", False, facts.name, facts.slots, 0, "agent")
        self._session = agent.core.engage(self, engage, now)
        self.order(m.Resume((), now, m.HOLD_SECONDS))
        if agent.stopping:
            agent.core.end(self._session)

    def order(self, message: Message) -> None:
        if isinstance(message, m.Stop):
            # Each `Stop` costs the core a walk of the queue, so those that arrive together are made one.
            self._doomed += message.tasks
        elif not self._over:
            self._agent.core.received(self._session, message, self._agent.act())

    def kill_doomed(self) -> None:
        """Call it before the turn ends, when the core could start them."""
        doomed, self._doomed = self._doomed, []
        if doomed and not self._over:
            self._agent.core.received(self._session, m.Stop(doomed, 0), self._agent.act())

    def renew(self) -> None:
        """Its commands can move nowhere, so the lease need never suspend them."""
        self.order(m.Echo(self._agent.reactor.seconds(), m.HOLD_SECONDS))

    def oldest_age(self) -> float:
        now = self._agent.reactor.seconds()
        starts = [attempt.started for lane in self._session.lanes for attempt in lane.attempts]
        return max((now - start for start in starts if start is not None), default=0.0)

    def spawn(self, command: Command, profile: Profile, observer: Any) -> Process:
        task = self._spawned = self._spawned + 1
        job = self._jobs.setdefault(profile, task)
        if job == task:
            self._processes[job], self._profiles[job] = {}, profile
            self.order(m.Prepare(job, 0, profile))
        process = self._processes[job][task] = Process((job, task), self._session.name, self.order, observer)
        process.on_progress = self._reader.soon
        self.order(m.Assign(job, 0, False, [(task, 1, command.pack(), ())]))
        return process

    def end(self) -> None:
        """Kills all of the client's processes."""
        if not self._over:
            self._over = True
            self._agent.core.unlinked(self._session, True, self._agent.act())
            self._agent.core.end(self._session)

    def send(self, messages: list[Message]) -> None:
        self._inbox += messages
        self._reader.soon()

    def close(self) -> None:
        self._over = True
        self._hang_up()

    def _read_inbox(self) -> None:
        messages, self._inbox = self._inbox, []
        if self._over:
            return
        for message in messages:
            if isinstance(message, m.Output):
                self._talking.add(process := self._processes[message.job][message.task])
                process.received(message.stream, message.data)
            elif isinstance(message, m.Consumed):
                self._processes[message.job][message.task].consumed()
            elif isinstance(message, m.Report):
                self._settle(message)
        self.kill_doomed()
        # Until the core hears that output is stored, it holds up whichever process writes too much.
        self._talking = {process for process in self._talking if process.observer_is_behind}
        if self._stored < self._report and not self._talking:
            self._stored = self._report
            self.order(m.Stored(self._stored))

    def _settle(self, report: m.Report) -> None:
        self._report = report.number
        for job, task, _ in report.started:
            self._processes[job][task].started()
        for job, task, _, outcome, code, _, _, _, reason, _ in report.ended:
            self._processes[job].pop(task).ended(outcome, code, reason)
            if not self._processes[job]:
                del self._processes[job], self._jobs[self._profiles.pop(job)]
                self.order(m.Release(job, None))
