"""A client's two ways to a controller: in its own process, or over a link."""

import os
from collections.abc import Callable, Iterator
from itertools import count
from typing import TYPE_CHECKING

from twisted.logger import Logger

from jobmesh.controller.client.client import Client
from jobmesh.protocols.errors import JobmeshError, Unsupported
from jobmesh.protocols.messages.client_messages import Ask, ClientGreeting, Notice
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.requests import StopController
from jobmesh.protocols.net.link import PROTOCOL_VERSION, Link
from jobmesh.protocols.net.reactors import Reactor
from jobmesh.protocols.net.redial import Redialler

if TYPE_CHECKING:
    from jobmesh.controller.daemon import Controller


class _InProcessFollower:
    open = True

    def __init__(self, client: Client) -> None:
        self.send = client.received

    def send_lazily(self, messages: Iterator[Message]) -> None:
        self.send(list(messages))


class EmbeddedConnection:
    is_local = in_process = True

    def __init__(self, client: Client, controller: "Controller") -> None:
        self.controller = controller
        self._session = controller.clients.welcome(_InProcessFollower(client))
        controller.on_failure = client.fail

    def send(self, messages: list[Message]) -> None:
        try:
            self._session.received(messages)
        except Exception as error:
            self.controller.fail(error)
            raise

    def pause(self, paused: bool) -> None:
        self.controller.core.set_back_pressure(paused)

    def close(self, closed: Callable[[], object]) -> None:
        self.controller.close(closed)

    def wait_until_gone(self) -> None:
        self.controller.wait_until_gone()


class RemoteConnection:
    in_process = False

    def __init__(
        self, client: Client, reactor: Reactor, name: str, dial: Callable[[Link], object], is_local: bool
    ) -> None:
        """`dial` puts a link on a connection or ends it, and may raise JobmeshError."""
        self.is_local = is_local
        self._client, self._reactor, self._name = client, reactor, name
        self._link: Link | None = None
        self._id, self._dial_counts = os.urandom(16).hex(), count()
        self._redialler = Redialler(reactor, self._new_link, dial, self._ended)
        self._redialler.longest_pause = 0.5
        self._was_linked = self._told_of_loss = self._paused = False
        self.received, self.dial = client.received, self._redialler.dial

    def _new_link(self) -> Link:
        greeting = ClientGreeting(self._id, next(self._dial_counts))
        return Link(self._reactor, "client", greeting, self._welcome, dialling=True, on_fault=self._fail)

    def _fail(self, error: Exception) -> None:
        Logger().failure("The client has failed")
        self._give_up(f"the client has failed: {error!r}")

    def _give_up(self, reason: str) -> None:
        self._redialler.stop()
        self._client.fail(JobmeshError(reason))

    def _welcome(self, link: Link, role: str, greeting: object) -> "RemoteConnection":
        if role != "controller":
            raise JobmeshError(f"it is not a controller but an {role}")
        if self._redialler.stopped:
            raise JobmeshError("the client has been closed")
        self._link, self._was_linked = link, True
        link.pause(self._paused)
        self.send(self._client.outstanding())
        if self._told_of_loss:
            self._told_of_loss = False
            self.received([Notice(f"reached {self._name} again")])
        return self

    def _ended(self, link: Link) -> None:
        if not self._was_linked:
            self._give_up(f"cannot reach {self._name}: {link.reason}")
        elif link.refused:  # The same message would be sent again, and refused again.
            self._give_up(f"the link to {self._name} has ended: {link.reason}")
        elif link.listener is None and not self._told_of_loss and not self._redialler.stopped:
            self._told_of_loss = True
            self.received([Notice(f"lost {self._name} ({link.reason}); waiting for it to return")])

    def heartbeat(self) -> None:
        return None

    def lost(self, link: Link) -> None:
        self._link = None

    def send(self, messages: list[Message]) -> None:
        if self._link is None:
            return
        # To stop is the one thing that a controller of an older protocol is sure to understand.
        asks_to_stop = (isinstance(message, Ask) and message.name == StopController.wire_name for message in messages)
        if self._link.version == PROTOCOL_VERSION or all(asks_to_stop):
            self._link.send(messages)
        else:
            advice = "restart it with `jobmesh down && jobmesh up`"
            self._client.fail(Unsupported(f"{self._name} is from before an upgrade: {advice}"))

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if self._link is not None:
            self._link.pause(paused)

    def close(self, closed: Callable[[], object]) -> None:
        self._redialler.stop()
        if self._link is None:
            closed()
        else:
            self._link.on_end.append(lambda _: closed())
            self._link.close()

    def wait_until_gone(self) -> None:
        pass
