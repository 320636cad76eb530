"""Nodes that Slurm lends."""
