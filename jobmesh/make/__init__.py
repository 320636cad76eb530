"""`jobmesh make`: builds the targets of a MarioFile on the mesh."""
