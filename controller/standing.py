"""The standing controller, as `jobmesh up` and `twistd controller` both run it."""

import gc
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from twisted.logger import Logger, LogPublisher, globalLogPublisher

from jobmesh.controller import dashboard, home_lock
from jobmesh.controller.api.dispatch import load_all_handlers
from jobmesh.controller.daemon import Controller
from jobmesh.controller.nodes.connectors import Connector
from jobmesh.controller.settings import Settings, StandingOptions, check_node_count, parse_nodes
from jobmesh.controller.storage.database import refusing_damage
from jobmesh.controller.storage.journal import Journal
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import listen_tcp, listen_unix, parse_listen
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.sockets import Acceptor
from jobmesh.protocols.net.transport import start_plain
from jobmesh.protocols.system import logind
from jobmesh.protocols.system.work_thread import WorkThread

LOG_SECONDS = 5.0  # that an exit waits for the log to be written


def _log_on_thread(thread: WorkThread) -> Callable[[], None]:
    """Until the function that it returns is called. Twisted has no public way to the observers that twistd has made."""
    observers = globalLogPublisher._observers
    write = LogPublisher(*observers)
    globalLogPublisher._observers = [lambda event: thread.do(partial(write, event))]  # type: ignore[list-item]

    def finish() -> None:
        thread.close()
        if thread.join(LOG_SECONDS):
            globalLogPublisher._observers = observers

    return finish


class StandingController:
    def __init__(self, folder: str, options: StandingOptions) -> None:
        """Claims the state and the ports."""
        load_all_handlers()  # now, or an upgrade would give a running controller half of the next version
        self._folder, self._lock = folder, home_lock.claim(folder)
        self._journal: Journal | None = Journal(folder)
        database = self._journal.database
        with refusing_damage(database.path):
            remembered = database.setting("nodes", [(":", False)])
            self._added = parse_nodes([text for text, was_added in remembered if was_added])
            last = database.setting("options", StandingOptions())
            options = self._options = last | {"nodes": [text for text, _ in remembered]} | options
            nodes = {spec.spelling: spec for spec in (*self._added, *parse_nodes(options["nodes"]))}
            self._settings = settings = Settings(
                list(nodes.values()),
                node_timeout=options.get("node_timeout"),
                listen=options.get("listen", ""),
                dashboard=options.get("dashboard"),
            )
        check_node_count(len(settings.nodes))
        self._dashboard_listener = None if settings.dashboard is None else dashboard.listen(settings.dashboard)
        self._listener = listen_tcp(parse_listen(settings.listen)) if settings.listen else None
        self._acceptors: list[Acceptor] = []
        self._keep_work = True
        self._finish_log: Callable[[], None] = lambda: None
        logind.warn("the controller", "jobmesh up")

    def prepare_to_fork(self) -> None:
        """The lock and the ports survive a fork. SQLite's locks do not, and nobody would see a later error."""
        if self._settings.listen or any(spec.reach == "agent" for spec in self._settings.nodes):
            from jobmesh.protocols.net.credentials import load

            load(os.path.join(self._folder, "client.pem"), "client")
        if self._journal is not None:
            self._journal.close_files()
            self._journal = None

    def start(self, reactor: Reactor, stop_process: Callable[[], object]) -> None:
        journal = self._journal = self._journal or Journal(self._folder)
        gc.disable()
        try:
            with refusing_damage(journal.database.path):
                connectors = self._restore(reactor, journal)
        finally:
            gc.freeze()
            gc.set_threshold(20_000)  # Tasks hold no cycles, and at Python's default each is searched for them thrice.
            gc.enable()
        controller = self.controller

        def stop_requested(kill: bool) -> None:
            self._keep_work = not kill
            stop_process()

        def failed(error: JobmeshError) -> None:
            self._finish_log()
            os._exit(70)  # The journal is whole, and a restart mends the rest.

        controller.on_stop_request, controller.on_failure = stop_requested, failed
        if self._listener is not None:
            from jobmesh.protocols.net import tls

            protocols = {tls.AMP_ALPN: controller.new_link}
            credentials, roles = controller.nodes.context.credentials, ["client", "agent"]
            self._acceptors.append(tls.serve(reactor, self._listener, credentials, roles, protocols, controller.fail))
        if self._dashboard_listener is not None:
            controller.dashboard = dashboard.Dashboard(controller.context, self._dashboard_listener)

        def accepted(connection: socket.socket) -> None:
            start_plain(reactor, controller.new_link(), connection.detach())

        private = listen_unix(os.path.join(self._folder, home_lock.SOCKET))
        self._acceptors.append(Acceptor(reactor, private, accepted, controller.fail))
        home_lock.record_holder(self._lock, self._listener.getsockname()[1] if self._listener else None)
        # Not before: until the reactor runs, TERM would end twistd outright, and leave a new agent behind.
        for connector in connectors:
            reactor.callWhenRunning(connector.start)
        self._finish_log = _log_on_thread(controller.new_thread("log"))
        log = Logger(namespace="jobmesh.controller")
        reactor.callWhenRunning(log.info, "The controller is serving {folder}", folder=self._folder)

    def _restore(self, reactor: Reactor, journal: Journal) -> list[Connector]:
        database, listed = journal.database, {spec.spelling for spec in self._settings.nodes}
        identity = database.setting("identity", "") or os.urandom(16).hex()
        saved_nodes, saved_jobs = database.nodes(), database.unfinished_jobs()
        controller = self.controller = Controller(
            reactor, self._settings._replace(identity=identity), journal, self._folder
        )
        # Nodes that the list has lost since the last time may still hold tasks.
        unlisted = parse_nodes({saved.spelling for saved in saved_nodes if saved.spelling} - listed)
        unlisted = [spec for spec in unlisted if spec.reach != "slurm"]
        connectors = [controller.nodes.add(spec) for spec in (*self._settings.nodes, *unlisted)]
        controller.nodes.added = {spec.spelling for spec in self._added}
        for name in database.setting("drained", list[str]()):
            controller.core.drain(name, True)
        for saved in saved_jobs:
            journal.take_up(saved)
        controller.core.restore(saved_nodes, saved_jobs, reactor.seconds())
        for spec in unlisted:
            controller.nodes.remove(spec.spelling, let_finish=True)
        for saved in saved_jobs:
            controller.submissions.adopt(controller.core.jobs[saved.row.id], saved.edits)
        journal.save_setting("identity", identity)
        journal.save_setting("options", {**self._options, "nodes": []})
        controller.nodes.save()
        return connectors

    def stop(self, stopped: Callable[[], object]) -> None:
        def closed() -> None:
            Path(self._folder, home_lock.SOCKET).unlink(missing_ok=True)
            os.ftruncate(self._lock, 0)
            self._finish_log()
            stopped()

        for acceptor in self._acceptors:
            acceptor.close()
        self.controller.close(closed, self._keep_work)
