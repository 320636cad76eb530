"""srun inside a job. All but `packing` run on the node, where jobmesh may not be installed."""
