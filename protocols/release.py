"""What this release of jobmesh is. It is apart from the top package, whose exports import the front ends."""

__version__ = "0.2.0.dev0"

# What a host that is reached by ssh is sent: the agent, and what the front ends' scripts import there.
PARTS_ON_NODES = ("jobmesh/agent", "jobmesh/protocols", "jobmesh/recipes", "jobmesh/frontend/parsets")
