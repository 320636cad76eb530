"""Tasks as futures, for `Cluster` and recipes. `job.MeshJob` is the way in."""
