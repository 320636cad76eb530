"""Lifted leases, under which a node's attempts run on while there is no controller to replace them.

A controller that stops in order lifts each node's lease, after it has stored that it does. The agent on a standing
controller's own machine lifts its lease itself when the link closes. Either way the attempts may be running for the
next 24 hours, so they must not move until the node has answered, is known to be gone, or that time is over.
"""

from collections.abc import Callable
from math import nextafter

from jobmesh.controller.core.model import NEVER, Node, Recorder
from jobmesh.protocols.messages import agent_messages as m


class Lifts:
    def __init__(self, recorder: Recorder, standing: bool) -> None:
        self._recorder, self._standing = recorder, standing
        self._unconfirmed: dict[Node, tuple[float, Callable[[], object]]] = {}  # the stamp, and who waits
        self._ends: dict[Node, float] = {}  # in the core's time, which does not jump

    def lift(self, node: Node, confirmed: Callable[[], object]) -> None:
        """For a node that is up. `confirmed` is called when a beat shows that it has the longer lease."""

        def stored() -> None:
            if node.up and node.peer:
                # No earlier echo has this stamp, so a beat that repeats it can only mean this one.
                stamp = nextafter(node.grants[-1][0], NEVER)
                self._unconfirmed[node] = stamp, confirmed
                node.peer.send_ahead(m.Echo(stamp, m.STANDING_HOLD_SECONDS))

        self._mark(node)
        self._recorder.node_changed(node)
        self._recorder.after_commit(stored)

    def lifts_itself(self, node: Node) -> bool:
        return self._standing and node.source is not None and node.source.reach == "local"

    def presume(self, node: Node) -> None:
        """For a node whose link has closed."""
        if self.lifts_itself(node) and not node.expired:
            self._mark(node)

    def _mark(self, node: Node) -> None:
        # By the wall clock, since no other spans a restart. The margin is for the time that stopping takes.
        node.lifted_until = self._recorder.wall_time() + m.STANDING_HOLD_SECONDS + m.MOST_PATIENCE_SECONDS
        node.resumed_at = NEVER
        self._ends.pop(node, None)

    def answer(self, node: Node, beat: m.Beat) -> bool:
        """For each beat of a node that is up and lifted. Returns whether the beat needs no other answer."""
        if node in self._unconfirmed and node.peer:
            stamp, confirmed = self._unconfirmed[node]
            node.peer.send_ahead(m.Echo(max(stamp, beat.stamp), m.STANDING_HOLD_SECONDS))
            if beat.echoed >= stamp:
                confirmed()
            return True
        if beat.echoed >= node.resumed_at:
            self.end(node)
        return False

    def end(self, node: Node) -> None:
        if node.lifted:
            node.lifted_until = None
            self._ends.pop(node, None)
            self._recorder.node_changed(node)

    def is_over(self, node: Node, successor: Node | None, now: float) -> bool:
        """Whether its lifted attempts can no longer be running. `successor` has its name now."""
        assert node.lifted_until is not None
        if now >= self._ends.setdefault(node, now + node.lifted_until - self._recorder.wall_time()):
            return True
        if not node.superseded or successor is None:
            return False
        if node.source is not None:
            return successor.source is node.source
        # It joined, and so dials every second: from a host that its successor dials from, it would be heard.
        return successor.facts.host == node.facts.host and now >= node.heard + m.LEAST_PATIENCE_SECONDS
