"""`jobmesh run`, which takes over from GNU parallel."""
