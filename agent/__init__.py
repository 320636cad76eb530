"""The daemon on each node: slots, processes, output and leases."""
