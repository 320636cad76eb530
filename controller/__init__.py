"""The queue: scheduling, the journal, links to nodes, and the client that front ends use."""
