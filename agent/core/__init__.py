"""What the agent decides, in plain objects with no reactor, socket, disk or clock."""
