"""Agents from before an upgrade. They cannot read the tasks of today, but those that they hold must not be lost."""

from jobmesh.controller.core.core import ControllerCore
from jobmesh.controller.core.model import Node
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages.agent_messages import Facts


def check_greeting(core: ControllerCore, facts: Facts) -> None:
    """Raises JobmeshError unless the agent may still hold something of ours."""
    node = core.nodes_by_boot.get(facts.boot)
    if node is None or node.left:
        raise JobmeshError(f"its agent, of jobmesh {facts.version}, is too old: upgrade and restart it")


def wind_down(core: ControllerCore, node: Node) -> None:
    """Called every second. An agent that the controller has started exits when dismissed, and is started anew."""
    core.wind_down(node, "its agent was from before an upgrade")
