"""Leases: for how long a node may run its attempts without hearing from the controller.

An ordinary lease is granted with the answer to each beat. An extended one lets the attempts run on while there is no
controller to replace them. A controller that stops in order extends each node's lease, after it has stored that it
does. The agent on a standing controller's own machine extends its lease itself when the link closes. Either way the
attempts may be running for the next 24 hours, so they must not move until the node has answered, is known to be gone,
or that time is over.
"""

from collections.abc import Callable
from math import nextafter

from jobmesh.controller.core.model import NEVER, Node, Recorder
from jobmesh.protocols.heartbeats import (
    LEAST_PATIENCE_SECONDS,
    MOST_PATIENCE_SECONDS,
    STANDING_HOLD_SECONDS,
    patience_for,
)
from jobmesh.protocols.messages import agent_messages as m


class Leases:
    def __init__(self, recorder: Recorder, standing: bool, node_timeout: float | None) -> None:
        self._recorder, self._standing, self._node_timeout = recorder, standing, node_timeout
        self.least_patience = node_timeout or LEAST_PATIENCE_SECONDS
        self._unconfirmed: dict[Node, tuple[float, Callable[[], object]]] = {}  # an extension's stamp, and who waits
        self._extension_ends: dict[Node, float] = {}  # in the core's time, which does not jump

    def answer_beat(self, node: Node, beat: m.Beat, now: float) -> None:
        """For a node that is up."""
        assert node.peer is not None
        lease = node.lease
        if lease.extended and node in self._unconfirmed:
            stamp, confirmed = self._unconfirmed[node]
            node.peer.send_ahead(m.Echo(max(stamp, beat.stamp), STANDING_HOLD_SECONDS))
            if beat.echoed >= stamp:
                confirmed()
            return
        if beat.echoed >= lease.resumed_at:
            self.end_extension(node)
        lease.grants = [(stamp, deadline) for stamp, deadline in lease.grants if stamp >= beat.echoed]
        node.peer.send_ahead(m.Echo(beat.stamp, self._grant(node, beat.stamp, now)))

    def resume(self, node: Node, stamp: float, now: float) -> float:
        """Grants the first lease on a link, and returns its patience."""
        node.lease.resumed_at = stamp
        # It may hold any earlier lease until it reports the one that it is about to get.
        node.lease.grants = [(nextafter(stamp, -NEVER), node.lease.deadline)]
        return self._grant(node, stamp, now)

    def _grant(self, node: Node, stamp: float, now: float) -> float:
        lease, oldest = node.lease, next(iter(node.running), None)
        wanted = self._node_timeout or patience_for(now - oldest.since if oldest else 0.0)
        # A restarted controller must wait as long as any lease may last, so none outgrows the journal.
        bound = wanted if wanted <= LEAST_PATIENCE_SECONDS else min(MOST_PATIENCE_SECONDS, wanted * 1.25)
        if lease.recorded_patience < min(wanted * 1.05, self._node_timeout or bound):
            self._record(node, self._node_timeout or bound)
        lease.patience = min(wanted, max(lease.stored_patience, self.least_patience))
        lease.grants.append((stamp, now + lease.patience))
        # The agent may still hold any lease that it has not reported as superseded.
        lease.deadline = max(deadline for _, deadline in lease.grants)
        holds_no_longer_one = lease.deadline == now + lease.patience and len(lease.grants) <= 2
        if holds_no_longer_one and lease.recorded_patience > 2 * bound:
            lease.stored_patience = bound
            self._record(node, bound)
        return lease.patience

    def _record(self, node: Node, patience: float) -> None:
        def stored() -> None:
            node.lease.stored_patience = min(patience, node.lease.recorded_patience)

        node.lease.recorded_patience = patience
        self._recorder.node_changed(node)
        self._recorder.after_commit(stored)

    # Extended leases.

    def extend(self, node: Node, confirmed: Callable[[], object]) -> bool:
        """Returns whether it can and must be done. If so, `confirmed` is called when a beat shows the longer lease."""
        if not node.up or self._extends_itself(node):
            return False

        def stored() -> None:
            if node.up and node.peer:
                # No earlier echo has this stamp, so a beat that repeats it can only mean this one.
                last_stamp, _ = node.lease.grants[-1]
                stamp = nextafter(last_stamp, NEVER)
                self._unconfirmed[node] = stamp, confirmed
                node.peer.send_ahead(m.Echo(stamp, STANDING_HOLD_SECONDS))

        self._mark_extended(node)
        self._recorder.node_changed(node)
        self._recorder.after_commit(stored)
        return True

    def _extends_itself(self, node: Node) -> bool:
        return self._standing and node.source is not None and node.source.reach == "local"

    def link_closed(self, node: Node) -> None:
        if self._extends_itself(node) and not node.expired:
            self._mark_extended(node)

    def _mark_extended(self, node: Node) -> None:
        # By the wall clock, since no other spans a restart. The margin is for the time that stopping takes.
        node.lease.extended_until = self._recorder.wall_time() + STANDING_HOLD_SECONDS + MOST_PATIENCE_SECONDS
        node.lease.resumed_at = NEVER
        self._extension_ends.pop(node, None)

    def end_extension(self, node: Node) -> None:
        if node.lease.extended:
            node.lease.extended_until = None
            self._extension_ends.pop(node, None)
            self._recorder.node_changed(node)

    def is_extension_over(self, node: Node, successor: Node | None, now: float) -> bool:
        """Whether it has an extended lease under which nothing can still be running. `successor` has its name now."""
        until = node.lease.extended_until
        if until is None:
            return False
        if now >= self._extension_ends.setdefault(node, now + until - self._recorder.wall_time()):
            return True
        if not node.superseded or successor is None:
            return False
        if node.source is not None:
            return successor.source is node.source
        # It joined, and so dials every second: from a host that its successor dials from, it would be heard.
        return successor.facts.host == node.facts.host and now >= node.heard + LEAST_PATIENCE_SECONDS
