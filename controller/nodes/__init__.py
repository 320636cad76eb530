"""The ways to reach an agent, and what an agent may do once it is reached."""
