"""The agent's Perspective Broker interface. Each client is one more session of the core."""
