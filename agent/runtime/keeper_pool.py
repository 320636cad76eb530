"""The agent's end of a keeper."""

import select
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, Literal, TypeVar

from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from jobmesh.agent.core.model import NEVER, Lane
from jobmesh.agent.keeper.frames import TICKET_BYTES, FrameReader, frame
from jobmesh.agent.runtime.fork_server_handle import ForkServerHandle
from jobmesh.agent.runtime.stray_processes import end_strays
from jobmesh.protocols.messages.tasks import STDERR
from jobmesh.protocols.net.reactors import Alarm, Reactor
from jobmesh.protocols.net.transport import DescriptorTransport

SHORTEST_DELAY_SECONDS, LONGEST_DELAY_SECONDS = 0.0005, 0.008
IDLE_SECONDS, KEPT_IDLE = 60.0, 8  # An idle keeper holds about 1 MiB.

KeeperFrame = (
    tuple[Literal["output"], int, bytes]  # stream and data
    | tuple[Literal["held"], bool, float]  # whether the task waits for its reader, and for how long that has been so
    | tuple[Literal["consumed"]]
    | tuple[Literal["ended"], tuple[str, int, float, float, int, str], bool]  # an `AttemptEnd`, and whether it retires
)
_Frame = TypeVar("_Frame")


class Channel(Protocol, Generic[_Frame]):
    """Frames to and from a process of ours, and the tickets that let it start tasks."""

    def __init__(self, reactor: Reactor) -> None:
        ours, self._theirs = socket.socketpair()
        self._issue, self._tickets = socket.socketpair()
        self.listener: Callable[[list[_Frame] | None], None] | None = None  # given None when the channel has closed
        self.open = True
        self._paused = False
        self._next_ticket = 0
        self._reader = FrameReader()
        self._wire = DescriptorTransport(reactor, self, ours.detach())
        self._wire.start()

    @property
    def far_ends(self) -> list[int]:
        """The process's descriptors, for frames and for tickets. Call `handed_over` once it has them."""
        return [self._theirs.fileno(), self._tickets.fileno()]

    def handed_over(self) -> None:
        self._theirs.close()

    def send(self, *fields: object) -> None:
        self._wire.write(frame(*fields))

    def issue(self, count: int) -> int:
        """Returns the first of `count` new tickets. Their tasks must be sent next."""
        first = self._next_ticket
        self._next_ticket += count
        if self.open:
            tickets = range(first, self._next_ticket)
            self._issue.sendall(b"".join([ticket.to_bytes(TICKET_BYTES, "little") for ticket in tickets]))
        return first

    def take_back(self) -> int:
        """Returns how many tickets the process had not taken."""
        taken = 0
        with suppress(BlockingIOError):
            while self.open:
                taken += len(self._tickets.recv(2**16, socket.MSG_DONTWAIT))
        return taken // TICKET_BYTES

    def drain(self) -> None:
        """Hands the listener all that a process wrote before it died."""
        poll = select.poll()
        if self.open:
            poll.register(self._wire.fileno(), select.POLLIN)
        while poll.poll(0) and self._wire.doRead() is None:
            pass

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self.listen(not paused)

    def listen(self, listening: bool) -> None:
        if listening and not self._paused:
            self._wire.resumeProducing()
        else:
            self._wire.pauseProducing()

    def close(self) -> None:
        self.listener = None
        self._wire.abortConnection()

    def dataReceived(self, data: bytes) -> None:
        try:
            frames = self._reader.feed(data)
        except ValueError:
            self._wire.abortConnection()  # which ends the process, and its task fails
            return
        if frames and self.listener:
            self.listener(frames)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if self.listener:
            self.listener(None)
        self.open = False
        for end in (self._theirs, self._issue, self._tickets):
            end.close()


class KeeperHandle(Channel[KeeperFrame]):
    """Closing it kills whatever the keeper runs."""

    def __init__(self, reactor: Reactor, fork_server: ForkServerHandle, passed: Sequence[int] = ()) -> None:
        """The keeper's task gets the `passed` descriptors, numbered on from its output streams."""
        super().__init__(reactor)
        self._profile: object = None
        self._lease = NEVER
        fork_server.fork_keeper([*self.far_ends, *passed])
        self.handed_over()

    def set_profile(self, profile: tuple[object, ...]) -> None:
        """`profile` holds the arguments of the keeper's `_set_profile`."""
        if profile is not self._profile and profile != self._profile:
            self.send("profile", *profile)
        self._profile = profile

    def run_one(
        self,
        argv: list[bytes],
        env: dict[bytes, bytes],
        cwd: bytes,
        umask: int,
        memory: int = 0,
        *,
        sweep: bool = False,
        streams: int = STDERR,
    ) -> None:
        """For a keeper that is to run nothing else. The ticket is 0."""
        self.send("profile", ({**env, b"PWD": cwd}, (), umask), memory, sweep)
        self.send("run", [(self.issue(1), argv, {}, cwd, (), streams, None, None)])

    def set_lease(self, until: float) -> None:
        if until != self._lease:
            self._lease = until
            self.send("lease", until)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if self.listener:  # It was killed. If its fork server was too, its task still runs.
            end_strays()
        super().connectionLost(reason)


class ReadDelays:
    """Lets news gather in the channels of lanes that have plenty of short tasks queued.

    Waking for each of them would cost the agent and the controller more CPU than the tasks themselves use.
    A lane with little queued is never delayed, so a lone task is heard of at once.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._alarm = Alarm(reactor, self._wake)
        self._resumers: list[Callable[[bool], None]] = []

    def consider(self, channel: Channel[_Frame], lane: Lane) -> None:
        """Called after the channel's frames have been handled."""
        seconds = min(LONGEST_DELAY_SECONDS, (len(lane.attempts) - 1) * (lane.family.mean_seconds or 0.0) / 2)
        if seconds >= SHORTEST_DELAY_SECONDS and len(lane.attempts) > 3 and not lane.attempts[0].streams:
            channel.listen(False)
            self._resumers.append(channel.listen)
            self._alarm.after(seconds)

    def _wake(self) -> None:
        while self._resumers:
            self._resumers.pop()(True)


class KeeperPool:
    def __init__(self, reactor: Reactor, fork_server: ForkServerHandle) -> None:
        self._reactor, self._fork_server = reactor, fork_server
        self._idle: list[KeeperHandle] = []
        self._alarm = Alarm(reactor, self._thin_out)

    def take(self) -> KeeperHandle:
        while self._idle:
            keeper = self._idle.pop()
            if keeper.open:
                return keeper
        return KeeperHandle(self._reactor, self._fork_server)

    def give_back(self, keeper: KeeperHandle) -> None:
        keeper.listener = None
        self._idle.append(keeper)
        if len(self._idle) > KEPT_IDLE:
            self._alarm.after(IDLE_SECONDS)

    def _thin_out(self) -> None:
        while len(self._idle) > KEPT_IDLE:
            self._idle.pop().close()
