"""Keeping a link up."""

from collections.abc import Callable

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.link import Link
from jobmesh.protocols.net.reactors import Alarm, Reactor


class Redialler:
    """Dials again whenever its link ends, until it is stopped: at once the first time, then ever more slowly."""

    def __init__(
        self,
        reactor: Reactor,
        new_link: Callable[[], Link],
        connect: Callable[[Link], object],
        ended: Callable[[Link], object],
    ) -> None:
        """`connect` puts a link on a connection, ends it, or raises JobmeshError or OSError. `ended` may `stop`."""
        self.stopped = False
        self.longest_pause = 1.0
        self.extra_pause = 0.0
        self._reactor, self._new_link, self._connect, self._on_end = reactor, new_link, connect, ended
        self._pause = self._dialled_at = 0.0
        self._next_dial = Alarm(reactor, self.dial)

    def dial(self) -> None:
        self._dialled_at = self._reactor.seconds()
        link = self._new_link()
        link.on_end.append(self._ended)
        try:
            self._connect(link)
        except (JobmeshError, OSError) as error:
            link.ended(str(error))
        except Exception as error:
            link.fail(error)

    def stop(self) -> None:
        self.stopped = True
        self._next_dial.cancel()

    def _ended(self, link: Link) -> None:
        self._on_end(link)
        if self.stopped:
            return
        # A link that ends as soon as it is made must not be redialled in a tight loop.
        if link.listener is not None and self._reactor.seconds() - self._dialled_at > 0.25:
            self._pause = 0.0
        self._next_dial.after(self._pause + self.extra_pause)
        self._pause = min(self.longest_pause, self._pause * 2 or 0.05)
