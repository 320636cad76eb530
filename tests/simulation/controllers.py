"""The real controller with its desk and journal, and the real client, in processes that can stall and crash."""

import os
import sqlite3
from functools import partial

from jobmesh.controller.client.client import Client
from jobmesh.controller.client.connections import EmbeddedConnection, RemoteConnection
from jobmesh.controller.daemon import Controller
from jobmesh.controller.nodes.connectors import Connector
from jobmesh.controller.settings import Settings, parse_nodes
from jobmesh.controller.standing import StandingController
from jobmesh.protocols.errors import JobmeshError
from tests.simulation.network import Path, dial
from tests.simulation.world import Process


class HostConnector(Connector):
    owns_agent = False

    def __init__(self, context, spec, started=None):
        super().__init__(context, spec)
        site = context.reactor.site
        self._host = next(host for host in site.hosts if site.spelling(host) == spec.spelling)
        self.source.name = self._host.name if spec.reach == "local" else ""

    def connect(self, link):
        process, host = self.context.reactor, self._host
        is_local = self.spec.reach == "local"
        if host.on_pipe or is_local:
            link.silence_limit = None
        dial(process, link, host.down, host.up, host.listener, lambda: host.agent.daemon.new_link(), is_local)


class Site:
    """Where one controller runs, and its successors, and the client that uses it."""

    def __init__(self, world, referee, hosts):
        self.world, self.referee, self.hosts = world, referee, hosts
        self.process = self.controller = self.client_process = self.client = None
        self.node_timeout = world.random.choice([None] * 9 + [10.0])
        self.stalls, self.crashes, self.stops = [], [], []  # of the controller: when each began and ended
        self.local_host = None
        self.is_dead = False  # for good
        self.removed_until = {}  # by host
        self.slow_disk_until = self.disk_full_until = 0.0
        self.reads_again_at = 0.0  # Until then the client's program takes no events.
        self.jobs = []
        self._questions = 0  # that have yet to be asked or answered

    def spelling(self, host):
        return ":" if host is self.local_host else f"agent://{host.name}"

    @property
    def calm_since(self):
        ends = [end for _, end in self.stalls + self.crashes + self.stops]
        return max(self.reads_again_at, *ends, *self.removed_until.values(), 0.0)

    def job_by_token(self, token):
        return next(job for job in self.jobs if job.handle and job.handle.token == token)

    def ask(self, request, then=lambda value: None, may_fail=False):
        def answered(outcome):
            self._questions -= 1
            assert may_fail or not isinstance(outcome, JobmeshError), f"{request.wire_name}: {outcome}"
            then(outcome)

        self._questions += 1
        self.client.ask_later(request, answered)

    def ask_after(self, seconds, *question, **arguments):
        def ask():
            self._questions -= 1
            self.ask(*question, **arguments)

        self._questions += 1
        self.client_process.callLater(seconds, ask)

    def unfinished(self):
        if self._questions or not self.process.alive:
            return self.jobs
        live = {job.token for job in self.controller.core.jobs.values()}
        return [job for job in self.jobs if not self._has_heard_all(job) or job.handle.token in live]

    def _has_heard_all(self, job):
        return job.refusal or (job.finished and job.finished == job.decided)

    def check_journal(self):
        if self.journal:
            query = "SELECT task, outcome, code FROM attempts WHERE job = ? AND final"
            for job in self.jobs:
                heard = {task.result[:3] for task in job.tasks.values() if task.result}
                stored = set(self.journal.database.sql.execute(query, [job.handle.id]))
                assert job.refusal or stored == heard, f"the journal and the feed of {job} differ: {stored ^ heard}"

    def _new_process(self):
        process = self.process = self.world.process = Process(self.world)
        process.site = self
        return process

    def _new_client(self, process):
        client = self.client = Client(process.callFromThread)
        self.client_process, deliver = process, client._deliver

        def deliver_and_read(events):
            deliver(events)
            process.callLater(0, self.read_events)

        client._deliver = deliver_and_read
        return client

    def read_events(self):
        while self.world.now >= self.reads_again_at and (events := self.client.next_events(timeout=0)):
            for event in events:
                self.referee.client.heard(self, event)


class EmbeddedSite(Site):
    is_standing, journal = False, None

    def start(self):
        process = self._new_process()
        settings = Settings(
            parse_nodes(map(self.spelling, self.hosts)), node_timeout=self.node_timeout, open_ended=True
        )
        self.controller = Controller(process, settings)
        self.referee.watch_controller(self)
        client = self._new_client(process)
        client.connection = EmbeddedConnection(client, self.controller)
        for spec in settings.nodes:
            process.callLater(self.world.random.uniform(0, 0.2), self.controller.nodes.add(spec).start)

    def crash(self):
        self.is_dead = True
        self.process.exit()
        self.process.close_sockets()
        if not all(profile.movable for job in self.jobs for profile in job.profiles):
            for host in self.hosts:
                self.world.later(2.0, self._dismiss, host.agent)

    def _dismiss(self, agent):
        """As the process does that such a controller leaves behind."""

        def end_session():
            if session := agent.core.sessions.get(self.controller.identity):
                agent.core.end(session)

        agent.call(end_session)
        self.world.later(2.0, self._dismiss, agent)


class StandingSite(Site):
    is_standing = True

    def __init__(self, world, referee, hosts, folder):
        super().__init__(world, referee, hosts)
        self.folder = folder
        self.to_client, self.from_client = Path(world), Path(world)
        self.on_disk_work = None  # called once
        self._standing = None

    @property
    def journal(self):
        """While a controller has it open."""
        return self.controller.store if self.process.alive else None

    def disk_seconds(self):
        if fault := self.on_disk_work:
            self.on_disk_work = None
            fault()
        return self.world.random.choice([0.3] if self.world.now < self.slow_disk_until else [0.001, 0.001, 0.02])

    def _commit(self, commit, statements):
        if self.world.now < self.disk_full_until:
            raise sqlite3.OperationalError("database or disk is full")
        commit(statements)

    def listener(self):
        return self.process if self.process.alive and not self.controller.closing else None

    def start(self):
        process = self._new_process()
        listed = [self.spelling(host) for host in self.hosts if not host.joins]
        options = {} if self._standing else {"nodes": listed, "node_timeout": self.node_timeout}
        standing = self._standing = StandingController(self.folder, options)
        connectors = standing._restore(process, standing._journal)
        self.controller, database = standing.controller, standing._journal.database
        database.commit = partial(self._commit, database.commit)
        self.referee.watch_controller(self)
        for connector in connectors:
            process.callLater(self.world.random.uniform(0, 0.2), connector.start)
        if self.client is None:
            process = Process(self.world)
            client = self._new_client(process)
            client.connection = RemoteConnection(client, process, "the controller", self._dial, is_local=False)
            process.call(client.connection.dial)

    def restart(self):
        self.crash()  # if it is still stopping
        self.start()

    def _dial(self, link):
        dial(self.client_process, link, self.from_client, self.to_client, self.listener, self._accept_client)

    def _accept_client(self):
        link = self.controller.new_link()
        link.certified_role = "client"
        return link

    def stop(self):
        """As `jobmesh down` does."""
        self._standing._keep_work = True
        self._standing.stop(partial(self.crash, in_order=True))

    def crash(self, in_order=False):
        if self.process.alive:
            self.process.exit()
            self.process.close_sockets()
            if not in_order:
                self.controller.store.close_files()
            os.close(self._standing._lock)
