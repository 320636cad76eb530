"""The standing controller, as `jobmesh up` and `twistd controller` both run it."""

import gc
import json
import os
import signal
import socket
import sqlite3
import sys
from collections.abc import Callable
from typing import Any

from jobmesh.controller import dashboard, homestead
from jobmesh.controller.database import unusable
from jobmesh.controller.settings import Settings, count_slots, parse_nodes
from jobmesh.protocols.addresses import listen_tcp, listen_unix, parse_listen
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.startup import import_twisted


class Standing:
    def __init__(self, folder: str, options: dict[str, Any] | None) -> None:
        """Claims the state and the port, which survive a fork. `options` are `Settings`, with nodes as text."""
        self._folder, self._options = folder, options
        self._lock = homestead.claim(folder)
        self._acceptors: list[Any] = []
        self._listener = self._listen(options or {})

    def _listen(self, options: dict[str, Any]) -> socket.socket | None:
        count_slots(options.get("slots", ""), 1)
        nodes = parse_nodes(options.get("nodes", ()))
        if options.get("listen") or any(spec.reach == "agent" for spec in nodes):
            from jobmesh.protocols.credentials import load

            load(os.path.join(self._folder, "client.pem"), "client")
        port = options.get("dashboard")
        self._dashboard_listener = None if port is None else dashboard.listen(port)
        return listen_tcp(parse_listen(options["listen"])) if options.get("listen") else None

    def check_journal(self) -> None:
        """For a process that will fork before it starts, and so cannot keep the journal open."""
        self._open().close()

    def _open(self) -> Any:
        from jobmesh.controller.journal import Journal

        try:
            return Journal(self._folder)
        except OSError as error:
            raise JobmeshError(f"cannot keep a journal in {self._folder}: {error.strerror}") from None

    def start(self, reactor: Any, stop_process: Callable[[], object]) -> None:
        from twisted.logger import Logger

        from jobmesh.controller.restore import restore
        from jobmesh.controller.service import Controller
        from jobmesh.protocols.sockets import Acceptor
        from jobmesh.protocols.wire import start_plain

        journal = self._journal = self._open()
        database = journal.database
        remembered = database.setting("nodes", [(":", False)])
        options = self._options
        if options is None:
            options = {**database.setting("options", {}), "nodes": [text for text, _ in remembered]}
            self._listener = self._listen(options)
        added = parse_nodes([text for text, was_added in remembered if was_added])
        nodes = {spec.spelling: spec for spec in (*added, *parse_nodes(options.get("nodes", ())))}
        identity = database.setting("identity") or os.urandom(16).hex()
        gc.disable()
        try:
            saved_nodes, saved_jobs = database.nodes(), database.unfinished_jobs()
            drained = database.setting("drained", ())
            settings = Settings(**{**options, "nodes": list(nodes.values())})
            controller = self.controller = Controller(reactor, settings, journal, identity=identity, home=self._folder)
            connectors = [controller.add_node(spec) for spec in nodes.values()]
            # Nodes that the list has lost since the last time may still hold tasks.
            unlisted = parse_nodes({record[2] for record in saved_nodes if record[2] not in ("", *nodes)})
            unlisted = [spec for spec in unlisted if spec.reach != "slurm"]
            connectors += map(controller.add_node, unlisted)
            controller.added_nodes = {spec.spelling for spec in added}
            controller.roster.drained = set(drained)
            for saved in saved_jobs:
                journal.feed(saved.row.id, saved.row.feed)
            restore(controller.core, saved_nodes, saved_jobs, controller.act())
        except (sqlite3.Error, ValueError, TypeError, KeyError) as error:
            raise unusable(database.path, error) from None
        finally:
            gc.freeze()
            gc.enable()
        for spec in unlisted:
            controller.remove_node(spec.spelling, let_finish=True)
        for job in controller.scheduler.jobs.values():
            controller.desk.adopt(job)
        journal.save_setting("identity", identity)
        journal.save_setting("options", {**options, "nodes": []})
        controller.save_nodes()

        def stop_requested(kill: bool) -> None:
            self._keep_work = not kill
            stop_process()

        self._keep_work = True
        controller.on_stop_request = stop_requested
        controller.on_failure = lambda reason: os._exit(70)  # The journal is whole, and a restart mends the rest.
        if self._listener is not None:
            from jobmesh.protocols import tls

            protocols = {tls.AMP_ALPN: controller.new_link}
            roles = ["client", "agent"]
            self._acceptors.append(tls.serve(reactor, self._listener, controller.credentials(), roles, protocols))
        if self._dashboard_listener is not None:
            controller.dashboard = dashboard.Dashboard(controller, self._dashboard_listener)
        private = listen_unix(os.path.join(self._folder, homestead.SOCKET))
        self._acceptors.append(
            Acceptor(reactor, private, lambda peer: start_plain(reactor, controller.new_link(), peer.detach()))
        )
        homestead.sign(self._lock, self._listener.getsockname()[1] if self._listener else None)
        # Not before: until the reactor runs, TERM would end twistd outright, and leave a new agent behind.
        for connector in connectors:
            reactor.callWhenRunning(connector.start)
        log = Logger(namespace="jobmesh.controller")
        reactor.callWhenRunning(log.info, "The controller is serving {folder}", folder=self._folder)

    def stop(self, stopped: Callable[[], object]) -> None:
        def closed() -> None:
            self._journal.close()
            os.ftruncate(self._lock, 0)
            stopped()

        for acceptor in self._acceptors:
            acceptor.close()
        os.unlink(os.path.join(self._folder, homestead.SOCKET))
        self.controller.close(closed, self._keep_work)


def main() -> None:
    """Says `ready`, or why not, on stdout, and then closes it."""
    folder, options = sys.argv[1], json.loads(sys.argv[2])
    os.chdir("/")
    import_twisted()
    from twisted.logger import (
        FilteringLogObserver,
        LogLevel,
        LogLevelFilterPredicate,
        globalLogBeginner,
        textFileLogObserver,
    )

    from jobmesh.protocols.reactors import private_reactor

    reactor = private_reactor()

    def stop() -> None:
        if not standing.controller.closing:
            standing.stop(lambda: os._exit(0))

    try:
        standing = Standing(folder, options)
        log = open(os.path.join(folder, homestead.LOG), "a", buffering=1, errors="replace")  # noqa: SIM115
        levels = LogLevelFilterPredicate(LogLevel.warn)
        levels.setLogLevelForNamespace("jobmesh", LogLevel.info)
        observer = FilteringLogObserver(textFileLogObserver(log), [levels])
        globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)
        standing.start(reactor, stop)
    except (JobmeshError, OSError) as error:
        print(error, flush=True)
        os._exit(homestead.ALREADY_RUNS if isinstance(error, homestead.Occupied) else 1)
    print("ready", flush=True)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: reactor.callFromThread(stop))
    reactor.run(installSignalHandlers=False)
