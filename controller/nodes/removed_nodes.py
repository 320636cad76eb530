"""Nodes that are no longer wanted are still dialled until they have been told so, or their tasks would linger."""

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.nodes.connectors import Connector

GIVE_UP_SECONDS = 3600.0  # on one that cannot be reached and holds no current attempt
REASON = "it was removed from the mesh"


class RemovedNodes:
    def __init__(self, core: ControllerCore) -> None:
        self._core = core
        self.connectors: dict[str, Connector] = {}
        self._terms: dict[Connector, tuple[bool, float]] = {}  # whether to let it finish, and when to give up

    def add(self, connector: Connector, let_finish: bool, now: float) -> None:
        """With `let_finish`, its running tasks do so first."""
        self.connectors[connector.spec.spelling] = connector
        self._terms[connector] = let_finish, now + GIVE_UP_SECONDS

    def recall(self, spelling: str) -> Connector | None:
        """For a node that is wanted again. None if it needs a new connector."""
        connector = self.connectors.get(spelling)
        if connector is None or connector.is_stopped:
            return None
        del self.connectors[spelling], self._terms[connector]
        return connector

    def review(self, now: float) -> None:
        for connector, (let_finish, give_up_at) in list(self._terms.items()):
            nodes = [node for node in self._core.nodes if node.source is connector.source]
            for node in nodes:
                if node.up and not (let_finish and node.tasks):
                    self._core.dismiss(node, REASON)
            held = any(node.tasks or node.peer for node in nodes)
            if not held and (connector.source.parted or now >= give_up_at):
                connector.stop()
                del self._terms[connector]
                self.connectors = {other.spec.spelling: other for other in self._terms}
