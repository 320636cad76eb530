"""One client's connection, its root object and its keepalives."""

from twisted.internet.interfaces import ITCPTransport
from twisted.logger import Logger
from twisted.python.failure import Failure
from twisted.spread import pb

from jobmesh.agent.daemon import Agent
from jobmesh.agent.pb import arguments
from jobmesh.agent.pb.process import RemoteProcess
from jobmesh.agent.pb.session import BrokerSession
from jobmesh.protocols.heartbeats import HEARTBEAT_SECONDS, patience_for
from jobmesh.protocols.release import __version__

INTERFACE_VERSION = 1
MAX_REFERENCES = 100_000
_FEED_BYTES = 1024
_log = Logger(namespace="jobmesh.agent")


class Root(arguments.Checked):
    def __init__(self, agent: Agent, session: BrokerSession, broker: pb.Broker) -> None:
        self._agent, self._session, self._broker = agent, session, broker

    def remote_ping(self) -> str:
        return "pong"

    def remote_info(self) -> dict[str, object]:
        facts = self._agent.facts
        return {
            **{field: getattr(facts, field) for field in ("name", "host", "pid", "slots", "memory", "python")},
            "free": self._agent.capacity.free_cpus,
            "resources": dict(facts.resources),
            "groups": list(facts.groups),
            "version": __version__,
            "interface": INTERFACE_VERSION,
        }

    def remote_spawn(
        self,
        argv: object,
        *,
        cwd: object = None,
        env: object = None,
        observer: object = None,
        timeout: object = None,
        cpus: object = 1,
        memory: object = 0,
        resources: object = None,
    ) -> RemoteProcess:
        if not isinstance(observer, pb.RemoteReference | None):
            raise pb.Error("observer must be a pb.Referenceable")
        if self._agent.stopping:
            raise pb.Error("the agent is stopping")
        if len(self._broker.localObjects) > MAX_REFERENCES:
            raise pb.Error(f"one connection can hold {MAX_REFERENCES} references to processes: drop some")
        profile = arguments.profile(self._agent.facts, cwd or "~", env, timeout, cpus, memory, resources)
        return self._session.spawn(arguments.command(argv), profile, observer)


class AgentBroker(pb.Broker):
    transport: ITCPTransport
    factory = pb.PBServerFactory(pb.Root())  # type: ignore[assignment]  # PB reads its settings there

    def __init__(self, agent: Agent) -> None:
        super().__init__(isClient=False)  # type: ignore[no-untyped-call]
        self._agent = agent
        self._silent_beats = 0

    def connectionMade(self) -> None:
        self._session = BrokerSession(self._agent, self.transport.loseConnection)
        root = Root(self._agent, self._session, self)
        self.setNameForLocal("root", root)  # type: ignore[no-untyped-call]
        self._timer = self._agent.reactor.callLater(HEARTBEAT_SECONDS, self._tick)
        super().connectionMade()  # type: ignore[no-untyped-call]

    def registerReference(self, object: RemoteProcess) -> int:
        """Without PB's limit of 1,024. `spawn` has a limit of its own, which it applies before it starts anything."""
        luid: int = self.newLocalID()  # type: ignore[no-untyped-call]
        self.localObjects[luid] = pb.Local(object)
        self.luids[object.processUniqueID()] = luid  # type: ignore[no-untyped-call]
        return luid

    def _tick(self) -> None:
        # Counting heartbeats, not seconds, keeps a stall of the agent from passing for the client's silence.
        self._timer = self._agent.reactor.callLater(HEARTBEAT_SECONDS, self._tick)
        self._silent_beats += 1
        self._session.renew()
        if self._silent_beats * HEARTBEAT_SECONDS > (patience := patience_for(self._session.oldest_age())):
            self._drop(f"it answered no keepalive for {patience:.0f} s")
        elif self._silent_beats == 1 and self.currentDialect:
            # Any broker answers a call to an object that it lacks, so clients need no code for this.
            keepalive = self.remoteForName("keepalive").callRemote("ping")  # type: ignore[no-untyped-call]
            keepalive.addErrback(lambda _: None)

    def _drop(self, reason: str) -> None:
        _log.warn("Dropping a PB client, and killing its processes: {reason}", reason=reason)
        self._session.end()
        self.transport.abortConnection()

    def dataReceived(self, data: bytes) -> None:
        self._silent_beats = 0
        try:
            # Banana copies all that is left of its buffer for each token, so it is fed a little at a time.
            at = 0
            while piece := data[at : at + max(_FEED_BYTES, len(self.buffer))]:
                super().dataReceived(piece)  # type: ignore[no-untyped-call]
                at += len(piece)
        except Exception as error:  # Banana raises many kinds at bad input. PB itself logs what our methods raise.
            self._drop(f"it sent what PB cannot read ({error!r:.200})")
        self._session.send_kills()

    def connectionLost(self, reason: Failure) -> None:  # type: ignore[override]
        if self._timer.active():
            self._timer.cancel()
        self._session.end()
        super().connectionLost(reason)  # type: ignore[no-untyped-call]
