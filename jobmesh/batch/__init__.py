"""Slurm's commands, on the mesh: `jobmesh submit`, `jobmesh exec` and the shims."""
