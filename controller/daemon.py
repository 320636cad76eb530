"""The controller's Twisted shell: joins the core to links, timers and a store."""

import os
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from twisted.internet.interfaces import IDelayedCall
from twisted.logger import Logger

from jobmesh.controller.api.client_sessions import ClientSessions
from jobmesh.controller.api.context import Context
from jobmesh.controller.api.submissions import Submissions
from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Job, NodeSource
from jobmesh.controller.nodes.agent_links import AgentLink, AgentLinks
from jobmesh.controller.nodes.connectors import NodeContext
from jobmesh.controller.nodes.node_list import NodeList
from jobmesh.controller.settings import MAX_NODES, Settings
from jobmesh.controller.storage.store import Store, TransientStore
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Facts
from jobmesh.protocols.messages.client_messages import ClientGreeting, Notice
from jobmesh.protocols.net.link import Link, Listener
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.system.work_thread import Failed, WorkThread

if TYPE_CHECKING:
    from jobmesh.controller.dashboard import Dashboard

CLOSE_SECONDS = 2.0
EXTEND_SECONDS = 5.0  # An extended lease is confirmed by the node's next beat.
_log = Logger(namespace="jobmesh.controller")


class Controller:
    def __init__(
        self, reactor: Reactor, settings: Settings, store: Store | None = None, home: str | None = None
    ) -> None:
        """A controller with a `home` is a standing one, and its store is a journal."""
        self.reactor, self.store, self.home = reactor, store or TransientStore(), home
        self.dashboard: Dashboard | None = None
        self.identity = settings.identity or os.urandom(16).hex()
        settings = settings._replace(identity=self.identity)
        self.links: dict[Link, None] = {}
        self._threads: list[WorkThread] = []
        self.closing = False
        self.on_failure: Callable[[JobmeshError], object] = lambda error: None  # nothing more will run
        self.on_stop_request: Callable[[bool], object] | None = None
        self._alarm = Alarm(reactor, partial(self._guard, self._flush))
        # The core asks by itself. Whoever gives the store work must ask, since it commits in the flush.
        self.request_flush: Callable[[], None] = Alarm(reactor, partial(self._guard, self._flush)).soon
        self.core = ControllerCore(
            self.store,
            self._notify,
            self.identity,
            request_flush=self.request_flush,
            on_finished=self._job_finished,
            standing=home is not None,
            max_nodes=MAX_NODES,
            open_ended=settings.open_ended,
            node_timeout=settings.node_timeout,
        )
        shared = NodeContext(
            reactor, settings, home, self.core, self.store, self.new_thread, self.new_link, self._give_up, self.fail
        )
        self.nodes, self._agents = NodeList(shared), AgentLinks(shared, self.request_flush)
        self.submissions = Submissions(reactor, self.core)
        self.context = Context(reactor, self.core, self.store, self.nodes, self.submissions, self)
        self.clients = ClientSessions(self.context)
        self._dashboard_thread = self.new_thread("dashboard")
        self.after_flush: list[Callable[[], object]] = []
        _make_room_for(MAX_NODES if home or settings.listen else len(settings.nodes))
        self.store.start(reactor, self.new_thread, self.request_flush, self.clients.tell_of_journal)

    def new_thread(self, name: str) -> WorkThread:
        thread = WorkThread(name, partial(self.reactor.callFromThread, self._guard))
        self._threads.append(thread)
        return thread

    def _guard(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.fail(error)

    def _notify(self, job: Job | None, text: str, cause: str = "") -> None:
        _log.info("{job}{text}", job=f"job {job.id}: " if job else "", text=text)
        if not self.closing:
            self.clients.notify(job, Notice(text, cause))

    def _job_finished(self, job: Job) -> None:
        self.submissions.finished(job)
        self.store.finished(job)

    def _flush(self) -> None:
        if self.closing:
            self.core.publish_results()
        else:
            self.core.flush(self.reactor.seconds())
            if self.nodes.removed:
                self.nodes.dismiss_removed(self.reactor.seconds())
            self._alarm.at(self.core.wake_at)
        self._agents.send_after_commit()
        self.store.commit()
        while self.after_flush:
            self.after_flush.pop(0)()

    def fail(self, error: Exception) -> None:
        """For a fault of our own, after which no state can be trusted. Agents keep their attempts for a successor."""
        _log.failure("The controller has failed")
        self._give_up(JobmeshError(f"the controller has failed: {error!r}"))

    def _give_up(self, error: JobmeshError) -> None:
        self.on_failure(error)

    def serve_dashboard(self, port: int, then: Callable[[str], object], failed: Failed) -> None:
        """Gives `then` its address. A standing controller that serves none begins to."""
        from jobmesh.controller import dashboard

        def address() -> str:
            if self.dashboard is None:
                if self.home is None:
                    raise JobmeshError("this controller was started without a dashboard")
                self.dashboard = dashboard.Dashboard(self.context, dashboard.listen(port))
            if port not in (0, self.dashboard.port):
                raise JobmeshError(f"the controller serves its dashboard on port {self.dashboard.port} already")
            return self.dashboard.url

        self._dashboard_thread.run(address, then, failed)

    def throughput(self) -> list[tuple[float, float, float]]:
        return list(self.dashboard.throughput) if self.dashboard else []

    def new_link(self, source: NodeSource | None = None, dialling: bool = False) -> Link:
        def welcome(link: Link, role: str, greeting: object) -> Listener:
            if self.closing:
                raise JobmeshError("the controller is stopping")
            listener: Listener
            if isinstance(greeting, Facts):
                listener = AgentLink(self._agents, link, greeting, source)
            elif role == "client" and not dialling:
                listener = self.clients.welcome(link, greeting if isinstance(greeting, ClientGreeting) else None)
            else:
                raise JobmeshError(f"it is a controller, and has no use for a {role}")
            self.links[link] = None
            link.on_end.append(self.links.pop)
            return listener

        return Link(self.reactor, "controller", self.identity, welcome, dialling=dialling, on_fault=self.fail)

    def close(self, closed: Callable[[], object], keep_work: bool = False) -> None:
        """Dismisses the agents. With `keep_work`, those that hold attempts run them on, for the next controller."""
        self.closing = True
        self._alarm.cancel()
        if self.dashboard is not None:
            self.dashboard.close()
        self.request_flush()
        self._dashboard_thread.close()
        self.nodes.stop()
        connector_thread = self.nodes.context.thread
        leaving: set[Link] = set()

        def left(link: Link) -> None:
            leaving.discard(link)
            if not leaving and timer.active():
                timer.reset(0)

        def hang_up() -> None:
            for link in list(self.links):
                link.close()
            connector_thread.close()
            self.store.close()
            self._agents.close(closed)

        def after_last_commit(_: None) -> None:
            self.request_flush()
            self.store.in_turn(hang_up)

        seconds = 0.0
        for link in self.links:
            if not isinstance(peer := link.listener, AgentLink):
                continue
            if not (keep_work and peer.node.tasks):
                # A standing controller may be back, so an agent that joined it goes on dialling.
                self.core.dismiss(peer.node, "the controller was stopped", come_back=self.home is not None)
                seconds = max(seconds, CLOSE_SECONDS)
            elif self.core.extend_lease(peer.node, partial(left, link)):
                seconds = EXTEND_SECONDS
            else:
                continue
            leaving.add(link)
            link.on_end.append(left)
        # Past the connectors' thread, so that no process is being started as the controller ends.
        timer: IDelayedCall = self.reactor.callLater(seconds, connector_thread.run, lambda: None, after_last_commit)

    def wait_until_gone(self) -> None:
        """Called off the reactor's thread, after `close`, so that no child process or thread is left."""
        for connector in self.nodes.connectors.values():
            connector.wait_until_gone()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())


def _make_room_for(nodes: int) -> None:
    """Raises the limit on descriptors no further than need be, since local tasks inherit it."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < (needed := 4 * nodes + 128):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if most < 0 else min(needed, most), most))
