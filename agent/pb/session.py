"""Plays the controller's part towards the core, on behalf of one client."""

import os
from collections.abc import Callable

from twisted.spread import pb

from jobmesh.agent.daemon import Agent
from jobmesh.agent.jobs.node_job import disk_thread
from jobmesh.agent.pb.process import RemoteProcess
from jobmesh.protocols.heartbeats import HOLD_SECONDS
from jobmesh.protocols.messages import agent_messages as m
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import Command, Profile
from jobmesh.protocols.net.reactors import Alarm


class BrokerSession:
    """The core's `Peer`. It answers in a later turn of the reactor, since the core is not re-entrant."""

    def __init__(self, agent: Agent, hang_up: Callable[[], object]) -> None:
        self._agent, self._hang_up = agent, hang_up
        self._processes: dict[int, dict[int, RemoteProcess]] = {}  # that have not ended, by job and task
        self._jobs: dict[Profile, int] = {}  # Commands that are alike share a job, and so what the agent prepares.
        self._profiles: dict[int, Profile] = {}
        self._talking: set[RemoteProcess] = set()  # whose observers or disks may be behind
        self._spawned = self._report = self._stored = 0
        self._to_kill: list[m.Key] = []
        self._inbox: list[Message] = []
        self._reader = Alarm(agent.reactor, self._read_inbox)
        self._disk = disk_thread(agent.reactor)
        self._over = False
        now, facts = agent.reactor.seconds(), agent.facts
        engage = m.Engage(f"pb-{os.urandom(8).hex()}", False, facts.name, facts.slots, 0, "agent")
        self._session = agent.core.engage(self, engage, now)
        self.tell_core(m.Resume((), now, HOLD_SECONDS))
        if agent.stopping:
            agent.core.end(self._session)

    def tell_core(self, message: Message) -> None:
        if isinstance(message, m.Stop):
            # Each `Stop` costs the core a walk of the queue, so those that arrive together are made one.
            self._to_kill += message.tasks
        elif not self._over:
            self._agent.core.received(self._session, message, self._agent.reactor.seconds())

    def send_kills(self) -> None:
        """Call it before the turn ends, when the core could start them."""
        tasks, self._to_kill = self._to_kill, []
        if tasks and not self._over:
            self._agent.core.received(self._session, m.Stop(tasks, 0), self._agent.reactor.seconds())

    def renew(self) -> None:
        """Its commands can move nowhere, so the lease need never suspend them."""
        self.tell_core(m.Echo(self._agent.reactor.seconds(), HOLD_SECONDS))

    def oldest_age(self) -> float:
        return self._agent.core.supervisor.longest_run(self._agent.reactor.seconds(), self._session)

    def spawn(self, command: Command, profile: Profile, observer: pb.RemoteReference | None) -> RemoteProcess:
        task = self._spawned = self._spawned + 1
        job = self._jobs.setdefault(profile, task)
        if job == task:
            self._processes[job], self._profiles[job] = {}, profile
            self.tell_core(m.Prepare(job, 0, profile))
        node, on_progress = self._session.name, self._reader.soon
        process = RemoteProcess((job, task), node, self._disk, self.tell_core, observer, on_progress)
        self._processes[job][task] = process
        self.tell_core(m.Assign(job, 0, False, [(task, 1, command.pack(), ())]))
        return process

    def end(self) -> None:
        """Kills all of the client's processes."""
        if not self._over:
            self._over = True
            self._agent.core.unlinked(self._session, True, self._agent.reactor.seconds())
            self._agent.core.end(self._session)

    def send(self, messages: list[Message]) -> None:
        self._inbox += messages
        self._reader.soon()

    def pause(self, paused: bool) -> None:
        """It sends no blobs."""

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
        self.send_kills()
        # Until the core hears that output is stored, it holds up whichever process writes too much.
        self._talking = {process for process in self._talking if process.is_behind}
        if self._stored < self._report and not self._talking:
            self._stored = self._report
            self.tell_core(m.Stored(self._stored))

    def _settle(self, report: m.Report) -> None:
        self._report = report.number
        for job, task, _ in report.started:
            self._processes[job][task].started()
        for job, task, _, outcome, code, _, _, _, reason, _ in report.ended:
            self._processes[job].pop(task).ended(outcome, code, reason)
            if not self._processes[job]:
                del self._processes[job], self._jobs[self._profiles.pop(job)]
                self.tell_core(m.Release(job, None))
